"""Finds the people, places and organizations in texts of any length, with a published tagger.

python examples/find_entities.py                                   # in a sample sentence
python examples/find_entities.py news.txt --output entities.jsonl
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import keras

import keras_seqlab as ksl

SAMPLE = "Ada Lovelace met Charles Babbage in London, and the Royal Society heard of it."

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="*", type=Path, help="text files")
parser.add_argument("--encoding", default="utf-8-sig")
parser.add_argument(
    "--model",
    default="dslim/bert-base-NER",
    help="a Hub name, a checkpoint's folder, or one saved by tag_entities.py",
)
parser.add_argument("--max-length", type=int, help="the most tokens in a window")
parser.add_argument("--output", type=Path, help="also write each entity here, as a line of JSON")
args = parser.parse_args()
sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some of the texts' characters

texts = {} if args.files else {"sample": SAMPLE}
for path in args.files:
    try:
        texts[str(path)] = path.read_text(encoding=args.encoding)  # offsets count a line end as one character
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}. Check the path and --encoding.")

tokenizer = ksl.data.Tokenizer.from_pretrained(args.model)
if (saved := Path(args.model, "tagger.keras")).is_file():
    model = keras.saving.load_model(saved, compile=False)
else:
    model = ksl.models.BertTagger.from_pretrained(args.model)

found = model.find_entities(texts.values(), tokenizer, max_length=args.max_length)

records = []
for name, entities in zip(texts, found, strict=True):
    print(f"{name}: {len(entities)} found")
    for entity in entities:
        print(
            f"{entity.start:8}-{entity.stop:<8} {entity.label:6} {entity.probability:4.0%}  {entity.text!r}"
        )
        records.append(json.dumps({"file": name, **dataclasses.asdict(entity)}, ensure_ascii=False) + "\n")
if args.output:
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text("".join(records), encoding="utf-8")
