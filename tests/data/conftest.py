import json

import pytest

from keras_seqlab.data import WordPieceTokenizer


@pytest.fixture(scope="session")
def vocabulary():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return [
        *special,
        *[
            "a",
            "b",
            "the",
            "The",
            "cat",
            "sat",
            "cafe",
            "Café",
            "##s",
            "un",
            "##believ",
            "##able",
            "[",
            "]",
            ".",
            "mask",
            "sep",
            "图",
            "书",
            "馆",
            "开",
            "门",
        ],
    ]


@pytest.fixture(scope="session")
def tokenizer(vocabulary):
    return WordPieceTokenizer(vocabulary)


@pytest.fixture(scope="session")
def chinese_passages(data_dir):
    entries = json.loads((data_dir / "cmrc2018" / "cmrc2018_trial.json").read_text(encoding="utf-8"))
    return [entry["context_text"] for entry in entries]
