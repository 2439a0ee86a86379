"""What examples/classify_text.py does, as a plain `transformers` loop with the same settings.

python -m benchmarks.transformers_loop train.csv test.csv --output folder

It pads each batch to its longest text, among texts grouped by length, and uses fused AdamW.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def classifier(name: str, classes: int) -> Any:
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(name, num_labels=classes).to(DEVICE).train()


def optimizer_for(model: Any, rate: float) -> torch.optim.Optimizer:
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.01},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate, eps=1e-6, fused=True)


def train_step(model: Any, optimizer: torch.optim.Optimizer, *batch: np.ndarray) -> float:
    ids, real, labels = (torch.as_tensor(part, device=DEVICE).long() for part in batch)
    loss = model(input_ids=ids, attention_mask=real, labels=labels).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"].strip() for row in rows], [row["category"] for row in rows]


def grouped(rows: list[list[int]], size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Batches of indices in a random order. Each holds sequences of nearly one length."""
    order = np.lexsort((rng.random(len(rows)), [len(row) for row in rows]))
    return [order[start : start + size] for start in rng.permutation(range(0, len(rows), size))]


def padded(rows: list[list[int]], chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(rows[index]) for index in chosen])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, "int64")
    ids[real] = np.concatenate([rows[index] for index in chosen])
    return ids, real


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--output", type=Path, default=Path("output/transformers_classifier"))
    args = parser.parse_args()

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    (train_texts, train_labels), (test_texts, test_labels) = read(args.train), read(args.test)
    names = sorted(set(train_labels))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = classifier(args.model, len(names))
    rows, targets = tokenizer(train_texts)["input_ids"], np.searchsorted(names, train_labels)
    steps = args.epochs * -(-len(rows) // args.batch_size)
    optimizer = optimizer_for(model, args.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # BERT's, as in `WarmupLinearDecay`
        optimizer, lambda step: step / (steps // 10) if step < steps // 10 else 1 - step / steps
    )
    for epoch in range(args.epochs):
        losses = []
        for chosen in grouped(rows, args.batch_size, rng):
            losses.append(train_step(model, optimizer, *padded(rows, chosen), targets[chosen]))
            schedule.step()
        print(f"Epoch {epoch + 1}: loss {np.mean(losses):.4f}", flush=True)
    model.eval().save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)

    rows, targets, right = tokenizer(test_texts)["input_ids"], np.searchsorted(names, test_labels), 0
    with torch.inference_mode():
        for chosen in grouped(rows, args.batch_size, rng):
            logits = model(*(torch.as_tensor(part, device=DEVICE) for part in padded(rows, chosen))).logits
            right += (logits.argmax(-1).cpu().numpy() == targets[chosen]).sum()
    print(f"Test accuracy: {right / len(rows):.2%} of {len(rows):,} texts")


if __name__ == "__main__":
    main()
