"""The labelling examples on small files of a user's own."""

import importlib
import itertools
import re

import numpy as np
import pytest
from scipy.io import wavfile

import keras_seqlab as ksl
from tests.docs import code_blocks, run_blocks
from tests.examples.files import CHAINS, TAGGED, record
from tests.helpers import ROOT, assert_close


@pytest.fixture(autouse=True)
def _tagged_files(tmp_path):
    (tmp_path / "train.txt").write_text(TAGGED * 160)
    (tmp_path / "test.txt").write_text(TAGGED)
    (tmp_path / "typo.txt").write_text(TAGGED.replace("I-place", "I-plaec"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--no-characters", "--no-crf"], []], ids=["words", "full"])
def test_tag_words(run, options):
    printed = run(
        "tag_words", "train.txt", "test.txt", "test.txt", "--epochs", 3, "--output", "out.txt", *options
    )
    assert "Test accuracy: 100.00%" in printed
    assert ksl.data.read_conll("out.txt").tags == ksl.data.read_conll("out.txt", tag_column=1).tags


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [r"\1-\2", r"\2_\1"], ids=["role first", "role last"])
def test_tag_entities(run, tmp_path, spelling):
    for path in tmp_path / "train.txt", tmp_path / "test.txt":
        path.write_text(re.sub(r"\b([BI])-(\w+)", spelling, path.read_text()))
    printed = run("tag_entities", "train.txt", "test.txt", "test.txt", "--epochs", 4, "--output", "out.txt")
    assert printed.splitlines()[-1].split() == ["all", "100.00%", "100.00%", "100.00%", "2"]
    assert ksl.data.read_conll("out.txt").tags == [["B-person", "I-person", "O"], ["O", "B-place", "O"]]


@pytest.mark.slow
def test_the_manual_learns_to_read_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_blocks(*code_blocks("reading-images.md"))
    assert names["error_rate"] < 0.02
    assert names["line"] == names["texts"][-1]


@pytest.mark.slow
def test_protein_structure(run, tmp_path):
    (tmp_path / "chains.txt").write_text(CHAINS * 8)
    assert "(Q3): 100.00%" in run("protein_structure", "chains.txt", "chains.txt", "--epochs", 15)


@pytest.mark.slow
def test_dictate_digits(run, tmp_path):
    for take in range(20):
        record(tmp_path / f"low_jo_{take}.wav", 400 + take)
        record(tmp_path / f"high_jo_{take}.WAV", 2000 + take)
    (tmp_path / "own").mkdir()
    record(tmp_path / "own" / "stereo.wav", 2000, rate=44100, channels=2)
    printed = run("dictate_digits", tmp_path, "--copies", 40, "--epochs", 8, "--transcribe", "own/stereo.wav")
    assert float(printed.split("Test label error rate: ")[1].split("%")[0]) < 20
    assert printed.splitlines()[-1].startswith("own/stereo.wav:")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--letters"]], ids=["words", "letters"])
def test_live_dictation_from_a_list(run, tmp_path, options):
    def say(name, words, rate):
        tones = [
            np.sin(2 * np.pi * {"a": 500, "o": 2000}[word] * np.arange(rate // 5) / rate) for word in words
        ]
        sound = np.concatenate([np.pad(tone, rate // 10) for tone in tones])
        wavfile.write(tmp_path / name, rate, np.stack([sound, sound / 2], axis=1).astype("float32"))
        return f"{name};{' '.join(words).capitalize()}.\n"

    # With only a few different strings, the model would learn them by heart.
    strings = [words for size in range(1, 5) for words in itertools.product("ao", repeat=size)]
    strings.remove(tuple("aooa"))
    lines = [say(f"{n}.wav", words, 16000) for n, words in enumerate(strings)]
    (tmp_path / "list.csv").write_text("".join(lines))
    say("new.wav", "aooa", 44100)
    printed = run("dictate_digits", "list.csv", "--live", "--epochs", 10, "--transcribe", "new.wav", *options)
    *so_far, last = printed.split("without an error")[1].splitlines()[1:]
    assert last == "new.wav: a o o a"
    times = [float(line.split(" s ")[0]) for line in so_far]  # the texts are guesses, which may be revised
    assert len(times) >= 3
    assert times[0] < 1 < times[-1]


@pytest.fixture
def read_list(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    for name in "a.wav", "b.wav":
        record(tmp_path / name, 400)

    def read(text):
        (tmp_path / "list.txt").write_bytes(text.encode())
        found = importlib.import_module("recordings").read_list(tmp_path / "list.txt", "utf-8")
        return [(recording.path.name, " ".join(recording.words)) for recording in found]

    return read


@pytest.mark.parametrize(
    "text",
    [
        'a.wav,"Yes, café."\nb.wav,007\n',
        "\ufeffMy list\r\n\r\nText;File\r\nyes café;a.wav\r\n;\r\n007;.\\b.wav\r\n",
        'client_id\tpath\tsentence\tage\nx\ta.wav\t"Yes, cafe\u0301\t30\ny\tb.wav\t007\t\n',
        "a|Yes, café!\nb|007",
        "a.wav  yes, café\nb.wav 007\n",
    ],
)
def test_lists_of_recordings_as_people_save_them(read_list, text):
    assert read_list(text) == [("a.wav", "yes café"), ("b.wav", "007")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("c.wav,one\na.wav,two\n", "line 1: there is no file 'c.wav'"),
        ("c|one\na|two\n", "line 1: there is no file 'c'"),
        ("a.wav,one\nb.wav,\n", "line 2 has no transcript"),
        ("a.wav,one\nb.wav,two, three\n", "line 2 has too many cells"),
        ("a.wav,jo,one\n", "which of .* is the transcript"),
        ("a.wav\nb.wav\n", "names no WAV file beside a transcript"),
    ],
)
def test_bad_lists_of_recordings_are_named(read_list, text, message):
    with pytest.raises(ValueError, match=message):
        read_list(text)


def test_live_features_do_not_depend_on_the_chunks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    live = importlib.import_module("speech_features").LiveFeatures
    sound = np.random.default_rng(0).normal(size=9000) * np.hanning(9000)
    chunks = list(map(live(22050), np.split(sound, [0, 100, 700, 701, 5000])))
    assert_close(np.concatenate(chunks), live(22050)(sound))


@pytest.mark.parametrize("name", ["tag_words", "tag_entities", "protein_structure"])
def test_an_unknown_tag_is_named_before_training(run, name):
    files = (
        ["train.txt", "typo.txt"] if name == "protein_structure" else ["train.txt", "test.txt", "typo.txt"]
    )
    with pytest.raises(ValueError, match=r"typo\.txt', line 6: unknown tag 'I-plaec'"):
        run(name, *files)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seven.wav", "not named like"),
        ("7_jo_1.wav", "0 recordings to train on"),
        ("7_jo_2.wav", "not a readable WAV"),
    ],
)
def test_bad_recordings_are_named(run, capsys, tmp_path, name, message):
    record(tmp_path / name, 400)
    if "readable" in message:
        (tmp_path / name).write_bytes(b"ID3 an MP3 file")
    with pytest.raises(SystemExit):
        run("dictate_digits", tmp_path)
    assert message in capsys.readouterr().err
