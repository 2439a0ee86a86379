"""`replace_layers` against the model that it is given."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers as stock
from keras import ops

import keras_seqlab as ksl
from keras_seqlab.models import replace_layers
from tests.helpers import MASK, array, assert_close, normal, quick_on_torch_only, randomize

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("error::UserWarning")]

X = normal(5, 5, 4)
IDS = MASK * np.arange(1, 6)


def kinds(model):
    return [type(layer) for layer in model._flatten_layers()]


def passing_masks(layer):
    layer.supports_masking = True  # Keras 3.16 drops them
    return layer


def halved(x):
    return x / 2


class Scale(keras.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return x * self.factor


@quick_on_torch_only
def test_nested_shared_and_frozen_layers(tmp_path):
    shared = stock.GRU(4, return_sequences=True, name="shared")
    inner = keras.Sequential(
        [stock.Bidirectional(stock.LSTM(2, return_sequences=True)), shared], name="inner"
    )
    first, second = keras.Input((None, 4), name="first"), keras.Input((None, 4), name="second")
    x = stock.MultiHeadAttention(2, 2)(inner(first), shared(second), use_causal_mask=True)
    _, *state = stock.RNN(stock.LSTMCell(3), return_state=True)(stock.BatchNormalization()(2 * x))
    outputs = {"last": stock.LSTM(3, go_backwards=True)(x, initial_state=state), "steps": x}
    original = keras.Model({"first": first, "second": second}, outputs)
    original.set_weights([np.abs(weight) / 2 for weight in randomize(original)])
    inner.trainable = False
    shared.trainable = True
    original.weights[-1].trainable = False

    model = replace_layers(original)
    inputs = {"first": X, "second": normal(5, 3, 4, seed=1)}
    assert_close(model(inputs), original(inputs))
    assert not [kind for kind in kinds(model) if issubclass(kind, stock.RNN | stock.Bidirectional)]
    assert ksl.layers.MultiHeadAttention in kinds(model)
    assert model.get_layer("shared") is model.get_layer("inner").get_layer("shared")
    for each in model, original:
        assert not each.get_layer("inner").trainable
    assert {id(w) for w in model.weights}.isdisjoint(map(id, original.weights))

    def frozen(each):
        return sorted(float(array(w).sum()) for w in each.weights if not w.trainable)

    assert frozen(model) == frozen(original)
    model.get_layer("inner").save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), inner(X))


def test_padded_steps_and_a_compiled_model():
    original = keras.Sequential(
        [
            stock.Embedding(6, 4, mask_zero=True),
            passing_masks(stock.SimpleRNN(3, return_sequences=True)),
            stock.Dense(2),
        ]
    )
    original.compile(keras.optimizers.SGD(0.5), lambda y, p: ops.sum((y - p) ** 2, -1), metrics=["mae"])
    original.build((None, None))
    model = replace_layers(original)
    for each in model, original:
        each.train_on_batch(IDS, normal(5, 5, 2))
    assert_close(model(IDS), original(IDS))
    assert model.optimizer is not original.optimizer


@quick_on_torch_only
def test_the_layers_around_keep_what_they_hold():
    norm, lookup = stock.Normalization(), stock.TimeDistributed(stock.GRU(2, activation=halved))
    norm.adapt(3 * X + 1)
    parts = [norm, Scale(), stock.Lambda(lambda x: ops.stack([x, halved(x)], axis=2)), lookup]
    original = keras.Sequential([keras.Input(batch_shape=X.shape), *parts, stock.LSTM(2, stateful=True)])
    randomize(parts[1])
    original(X)
    model = replace_layers(original)
    assert type(model.layers[3].layer) is ksl.layers.GRU
    assert_close(model(X), original(X))


def test_an_adapted_vocabulary_is_kept():
    lookup = stock.IntegerLookup()
    lookup.adapt(np.array([7, 9, 9]))
    inputs = keras.Input((2,), dtype="int64")
    original = keras.Model(inputs, stock.GRU(2)(stock.Embedding(3, 2)(lookup(inputs))))
    assert replace_layers(original).layers[1].get_vocabulary() == lookup.get_vocabulary() == [-1, 9, 7]


def test_a_model_that_is_not_built():
    model = replace_layers(keras.Sequential([stock.Bidirectional(stock.GRU(2)), stock.Dense(1)]))
    assert model(X).shape == (5, 1)
    assert kinds(model).count(ksl.layers.GRU) == 2


class Block(keras.Layer):
    def build(self, shape):
        self.attention = stock.MultiHeadAttention(1, 2, name="attention")
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: Block(name="block")(x), "'attention', inside 'block', stays"),
        (lambda x: stock.RNN([stock.GRUCell(2), stock.GRUCell(2)])(x), "RNN .* stays"),
        (lambda x: stock.GRU(2, zero_output_for_mask=True)(x), "zero_output_for_mask"),
        (lambda x: stock.MultiHeadAttention(1, 2)(*[ops.expand_dims(x, 2)] * 2), "batch, time, features"),
    ],
)
@quick_on_torch_only
def test_a_layer_that_stays_is_named(make, message):
    inputs = keras.Input((5, 4))
    original = keras.Model(inputs, make(inputs))
    with pytest.warns(UserWarning, match=message):
        assert_close(replace_layers(original)(X), original(X))


def dropping_masks(layer):
    layer.supports_masking = False
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda x: stock.GRU(2)(dropping_masks(stock.GRU(2, return_sequences=True))(x)),
        lambda x: keras.Sequential([dropping_masks(stock.GRU(2, return_sequences=True)), stock.GRU(2)])(x),
        lambda x: stock.Dense(2)(dropping_masks(stock.GRU(2, return_sequences=True))(x)),
        lambda x: stock.Flatten()(stock.MultiHeadAttention(1, 2)(x, x)),
        lambda x: stock.GlobalAveragePooling1D()(x + stock.MultiHeadAttention(1, 2)(x, x)),
    ],
)
@quick_on_torch_only
def test_it_tells_where_the_original_reads_padding(make):
    warnings.filterwarnings("ignore", ".*destroy the mask")
    inputs = keras.Input((5,), dtype="int32")
    original = keras.Model(inputs, make(stock.Embedding(6, 4, mask_zero=True)(inputs)))
    randomize(original)
    with pytest.warns(UserWarning, match="the original counts padding"):
        replace_layers(original)


@quick_on_torch_only
def test_it_tells_where_time_distributed_drops_the_mask():
    warnings.filterwarnings("ignore", ".*destroy the mask")

    def tagger(top, mask_zero=True):
        front = [keras.Input((5,), dtype="int32"), stock.Embedding(6, 4, mask_zero=mask_zero)]
        return keras.Sequential([*front, passing_masks(stock.GRU(2, return_sequences=True)), top])

    def wrapper():
        return stock.TimeDistributed(stock.Dense(3), name="top")

    replace_layers(tagger(wrapper(), mask_zero=False))  # any warning is an error here
    replace_layers(tagger(stock.Dense(3)))
    if wrapper().supports_masking:  # before Keras 3.16
        model = replace_layers(tagger(wrapper()))
    else:
        with pytest.warns(UserWarning, match="TimeDistributed 'top' drops the mask"):
            model = replace_layers(tagger(wrapper()))
        model.get_layer("top").supports_masking = True
    model.compile("sgd", "mse")
    y = normal(5, 5, 3)
    assert_close(model.test_on_batch(IDS, np.where(MASK[..., None], y, 9)), model.test_on_batch(IDS, y))


@quick_on_torch_only
def test_a_mask_that_is_passed_on_by_hand_still_is():
    parts = stock.Conv1D(2, 3, padding="causal"), stock.GRU(2, return_sequences=True)
    parts = map(passing_masks, [*parts, stock.TimeDistributed(stock.Dense(1))])
    original = keras.Sequential(
        [keras.Input((3,), dtype="int32"), stock.Embedding(6, 4, mask_zero=True), *parts]
    )
    model, ids = replace_layers(original), np.array([[1, 2, 0]])
    model.compile("sgd", "mse")
    assert_close(*(model.test_on_batch(ids, np.array([[[1.0], [1.0], [last]]])) for last in (0, 9)))


@quick_on_torch_only
def test_weights_that_are_excluded_from_decay_stay_so():
    original = keras.Sequential([keras.Input((5, 4)), stock.GRU(2), stock.Dense(1)])
    randomize(original)
    optimizer = keras.optimizers.SGD(0.1, weight_decay=1.0)
    optimizer.exclude_from_weight_decay([original.layers[1].kernel], ["bias"])
    original.compile(optimizer, "mse")
    model = replace_layers(original)
    for each in (original, model):
        each.train_on_batch(X, np.ones((5, 1)))
    assert_close(model.get_weights(), original.get_weights())


class Times(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        return x * self.factor


@quick_on_torch_only
def test_layers_and_schedules_that_were_never_meant_to_be_saved():
    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1

    original = keras.Sequential([keras.Input((None, 4)), Times(3), stock.GRU(2)])
    original.compile("sgd", "mse", metrics=[keras.metrics.MeanMetricWrapper(halved)])
    assert_close(replace_layers(original)(X), original(X))
    original.compile(keras.optimizers.SGD(Constant()), "mse")
    with pytest.warns(UserWarning, match="not compiled"):
        assert not replace_layers(original).compiled
    original.compile("sgd", "mse")
    original.layers[0].factor = 5
    with pytest.warns(UserWarning, match="even without padding"):
        replace_layers(original)
    with pytest.raises(ValueError, match="`get_config`"):
        replace_layers(keras.Sequential([keras.Input((None, 4)), Times(np.ones(4))]))


def test_refusals():
    class Own(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match="Sequential or Functional"):
        replace_layers(Own())
    embedding = stock.ReversibleEmbedding(6, 4)
    tied = keras.Sequential([keras.Input((5,)), embedding, stock.GRU(4, return_sequences=True)])
    tied.add(ksl.layers.MaskedLMHead(embedding))
    with pytest.raises(ValueError, match="belong to another"):
        replace_layers(tied)


@quick_on_torch_only
def test_the_penalty_on_a_wrappers_outputs_stays():
    wrapper = stock.Bidirectional(stock.GRU(2), activity_regularizer=keras.regularizers.L2(0.5))
    original = keras.Sequential([keras.Input((None, 4)), wrapper])
    model = replace_layers(original)
    assert_close(model(X[:1]), outputs := array(original(X[:1])))
    assert_close(sum(map(array, model.losses)), 0.5 * np.square(outputs).sum())
