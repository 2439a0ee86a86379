import contextlib
import errno
import importlib.metadata
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from keras_seqlab.data import Corpus, PretrainingDataset, WordPieceTokenizer
from keras_seqlab.data.pretraining import _store
from keras_seqlab.data.pretraining import dataset as pretraining
from keras_seqlab.data.text import _cache, _sources
from tests.helpers import ROOT

DOCUMENTS = [
    "The cat sat. The unbelievable cats sat.\nCafé a b." + " A cat sat." * (n % 5) for n in range(12)
]
TEXT = "\n\n".join(DOCUMENTS)
PACKING_CHANGES = [{}, {"seed": 1}, {"max_predictions": 3}, {"next_sentence": False}]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "c.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "c.txt"


@pytest.fixture
def settled(monkeypatch):
    """Takes files as old enough for their time stamps to be trusted."""
    monkeypatch.setattr(_sources, "_CLOCK_TICK", -1)


@pytest.fixture
def load(tokenizer):
    def load(corpus, cache=None, tokenizer=tokenizer, **options):
        options = {"sequence_length": 16, "batch_size": 64, "verbose": False} | options
        return PretrainingDataset(corpus, tokenizer, cache=cache, **options)

    return load


@contextlib.contextmanager
def forbidden(*methods):
    def fail(*_, **__):
        pytest.fail("The work was done again.")

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in methods:
            patch.setattr(owner, name, fail)
        yield


READING, HASHING, BUILDING = (_sources.Files, "read"), (_sources.Files, "_hash"), (_cache, "_fill")


def same(data, expected):
    np.testing.assert_equal(list(data), list(expected))
    np.testing.assert_array_equal(data.token_counts, expected.token_counts)


@pytest.mark.usefixtures("settled")
def test_a_second_start_reads_no_text_and_builds_nothing(load, path, cache):
    def start(cache):
        tokenizer = WordPieceTokenizer.train(path, vocabulary_size=60, cache=cache, verbose=False)
        data = load(path, cache, tokenizer, packed=True)
        return [data, *data.split(0.25), data.with_options(sequence_length=9, packed=False)]

    expected, first = start(None), start(cache)
    with forbidden(READING, HASHING, BUILDING, (_cache.Entry, "_locked")):  # so it may be read-only
        second = start(cache)
    for data, reference in zip(first + second, expected * 2, strict=True):
        same(data, reference)


def test_a_copied_corpus_and_a_saved_tokenizer_find_a_moved_cache(load, path, cache, tokenizer, tmp_path):
    expected = load(path, cache)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    copy, moved = shutil.copy(path, tmp_path / "copy.txt"), cache.rename(tmp_path / "moved")
    with forbidden(READING):
        same(load(copy, moved, WordPieceTokenizer.from_pretrained(tmp_path / "tokenizer")), expected)


@pytest.mark.parametrize("old_enough", [False, True])
def test_an_edit_that_keeps_the_size_and_the_time_is_seen(load, path, cache, request, old_enough):
    if old_enough:
        request.getfixturevalue("settled")
    before, stat = load(path, cache), path.stat()
    assert bool(list(cache.glob("files-*"))) == old_enough
    time.sleep(0.02 * old_enough)  # a tick of the file system's clock
    path.write_text(TEXT.replace("cat", "sat", 1), encoding="utf-8")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    after = load(path, cache)
    same(after, load(path))
    assert not np.array_equal(after.token_counts, before.token_counts)


@pytest.mark.usefixtures("settled")
@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
def test_no_change_of_text_tokenizer_or_option_meets_a_stale_entry(load, path, cache, vocabulary):
    records = path.with_suffix(".jsonl")
    records.write_text("\n".join(json.dumps({"text": text, "body": text[13:]}) for text in DOCUMENTS))
    renamed = shutil.copy(records, path.with_name("records.txt"))
    other = path.with_name("other.txt")
    other.write_text("A cat. A b.")
    texts = Corpus.from_texts
    changes = [
        {"corpus": path},
        {"corpus": [path, other]},
        {"corpus": [other, path]},
        {"corpus": Corpus(path, encoding="cp1252")},
        {"corpus": Corpus(path, lines_are_documents=True)},
        {"corpus": records},
        {"corpus": Corpus(records, field="body")},
        {"corpus": renamed, "next_sentence": False},
        {"corpus": texts(["A cat. A b.", "A. B"])},
        {"corpus": texts(["A cat. A b.A", ". B"])},
        {"tokenizer": WordPieceTokenizer(vocabulary, lowercase=False)},
        {"tokenizer": WordPieceTokenizer(vocabulary[::-1])},
        {"whole_words": str.split, "whole_words_fingerprint": "spaces"},
        {"whole_words": lambda sentence: [sentence], "whole_words_fingerprint": "sentences"},
        {"sequence_length": 32},
        *({"packed": True, "sequence_length": 48} | change for change in PACKING_CHANGES),
    ]
    for change in changes:
        same(load(**{"corpus": path, "cache": cache} | change), load(**{"corpus": path} | change))
    for seed, fraction in [(0, 0.25), (1, 0.25), (1, 0.5)]:
        parts = (load(path, folder, seed=seed).split(fraction) for folder in (cache, None))
        for part, expected in zip(*parts, strict=True):
            same(part, expected)
    for size, lowercase in [(50, True), (45, True), (50, False)]:
        options = {"vocabulary_size": size, "lowercase": lowercase, "verbose": False}
        cached, fresh = (WordPieceTokenizer.train(path, cache=folder, **options) for folder in (cache, None))
        assert cached.vocabulary == fresh.vocabulary


