"""Trains a Transformer to turn spellings into pronunciations, and prints each decoder's errors and speed.

python examples/pronounce.py cmudict.dict
python examples/pronounce.py cmudict.dict --model ctc --layers 4 1
python examples/pronounce.py cmudict.dict --model learned-length --teacher autoregressive.keras
python examples/pronounce.py pairs.tsv --epochs 40
python examples/pronounce.py sentences.tsv --units spaced spaced --epochs 40 --dropout 0.2

The file is CMUdict, or has a source, a tab and a target on each line. A hash of the sources sets 5% of them
aside for development and 5% for the test. CMUdict's stress marks are dropped, and any listed
pronunciation counts as correct.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import keras
import word_pairs

import keras_seqlab as ksl

MODELS = ("autoregressive", "learned-length", "fixed-length", "ctc")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
word_pairs.add_options(parser)
parser.add_argument("--model", choices=MODELS, default=MODELS[0])
parser.add_argument("--epochs", type=int, help="12 for the autoregressive model, and 3 for the others")
parser.add_argument("--layers", type=int, nargs=2, default=(3, 2), help="encoder and decoder blocks")
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--dropout", type=float, default=0.05, help="try 0.2 for many epochs on few pairs")
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--save", type=Path, help="write the trained model to this *.keras file")
parser.add_argument("--load", type=Path, help="do not train, but score a model saved from the same pairs")
parser.add_argument("--teacher", type=Path, help="train on the outputs of a model saved from the same pairs")
args = parser.parse_args()
if args.teacher and args.load:
    parser.error("--teacher is for training, and --load skips training. Pass only one of them")
if args.save and (args.save.suffix != ".keras" or not args.save.parent.is_dir()):
    parser.error(f"--save needs a *.keras file in a folder that exists, not {args.save}")
keras.utils.set_random_seed(0)

# Data
train, scored = word_pairs.read(args)
sources, targets = zip(*((source, target) for source in train for target in train[source]), strict=True)
letters, sounds = word_pairs.Alphabet(sources), word_pairs.Alphabet(targets)
max_length = max(map(len, targets)) + 1
print(f"{len(sources)} pairs to train on and {len(scored)} words to score.", end=" ")
print(f"{len(letters.ids)} source symbols and {len(sounds.ids)} target symbols.")


def load(path: Path) -> keras.Model:
    if not path.is_file():
        parser.error(f"{path} is not a file. Write it with --save.")
    saved = keras.saving.load_model(path, compile=False)
    if (saved.source_vocabulary_size, saved.target_vocabulary_size) != (letters.size, sounds.size):
        parser.error(f"{path} was trained on other symbols than those of {args.pairs}")
    return saved


if args.teacher:  # distillation: a teacher's targets are more regular than the data's
    began = time.process_time()
    ids = load(args.teacher).generate(letters.encode(train), max_length=max_length, batch_size=256)
    sources, targets = list(train), sounds.decode(ids[:, :-1])  # the last position is the end token's
    print(f"The teacher's targets took {(time.process_time() - began) / 60:.1f} CPU-minutes.")

# Model and training
if args.load:
    model = load(args.load)
else:
    sizes = (letters.size, sounds.size, args.layers[0], 4, args.width, 3 * args.width)
    options = {"num_decoder_layers": args.layers[1], "normalize_first": True}
    options |= {"dropout": args.dropout, "attention_dropout": 0.0}
    if args.model == "autoregressive":
        model = ksl.models.Transformer(*sizes, **options)
    else:
        options |= {"max_target_length": max_length, "length_mode": args.model.removesuffix("-length")}
        model = ksl.models.NonAutoregressiveTransformer(*sizes, **options)
    data = model.make_dataset(
        letters.encode(sources), sounds.encode(targets), batch_size=args.batch_size, lengths=8
    )
    epochs = args.epochs or (12 if args.model == "autoregressive" else 3)
    steps = epochs * len(data)
    schedule = {"total_steps": steps, "warmup_steps": steps // 15}
    model.compile(ksl.optimizers.bert_optimizer(6e-3, **schedule, muon=True, scale=0.2, weight_decay=0.1))
    began = time.process_time()
    model.fit(data, epochs=epochs, verbose=2)
    print(f"Training took {(time.process_time() - began) / 60:.1f} CPU-minutes.")
    if args.save:
        model.save(args.save)

# Results
if isinstance(model, ksl.models.Transformer):
    decoders = {"greedy": {}, "4 beams": {"num_beams": 4}, "sampling": {"top_p": 0.9, "seed": 0}}
elif model.length_mode == "ctc":
    decoders = {"1 pass": {}}
else:
    decoders = {"1 pass": {"num_passes": 1}, "4 passes": {"num_passes": 4}}
    if model.length_mode == "learned":
        decoders["4 passes, 3 lengths"] = {"num_passes": 4, "num_lengths": 3}
generate = partial(model.generate, max_length=max_length, batch_size=256)
word_pairs.compare(
    {name: partial(generate, **options) for name, options in decoders.items()}, scored, letters, sounds
)
