"""The pronunciation examples on small files of a user's own."""

import argparse
import runpy

import pytest

from tests.examples.files import PAIRS
from tests.helpers import ROOT

word_pairs = runpy.run_path(str(ROOT / "examples" / "word_pairs.py"))


def read(path, text, *options, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    parser = argparse.ArgumentParser()
    word_pairs["add_options"](parser)
    return word_pairs["read"](parser.parse_args([str(path), *options]))


def test_pairs_are_split_by_source_however_they_were_saved(tmp_path):
    path = tmp_path / "pairs.tsv"
    train, test = wanted = read(path, PAIRS)
    assert (train | test)[tuple("kés")] == [("K", "EY", "S")]
    assert not set(train) & set(test)
    assert (
        read(path, PAIRS.replace("\n", " \t\r\n\r\n").replace("é", "e\u0301") * 2, encoding="utf-8-sig")
        == wanted
    )
    assert (
        read(path, "word\tsounds\n" + PAIRS, "--header", "--encoding", "utf-16", encoding="utf-16") == wanted
    )
    quoted = "".join('7\t"{1}"\t"{0}"\n'.format(*line.split("\t")) for line in PAIRS.splitlines())
    assert read(path, quoted, "--columns", "3", "2") == wanted
    train, test = read(path, PAIRS + '"Go," I said\t"a ""b"""\n', "--units", "spaced", "letters")
    assert (train | test)['"Go,"', "I", "said"] == [tuple('a "b"')]


def test_cmudict_loses_its_stress_and_comments_and_any_variant_counts(tmp_path):
    train, _ = read(tmp_path / "cmu.dict", PAIRS + "read R EH1 D # past\nread(2) R IY1 D\nread(3) R IY0 D\n")
    entry = {tuple("read"): train[tuple("read")]}
    assert [*entry.values()] == [[("R", "EH", "D"), ("R", "IY", "D")]]
    assert word_pairs["error_rates"](entry, [("R", "IY", "D")]) == (0, 0)
    assert word_pairs["error_rates"](entry, [("R", "IY")]) == (1, 1 / 3)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("at\tAE T\nsat,S AE T\n", "utf-8", "Line 2.*'sat,S AE T'"),
        ("at\tAE T\t7\n", "utf-8", "Line 1"),
        ("at\tAE T\n", "utf-8", "too few pairs"),
        (PAIRS, "cp1252", "--encoding"),
    ],
    ids=["comma", "three-columns", "short", "cp1252"],
)
def test_a_bad_file_is_named(tmp_path, text, encoding, message):
    with pytest.raises(SystemExit, match=message):
        read(tmp_path / "pairs.tsv", text, encoding=encoding)


@pytest.fixture
def word_errors(run, tmp_path):
    """Runs an example, and returns each decoder's word error rate in percent."""

    def of_example(name, *arguments):
        table = run(name, "pairs.tsv", "--width", 32, *arguments).split("Words a second\n")[1]
        return {line[:20].strip(): float(line[20:].split("%")[0]) for line in table.splitlines()}

    (tmp_path / "pairs.tsv").write_text(PAIRS, encoding="utf-8")
    return of_example


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "decoder"), [("autoregressive", "4 beams"), ("learned-length", "4 passes")]
)
def test_pronounce(word_errors, model, decoder):
    options = ("--model", model, "--layers", 1, 1, "--epochs", 16, "--batch-size", 16)
    errors = word_errors("pronounce", *options, "--save", "model.keras")
    assert errors[decoder] < 20
    assert word_errors("pronounce", "--load", "model.keras") == errors


@pytest.mark.slow
def test_a_student_learns_from_its_teachers_outputs(word_errors):
    options = ("--layers", 1, 1, "--batch-size", 16)
    word_errors("pronounce", *options, "--epochs", 16, "--save", "good.keras")
    word_errors("pronounce", "--epochs", 1, "--save", "bad.keras")
    student = ("pronounce", *options, "--epochs", 16, "--model", "ctc", "--teacher")
    assert word_errors(*student, "good.keras")["1 pass"] < 20
    assert word_errors(*student, "bad.keras")["1 pass"] > 80


@pytest.mark.slow
def test_pronounce_recurrent(word_errors):
    assert max(word_errors("pronounce_recurrent", "--epochs", 8, "--batch-size", 16).values()) < 20
