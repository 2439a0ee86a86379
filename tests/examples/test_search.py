"""The search example."""

import io

import pytest

from keras_seqlab.models import BertClassifier
from tests.examples import files
from tests.helpers import quick_on_torch_only


@quick_on_torch_only
def test_a_hit_names_its_file_and_keeps_its_text(run, tmp_path):
    files.write_checkpoint("bert", positions=64)
    files.write_checkpoint("reranker", labels=["relevant"], head=BertClassifier)
    (tmp_path / "notes").mkdir()
    for name, text in {"rain.txt": "下雨了。我们回家。", "empty.txt": "", ".hidden": "A cat."}.items():
        (tmp_path / "notes" / name).write_text(text, encoding="utf-8")
    printed = run("search_documents", "notes", "--model", "bert", "--reranker", "reranker", "--query", "雨")
    assert printed.startswith("1 documents")
    assert printed.endswith("rain.txt, document 1: 下雨了。我们回家。\n")


@pytest.mark.slow
def test_it_finds_an_answer_at_the_end_of_a_long_document(run, tmp_path, monkeypatch):
    (tmp_path / "notes").mkdir()
    long = "The garden needs water in summer. " * 60 + "Rent must be paid by the third of each month."
    (tmp_path / "notes" / "flat.txt").write_bytes(f"\ufeffThe key is under the mat.\r\n\r\n{long}".encode())
    (tmp_path / "notes" / "pets.jsonl").write_text('{"text": "Feed the cat twice a day."}\n')
    monkeypatch.setattr("sys.stdin", io.StringIO("When is the rent due?\n\nHow often does the pet eat?\n"))
    _, rent, pet = run("search_documents", "notes", "--top-k", 1).strip().split("\n\n")
    assert "flat.txt, document 2: " in rent
    assert rent.endswith("by the third of each month.")
    assert pet.endswith("pets.jsonl, document 1: Feed the cat twice a day.")
