"""Our layers in the place of their stock namesakes."""

import inspect

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import layers
from tests.helpers import MASK, array, assert_close, masked, normal, randomize, with_filler

pytestmark = pytest.mark.contract

X = normal(5, 5, 4)
NAMESAKES = {
    layers.LSTM: keras.layers.LSTM,
    layers.GRU: keras.layers.GRU,
    layers.SimpleRNN: keras.layers.SimpleRNN,
    layers.BRNN: keras.layers.Bidirectional,
    layers.MultiHeadAttention: keras.layers.MultiHeadAttention,
}
# A value other than the default for every argument of the stock layers. `layer` is made by `required`.
VALUES = {
    **{"units": 2, "num_heads": 3, "key_dim": 2, "value_dim": 1, "output_shape": (2, 3), "seed": 7},
    **{"activation": "relu", "recurrent_activation": "hard_sigmoid", "merge_mode": "mul"},
    **{"sliding_window": 2, "attention_axes": (1,), "flash_attention": False, "use_cudnn": False},
    **{"dropout": 0.5, "recurrent_dropout": 0.5, "implementation": 1, "zero_output_for_mask": False},
    **dict.fromkeys(("use_bias", "unit_forget_bias", "reset_after"), False),
    **dict.fromkeys(("return_sequences", "return_state", "go_backwards", "stateful", "unroll"), True),
    **{f"{kind}_initializer": "ones" for kind in ("kernel", "recurrent", "bias")},
    **{f"{kind}_regularizer": "l2" for kind in ("kernel", "recurrent", "bias", "activity")},
    **{f"{kind}_constraint": "non_neg" for kind in ("kernel", "recurrent", "bias")},
    "use_gate": True,
}
REFUSED = {"weights": [np.zeros(1)], "attention_axes": (1, 2)}


def parameters(function):
    listed = list(inspect.signature(function).parameters.values())[1:]
    return [each for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD]


def make(kind, **options):
    library = keras.layers if kind.__module__.startswith("keras.") else layers
    values = VALUES | {"layer": library.GRU(2)}
    if options.get("backward_layer"):
        options["backward_layer"] = library.LSTM(3, go_backwards=True)
    required = [each.name for each in parameters(kind.__init__) if each.default is each.empty]
    return kind(**{name: values[name] for name in required} | options)


def call(layer, x=X, **options):
    return layer(x, x, **options) if "value" in layer.call_signature_parameters else layer(x, **options)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [*NAMESAKES.items(), (layers.PeepholeLSTM, keras.layers.LSTM), (layers.CoupledLSTM, keras.layers.LSTM)],
)
def test_every_stock_argument_has_its_position_and_default(ours, stock):
    assert [(each.name, each.default) for each in parameters(ours.__init__)] == [
        (each.name, each.default) for each in parameters(stock.__init__)
    ]
    names = [each.name for each in parameters(stock.call)]
    assert [each.name for each in parameters(ours.call)][: len(names)] == names


def stock_arguments():
    for ours, stock in NAMESAKES.items():
        names = [each.name for each in parameters(stock.__init__) if each.name != "layer"]
        if issubclass(stock, keras.layers.RNN):  # what it passes on in `**kwargs`
            names += ["zero_output_for_mask"] + ["implementation"] * (stock is not keras.layers.SimpleRNN)
        yield from (pytest.param(ours, stock, name, id=f"{ours.__name__}-{name}") for name in names)


@pytest.mark.parametrize(("ours", "stock", "name"), list(stock_arguments()))
def test_every_stock_argument_is_honoured_or_refused_by_name(ours, stock, name):
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"`{name}`"):
            make(ours, **{name: REFUSED[name]})
        if name not in VALUES:
            return
    option = {name: True if name == "backward_layer" else VALUES[name]}
    layer, peer = make(ours, **option), make(stock, **option)
    if (ours, name) == (layers.SimpleRNN, "activity_regularizer"):  # the stock constructor forgets it
        peer.activity_regularizer = keras.regularizers.get(VALUES[name])
    for each in layer, peer:
        call(each, keras.Input(batch_shape=X.shape))

    def settings(each):
        return [(w.shape, type(w.regularizer), type(w.constraint)) for w in each.weights]

    assert settings(layer) == settings(peer)
    for own, other in zip(layer.get_weights(), peer.get_weights(), strict=True):
        if np.isin(other, (0, 1)).all():
            assert_close(own, other)
    if name in peer.get_config() and name not in ("attention_axes", "backward_layer"):
        found, wanted = (keras.tree.flatten(each.get_config()[name]) for each in (layer, peer))
        assert found == wanted
    if name.endswith(("_initializer", "_constraint")):
        return  # they do not enter a call
    layer.set_weights(randomize(peer))
    # On JAX, the stock layer takes another `value_dim` only on the path that returns the scores.
    options = {"return_attention_scores": True} if name == "value_dim" else {}
    for _ in range(1 + (name == "stateful")):
        assert_close(call(layer, **options), call(peer, **options))
    assert_close(sum(layer.losses, ops.zeros(())), sum(peer.losses, ops.zeros(())))
    if name.endswith("dropout"):
        assert not np.allclose(array(call(layer, training=True)), array(call(layer)))


@pytest.mark.parametrize(("ours", "stock"), NAMESAKES.items())
def test_a_stock_config_opens(ours, stock):
    peer = make(stock)
    if issubclass(stock, keras.layers.RNN):
        peer = stock(5, "relu", return_sequences=True, go_backwards=True)
    wanted = call(peer, masked(X, MASK))
    layer = ours.from_config(peer.get_config())
    call(layer)
    layer.set_weights(peer.get_weights())
    real = MASK if stock is keras.layers.MultiHeadAttention else ...
    assert_close(array(call(layer, masked(X, MASK)))[real], array(wanted)[real])


