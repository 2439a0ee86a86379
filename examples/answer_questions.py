"""Answers questions with spans of a passage, after fine-tuning on a file in SQuAD's format if you give one.

python examples/answer_questions.py --train train.json --test dev.json
python examples/answer_questions.py --model distilbert/distilbert-base-cased-distilled-squad --test dev.json
python examples/answer_questions.py --model output/answers --passage report.txt --ask "Who signed it?"

--test prints the percentage of answers that are right to the character, and then SQuAD's exact match and F1,
which ignore case, punctuation and articles.
"""

import argparse
import json
import re
import string
import sys
from collections import Counter
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--train", type=Path, help="questions to fine-tune on")
parser.add_argument("--test", type=Path, help="questions to score on")
parser.add_argument("--passage", type=Path, help="a text file of any length, for --ask")
parser.add_argument("--ask", nargs="+", metavar="QUESTION", help="questions about --passage")
parser.add_argument("--encoding", default="utf-8-sig")
parser.add_argument(
    "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name or a folder"
)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument(
    "--learning-rate", type=float, default=2e-4, help="the peak; use about 3e-5 for BERT-base"
)
parser.add_argument("--max-length", type=int, help="the most tokens in a window")
parser.add_argument("--allow-no-answer", action="store_true", help="for data like SQuAD 2.0")
parser.add_argument("--output", type=Path, default=Path("output/answers"), help="the folder to save to")
args = parser.parse_args()
sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some of the texts' characters
if bool(args.passage) != bool(args.ask) or not (args.train or args.test or args.ask):
    parser.error("give --train, --test, or --passage together with --ask")
if args.train and args.output.is_file():
    parser.error(f"--output must be a folder, but {args.output} is a file")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding=args.encoding)
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}. Check the path and --encoding.")


def read_squad(path: Path) -> tuple[list[str], list[str], list[list[tuple[int, int]]]]:
    """The questions, their passages, and the character spans of their accepted answers."""
    questions, passages, answers = [], [], []
    try:
        paragraphs = [
            part for article in json.loads(read_text(path))["data"] for part in article["paragraphs"]
        ]
        for passage, entry in ((part["context"], entry) for part in paragraphs for entry in part["qas"]):
            given = [(int(answer["answer_start"]), answer["text"]) for answer in entry["answers"]]
            for start, text in given:
                if not passage.startswith(text, start):
                    sys.exit(
                        f"{path}: the answer {text!r} is not at character {start}. Correct answer_start."
                    )
            questions.append(entry["question"])
            passages.append(passage)
            answers.append([(start, start + len(text)) for start, text in given])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        sys.exit(f"{path} is not in SQuAD's format (data, paragraphs, context, qas, answers): {error!r}")
    if not questions:
        sys.exit(f"{path} holds no questions.")
    return questions, passages, answers


def words_of(answer: str) -> list[str]:
    """As SQuAD's scorer compares answers: without case, ASCII punctuation or English articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def match_and_f1(answer: str, accepted: list[str]) -> np.ndarray:
    """SQuAD's exact match and F1 over words, each against the accepted answer that suits it best."""
    ours, scores = words_of(answer), []
    for theirs in map(words_of, accepted):
        shared = (Counter(ours) & Counter(theirs)).total()
        scores.append((ours == theirs, 2 * shared / len(ours + theirs) if ours or theirs else 1.0))
    return np.max(scores, axis=0)


# Data
train, test = (path and read_squad(path) for path in (args.train, args.test))
document = args.passage and read_text(args.passage)

# Model
keras.utils.set_random_seed(0)
tokenizer = ksl.data.Tokenizer.from_pretrained(args.model)
model = ksl.models.BertSpanExtractor.from_pretrained(args.model)
options = {"max_length": args.max_length, "batch_size": args.batch_size}

# Training
if train:
    questions, passages, answers = train
    spans = [accepted[0] if accepted else None for accepted in answers]
    data = model.make_dataset(questions, passages, spans, tokenizer, **options)
    steps = args.epochs * len(data)
    model.compile(ksl.optimizers.bert_optimizer(args.learning_rate, total_steps=steps, bias_correction=True))
    model.fit(data, epochs=args.epochs, verbose=1 if sys.stdout.isatty() else 2)
    model.save_pretrained(args.output, tokenizer=tokenizer)
    print(f"Saved to {args.output}")
elif "qa_outputs.weight" in model.loading_report.fresh:
    sys.exit(f"{args.model} was not trained to answer questions. Pass --train, or another --model.")

# Results
options["allow_no_answer"] = args.allow_no_answer
if test:
    questions, passages, answers = test
    found = model.answer(questions, passages, tokenizer, **options)
    compared = [
        (answer.text, [passage[start:stop] for start, stop in accepted] or [""])
        for answer, passage, accepted in zip(found, passages, answers, strict=True)
    ]
    right = [text in accepted for text, accepted in compared]
    print(f"Exact answers: {np.mean(right):.1%} of {len(right):,} questions")
    match, f1 = 100 * np.mean([match_and_f1(*pair) for pair in compared], axis=0)
    print(f"By SQuAD's rules: exact match {match:.1f}, F1 {f1:.1f}")
if args.ask:
    for question, answer in zip(
        args.ask, model.answer(args.ask, document, tokenizer, **options), strict=True
    ):
        print(f"{question}\n    {answer.text!r} at {answer.start}-{answer.stop} ({answer.probability:.0%})")