def test_a_generator_is_keyed_by_its_text(load, cache):
    expected = load(Corpus.from_texts(iter(DOCUMENTS)), cache)
    with forbidden((_sources.Texts, "read")):
        same(load(Corpus.from_texts({"text": text} for text in DOCUMENTS), cache), expected)


def test_a_fingerprint_spares_reading_the_documents(load, cache):
    expected, documents = load(Corpus.from_texts(DOCUMENTS, fingerprint="v1"), cache), iter(DOCUMENTS)
    same(load(Corpus.from_texts(documents, fingerprint="v1"), cache), expected)
    assert next(documents) == DOCUMENTS[0]
    same(load(Corpus.from_texts(documents, fingerprint="v2"), cache), load(Corpus.from_texts(DOCUMENTS[1:])))


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "cut in a number": lambda file: file.write_bytes(file.read_bytes()[:-3]),
    "cut between numbers": lambda file: file.write_bytes(file.read_bytes()[:-8]),
    "too long": lambda file: file.write_bytes(file.read_bytes() + bytes(8)),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_and_rebuilt(load, path, cache, damage, recwarn):
    warnings.simplefilter("always")
    expected = load(path)
    load(path, cache)
    files = [*cache.glob("tokens-*/*"), *cache.glob("spans-*/*")]
    assert len(files) == 8
    for file in files:
        content = file.read_bytes()
        damage(file)
        unfinished = not file.with_name("manifest.json").exists()
        data = load(path, cache)
        assert file.read_bytes() == content
        assert unfinished or f"{file.parent}' is damaged" in str(recwarn.pop(UserWarning).message)
    same(data, expected)


def test_a_large_file_whose_end_was_never_copied_is_rebuilt(cache):
    def numbers():
        entry = _cache.Entry(cache, "test")
        return entry.arrays(lambda values: values.extend(np.arange(1 << 19)), values="<i8")["values"]

    numbers()
    with next(cache.glob("*/values.bin")).open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))
    with pytest.warns(UserWarning, match="damaged"):
        assert numbers()[-1] == (1 << 19) - 1


def test_an_entry_of_another_format_is_never_opened(load, path, cache, monkeypatch):
    load(path, cache)
    (old,) = cache.glob("tokens-*")
    monkeypatch.setattr(_cache, "FORMAT_VERSION", _cache.FORMAT_VERSION + 1)
    load(path, cache)
    (new,) = set(cache.glob("tokens-*")) - {old}
    shutil.copytree(old, new, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="damaged"):
        load(path, cache)


def test_the_files_are_laid_out_as_the_manual_says(load, cache, tokenizer):
    load(Corpus.from_texts(["The cats\nA b", "Cat"]), cache)
    (entry,) = cache.glob("tokens-*")
    described = json.loads((entry / "manifest.json").read_text())["arrays"]
    read = {name: np.fromfile(entry / f"{name}.bin", it["dtype"]).tolist() for name, it in described.items()}
    assert [tokenizer.id_to_token(index) for index in read["ids"]] == ["the", "cat", "##s", "a", "b", "cat"]
    assert read["boundaries"] == [3, 1, 0, 2, 1, 3, 3]
    assert (read["document_starts"], read["num_sentences"]) == ([0, 5, 6], [3])


# Written once by `every_kind`, and never again.
STORED = ROOT / "tests" / "compatibility" / "stored" / "0.1.0" / "corpus"


def every_kind(corpus, cache):
    options = {"cache": cache, "verbose": False}
    tokenizer = WordPieceTokenizer.train(corpus, vocabulary_size=60, **options)
    data = PretrainingDataset(corpus, tokenizer, sequence_length=16, batch_size=64, packed=True, **options)
    return [data, *data.split(0.25)]


