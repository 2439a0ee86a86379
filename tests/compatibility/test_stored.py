"""What each release stored still opens, whole, and gives the results that it gave then.

The corpus cache of the first release is opened in `tests/data/test_cache.py`.
"""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.compatibility import objects
from tests.compatibility.store import SENTENCES, STORED, WRITERS
from tests.helpers import assert_close


def each(pattern):
    paths = sorted(STORED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def results_of(path):
    return json.loads(path.with_suffix(".json").read_text())


def assert_results(found, path):
    for got, wanted in zip(found, results_of(path), strict=True):
        assert_close(got, np.array(wanted))


@each("*.keras")
@pytest.mark.filterwarnings("error::UserWarning")  # Keras only warns when it skips an optimizer
def test_a_model_and_its_weights_file(path):
    made, x = objects.MODELS[path.stem]()
    model = keras.saving.load_model(path)
    assert_results(objects.results(model, x), path)
    assert getattr(model, "labels", None) == getattr(made, "labels", None)
    assert type(model.optimizer) is type(made.optimizer)
    assert keras.tree.map_structure(type, model.loss) == keras.tree.map_structure(type, made.loss)

    made.optimizer.build(made.trainable_weights)
    made.load_weights(path.with_suffix(".weights.h5"))
    assert_close(made.get_weights(), model.get_weights(), tolerance=0)


def test_every_registered_class_is_in_a_stored_file():
    configs = "".join(zipfile.ZipFile(path).read("config.json").decode() for path in STORED.glob("*/*.keras"))
    ours = [name for name in keras.saving.get_custom_objects() if name.startswith("keras_seqlab>")]
    assert ours
    assert not [name for name in ours if f'"{name}"' not in configs]


def test_every_kind_of_file_is_stored():
    assert {path.stem for path in STORED.glob("*/*.json")} == set(WRITERS)


@each("checkpoint_*/")
@pytest.mark.filterwarnings("ignore:.*do not depend on them")  # `transformers` keeps no idle pooler
def test_a_checkpoint(path):
    made, x = objects.MODELS[path.name.removeprefix("checkpoint_")]()
    options = {"next_sentence": made.next_sentence} if hasattr(made, "next_sentence") else {}
    model = type(made).from_pretrained(path, **options)
    for name in ("labels", "task"):
        assert getattr(model, name, None) == getattr(made, name, None)
    assert_results(keras.tree.flatten(model(x)), path)
    assert list(ksl.data.WordPieceTokenizer.from_pretrained(path).vocabulary) == objects.PIECES.split()


@each("tokenizer")
def test_a_tokenizer(path):
    tokenizer = ksl.data.WordPieceTokenizer.from_pretrained(path)
    assert_results(keras.tree.flatten(tokenizer(SENTENCES, SENTENCES[::-1])), path)


@each("byte_level_tokenizer")
def test_a_byte_level_tokenizer(path):
    tokenizer = ksl.data.Tokenizer.from_pretrained(path)
    assert_results(keras.tree.flatten(tokenizer(SENTENCES, SENTENCES[::-1])), path)


@each("any_script_tokenizer")
def test_a_tokenizer_for_any_script_and_its_cache(path, tmp_path):
    cache = shutil.copytree(path / "cache", tmp_path / "cache")
    for tokenizer in ksl.data.WordPieceTokenizer.from_pretrained(path), objects.any_script_tokenizer(cache):
        assert_results(keras.tree.flatten(tokenizer([objects.MARKED_TEXT])), path)
    assert len(list(cache.glob("*/"))) == len(list(path.glob("cache/*/")))  # no entry was made again


@each("quantized")
def test_a_quantized_model(path):
    model = keras.saving.load_model(path / "model.keras")
    assert model.head.quantization_mode == "int8"
    assert_results([model.predict_on_batch(objects.BATCH)], path)


@each("translator")
@pytest.mark.filterwarnings("ignore:.*translations were cut")  # its weights are random
def test_a_translator_still_knows_its_tokenizer(path):
    model = keras.saving.load_model(path / "model.keras")
    assert_results(objects.translations(model, ksl.data.Tokenizer.from_pretrained(path)), path)
    other = ksl.data.Tokenizer.from_pretrained(path.with_name("byte_level_tokenizer"))
    with pytest.raises(ValueError, match="other tokens"):
        objects.translations(model, other)


@each("table_cache")
def test_a_cache_opens_and_the_rules_still_give_it(path, tmp_path):
    def arrays(folder):
        files = folder.glob("cache/*/*.bin")
        return {(f.parent.name, f.name): f.read_bytes() for f in files if "files-" not in f.parent.name}

    kept = shutil.copytree(path, tmp_path / "kept")
    rebuilt = shutil.copytree(path, tmp_path / "rebuilt", ignore=shutil.ignore_patterns("cache"))
    for folder in (kept, rebuilt):
        assert_results(objects.table_batches(folder), path)
        assert arrays(folder) == arrays(path)
    assert any(entry.startswith("merges-") for entry, _ in arrays(path))


@each("vocabulary")
def test_a_vocabulary(path):
    assert_results(objects.vocabulary_ids(ksl.data.Vocabulary.load(path / "words.json")), path)


@each("*run")
@pytest.mark.filterwarnings("ignore:.*change of backend")  # it was begun on one of the backends
def test_a_run_goes_on(path, tmp_path, capsys):
    assert_results(objects.RUNS[path.name](folder=shutil.copytree(path, tmp_path / "run")), path)
    assert "at epoch 1, after step 1" in capsys.readouterr().out
