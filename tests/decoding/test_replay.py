"""On PyTorch, a decoding loop runs its Python once, and then crosses between host and device no more."""

import collections

import numpy as np
import pytest
import torch
from keras import ops

from keras_seqlab import _backend, layers, models
from keras_seqlab.decoding import Search
from tests.helpers import BACKEND, assert_close, normal, randomize

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="the others compile their loops")

SOURCES = np.array([[3, 4, 1, 2], [4, 3, 0, 0], [0, 0, 4, 3], [0, 2, 0, 4], [0, 0, 0, 0]])
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "n_best": 2},
    "sampled": {"top_k": 5, "top_p": 0.9, "seed": 0},
    "uncached": {"use_cache": False, "num_beams": 2},
    "constrained": {
        "num_beams": 2,
        "prefix": [4, 4],
        "suppress_tokens": [5],
        "bad_words_ids": [[4, 6], [7]],
        "no_repeat_ngram_size": 4,
    },
}
each_search = pytest.mark.parametrize("options", SEARCHES.values(), ids=SEARCHES)


class Crossings(torch.overrides.TorchFunctionMode):
    """Counts the calls that would wait for an accelerator, and the arrays that would be copied to it."""

    READS = frozenset(
        ["__array__", "__bool__", "__float__", "__index__", "__int__", "item", "nonzero", "numpy", "tolist"]
    )

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        self.counts["reads"] += name in self.READS
        self.counts["uploads"] += name in ("as_tensor", "tensor") and not torch.is_tensor(args[0])
        return function(*args, **kwargs or {})


def crossings_in_a_step(run):
    """What one step more adds, where `run(steps)` runs that many."""
    counts = []
    for steps in (4, 14):
        with Crossings() as crossings:
            run(steps)
        counts.append(crossings.counts)
    return {kind: (counts[1][kind] - counts[0][kind]) / 10 for kind in ("reads", "uploads")}


def transformer(end_bias=-1e4, **options):
    model = models.Transformer(5, 9, 2, 2, 4, 6, **options)
    randomize(model, scale=0.8, seed=3)
    if model.tie_embeddings is None:
        model.output_dense.bias.assign(end_bias * (np.arange(9) == model.end_token_id).astype("float32"))
    return model


@each_search
def test_generate_reads_only_whether_to_go_on(options):
    model = transformer()
    found = crossings_in_a_step(lambda steps: model.generate(SOURCES, max_length=steps, **options))
    assert found == {"reads": 1, "uploads": 0}


def test_the_search_adds_no_other_read_to_a_step_of_ones_own():
    search = Search(lambda x, _: ((), x), lambda ids, index, state, x: (x, state), from_logits=True)
    logits = np.array([[0, 0, -1e4, 1]], "float32")
    assert crossings_in_a_step(lambda steps: search(logits, max_length=steps))["reads"] == 1


def test_a_clockwork_step_crosses_nothing():
    layer = layers.ClockworkRNN(4)
    layer.build((None, None, 3))
    assert crossings_in_a_step(lambda steps: layer(normal(2, steps, 3))) == {"reads": 0, "uploads": 0}


def lora(model):
    model.decoder_blocks[0].self_attention.value_dense.enable_lora(2, b_initializer="he_uniform")


@each_search
@pytest.mark.parametrize(
    ("built", "change"),
    [
        ({}, None),
        ({"normalize_first": True, "tie_embeddings": "target", "activation": "gelu"}, None),
        ({"dtype": "mixed_bfloat16"}, None),
        ({}, lora),
        ({}, lambda model: model.decoder_blocks[0].output_dense.quantize("int8")),
    ],
    ids=["plain", "tied", "mixed", "lora", "int8"],
)
def test_a_replayed_search_equals_the_plain_loop(built, change, options, monkeypatch):
    model = transformer(end_bias=-1, **built)
    if change:
        change(model)

    def generate():
        return [vars(model.generate(rows, max_length=6, return_details=True, **options)) for rows in batches]

    batches = SOURCES, SOURCES[3:4]
    replayed = generate()
    assert replayed[0]["lengths"].max() > 2
    monkeypatch.setattr(_backend, "replayed_loop", ops.while_loop)
    for found, wanted in zip(replayed, generate(), strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("kind", ["hook", "activation", "call"])
def test_a_users_code_still_runs_for_each_token(kind):
    model, calls = transformer(), []
    dense = model.decoder_blocks[1].output_dense
    if kind == "hook":
        dense.register_forward_hook(lambda *_: calls.append(1))
    else:
        usual = getattr(dense, kind)
        setattr(dense, kind, lambda inputs, **options: calls.append(1) or usual(inputs, **options))
    model.generate(SOURCES, max_length=5)
    assert len(calls) == 5


def overwrite(index, x, y):
    z = torch.zeros(2, 3)
    z[0] = x[1] + 1
    return z, y


TURNS = {  # and whether each can be replayed
    "one tensor in two places": (lambda index, x, y: (x + 1, y * 2), True),
    "swapped": (lambda index, x, y: (y + index, x), True),
    "a constant": (lambda index, x, y: (x + y, torch.ones(2, 3)), True),
    "views": (lambda index, x, y: (x.T.reshape(2, 3) + y[1:].T[:2], (x + y).reshape(3, 2).T), True),
    "views that begin later": (lambda index, x, y: (x + y.flatten()[:3], torch.cat([x, y])[1:3]), True),
    "a moving view": (lambda index, x, y: (x + y[index % 2][None, :2].sum(), y + x), True),
    "several results": (lambda index, x, y: (torch.stack(x.unbind()[::-1]), (-x - y).sort().values), True),
    "like calls": (
        lambda index, x, y: (x + (index + 1) // 2 + (index + 1.0) / 2, y + x.sum(0) + x.sum(dim=0)),
        True,
    ),
    "a read": (lambda index, x, y: (x + 1 if index < 2 else x * 2, y), False),
    "a moving slice": (lambda index, x, y: (x + len(y[0, :index]), y), False),
    "a selection": (lambda index, x, y: (x + len(x[x > 0]) / 9, y + len((x > 0).nonzero())), False),
    "an assignment": (overwrite, False),
    "in place": (lambda index, x, y: (x.clone().add_(1) + x.clone(), y), False),
    "a growing state": (lambda index, x, y: (torch.cat([x, x[:1] + len(x)]), y), False),
}


@pytest.mark.parametrize(("turn", "is_replayed"), TURNS.values(), ids=TURNS)
def test_any_turn_gives_what_the_plain_loop_gives(turn, is_replayed):
    def run(loop):
        calls, x = [], torch.tensor(normal(3, 2)).T

        def counted(index, parts):
            calls.append(index)
            return index + 1, dict(zip("xy", turn(index, parts["x"], parts["y"]), strict=True))

        first = torch.zeros((), dtype=torch.int32), {"x": x, "y": x}
        return loop(lambda index, _: index < 5, counted, first)[1], len(calls)

    (found, calls), (wanted, _) = run(_backend.replayed_loop), run(ops.while_loop)
    assert_close(found, wanted)
    assert calls == (1 if is_replayed else 5)


@pytest.mark.contract
def test_the_keys_of_a_nested_state_may_change_their_order():
    def turn(index, state):
        return index + 1, {"own": {"a": state["own"]["a"] + 1, "b": state["own"]["b"] * 2}}

    first = torch.zeros(()), {"own": {"b": torch.ones(1), "a": torch.zeros(1)}}
    _, last = _backend.replayed_loop(lambda index, _: index < 4, turn, first)
    assert (last["own"]["a"].item(), last["own"]["b"].item()) == (4, 16)
