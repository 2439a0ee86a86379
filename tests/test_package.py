"""What a user meets first: the import, and the examples in docstrings."""

import doctest
import importlib
import pkgutil

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import BACKEND, quick_on_torch_only, run_python

# Hides the packages that its arguments name, and notes each attempt to import one.
HIDING = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    asked = []

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return cls.asked.append(name) if name in sys.argv[1:] else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
"""
TEXT_TO_FIT = """
import keras
Without.asked.clear()
for stream in sys.stdout, sys.stderr:
    print("<", end="", file=stream, flush=True)
import keras_seqlab as ksl
for stream in sys.stdout, sys.stderr:
    print(Without.asked, ">", file=stream, flush=True)

corpus = ksl.data.Corpus.from_texts(["One fish. Two fish.", "Red fish. Blue fish."])
tokenizer = ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=60, verbose=False)
model = ksl.models.BertPretrainer(ksl.models.BertEncoder(tokenizer.vocabulary_size, 1, 1, 4, 4))
model.compile()
data = ksl.data.PretrainingDataset(corpus, tokenizer, sequence_length=12, verbose=False)
print(model.fit(data, verbose=0).history["loss"][0])
"""
OPTIONAL = {
    "tensorflow",
    "jax",
    "torch",
    "transformers",
    "matplotlib",
    "keras_hub",
    "kenlm",
    "onnx",
    "tf2onnx",
}


def test_a_missing_backend_is_explained():
    error = run_python("-c", HIDING + "import keras_seqlab", BACKEND, check=False).stderr.splitlines()[-1]
    assert "KERAS_BACKEND" in error
    assert f"keras-seqlab[{BACKEND}]" in error


def test_the_import_is_silent_and_text_to_fit_needs_the_chosen_backend_alone():
    result = run_python("-c", HIDING + TEXT_TO_FIT, *OPTIONAL - {BACKEND})
    during_the_import, loss = result.stdout.splitlines()
    assert during_the_import == "<[] >"
    assert "<[] >" in result.stderr
    assert 1 < float(loss) < 6


MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(ksl.__path__, "keras_seqlab.")
    if "._backend." not in found.name
]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
@quick_on_torch_only
def test_docstring_examples(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"keras": keras, "ksl": ksl, "np": np}
    assert doctest.DocTestRunner().run(example).failed == 0
