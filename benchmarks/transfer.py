"""Whether the faster pretraining recipe also gives a better tagger, after the same time of pretraining.

python -m benchmarks.transfer pretrain --seconds 180                 # saves both encoders
python -m benchmarks.transfer tag --rates 3e-4 1e-3 3e-3 --seeds 1   # compares them on the dev file
python -m benchmarks.transfer tag --starts faster --rates 1e-3 --test

The tiny size is pretrained on all the English text in the folder $SEQLAB_DATA, but for the dev and test files
of the English Web Treebank. It then learns parts of speech from 500 of that treebank's training sentences.
"""

import argparse
import csv
import gzip
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl
from benchmarks import pretraining

RECIPES = {"original": 1, "faster": len(pretraining.PARTS) - 1}  # how many of the parts each has
STARTS = [*RECIPES, *(f"{recipe}-untrained" for recipe in RECIPES)]
SENTENCES, EPOCHS = 500, 10


def shared(name: str) -> Path:
    return Path(os.environ["SEQLAB_DATA"], name)


def treebank(part: str) -> ksl.data.TaggedText:
    return ksl.data.read_conllu(shared(f"ud-english-ewt/en_ewt-ud-{part}.conllu"))


def documents() -> Iterator[str]:
    for path in sorted(shared("wikitext-2-raw").glob("*.raw")):
        yield from re.split(r"\n \n(?= =)", path.read_text(encoding="utf-8"))  # a section each
    for article in json.loads(shared("xquad/xquad.en.json").read_bytes())["data"]:
        yield "\n".join(paragraph["context"] for paragraph in article["paragraphs"])
    with shared("banking77/train.csv").open(encoding="utf-8", newline="") as file:
        lines = [record["text"] for record in csv.DictReader(file)]
    lines += gzip.decompress(shared("multi30k/train.en.gz").read_bytes()).decode().splitlines()
    for text in (treebank("train"), ksl.data.read_conll(shared("wnut17/wnut17train.conll"))):
        lines += map(" ".join, text.words)
    for start in range(0, len(lines), 20):  # alone, a sentence would leave most of its sequence as padding
        yield "\n".join(lines[start : start + 20])


def pretrain(seconds: float, folder: Path) -> None:
    corpus = ksl.data.Corpus.from_texts(documents())
    tokenizer = ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=4000, verbose=False)
    data = ksl.data.PretrainingDataset(corpus, tokenizer, sequence_length=64, batch_size=16, verbose=False)
    for recipe, parts in RECIPES.items():
        model, batches = pretraining.prepare(data, parts, 100)
        model.save_pretrained(folder / f"{recipe}-untrained", tokenizer=tokenizer)
        pretraining.train(model, batches, 5)  # compiles
        steps = round(seconds * 100 / pretraining.train(model, batches, 100))
        model, batches = pretraining.prepare(data, parts, steps)
        taken = pretraining.train(model, batches, steps)
        model.save_pretrained(folder / recipe, tokenizer=tokenizer)
        print(f"{recipe}: {steps} steps in {taken:.0f} CPU seconds, on {data.token_counts.sum():,} tokens")


def accuracy(
    start: Path, rate: float, seed: int, train: ksl.data.TaggedText, scored: ksl.data.TaggedText
) -> float:
    """The seed also picks the training sentences."""
    keras.utils.set_random_seed(seed)
    chosen = np.random.default_rng(seed).choice(len(train.words), SENTENCES, replace=False)
    tokenizer = ksl.data.Tokenizer.from_pretrained(start)
    model = ksl.models.BertTagger(
        ksl.models.BertEncoder.from_pretrained(start, dropout=0.1), labels=train.labels
    )
    words, tags = ([column[index] for index in chosen] for column in (train.words, train.tags))
    data = model.make_dataset(words, tags, tokenizer, batch_size=16, seed=seed)
    model.compile(ksl.optimizers.bert_optimizer(rate, total_steps=EPOCHS * len(data), bias_correction=True))
    model.fit(data, epochs=EPOCHS, verbose=0)
    return np.mean(np.concatenate(model.tag(scored.words, tokenizer)) == np.concatenate(scored.tags))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["pretrain", "tag"])
    parser.add_argument("--folder", type=Path, default="output/transfer")
    parser.add_argument("--seconds", type=float, default=180, help="of CPU time, for each recipe")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test", action="store_true", help="score the test file in place of the dev file")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(no next-sentence head|go unused)")  # only the encoder is fine-tuned
    if args.stage == "pretrain":
        pretrain(args.seconds, args.folder)
    else:
        texts = treebank("train"), treebank("test" if args.test else "dev")
        for name in args.starts:
            for rate in args.rates:
                found = [accuracy(args.folder / name, rate, seed, *texts) for seed in range(args.seeds)]
                each = ", ".join(f"{value:.2%}" for value in found)
                print(f"{name} at {rate:g}: {np.mean(found):.2%} ({each})", flush=True)
