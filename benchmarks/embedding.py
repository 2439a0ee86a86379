"""Fine-tunes an embedder on pairs of BANKING77 texts with the same intent, beside sentence-transformers.

python -m benchmarks.embedding --backend torch --pairs 3840

Both libraries get the same batches, loss, schedule, weight decay, clipping and dropout, each in a process of
its own. The time runs from the texts to the last step, so it includes tokenizing and compiling. A text counts
as correct if the nearest training text has its intent. The data is read from the folder $SEQLAB_DATA.
"""

import argparse
import csv
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Texts = list[tuple[str, str]]  # each with its intent


def read(name: str) -> Texts:
    with Path(os.environ["SEQLAB_DATA"], "banking77", name).open(encoding="utf-8", newline="") as file:
        return [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]


def paired_off(texts: Texts, rng: np.random.Generator) -> list[tuple[str, str]]:
    """Random pairs with one intent, in which each text stands once."""
    pairs = []
    for intent in sorted({intent for _, intent in texts}):
        own = rng.permutation([text for text, its in texts if its == intent]).tolist()
        pairs += zip(own[::2], own[1::2], strict=False)
    return [pairs[index] for index in rng.permutation(len(pairs))]


def ours(pairs: list[tuple[str, str]], args: argparse.Namespace, folder: Path) -> tuple[float, float, list]:
    """The seconds, the mean loss and each batch's pairs."""
    import keras

    import keras_seqlab as ksl

    keras.utils.set_random_seed(args.seed)
    tokenizer = ksl.data.Tokenizer.from_pretrained(MODEL)
    model = ksl.models.BertEmbedder.from_pretrained(MODEL)

    start = time.perf_counter()
    data = model.make_dataset(
        *zip(*pairs, strict=True), tokenizer, batch_size=args.batch_size, seed=args.seed
    )
    model.compile(
        ksl.optimizers.bert_optimizer(args.learning_rate, total_steps=len(data), bias_correction=True)
    )
    history = model.fit(data, shuffle=False, verbose=0)  # the dataset has shuffled, and the baseline follows
    seconds = time.perf_counter() - start

    model.save_pretrained(folder, tokenizer=tokenizer)
    return (
        seconds,
        history.history["loss"][0],
        [[pairs[index] for index in batch] for batch in data._epoch(0)],
    )


def peer(batches: list, args: argparse.Namespace, folder: Path) -> tuple[float, float]:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    from benchmarks.transformers_loop import optimizer_for

    torch.manual_seed(args.seed)
    model = SentenceTransformer(MODEL).train()

    start, steps, losses = time.perf_counter(), len(batches), []
    criterion, optimizer = MultipleNegativesRankingLoss(model), optimizer_for(model, args.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # BERT's, as in `WarmupLinearDecay`
        optimizer, lambda step: step / (steps // 10) if step < steps // 10 else 1 - step / steps
    )
    for batch in batches:
        columns = [model.preprocess(list(column)) for column in zip(*batch, strict=True)]
        loss = criterion([batch_to_device(column, model.device) for column in columns], None)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start

    model.save_pretrained(str(folder), create_model_card=False)
    return seconds, float(np.mean(losses))


def accuracy(name: str | Path, known: Texts, asked: Texts) -> float:
    import keras_seqlab as ksl

    tokenizer = ksl.data.Tokenizer.from_pretrained(name)
    model = ksl.models.BertEmbedder.from_pretrained(name)
    keys, queries = (model.embed([text for text, _ in texts], tokenizer) for texts in (known, asked))
    nearest = (queries @ keys.T).argmax(axis=1)
    return ksl.metrics.recall_at_k([intent for _, intent in asked], [[known[i][1]] for i in nearest], k=1)


def alone(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=("jax", "tensorflow", "torch"), default="torch")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--pairs", type=int, help="train on only this many pairs")
    parser.add_argument("--dev", action="store_true", help="score a fifth of the training texts, held out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not os.environ.get("SEQLAB_DATA"):
        parser.error("SEQLAB_DATA must name a folder that holds banking77/train.csv and test.csv")
    os.environ["KERAS_BACKEND"] = args.backend

    known = read("train.csv")
    asked = known[::5] if args.dev else read("test.csv")
    known = [text for index, text in enumerate(known) if index % 5 or not args.dev]
    pairs = paired_off(known, np.random.default_rng(args.seed))[: args.pairs]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {side: Path(scratch, side) for side in (args.backend, "sentence-transformers")}
        *our_run, batches = alone(ours, pairs, args, folders[args.backend])
        their_run = alone(peer, batches, args, folders["sentence-transformers"])
        print(f"{len(pairs):,} pairs in {len(batches)} batches, and {len(asked):,} texts to score\n")
        print("| Model | Seconds | Mean loss | Accuracy |\n|---|---|---|---|")
        print(f"| as published | | | {accuracy(MODEL, known, asked):.2%} |", flush=True)
        for (side, folder), (seconds, loss) in zip(folders.items(), (our_run, their_run), strict=True):
            print(
                f"| {side} | {seconds:.0f} | {loss:.4f} | {accuracy(folder, known, asked):.2%} |", flush=True
            )


if __name__ == "__main__":
    main()
