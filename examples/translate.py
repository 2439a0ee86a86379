"""Trains a tokenizer and a translation model, scores the model with BLEU and chrF, and translates files.

python examples/translate.py --train train.en.gz train.de.gz --dev val.en.gz val.de.gz
python examples/translate.py --train train.tsv --dev dev.tsv --model recurrent --output output/recurrent
python examples/translate.py --test test.en test.de              # with the model that was saved
python examples/translate.py --translate news.en news.de

The model is saved in --output, so each run with other settings needs its own folder. If training is
interrupted, the same command resumes from the last checkpoint. Scoring needs the extra `bleu`.

Pass sentence pairs in one of these forms. Files may be gzipped, and may have up to 1,000,000,000 characters.

- Two files with equal numbers of lines, where each line of one translates the same line of the other.
- One file with a tab between source and target. Quotation marks count as text, unless all of them enclose
  whole cells, as a spreadsheet writes them.
- A *.csv file with commas or semicolons.

Each run of white space becomes one space. Pairs with over --max-length tokens, or with words on one side
only, are counted and left out of training, but they are still scored.
"""

import argparse
import sys
import time
from pathlib import Path

import keras
import sentence_pairs

import keras_seqlab as ksl

# The epochs, width, layers, batch size and peak learning rate that suit Multi30k's 29,000 pairs.
RECIPES = {
    "transformer": (10, 128, 3, 128, 6e-3),
    "recurrent": (8, 128, 1, 64, 1e-2),
    "recurrent-no-attention": (9, 128, 1, 64, 1e-2),
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
files = {"type": Path, "nargs": "+", "metavar": "FILE"}
parser.add_argument("--train", **files, help="two aligned files, or a table with two columns; also *.gz")
parser.add_argument("--dev", **files, help="pairs that are scored after each epoch, to choose settings by")
parser.add_argument("--test", **files, help="pairs to score once the settings are chosen")
parser.add_argument(
    "--translate", type=Path, nargs=2, metavar=("FROM", "TO"), help="one sentence on each line"
)
sentence_pairs.add_options(parser)
parser.add_argument("--output", type=Path, default=Path("output/translator"), help="the model's folder")
parser.add_argument("--model", choices=RECIPES, default="transformer")
parser.add_argument("--epochs", type=int)
parser.add_argument("--width", type=int)
parser.add_argument("--layers", type=int, help="layers in the encoder, and in the decoder")
parser.add_argument("--batch-size", type=int)
parser.add_argument("--learning-rate", type=float, help="the peak learning rate")
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--vocabulary-size", type=int, default=4000, help="for both languages together")
parser.add_argument("--max-length", type=int, default=100, help="pairs with more tokens are not trained on")
parser.add_argument("--beams", type=int, default=4)
parser.add_argument(
    "--bleu-tokenizer",
    choices=("13a", "intl", "zh", "char"),
    default="13a",
    help="zh or char for a target language without spaces",
)
args = parser.parse_args()
sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some of the texts' characters
saved = args.output / "model.keras"
if not (args.train or args.dev or args.test or args.translate):
    parser.error("give --train, --dev, --test or --translate")
if not (args.train or saved.is_file()):
    parser.error(f"{args.output} holds no finished model. Give --train, or a model's folder as --output")
if args.output.is_file():
    parser.error(f"--output must be a folder, but {args.output} is a file")
if args.translate and (args.translate[1].exists() or not args.translate[1].parent.is_dir()):
    parser.error(f"--translate writes a new file, but {args.translate[1]} exists or its folder does not")
if args.dev or args.test:
    try:
        import sacrebleu
    except ImportError:
        sys.exit('Scoring needs sacrebleu: pip install "keras-seqlab[bleu]"')

# Data. Every file is read first, so that a fault in one shows before the training.
given = {"train": args.train, "dev": args.dev, "test": args.test}
pairs = {name: sentence_pairs.read(paths, args) for name, paths in given.items() if paths}
for name, found in pairs.items():
    print(f"{name}: {len(found):,} pairs, from {found[0][0][:60]!r} to {found[0][1][:60]!r} and so on")
texts = sentence_pairs.lines(args.translate[0], args.encoding) if args.translate else []


def has_words(sentence: str) -> bool:
    return any(map(str.isalnum, sentence))


def make_dataset(model: keras.Model, name: str, lengths: int) -> ksl.data.BucketedDataset:
    """Leaves out pairs that are too long, or that have words on one side only."""
    cut = (tokenizer.tokenize(side) for side in zip(*pairs[name], strict=True))
    kept = [
        (source, target)
        for (source, target), *tokens in zip(pairs[name], *cut, strict=True)
        if max(map(len, tokens)) <= args.max_length and has_words(source) == has_words(target)
    ]
    if left_out := len(pairs[name]) - len(kept):
        print(f"{name}: {left_out:,} pairs are too long or have words on one side only, and are left out")
    if not kept:
        sys.exit("No pair is left. Check the files, or raise --max-length.")
    sources, targets = zip(*kept, strict=True)
    return model.make_dataset(sources, targets, tokenizer, batch_size=batch_size, lengths=lengths)


# Train and save a model, or load the one that was saved.
if args.train:
    keras.utils.set_random_seed(0)
    chosen = (args.epochs, args.width, args.layers, args.batch_size, args.learning_rate)
    epochs, width, layers, batch_size, rate = (
        usual if own is None else own for own, usual in zip(chosen, RECIPES[args.model], strict=True)
    )
    corpus = ksl.data.Corpus.from_texts(side for pair in pairs["train"] for side in pair)
    tokenizer = ksl.data.Tokenizer.train(corpus, vocabulary_size=args.vocabulary_size, verbose=False)
    options = {"num_layers": layers, "hidden_dim": width, "dropout": args.dropout}
    if args.model == "transformer":
        options |= {"num_heads": 4, "intermediate_dim": 3 * width, "attention_dropout": 0.0}
        model = ksl.models.Transformer.from_tokenizer(tokenizer, normalize_first=True, **options)
        updates = {"muon": True, "scale": 0.2, "weight_decay": 0.1}
    else:
        attention = "dot" if args.model == "recurrent" else None
        model = ksl.models.RecurrentSeq2Seq.from_tokenizer(tokenizer, attention=attention, **options)
        updates = {"bias_correction": True, "beta_2": 0.98, "epsilon": 1e-8}

    # More lengths leave less padding, but XLA compiles each.
    data = make_dataset(model, "train", lengths=6 if model.jit_compile else 20)
    dev_data = make_dataset(model, "dev", lengths=2) if args.dev else None
    model.compile(ksl.optimizers.bert_optimizer(rate, total_steps=epochs * len(data), **updates))
    began = time.process_time()
    model.fit(
        data,
        validation_data=dev_data,
        epochs=epochs,
        callbacks=[ksl.callbacks.Resume(args.output / "checkpoint", data, every=100)],
        verbose=1 if sys.stdout.isatty() else 2,
    )
    minutes = (time.process_time() - began) / 60
    print(f"Training {model.count_params():,} weights took {minutes:.1f} CPU-minutes.")
    tokenizer.save_pretrained(args.output)
    model.save(saved)
    print(f"Saved to {args.output}")
else:
    tokenizer = ksl.data.Tokenizer.from_pretrained(args.output)
    model = keras.saving.load_model(saved, compile=False)


def translate(sources: list[str], path: Path) -> list[str]:
    """Writes a line for each source."""
    found = model.translate(sources, tokenizer, num_beams=args.beams, verbose=sys.stdout.isatty())
    found = [sentence_pairs.tidy(text) for text in found]  # a model can write a line break
    path.write_text("".join(f"{text}\n" for text in found), encoding="utf-8")
    print(f"Wrote {len(found):,} translations to {path}")
    return found


# Score and translate.
for name in "dev", "test":
    if name in pairs:
        sources, references = map(list, zip(*pairs[name], strict=True))
        found = translate(sources, args.output / f"{name}.translated.txt")
        print(f"    {sources[0]}\n    {found[0]}")
        metrics = {
            "BLEU, lower-cased": sacrebleu.BLEU(lowercase=True, tokenize=args.bleu_tokenizer),
            "BLEU": sacrebleu.BLEU(tokenize=args.bleu_tokenizer),
            "chrF": sacrebleu.CHRF(),
        }
        for title, metric in metrics.items():
            score = metric.corpus_score(found, [references]).score
            print(f"{name} {title}: {score:.1f} ({metric.get_signature()})")
if args.translate:
    translate(texts, args.translate[1])
