import pytest

from keras_seqlab._files import staged


def save(folder, names):
    with staged(folder) as stage:
        for name in names:
            (stage / name).write_text("new")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != "locked"}


def test_a_save_replaces_all_of_its_files_or_none(tmp_path):
    for name in ("config", "notes"):
        (tmp_path / name).write_text("old")
    (tmp_path / "locked").mkdir()  # no file can take its place
    with pytest.raises(OSError, match="locked"):
        save(tmp_path, ["added", "config", "locked"])
    assert contents(tmp_path) == {"config": "old", "notes": "old"}
    save(tmp_path, ["added", "config", "weights"])
    assert contents(tmp_path) == {"added": "new", "config": "new", "notes": "old", "weights": "new"}
