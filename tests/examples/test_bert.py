"""The fine-tuning examples, until a tiny random BERT knows a few texts by heart."""

import json

import pytest
import transformers

from tests.examples import files

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(randomly initialized|go unused)")]
BY_HEART = ("--model", "tiny", "--epochs", 60, "--learning-rate", 0.01)


def test_find_entities_with_a_published_checkpoint(run, tmp_path):
    text = "The weather was mild that day. " * 9 + "Ada Lovelace left London."  # past the first window
    (tmp_path / "news.txt").write_text("\ufeff" + text, encoding="utf-8")
    run("find_entities", "news.txt", "--max-length", 32, "--output", "found.jsonl")
    found = [json.loads(line) for line in (tmp_path / "found.jsonl").read_text().splitlines()]
    spans = [(text[entity["start"] : entity["stop"]], entity["label"]) for entity in found]
    assert spans == [("Ada Lovelace", "PER"), ("London", "LOC")]


def test_classify_text(run, tmp_path):
    files.write_checkpoint("tiny")
    (tmp_path / "pets.csv").write_text(files.PETS, encoding="utf-8", newline="")
    assert "Test accuracy: 100.00% of 2 texts" in run("classify_text", "pets.csv", "pets.csv", *BY_HEART)
    classify = transformers.pipeline("text-classification", str(tmp_path / "output" / "classifier"))
    assert [found["label"] for found in classify(["the dogs", "the cats"])] == ["dog", "cat"]


def test_answer_questions(run, tmp_path):
    files.write_checkpoint("tiny")
    (tmp_path / "squad.json").write_text(files.SQUAD)
    (tmp_path / "passage.txt").write_text(files.PASSAGE)
    given = ("--train", "squad.json", "--test", "squad.json", "--passage", "passage.txt", "--ask", "Who?")
    printed = run("answer_questions", *given, *BY_HEART)
    assert "Exact answers: 100.0% of 1" in printed
    assert "'New York' at 14-22" in printed
