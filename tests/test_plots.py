"""What the plots draw, read back from their axes."""

import io
import sys

import keras
import matplotlib
import numpy as np
import pytest
from keras import ops
from matplotlib import pyplot
from matplotlib.figure import Figure

import keras_seqlab as ksl
from keras_seqlab import plots
from tests.helpers import MASK, array, assert_close, normal, run_python

TOKENS = ["$x$", "_a", "$\\no{$", "の", "\n"]  # Matplotlib ships a font with の, though not its default one
SHOWN = [*TOKENS[:4], "\\n"]


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


def texts(labels):
    return [label.get_text() for label in labels]


def drawn(ax):
    return ax.images[0].get_array().filled(np.nan)


def test_jacobian():
    values = normal(5, 2, 5, 3)
    values[3, :, ~MASK[3]] = np.nan
    ax = Figure().subplots()
    assert plots.jacobian(ops.array(values), row=3, step=3, mask=ops.array(MASK), ax=ax) is ax
    assert_close(ax.lines[0].get_ydata(), np.sqrt((values[3] ** 2).sum(axis=(0, 2)))[[1, 3]])
    assert ax.lines[1].get_xdata()[0] == 1
    assert ax.xaxis.get_major_formatter().format_ticks([-1, 0, 1, 2]) == ["", "1", "3", ""]

    ax = plots.jacobian(values[0], outputs=-1, by_feature=True)
    assert_close(drawn(ax), values[0, 1].T)
    assert sum(ax.images[0].get_clim()) == 0
    assert_close(drawn(plots.jacobian(values, by_feature=True)), np.hypot(*values[0]).T)


def test_gates():
    layer = ksl.layers.BRNN(ksl.layers.GRU(3))
    trace = layer.trace(normal(5, 5, 2), mask=MASK)
    axes = plots.gates(trace, names=["reset_gate", "hidden"], row=2, mask=MASK, tokens=["a", "b", "c"])
    titles = ["forward reset_gate", "backward reset_gate", "forward hidden", "backward hidden"]
    assert [ax.get_title() for ax in axes] == titles
    assert_close(drawn(axes[1]), array(trace["backward"]["reset_gate"])[2, 2:].T)
    assert axes[1].images[0].get_clim() == (0, 1)
    assert texts(axes[3].get_xticklabels()) == ["a", "b", "c"]

    given = Figure().subplots(len(trace["forward"]))
    assert [*plots.gates(trace["forward"], units=[2, 0], ax=given)] == [*given]
    for ax, values in zip(given, trace["forward"].values(), strict=True):
        assert_close(ax.lines[0].get_ydata(), array(values)[0, :, 2])


def test_attention():
    scores = np.abs(normal(5, 3, 5, 5))
    axes = plots.attention(ops.array(scores), row=1, heads=[2, 0], mask=MASK, tokens=[[*"vwxyz"], [*"abcde"]])
    assert [ax.get_title() for ax in axes] == ["head 2", "head 0"]
    assert_close(drawn(axes[0]), scores[1, 2, :3, :3])
    assert axes[0].images[0].get_clim() == axes[1].images[0].get_clim() == (0, scores[1, ::2, :3, :3].max())
    assert texts(axes[0].get_xticklabels()) == texts(axes[0].get_yticklabels()) == ["a", "b", "c"]

    (ax,) = plots.attention(scores[0, :1, :2], tokens=ops.array([7, 8]), key_mask=MASK[3], key_tokens="abcde")
    assert_close(drawn(ax), scores[0, 0, :2][:, [1, 3]])
    assert (texts(ax.get_yticklabels()), texts(ax.get_xticklabels())) == (["7", "8"], ["b", "d"])


def test_positional_encoding():
    table = keras.Variable(np.array([[3, 4], [0, 0], [4, -3], [-6, -8]]), dtype="bfloat16")
    assert_close(drawn(plots.positional_encoding(table)), array(table).T)
    cosines = drawn(plots.positional_encoding(table, similarity=True))
    assert_close(cosines[0], [1, 0, 0, -1])


def test_training_curves():
    history = keras.callbacks.History()
    history.epoch, history.history = [2, 3, 4, 5], {"loss": [4, 3, 2, 1], "val_loss": [5, 6]}
    training, validation = plots.training_curves(history, validation_freq=2).lines
    assert training.get_xydata().tolist() == [[3, 4], [4, 3], [5, 2], [6, 1]]
    assert validation.get_xydata().tolist() == [[4, 5], [6, 6]]
    assert validation.get_color() == training.get_color()

    runs = {"one": {"mae": [2, 1], "val_mae": [3, 4], "seconds": [0.5, 7]}}
    ax = plots.training_curves(runs, metric="val_mae", against="seconds", log_scale=True)
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[0.5, 3], [7, 4]]]
    assert (ax.get_yscale(), texts(ax.get_legend().get_texts())) == ("log", ["one, validation"])


