"""Fine-tunes a pretrained model to label the texts of a CSV file, saves it, and scores it on a second file.

python examples/classify_text.py train.csv test.csv              # BANKING77's columns: text and category
python examples/classify_text.py train.csv test.csv --text-column review --label-column stars
python examples/classify_text.py train.csv test.csv --model FacebookAI/roberta-base --learning-rate 3e-5

Both `from_pretrained` and `transformers` can load the saved model, which goes to output/classifier.
"""

import argparse
import csv
import itertools
import sys
import unicodedata
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl

MAX_FILE = 1_000_000_000  # bytes

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("train", type=Path, help="a table with a header, separated by commas, semicolons or tabs")
parser.add_argument("test", type=Path, help="another such table, to score on")
parser.add_argument("--text-column", default="text")
parser.add_argument("--label-column", default="category")
parser.add_argument("--encoding", default="utf-8-sig")
parser.add_argument(
    "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name or a folder"
)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument(
    "--learning-rate", type=float, default=2e-4, help="the peak; use about 3e-5 for BERT-base"
)
parser.add_argument(
    "--layer-decay", type=float, default=1.0, help="such as 0.9: lower blocks learn more slowly"
)
parser.add_argument("--truncate", action="store_true", help="cut texts that are too long for the model")
parser.add_argument("--output", type=Path, default=Path("output/classifier"), help="the folder to save to")
args = parser.parse_args()
sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some of the texts' characters
csv.field_size_limit(MAX_FILE)  # a cell may hold a whole document
if args.output.is_file():
    parser.error(f"--output must be a folder, but {args.output} is a file")


def read_table(path: Path) -> tuple[list[str], list[str]]:
    """The texts and their labels. The header is the first row that names both columns."""
    try:
        if path.stat().st_size > MAX_FILE:
            sys.exit(f"{path} has over {MAX_FILE:,} bytes, the limit. Pass a part of it.")
        with path.open(encoding=args.encoding) as file:
            lines = file.readlines()
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}. Check the path and --encoding.")
    wanted = [args.text_column.casefold(), args.label_column.casefold()]
    for top, separator in itertools.product(range(len(lines)), ",;\t|"):
        header = [name.strip().casefold() for name in next(csv.reader([lines[top]], delimiter=separator))]
        if set(wanted) <= set(header):
            break
    else:
        sys.exit(f"{path} has no header with the columns {wanted}. Set --text-column and --label-column.")
    reader = csv.reader(lines[top + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(top + 1 + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        sys.exit(
            f"{path}, line {top + 1 + reader.line_num}: {error}. Quote whole cells, and double inner quotes."
        )
    texts, labels = [], []
    for line, row in rows:
        if not any(row):
            continue
        text, label = ("".join(row[header.index(name) :][:1]) for name in wanted)
        if not text or not label or any(row[len(header) :]):
            sys.exit(f"{path}, line {line}: expected a text and a label under {header}, but found {row}.")
        if [text.casefold(), label.casefold()] != wanted:  # joined files repeat the header
            texts.append(text)
            labels.append(unicodedata.normalize("NFC", label))
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label:
            warnings.warn(
                f"{path}: {first!r} and {label!r} are two labels. Spell them alike to join them.",
                stacklevel=2,
            )
    return texts, labels


# Data
(train_texts, train_labels), (test_texts, test_labels) = read_table(args.train), read_table(args.test)
names = sorted(set(train_labels))
if len(names) < 2 or not test_labels:
    sys.exit(f"{args.train} needs two labels or more, and {args.test} needs at least one row.")
if unknown := set(test_labels) - set(names):
    sys.exit(f"{args.test} has labels that {args.train} lacks: {sorted(unknown)}. Correct or remove them.")

# Model
keras.utils.set_random_seed(0)
tokenizer = ksl.data.Tokenizer.from_pretrained(args.model)
model = ksl.models.BertClassifier.from_pretrained(args.model, labels=names, task="single_label")

# Training
options = {"truncate": args.truncate, "batch_size": args.batch_size}
lengths = 6 if model.jit_compile else 20  # more padded lengths mean less padding, but XLA compiles each
data = model.make_dataset(train_texts, train_labels, tokenizer, lengths=lengths, **options)
model.make_dataset(
    test_texts, test_labels, tokenizer, **options
)  # reports a long text before training starts
optimizer = ksl.optimizers.bert_optimizer(
    args.learning_rate,
    total_steps=args.epochs * len(data),
    bias_correction=True,
    layer_decay=args.layer_decay,
)
model.compile(optimizer)
model.fit(data, epochs=args.epochs, verbose=1 if sys.stdout.isatty() else 2)
model.save_pretrained(args.output, tokenizer=tokenizer)
print(f"Saved to {args.output}")

# Results
predictions = model.classify(test_texts, tokenizer, **options)
for index in range(0, len(test_texts), -(-len(test_texts) // 5)):
    label = predictions[index]
    print(f"{test_texts[index]!r}\n    {label.name} ({label.probability:.0%}), expected {test_labels[index]}")
accuracy = np.mean([label.name == truth for label, truth in zip(predictions, test_labels, strict=True)])
print(f"Test accuracy: {accuracy:.2%} of {len(test_texts):,} texts")
