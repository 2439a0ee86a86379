"""What each part of the faster pretraining recipe adds, for the tiny size on WikiText-2.

python -m benchmarks.pretraining --steps 1000 --parts 0 1 2 3 4 5 6

Each part comes on top of those before it. A tenth of the documents of wiki.valid.raw are held out, and scored
where they show [MASK]. The data is read from the folder $SEQLAB_DATA.
"""

import argparse
import os
import time
from pathlib import Path

import keras

import keras_seqlab as ksl
from examples import mask_report

PARTS = (
    "BERT's block and Adam, from sinusoids and token frequencies",
    "short passages first",
    "ModernBERT's block, without dropout",
    "Muon",
    "30% of the tokens masked",
    "a learning rate of 4e-3 in place of 1.5e-3",
    "a weight decay of 0.1 in place of 0.01",
)


def prepare(
    data: ksl.data.PretrainingDataset, parts: int, steps: int
) -> tuple[ksl.models.BertPretrainer, ksl.data.PretrainingDataset]:
    """A compiled model and its batches, with that many of the parts after the first."""
    short, modern, muon, more_masks, faster, decay = (parts >= number for number in range(1, len(PARTS)))
    keras.utils.set_random_seed(0)
    encoder = ksl.models.BertEncoder.from_size(
        "tiny",
        data.tokenizer.vocabulary_size,
        architecture="modernbert" if modern else "bert",
        position_initializer=ksl.initializers.Sinusoids(0.05),
    )
    model = ksl.models.BertPretrainer(encoder, token_counts=data.token_counts)
    rate = 4e-3 if faster else 1.5e-3
    options = {"muon": muon, "bias_correction": True, "weight_decay": 0.1 if decay else 0.01}
    model.compile(ksl.optimizers.bert_optimizer(rate, total_steps=steps, **options))
    return model, data.with_options(mask_rate=0.3 if more_masks else 0.15, short_first=steps // 2 * short)


def train(model: ksl.models.BertPretrainer, data: ksl.data.PretrainingDataset, steps: int) -> float:
    """Returns the CPU seconds that it took."""
    started = time.process_time()
    epochs, rest = divmod(steps, len(data))
    if epochs:
        model.fit(data, epochs=epochs, shuffle=False, verbose=0)
    if rest:
        model.fit(data, steps_per_epoch=rest, shuffle=False, verbose=0)
    return time.process_time() - started


def measure(parts: int, steps: int) -> str:
    path = Path(os.environ["SEQLAB_DATA"], "wikitext-2-raw", "wiki.valid.raw")
    tokenizer = ksl.data.WordPieceTokenizer.train(path, vocabulary_size=4000, verbose=False)
    options = {"sequence_length": 64, "batch_size": 16, "verbose": False}
    data, held_out = ksl.data.PretrainingDataset(path, tokenizer, **options).split(0.1)
    steps = max(1, round(steps / len(data))) * len(data)
    model, batches = prepare(data, parts, steps)
    seconds = train(model, batches, steps)
    found = mask_report.scores(model, held_out, data.token_counts)
    return (
        f"{PARTS[parts]}: {found['loss']:.2f} nats (frequencies {found['frequency_loss']:.2f}), "
        f"{found['accuracy']:.1%} right, after {steps} steps and {seconds:.0f} CPU seconds"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="rounded to whole epochs")
    parser.add_argument("--parts", type=int, nargs="+", choices=range(len(PARTS)), default=range(len(PARTS)))
    args = parser.parse_args()
    for number in args.parts:
        print(measure(number, args.steps), flush=True)
