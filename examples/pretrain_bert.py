"""Pretrains a small BERT on raw text, saves it, scores it on held-out text, and fills a few masks.

python examples/pretrain_bert.py                          # on the documentation that ships with Python
python examples/pretrain_bert.py --corpus my_texts/       # a blank line ends a document
python examples/pretrain_bert.py --resume --cache cache/  # the same command continues after an interruption
python examples/pretrain_bert.py --workers 2              # on two devices, or sharing the CPU
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it on import

import argparse
import importlib.util
import re
import sys
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import keras
import mask_report
import workers

import keras_seqlab as ksl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--corpus", nargs="+", help="text files or folders")
parser.add_argument("--held-out", nargs="+", help="text to score on (default: a tenth of the documents)")
parser.add_argument("--encoding", default="utf-8")
parser.add_argument("--field", default="text", help="the column of a table, or the key in JSON Lines")
parser.add_argument("--language", default="en", help="for splitting sentences, such as de or th")
parser.add_argument("--lines-are-documents", action="store_true", help="each line is a document")
parser.add_argument("--no-next-sentence", action="store_true", help="train on masked tokens alone")
parser.add_argument("--architecture", default="modernbert", help="or bert, for the original block")
parser.add_argument("--size", default="tiny", help="tiny, mini, small, medium, base or large")
parser.add_argument("--vocabulary-size", type=int, default=4000)
parser.add_argument("--sequence-length", type=int, default=64)
parser.add_argument("--tokens-per-batch", type=int, default=1024, help="of all workers together")
parser.add_argument("--steps", type=int, default=1000, help="updates of the weights, rounded to whole epochs")
parser.add_argument("--learning-rate", type=float, default=4e-3, help="lower it for a larger size")
parser.add_argument("--weight-decay", type=float, default=0.1, help="raise it for many epochs on little text")
parser.add_argument("--output", type=Path, default="output/bert", help="folder for the model and tokenizer")
parser.add_argument("--cache", help="folder that keeps the vocabulary and the tokens for later runs")
parser.add_argument("--resume", action="store_true", help="keep checkpoints, and continue from them")
parser.add_argument("--save-every", type=int, default=500, help="batches between checkpoints")
parser.add_argument("--workers", type=int, default=os.getenv("WORLD_SIZE", "1"), help="devices to train on")
parser.add_argument("--precision", default="float32", choices=["float32", "mixed_bfloat16", "mixed_float16"])
parser.add_argument("--accumulate", type=int, default=1, help="batches whose gradients make one update")
args = parser.parse_args()
if min(args.steps, args.workers, args.accumulate, args.save_every) < 1:
    parser.error("--steps, --workers, --accumulate and --save-every must be at least 1")
if refusal := workers.refusal(args.workers, args.precision, args.accumulate):
    parser.error(refusal)
if args.resume and (args.output / "phase-1").exists():
    parser.error(f"this script's version 0.1.0 began the run in {args.output}; finish it with that version")
rank, leave_workers = workers.join(args.workers)
keras.config.set_dtype_policy(args.precision)
keras.utils.set_random_seed(0)
started = time.perf_counter()

# Text to batches
reading = {name: getattr(args, name) for name in ("encoding", "lines_are_documents", "field", "language")}
if args.corpus:
    corpus = ksl.data.Corpus(args.corpus, **reading)
else:  # each paragraph of prose once, since a repeat could leak into the held-out text
    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    prose = (re.sub(r'["*]', "", p) for p in paragraphs if re.fullmatch(r"[A-Z][^|~>]*[.:]", p))
    corpus = ksl.data.Corpus.from_texts(list(dict.fromkeys(prose)))
tokenizer = ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=args.vocabulary_size, cache=args.cache)
options = {
    "sequence_length": args.sequence_length,
    "batch_size": max(1, args.tokens_per_batch // args.sequence_length // args.workers) * args.workers,
    "next_sentence": not args.no_next_sentence,
    "cache": args.cache,
}
data = ksl.data.PretrainingDataset(corpus, tokenizer, **options)
if args.held_out:
    held_out_corpus = ksl.data.Corpus(args.held_out, **reading)
    held_out = ksl.data.PretrainingDataset(held_out_corpus, tokenizer, fixed_masks=True, **options)
else:
    data, held_out = data.split(0.1)
wanted = args.steps * args.accumulate
per_epoch = len(data) if len(data) < wanted else max(1, wanted // 10)  # a part of a large corpus
epochs = round(wanted / len(data)) if len(data) < wanted else wanted // per_epoch
batches = epochs * per_epoch

# The recipe
data = data.with_options(mask_rate=0.3, short_first=batches // 2)
encoder = ksl.models.BertEncoder.from_size(
    args.size,
    tokenizer.vocabulary_size,
    architecture=args.architecture,
    max_sequence_length=max(512, args.sequence_length),
    position_initializer=ksl.initializers.Sinusoids(0.05),  # for an architecture with a table of positions
)
model = ksl.models.BertPretrainer(
    encoder, next_sentence=options["next_sentence"], token_counts=data.token_counts
)
optimizer = ksl.optimizers.bert_optimizer(
    args.learning_rate,
    total_steps=batches,
    muon=True,
    weight_decay=args.weight_decay,
    gradient_accumulation_steps=args.accumulate if args.accumulate > 1 else None,
)
model.compile(optimizer)
workers.vary_dropout(model, rank)

print(f"\nTraining for {batches:,} batches")
callbacks = [mask_report.Progress(batches)]
if args.resume:
    callbacks.append(ksl.callbacks.Resume(args.output / "checkpoint", data, every=args.save_every))
history = model.fit(data, epochs=epochs, steps_per_epoch=per_epoch, callbacks=callbacks, verbose=0)

# One worker saves. All that follows uses the saved model, on one device.
leave_workers()
if rank:
    sys.exit()
warnings.filterwarnings("ignore", ".*no next-sentence head")  # model.keras keeps it
model.save_pretrained(args.output, tokenizer=tokenizer)  # for `from_pretrained`, to fine-tune it
model.save(args.output / "model.keras")  # with the optimizer
if importlib.util.find_spec("matplotlib"):
    ksl.plots.training_curves(history).figure.savefig(args.output / "loss.png")
model = keras.saving.load_model(args.output / "model.keras")

mask_report.print_scores(mask_report.scores(model, held_out, data.token_counts))
mask_report.print_guesses(model, held_out)
print(
    f"\nDone in {time.perf_counter() - started:.0f} seconds on {keras.backend.backend()}. See {args.output}."
)
