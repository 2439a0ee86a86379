"""From tagged words to the entities of raw text, through both examples."""

import pytest

from tests.examples import files
from tests.helpers import quick_on_torch_only

pytestmark = pytest.mark.filterwarnings("ignore:.*(randomly initialized|go unused)")
SPLITS = ["tagged.txt"] * 3


@pytest.fixture(autouse=True)
def _own_files(tmp_path):
    (tmp_path / "tagged.txt").write_text("New B-x\nYork I-x\nsat O\n\nthe O\ncats O\n")
    (tmp_path / "news.txt").write_text("New York sat")
    files.write_checkpoint(tmp_path / "bert")


@quick_on_torch_only
@pytest.mark.parametrize("options", ["--blstm 16", pytest.param("--no-crf", marks=pytest.mark.slow)])
def test_a_saved_tagger_finds_what_it_learned(run, options):
    options += " --bert bert --epochs 20 --learning-rate 0.03 --layer-decay 0.9 --save tagger"
    printed = run("tag_entities", *SPLITS, *options.split())
    assert printed.splitlines()[-1].split() == ["all", "100.00%", "100.00%", "100.00%", "1"]
    assert "'New York'" in run("find_entities", "news.txt", "--model", "tagger")


@pytest.mark.slow
def test_from_scratch_without_a_crf(run):
    printed = run("tag_entities", *SPLITS, "--no-crf", "--batch-size", 1, "--learning-rate", 0.02)
    assert printed.splitlines()[-1].split() == ["all", "100.00%", "100.00%", "100.00%", "1"]


def test_options_for_bert_need_one(run, capsys):
    with pytest.raises(SystemExit):
        run("tag_entities", *SPLITS, "--blstm", 8)
    assert "need --bert" in capsys.readouterr().err
