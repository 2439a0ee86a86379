"""The translation example and its reader, on small files of a user's own."""

import argparse
import gzip
import itertools
import re
import runpy

import keras
import numpy as np
import pytest
import sacrebleu

import keras_seqlab as ksl
from tests.helpers import ROOT

sentence_pairs = runpy.run_path(str(ROOT / "examples" / "sentence_pairs.py"))

PAIRS = [("Two men, one hat.", "Zwei Männer; ein Hut."), ('"Go," she said.', '"Los"')]
NUMBERS = {"one": "eins", "two": "zwei", "five": "fünf"}
COUNTING = [
    (" ".join(words), " ".join(map(NUMBERS.get, words))) for words in itertools.product(NUMBERS, repeat=4)
]
SMALL = ("--train", "pairs.tsv", "--width", 32, "--layers", 1, "--batch-size", 8, "--dropout", 0)


@pytest.fixture
def read(tmp_path):
    def read_files(texts, *options, encoding="utf-8"):
        for name, text in texts.items():
            content = text.encode(encoding)
            (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        parser = argparse.ArgumentParser()
        sentence_pairs["add_options"](parser)
        return sentence_pairs["read"]([tmp_path / name for name in texts], parser.parse_args(options))

    return read_files


def test_aligned_files_break_only_at_line_ends(read):
    english = '\ufeffTwo men,\u2028one\x0chat.\r\n\r\n"Go," she said.\r\n\r\n\r\n'
    german = 'Zwei Ma\u0308nner; \tein Hut.\n\n"Los"'
    assert read({"a.en": english, "a.de.gz": german}) == PAIRS
    assert read({"a.en": "a\nb\nc\n", "a.de": "x\n\nz\n"}) == [("a", "x"), ("b", ""), ("c", "z")]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.tsv", 'Two men, one hat.\tZwei Männer; ein Hut.\t\n\n"Go," she said.\t"Los"\n', ""),
        ("a.txt.gz", '"Two men, one hat."\tZwei Männer; ein Hut.\n"""Go,"" she said."\t"""Los"""', ""),
        ("a.tsv", '1\tZwei Männer; ein Hut.\tTwo men, one hat.\n2\t"Los"\t"Go," she said.', "--columns 3 2"),
        (
            "a.csv",
            'en,de\n"Two men,\none hat.",Zwei Männer; ein Hut.\n"""Go,"" she said.","""Los"""',
            "--header",
        ),
        (
            "a.csv",
            'Title;\nen;de\nTwo men, one hat.;"Zwei Männer; ein Hut."\n;\n"""Go,"" she said.";"""Los"""',
            "--header",
        ),
    ],
    ids=["quotes are text", "quoted", "columns", "commas", "semicolons"],
)
def test_a_table(read, name, text, options):
    assert read({name: text}, *options.split()) == PAIRS


@pytest.mark.parametrize(
    ("texts", "encoding", "message"),
    [
        ({"a.en": "a\nb\nc\n", "a.de": "x\ny\n"}, "utf-8", "a.en has 3 lines and .*a.de has 2"),
        ({"a.tsv": "a\tx\nb\ty\tz\n"}, "utf-8", "line 2.*--columns"),
        ({"a.en": "a sentence\n"}, "utf-8", "line 1 is not a source and a target"),
        ({"a.csv": 'a,x\n"b" c,y\n'}, "utf-8", "line 2.*Quote whole cells"),
        ({"a.tsv": "a\tä\n"}, "cp1252", "--encoding"),
        ({"a.tsv": "a\tb\n"}, "utf-16-le", "--encoding"),
        ({"a.tsv": "\n"}, "utf-8", "no sentences"),
    ],
)
def test_a_bad_file_is_named(read, texts, encoding, message):
    with pytest.raises(SystemExit, match=message):
        read(texts, encoding=encoding)


@pytest.fixture
def counting(tmp_path):
    for name, pairs in ("pairs.tsv", [*COUNTING, ("one", "@@")]), ("dev.tsv", COUNTING[::9]):
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in pairs), encoding="utf-8")
    (tmp_path / "new.en").write_text("two five one one\n\nfive five two one\n", encoding="utf-8")


def test_it_overwrites_no_file_and_needs_a_model(run, counting, capsys):
    with pytest.raises(SystemExit):
        run("translate", *SMALL, "--translate", "new.en", "dev.tsv")
    assert "writes a new file" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run("translate", "--dev", "dev.tsv")
    assert "no finished model" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "recurrent", "recurrent-no-attention"])
def test_it_learns_and_the_saved_model_translates_a_file(run, counting, tmp_path, model):
    options = ("--model", model, "--epochs", 40, "--learning-rate", 0.02)
    printed = run("translate", *SMALL, *options, "--dev", "dev.tsv")
    assert "train: 1 pairs are too long or have words on one side only" in printed
    found = (tmp_path / "output/translator/dev.translated.txt").read_text("utf-8").splitlines()
    wanted = sacrebleu.corpus_bleu(found, [[target for _, target in COUNTING[::9]]], lowercase=True).score
    assert wanted > 80
    assert re.search(rf"dev BLEU, lower-cased: {wanted:.1f} \(nrefs:1\|case:lc\|", printed)
    run("translate", "--translate", "new.en", "new.de")
    assert (tmp_path / "new.de").read_text("utf-8") == "zwei fünf eins eins\n\nfünf fünf zwei eins\n"


@pytest.mark.slow
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(run, tmp_path, monkeypatch):
    # All batches have one shape, since with several TensorFlow resumes only up to rounding.
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in COUNTING[:80]), "utf-8")
    end_epoch = ksl.callbacks.Resume.on_epoch_end

    def kill(self, epoch, logs=None):
        if epoch == 10:  # after 110 steps, and so after a checkpoint
            raise KeyboardInterrupt
        end_epoch(self, epoch, logs)

    run("translate", *SMALL, "--epochs", 12, "--output", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(ksl.callbacks.Resume, "on_epoch_end", kill)
        with pytest.raises(KeyboardInterrupt):
            run("translate", *SMALL, "--epochs", 12, "--output", "killed")
    assert "Resuming from" in run("translate", *SMALL, "--epochs", 12, "--output", "killed")
    whole, killed = (keras.saving.load_model(f"{name}/model.keras") for name in ("whole", "killed"))
    np.testing.assert_equal(killed.get_weights(), whole.get_weights())