@pytest.mark.parametrize("go_backwards", [False, True])
def test_a_masked_step_repeats_the_output_before_it_on_request(go_backwards):
    layer = layers.GRU(3, return_sequences=True, go_backwards=go_backwards)
    wanted = array(layer(X, mask=MASK))
    for row, real in zip(wanted, MASK[:, ::-1] if go_backwards else MASK, strict=True):
        for step in np.flatnonzero(~real[1:]):
            row[step + 1] = row[step]
    layer.zero_output_for_mask = False
    assert_close(layer(with_filler(X, MASK), mask=MASK), wanted)


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
def test_rtrl_repeats_those_outputs_too():
    cell = layers.GRU(3, return_sequences=True, zero_output_for_mask=False)
    inputs, mask = keras.Input((None, 4)), keras.Input((None,), dtype="bool")
    unmasked = keras.layers.Lambda(lambda y: y * 1)
    model = keras.Model([inputs, mask], unmasked(cell(inputs, mask=mask)))
    forward = ksl.gradients.rtrl(model, [X, MASK], normal(5, 5, 3), loss="mse", per_step=[unmasked])
    backward = ksl.gradients.bptt(model, [X, MASK], normal(5, 5, 3), loss="mse")
    assert_close(keras.tree.flatten(forward), keras.tree.flatten(backward))


def test_states_can_be_read_assigned_and_reset():
    layer, peer = layers.LSTM(3, stateful=True), keras.layers.LSTM(3, stateful=True)
    assert layer.states is None
    for each in layer, peer:
        each.build(X.shape)
    layer.set_weights(randomize(peer))
    held = layer.states
    for action in (lambda each: each(X), lambda each: each.reset_states()):
        action(layer), action(peer)
        assert_close(held, [array(state) for state in peer.states])
    for each in layer, peer:
        each.states[1].assign(normal(5, 3))
    assert_close(layer(X), peer(X))
    layer.states = [np.zeros((5, 3))] * 2
    assert_close(layer(X), peer(X, initial_state=layer.get_initial_state(5)))
    with pytest.raises(ValueError, match="one tensor for each"):
        layer.states = [np.zeros((5, 3))]
    with pytest.raises(ValueError, match="stateful=True"):
        layers.GRU(3).states = [np.zeros((5, 3))]


def test_a_cell_may_have_an_attribute_named_states():
    class Naming(layers.SimpleRNN):
        def build_cell(self, input_dim):
            self.states = ("hidden",)
            self.add_kernel((input_dim, self.units))
            self.add_recurrent_kernel((self.units, self.units))
            self.add_state(*self.states, (self.units,))

    assert Naming(2)(X).shape == (5, 2)


def test_an_assigned_state_overrules_a_learned_one():
    layer = layers.GRU(3, stateful=True, learn_initial_state=True)
    layer.build(X.shape)
    *_, learned = randomize(layer)
    assert_close(layer.get_initial_state(5), [np.tile(learned, (5, 1))])
    layer.states[0].assign(normal(5, 3))
    assert_close(layer(X), layer(X, initial_state=[normal(5, 3)]))


def test_wrappers_show_their_states():
    layer = layers.BRNN(layers.WeightNoise(layers.GRU(3, stateful=True, return_state=True)))
    _, *final = layer(X)
    assert_close(list(layer.states), final)
    layer.reset_states()
    assert_close(list(layer.states), [np.zeros((5, 3))] * 2)
    assert layers.BRNN(layers.GRU(3)).states is None


def test_ours_go_inside_the_stock_bidirectional():
    inside = keras.layers.Bidirectional(layers.LSTM(3, return_sequences=True, return_state=True))
    ours = layers.BRNN(layers.LSTM(3, return_sequences=True, return_state=True))
    for each in inside, ours:
        each.build(X.shape)
    ours.set_weights(randomize(inside))
    inside.supports_masking = True
    assert_close(inside(masked(X, MASK)), ours(masked(X, MASK)))


def test_a_sliding_window_counts_real_steps_and_works_with_a_cache():
    layer = layers.MultiHeadAttention(2, 2, sliding_window=2)
    x = masked(with_filler(X, MASK), MASK)
    whole = array(layer(x, x, use_causal_mask=True))
    for row in range(4):
        alone = X[row, MASK[row]][None]
        assert_close(whole[row, MASK[row]], layer(alone, alone, use_causal_mask=True)[0])
    cache = layer.empty_cache(5, 5)
    for part in slice(0, 3), slice(3, 5):
        x = masked(X[:, part], MASK[:, part])
        found, cache = layer(x, x, use_causal_mask=True, cache=cache, cache_index=part.start)
        assert_close(found, whole[:, part])


def stream(*parts):
    model = keras.Sequential([keras.Input(batch_shape=(5, None, 4)), *parts])
    randomize(model)
    return model


@pytest.mark.parametrize("library", [layers, keras.layers], ids=["ours", "stock"])
def test_a_chunk_that_cuts_a_window_of_subsample_is_told(library):
    model = stream(layers.Subsample(2), keras.layers.Dense(2), library.GRU(3, stateful=True))
    with pytest.warns(UserWarning, match="multiple of 2 non-padding time steps"):
        model(X[:, :3])


@pytest.mark.filterwarnings("error::UserWarning")
def test_chunks_of_whole_windows_equal_the_whole_sequence():
    model, x = stream(layers.Subsample(2), layers.GRU(3, stateful=True)), normal(5, 6, 4)
    whole = model(x)
    layers.reset_states(model)
    model(x[:, :4])
    assert_close(model(x[:, 4:]), whole)
    stream(layers.Subsample(2), layers.GRU(3))(X)