@pytest.mark.filterwarnings("error")
def test_text_stays_text():
    axes = Figure().subplots(5)
    plots.jacobian(np.ones((1, 5, 2)), label="_a", ax=axes[0])
    plots.jacobian(np.ones((1, 5, 2)), tokens=TOKENS, label="$x$", ax=axes[0])
    plots.gates({"$\\no{$": np.ones((1, 5, 2))}, tokens=TOKENS, ax=axes[1])
    plots.attention(np.ones((1, 5, 5)), tokens=TOKENS, ax=axes[2])
    plots.positional_encoding(np.ones((5, 2)), tokens=TOKENS, ax=axes[3])
    plots.training_curves({token: {"$x$": [1, 2]} for token in TOKENS}, metric="$x$", ax=axes[4])
    assert all(texts(ax.get_xticklabels()) == SHOWN for ax in axes[:4])
    assert texts(axes[4].get_legend().get_texts()) == SHOWN
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        axes[0].figure.savefig(picture := io.StringIO(), format="svg")
    assert (picture.getvalue().count(">$x$<"), picture.getvalue().count(">_a<")) == (8, 7)


def test_chinese_without_a_font_is_explained(monkeypatch):
    manager = matplotlib.font_manager.fontManager
    shipped = [font for font in manager.ttflist if font.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", shipped)
    with pytest.warns(UserWarning, match="'书图'.*Noto Sans CJK"):
        ax = plots.jacobian(np.ones((1, 2, 2)), tokens=["图书", "a"])
    assert texts(ax.get_xticklabels()) == ["图书", "a"]


def test_a_long_sequence_labels_every_few_tokens():
    ax = plots.jacobian(np.ones((1, 300, 2)), tokens=[f"t{step}" for step in range(300)])
    assert texts(ax.get_xticklabels()) == [f"t{step}" for step in ax.get_xticks()]
    assert len(ax.get_xticks()) == 100


ONES = np.ones((5, 2, 5, 5))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.jacobian(np.ones((4, 5))), r"outputs, time, features.*\(4, 5\)"),
        (lambda: plots.jacobian(ONES, row=5), "row=5"),
        (lambda: plots.jacobian(ONES, outputs=[0, 2]), "outputs=2"),
        (lambda: plots.jacobian(ONES, row=1, step=4, mask=MASK), "not be padding.*step=4"),
        (lambda: plots.jacobian(ONES, row=4, mask=MASK), "0 are true"),
        (lambda: plots.jacobian(ONES, mask=MASK[:, :3]), "cover 5 steps"),
        (lambda: plots.attention(ONES, key_tokens=["a"]), "`key_tokens`.*Received 1 tokens"),
        (lambda: plots.attention(ONES, ax=Figure().subplots()), "must hold 2 Matplotlib axes"),
        (lambda: plots.gates(ONES), "dictionary.*ndarray"),
        (lambda: plots.gates({"cell": ONES}, names="cel"), r"\['cell'\].*names='cel'"),
        (lambda: plots.gates({"a": ONES, "b": ONES[0]}), "one length"),
        (lambda: plots.training_curves([1, 2]), "Received a list"),
        (lambda: plots.training_curves({"loss": [1]}, metric="mae"), r"\['loss'\].*metric='mae'"),
        (lambda: plots.training_curves({"loss": [1, 2], "val_loss": [1]}), "validation_freq=1"),
    ],
)
def test_bad_input_opens_no_figure(draw, message):
    pyplot.close("all")
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ModuleNotFoundError, match=r"keras-seqlab\[plots\]"):
        plots.training_curves({"loss": [1]})


@pytest.mark.slow
def test_the_import_needs_neither_matplotlib_nor_scipy_optimize():
    # Keras itself imports both where they are installed.
    block = "sys.modules.update({name: None for name in sys.modules if name.startswith(LAZY)})"
    run_python(
        "-c", f"import sys, keras; LAZY = 'matplotlib', 'scipy.optimize'; {block}; import keras_seqlab"
    )


def test_alignment():
    weights, target = np.abs(normal(5, 5)), list("vwxyz")
    ax = plots.alignment(ksl.models.Alignment(weights, TOKENS, target))
    assert_close(drawn(ax), weights)
    assert (texts(ax.get_xticklabels()), texts(ax.get_yticklabels())) == (SHOWN, target)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("source", "target")
    with pytest.raises(ValueError, match="pass one entry"):
        plots.alignment([(weights, TOKENS, target)] * 3)
    with pytest.raises(ValueError, match=r"shape \(5, 5\) for 4 target and 5 source"):
        plots.alignment((weights, TOKENS, target[1:]))
