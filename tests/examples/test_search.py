"""The search example, with its published models."""

import io

import pytest

pytestmark = pytest.mark.slow


def test_it_finds_an_answer_at_the_end_of_a_long_document(run, tmp_path, monkeypatch):
    (tmp_path / "notes").mkdir()
    long = "The garden needs water in summer. " * 60 + "Rent must be paid by the third of each month."
    (tmp_path / "notes" / "flat.txt").write_bytes(f"\ufeffThe key is under the mat.\r\n\r\n{long}".encode())
    (tmp_path / "notes" / "pets.jsonl").write_text('{"text": "Feed the cat twice a day."}\n')
    monkeypatch.setattr("sys.stdin", io.StringIO("When is the rent due?\n\nHow often does the pet eat?\n"))
    _, rent, pet = run("search_documents", "notes", "--top-k", 1).strip().split("\n\n")
    assert "document 2: " in rent
    assert rent.endswith("by the third of each month.")
    assert pet.endswith("document 3: Feed the cat twice a day.")
