"""The code in the README and the manual runs as it is printed, and its own assertions hold."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.docs import code_blocks, run_blocks
from tests.examples import files
from tests.helpers import EXAMPLES, ROOT, SLOW_WHERE_COMPILED


def trained(model):
    return np.isfinite(model.history.history["loss"]).all()


def learned_the_quick_start(names):
    tags = names["tagger"].predict_on_batch(np.array([[2, 5, 1, 3]])).argmax(axis=-1)
    label = names["classifier"].classify(names["texts"][1], names["tokenizer"])
    return tags.tolist() == [[0, 1, 0, 1]] and label.name == names["labels"][1]


# What must be true of the names that a page defines.
OUTCOMES = {
    "../README.md": lambda names: trained(names["model"]) and len(names["tagger"].layers) == 3,
    "attention.md": lambda names: names["output"].shape == (2, 3, 16),
    "batches.md": lambda names: names["predictions"] == names["tags"],
    "checkpoints.md": lambda names: trained(names["model"]) and len(names["guesses"]) == 3,
    "classifying.md": lambda names: names["model"].labels == ("complaint", "praise") and names["label"].name,
    "custom-cell.md": lambda names: names["layer"].count_params() == 2 * 640,
    "embeddings.md": lambda names: (
        trained(names["model"]) and names["recall"] == 1 and names["mrr"] > 0.3 and len(names["matches"]) == 3
    ),
    "entities.md": lambda names: trained(names["with_crf"]) and len(names["tags"]) == 2,
    "gradients.md": lambda names: names["loss"] < 0.05,
    "labelling.md": lambda names: names["history"].history["val_entity_f1"][-1] == 1,
    "languages.md": lambda names: len(names["pieces"]) == 4 and names["data"][0][2]["mlm"].any(),
    "migrating.md": lambda names: type(names["model"].layers[1]).__name__ == "BRNN",
    "optimizers.md": lambda names: np.diff(names["history"].history["val_loss"]).sum() < 0,
    "plots.md": lambda names: (names["folder"] / "plots.png").stat().st_size > 10_000,
    "pretraining.md": lambda names: trained(names["model"]) and len(names["guesses"]) == 3,
    "questions.md": lambda names: trained(names["model"]) and names["answer"].text,
    "quickstart.md": learned_the_quick_start,
    "quickstart.zh.md": learned_the_quick_start,
    "reading-images.md": lambda names: trained(names["model"]) and isinstance(names["line"], str),
    "recurrent.md": lambda names: names["trace"]["forward"]["cell"].shape == (1, 5, 64),
    "saving.md": lambda names: names["classifier"].classify("Rain.", names["tokenizer"]).name,
    "scaling.md": lambda names: trained(names["model"]),
    "seq2seq.md": lambda names: names["ids"].shape == (2, 5),
    "text.md": lambda names: (
        names["y"]["mlm"].shape == (32, 20) and any(names["folder"].glob("cache/part-*"))
    ),
    "tokenizers.md": lambda names: len(names["label_positions"]) == 3,
    "transcribing.md": lambda names: names["result"].text == "cat at" and len(names["spans"]) == 6,
    "training-recurrent.md": lambda names: trained(names["model"]),
    "translating.md": lambda names: (
        names["translations"] == names["german"][::-2] and names["steered"].startswith("Eine Katze")
    ),
    "troubleshooting.md": lambda names: "`y_true` holds 3, outside the range 0 to 2" in names["explanation"],
}


def test_no_page_with_code_is_left_out():
    with_code = {page.name for page in (ROOT / "docs").glob("*.md") if code_blocks(page.name)}
    assert with_code - set(OUTCOMES) == {"export.md", "streaming.md"}  # their blocks need certain backends


def test_the_index_lists_every_example():
    index = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\w+)\.py` \|", index, re.MULTILINE)) == EXAMPLES


@pytest.mark.filterwarnings("ignore:.*(randomly initialized|go unused)")
@pytest.mark.parametrize("page", [pytest.param(page, marks=SLOW_WHERE_COMPILED) for page in OUTCOMES])
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = "小猫坐下了。然后它睡着了。\n\n下雨了。天很冷。\n\n" if ".zh." in page else files.CORPUS
    (tmp_path / "corpus.txt").write_text(corpus * 4, encoding="utf-8")
    files.write_checkpoint("tiny", labels=["O", "B-x", "I-x"], positions=128)

    blocks = [re.sub(r'name = "\S+/\S+"', 'name = "tiny"', block) for block in code_blocks(page)]
    if page == "reading-images.md":  # tests/examples/test_labelling.py runs it at full size
        blocks = [b.replace("range(400)", "range(4)").replace("epochs = 20", "epochs = 1") for b in blocks]
    # KerasHub imports on another Keras, where test_keras_hub.py makes those calls.
    names = run_blocks(*(block for block in blocks if "keras_hub" not in block), folder=tmp_path)
    plt.close("all")
    assert OUTCOMES[page](names)
