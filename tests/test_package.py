"""What a user meets first: the import, and the examples in docstrings."""

import doctest
import importlib
import pkgutil

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import BACKEND, run_python

WITHOUT = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in sys.argv[1:] else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
import keras_seqlab as ksl
corpus = ksl.data.Corpus.from_texts(["One fish. Two fish.", "Red fish. Blue fish."])
tokenizer = ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=60, verbose=False)
model = ksl.models.BertPretrainer(ksl.models.BertEncoder(tokenizer.vocabulary_size, 1, 1, 4, 4))
model.compile()
data = ksl.data.PretrainingDataset(corpus, tokenizer, sequence_length=12, verbose=False)
print(model.fit(data, verbose=0).history["loss"][0])
"""


def test_a_missing_backend_is_explained():
    error = run_python("-c", WITHOUT, BACKEND, check=False).stderr.splitlines()[-1]
    assert "KERAS_BACKEND" in error
    assert f"keras-seqlab[{BACKEND}]" in error


def test_text_to_fit_needs_the_chosen_backend_alone():
    absent = {"tensorflow", "jax", "torch", "transformers", "matplotlib"} - {BACKEND}
    assert 1 < float(run_python("-c", WITHOUT, *absent).stdout) < 6


MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(ksl.__path__, "keras_seqlab.")
    if "._backend." not in found.name
]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring_examples(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"keras": keras, "ksl": ksl, "np": np}
    assert doctest.DocTestRunner().run(example).failed == 0
