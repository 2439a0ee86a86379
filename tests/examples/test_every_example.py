"""Each example from its first line to its last, at a size too small to learn anything."""

import json
import re

import pytest

from keras_seqlab.models import BertClassifier
from tests.examples import files
from tests.helpers import EXAMPLES, SLOW_WHERE_COMPILED

TINY = "--epochs 1 --model bert"
# The arguments, and something that it prints near its end.
RUNS = {
    "answer_questions": (
        f"{TINY} --train squad.json --test squad.json --passage passage.txt --ask Who?",
        r"Exact answers: \d.*' at \d+-\d+",
    ),
    "blstm_context": ("--length 3 --rows 8 --epochs 1", r"after training: first -?\d.*The picture"),
    "classify_text": (f"pets.csv pets.csv {TINY}", r"Test accuracy: [\d.]+% of 2 texts"),
    "compare_cells": ("tunes.json --weights 6000 --epochs 1 --cells gru", r"\| gru \|"),
    "compare_optimizers": (
        "--seconds 0.01 --seeds 1 --sequences 32 --steps 3 --units 2 --methods Quickprop",
        r"\| Quickprop \|",
    ),
    "dictate_digits": (". --copies 1 --epochs 1 --transcribe low_jo_0.wav", r"error rate: \d.*low_jo_0"),
    "find_entities": ("passage.txt --model tagger", r"passage.txt: \d+ found"),
    "forecast": ("series.csv --epochs 1 --window 4 --horizon 2", r"at most \d"),
    "online_rtrl": ("--delay 1 --steps 24 --units 2", r"\d%"),
    "pretrain_bert": ("--corpus corpus.txt --steps 2 --tokens-per-batch 64", "answer: .*guesses: "),
    "pronounce": ("pairs.tsv --width 8 --layers 1 1 --epochs 1 --batch-size 512", r"4 beams +[\d.]+%"),
    "pronounce_recurrent": ("pairs.tsv --width 8 --batch-size 512", r"4 beams +[\d.]+%"),
    "protein_structure": ("chains.txt chains.txt --epochs 1", r"\(Q3\): \d"),
    "read_lines": ("lines --epochs 1 --read lines/ab.png", r"error rate: \d.*ab.png: "),
    "search_documents": (
        "passage.txt pets.csv --field Text --model bert --reranker reranker --query Who?",
        r"3 documents in 3 passages.*document \d: ",
    ),
    "tag_entities": ("tagged.txt tagged.txt tagged.txt --epochs 1", r"all +[\d.]+%"),
    "tag_words": ("tagged.txt tagged.txt tagged.txt --epochs 1", r"Test accuracy: \d"),
    "translate": (
        "--train passage.txt passage.txt --dev passage.txt passage.txt "
        "--width 8 --layers 1 --epochs 1 --beams 1",
        r"dev chrF: \d",
    ),
}


@pytest.fixture
def own_files(tmp_path):
    texts = {
        "chains.txt": files.CHAINS * 8,
        "corpus.txt": files.CORPUS * 40,
        "pairs.tsv": files.PAIRS,
        "passage.txt": files.PASSAGE,
        "pets.csv": files.PETS,
        "series.csv": "value\n" + "1\n3\n2\n" * 12,
        "squad.json": files.SQUAD,
        "tagged.txt": files.TAGGED,
        "tunes.json": json.dumps({split: [files.TUNE] for split in ("train", "valid", "test")}),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    for take in range(12):
        files.record(tmp_path / f"low_jo_{take}.wav", 400)
    for text in "ab", "b", "abba":
        files.draw(tmp_path / "lines" / f"{text}.png", text)


@pytest.mark.parametrize("name", EXAMPLES)
def test_help(run, capsys, name):
    with pytest.raises(SystemExit, match=r"^0$"):
        run(name, "--help")
    assert f"python examples/{name}.py" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*(randomly initialized|go unused)")
@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW_WHERE_COMPILED) for name in EXAMPLES])
def test_a_tiny_run(run, own_files, name):
    arguments, ending = RUNS[name]
    if "--model" in arguments:
        files.write_checkpoint("bert")
        files.write_checkpoint("tagger", labels=["O", "B-x", "I-x"])
        files.write_checkpoint("reranker", labels=["relevant"], head=BertClassifier)
    assert re.search(ending, run(name, *arguments.split()), re.DOTALL)