def test_a_cache_of_the_first_release_opens_with_other_libraries(tmp_path, monkeypatch):
    clone = shutil.copytree(STORED, tmp_path / "clone", copy_function=shutil.copyfile)
    monkeypatch.setattr(_sources, "_CLOCK_TICK", np.inf)  # or a `files-*` entry might be added
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "99")
    monkeypatch.setattr(np, "__version__", "99")
    with forbidden(READING, BUILDING):
        opened = every_kind(clone / "corpus.txt", clone / "cache")
    for data, expected in zip(opened, every_kind(clone / "corpus.txt", None), strict=True):
        same(data, expected)


def test_the_rules_still_give_the_stored_cache(cache):
    """If this fails, caches in use hold what older rules gave. See the comment on `FORMAT_VERSION`."""
    every_kind(STORED / "corpus.txt", cache)
    stored = list(STORED.glob("cache/*/*.bin"))
    assert {file.parent.name.split("-")[0] for file in stored} == {
        "vocabulary",
        "tokens",
        "part",
        "spans",
        "packing",
    }
    for file in stored:
        assert (cache / file.parent.name / file.name).read_bytes() == file.read_bytes()


def test_a_manifest_may_be_reformatted_and_extended(load, path, cache):
    expected = load(path, cache)
    for file in cache.glob("*/manifest.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"new": 1}, indent=1), newline="\r\n")
    with forbidden(READING):
        same(load(path, cache), expected)


def test_equal_numbers_and_idle_options_share_entries(load, path, cache):
    load(path, cache, packed=True).split(0.25)
    before = set(cache.glob("[!.f]*"))
    options = {"seed": np.int64(0), "sequence_length": np.int32(16), "short_sequence_rate": 0}
    load(path, cache, packed=True, **options).split(0.25)
    assert set(cache.glob("[!.f]*")) == before


def test_rebuilt_tokens_do_not_meet_the_spans_and_parts_of_the_old(load, cache):
    def start(documents, cache):
        data = load(Corpus.from_texts(documents, fingerprint="v1"), cache, packed=True)
        return [data, *data.split(0.25)]

    pickled = pickle.dumps(start(DOCUMENTS, cache)[0])
    shutil.rmtree(next(cache.glob("tokens-*")))
    for data, expected in zip(start(DOCUMENTS[::-1], cache), start(DOCUMENTS[::-1], None), strict=True):
        same(data, expected)
    with pytest.raises(ValueError, match=r"pickled with a cache.*has since changed"):
        pickle.loads(pickled)


def test_both_sides_of_a_split_follow_a_change_in_numpys_draws(load, path, cache, monkeypatch):
    load(path, cache).split(0.25)
    shutil.rmtree(next(cache.glob("part-*")))
    permutation = pretraining.Permutation
    monkeypatch.setattr(
        pretraining, "Permutation", lambda size, _: permutation(size, np.random.default_rng(1))
    )
    for part, expected in zip(load(path, cache).split(0.25), load(path).split(0.25), strict=True):
        same(part, expected)


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
def test_each_setting_of_a_tokenizer_is_in_the_key(load, path, cache, vocabulary):
    changes = [
        lambda it: None,
        lambda it: setattr(it.normalizer, "strip_accents", False),
        lambda it: setattr(it, "normalizer", tokenizers.normalizers.Replace("b", "a")),
        lambda it: setattr(it, "normalizer", tokenizers.normalizers.Replace("a", "b")),
        lambda it: setattr(it, "pre_tokenizer", tokenizers.pre_tokenizers.WhitespaceSplit()),
        lambda it: setattr(it.model, "max_input_chars_per_word", 5),
        lambda it: it.add_tokens(["cat"]),
        lambda it: it.add_tokens([tokenizers.AddedToken("cat", single_word=True)]),
    ]
    for change in changes:
        tokenizer = WordPieceTokenizer(vocabulary)
        change(tokenizer._pipeline)
        load(path, cache, tokenizer)
    assert len(list(cache.glob("tokens-*"))) == len(changes)


def test_ids_past_65535_are_kept(load, cache, vocabulary):
    tokenizer = WordPieceTokenizer([*vocabulary, *(f"w{n}" for n in range(len(vocabulary), 65537))])
    data = load(Corpus.from_texts(["w65535 w65536"]), cache, tokenizer, next_sentence=False)
    assert np.flatnonzero(data.token_counts).tolist() == data._store.ids.tolist() == [65535, 65536]


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_the_size_of_a_chunk_changes_nothing(load, path, monkeypatch, chunk):
    expected = load(path).split(0.25)
    monkeypatch.setattr(_store, "_CHUNK", chunk)
    for part, reference in zip(load(path).split(0.25), expected, strict=True):
        same(part, reference)


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(load, path, cache):
    def edit(sentence):
        path.write_text("A cat. A b.\n\nA")
        return sentence.split()

    with pytest.raises(RuntimeError, match=r"c\.txt' changed while it was read"):
        load(path, cache, whole_words=edit, whole_words_fingerprint="spaces")
    assert not list(cache.glob("tokens-*"))


def test_a_full_disk_names_the_entry_and_leaves_none_of_it(load, path, cache):
    resource = pytest.importorskip("resource")
    path.write_text(TEXT * 20, encoding="utf-8")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cache/tokens-\w+' was not written") as caught:
            load(path, cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not list(cache.glob("tokens-*"))
    same(load(path, cache), load(path))


def test_a_cached_dataset_is_pickled_without_its_tokens(load, path, cache):
    path.write_text(TEXT * 20, encoding="utf-8")
    data = load(path, cache, sequence_length=128)
    pickled = pickle.dumps(data)
    assert data._store.ids[:50].tobytes() not in pickled
    same(pickle.loads(pickled), data)
    shutil.rmtree(cache)
    with pytest.raises(FileNotFoundError, match=r"pickled with a cache.*no longer has its tokens"):
        pickle.loads(pickled)


def test_bad_arguments_are_named(load, path, cache, tmp_path):
    with pytest.raises(TypeError, match=r"`cache` must be a folder's path.*Received: True"):
        load(path, True)
    with pytest.raises(NotADirectoryError, match=r"c\.txt' is a file"):
        load(path, path)
    with pytest.raises(ValueError, match="inside the corpus"):
        load(tmp_path, cache)
    with pytest.raises(ValueError, match="cannot tell when a `whole_words` function"):
        load(path, cache, whole_words=str.split)
    with pytest.raises(TypeError, match=r"`fingerprint` must be a non-empty string.*Received: True"):
        Corpus.from_texts(DOCUMENTS, fingerprint=True)
    same(load(tmp_path, tmp_path / ".cache"), load(tmp_path, tmp_path / ".cache"))


def test_of_several_builders_one_does_the_work(cache):
    together, builds = threading.Barrier(4), []

    def write(values):
        builds.append(values)
        time.sleep(0.05)  # lets the others reach the lock
        values.extend([1, 2, 3])

    def start(_):
        together.wait()
        return _cache.Entry(cache, "test").arrays(write, values="u1")["values"].tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(start, range(4))) == [[1, 2, 3]] * 4
    assert len(builds) == 1


BUILDER = """
import itertools, pickle, sys
import keras_seqlab as ksl

path, cache, tokenizer, result = sys.argv[1:]
calls = itertools.count()

def words(sentence):
    if next(calls) == 12_000:  # some chunks are on disk by now
        print("Halfway", flush=True)
        sys.stdin.read()
    return sentence.split()

tokenizer = ksl.data.WordPieceTokenizer.from_pretrained(tokenizer)
options = {"whole_words": words, "whole_words_fingerprint": "spaces", "cache": cache}
data = ksl.data.PretrainingDataset(path, tokenizer, sequence_length=16, batch_size=64, **options)
with open(result, "wb") as file:
    pickle.dump([data[0], data[-1], data.token_counts], file)
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["both finish", "the builder is killed"])
def test_two_processes_build_one_cache(load, path, cache, tokenizer, tmp_path, killed):
    path.write_text(TEXT * 400, encoding="utf-8")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    with contextlib.ExitStack() as stack:

        def start(name, until):
            command = [sys.executable, "-c", BUILDER, path, cache, tmp_path / "tokenizer", tmp_path / name]
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.callback(stack.enter_context(process).kill)
            assert any(until in line for line in process.stdout)
            return process

        first, second = start("first", until=b"Halfway"), start("second", until=b"Waiting for another")
        assert next(cache.rglob("ids.bin")).stat().st_size > 0
        if killed:
            first.kill()
        first.communicate()
        assert (b"Tokenizing" in second.communicate()[0]) == killed
        assert (first.returncode == 0, second.returncode) == (not killed, 0)

    data = load(path, whole_words=str.split)
    for name in ["second"] if killed else ["first", "second"]:
        result = pickle.loads((tmp_path / name).read_bytes())
        np.testing.assert_equal(result, [data[0], data[-1], data.token_counts])
    assert len(list(cache.rglob("ids.bin"))) == 1
