"""A stream gives what the whole sequence would give, or refuses the model."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers as stock
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import layers
from keras_seqlab.models import Stream
from tests.helpers import SLOW_WHERE_COMPILED, assert_close, normal, quick_on_torch_only, randomize
from tests.models import streams
from tests.models.streams import STEPS, chain, cut, joined, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def sequential(*steps, shape=(None, 3), batch_size=None):
    model = keras.Sequential([keras.Input(shape, batch_size), *steps])
    randomize(model)
    return model


def streamed(stream, x, size):
    parts = [stream(x[:, start : start + size]) for start in range(0, x.shape[1], size)]
    return np.concatenate([*parts, stream.finish()], axis=1)


@pytest.fixture(scope="module")
def small():
    return sequential(stock.Masking(), layers.Subsample(2), layers.GRU(2, learn_initial_state=True, **STEPS))


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW_WHERE_COMPILED) for name in streams.MODELS])
def test_chunks_of_any_size_equal_the_whole(name):
    model = streams.made(name)
    stream = Stream(model)
    for seed in range(4):
        generator = np.random.default_rng(seed)
        time = 19 + seed % 2
        inputs = streams.sequence(model, generator, time)
        ends = np.cumsum(generator.choice([0, 1, 1, 5, 6, 7, 8], time))
        parts = [stream(cut(inputs, *pair)) for pair in itertools.pairwise([0, *ends[ends < time], time])]
        parts.append(stream.finish())
        assert_close({key: joined([part[key] for part in parts]) for key in parts[0]}, whole(model, inputs))


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW_WHERE_COMPILED) for name in streams.MODELS])
def test_sequences_in_one_batch_go_at_their_own_pace(name):
    model, generator = streams.made(name), np.random.default_rng(0)
    rows = [streams.sequence(model, generator, time) for time in (17, 19, 20)]
    masks = [np.isin(np.arange(32), generator.choice(32, time, replace=False)) for time in (17, 19, 20)]

    def spread(*inputs):
        if inputs[0].shape == (1, 2):
            return np.concatenate(inputs)
        filler = np.nan if inputs[0].dtype.kind == "f" else 1000
        batch = np.full((3, 32, *inputs[0].shape[2:]), filler, inputs[0].dtype)
        batch[np.array(masks)] = np.concatenate(inputs, axis=1)[0]
        return batch

    batch, stream = keras.tree.map_structure(spread, *rows), Stream(model)
    parts = [stream(cut(batch, at, at + 4), mask=np.array(masks)[:, at : at + 4]) for at in range(0, 32, 4)]
    parts.append(stream.finish())
    for row, inputs in enumerate(rows):
        found = {key: joined([part[key] for part in parts], row) for key in parts[0]}
        assert_close(found, whole(model, inputs))


def test_every_recurrent_layer_is_among_those_streamed():
    public = {name: getattr(layers, name) for name in layers.__all__}
    recurrent = {name for name, value in public.items() if layers.Recurrent in getattr(value, "__mro__", ())}
    assert recurrent - streams.one_way_cells().keys() == {"Recurrent"}


@pytest.mark.contract
def test_a_sequence_ends_or_is_reset_alone(small):
    x, stream = normal(3, 6, 3), Stream(small)
    first = stream(x[:, :3])
    ended = stream.finish([1])
    stream.reset([False, False, True])
    rest = stream(x[:, 3:]), stream.finish()
    assert_close(joined([first, ended, *rest], 0), small(x[:1]))
    assert_close(joined([first, ended], 1), small(x[1:2, :3]))
    for row in (1, 2):
        assert_close(joined(rest, row), small(x[row : row + 1, 3:]))
    assert stream(x[:1, :3]).shape == (1, 1, 2)  # another batch size


@quick_on_torch_only
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("keeps_the_mask", [False, True])
def test_stock_layers_under_a_mask(zeros, keeps_the_mask):
    first = stock.LSTM(2, zero_output_for_mask=zeros, **STEPS)
    first.supports_masking = keeps_the_mask
    model, x = sequential(stock.Masking(), first, layers.GRU(2, **STEPS)), normal(2, 6, 3)
    x[0, [0, 2, 3]] = x[1, 5] = 0
    assert_close(np.ma.getdata(streamed(Stream(model), x, 2)), model(x))


@quick_on_torch_only
def test_a_summary_is_that_of_the_sequence_so_far():
    model, x = sequential(layers.LSTM(4), stock.Dense(2), shape=(6, 3)), normal(2, 6, 3)
    free = sequential(*model.layers)
    stream = Stream(model)
    for stop in (2, 4, 6):
        assert_close(stream(x[:, stop - 2 : stop]), free(x[:, :stop]))


@quick_on_torch_only
def test_a_stateful_model_is_left_alone():
    model = sequential(
        layers.GRU(2, stateful=True, **STEPS), stock.GRU(2, stateful=True, **STEPS), batch_size=2
    )
    x = normal(2, 6, 3)
    found = streamed(Stream(model), x[:1], 2)
    assert_close(found, model(x)[:1])


@quick_on_torch_only
def test_mixed_precision_carries_float32():
    layer = layers.LSTM(1, dtype="mixed_bfloat16", return_state=True)
    inputs = keras.Input((None, 1))
    model = keras.Model(inputs, layer(inputs)[2])
    layer.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.array([20, 20, 0.01, 0])])
    stream = Stream(model)
    stream(np.ones((1, 512, 1)))
    cells = [stream(np.ones((1, 1, 1))) for _ in range(20)]
    assert_close(cells[-1].astype("float32"), [[5.32]], 0.005)


class Reading(layers.Recurrent):
    def build_cell(self, input_dim):
        self.add_kernel((input_dim, self.units))
        self.add_state("hidden", (self.units,))

    def step(self, projected, state, cell):
        hidden = ops.tanh(projected + state[0] + ops.sum(cell.context, axis=1))
        return hidden, (hidden,)


@quick_on_torch_only
def test_a_context_comes_whole_with_each_chunk():
    x, memory = keras.Input((None, 3)), keras.Input((4, 2))
    model = keras.Model([x, memory], Reading(2, **STEPS)(x, context=stock.Masking(1.0)(memory)))
    x, memory, stream = normal(2, 4, 3), normal(2, 4, 2), Stream(model)
    memory[0, 2:] = 1
    assert_close(
        np.concatenate([stream([x[:, :2], memory]), stream([x[:, 2:], memory])], 1), model([x, memory])
    )


def test_streams_share_their_code_and_nothing_else(small, monkeypatch):
    x = normal(8, 6, 3)
    expected = ops.convert_to_numpy(small(x))
    streamed(Stream(small), x[:1], 1)
    monkeypatch.setattr("keras_seqlab.models.stream.stream.Plan", None)  # another could not be made
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda row: streamed(Stream(small), row[None], 1), x)
    assert_close(np.concatenate(list(found)), expected)


@quick_on_torch_only
def test_a_stream_follows_the_weights_and_keeps_no_model_alive(tmp_path):
    model, x = sequential(layers.GRU(2, **STEPS)), normal(1, 4, 3)
    stream = Stream(model)
    streamed(stream, x, 2)
    randomize(model, seed=2)
    assert_close(streamed(stream, x, 2), model(x))
    model.save(tmp_path / "model.keras")
    assert_close(streamed(Stream(keras.saving.load_model(tmp_path / "model.keras")), x, 2), model(x))
    inputs = keras.Input((None, 3))
    dropped = weakref.ref(Stream(keras.Model(inputs, stock.Dense(2)(inputs)))._plan)
    del inputs
    gc.collect()
    assert dropped() is None


@quick_on_torch_only
def test_padding_in_the_outputs_reaches_a_decoder(small):
    x = normal(2, 8, 3)
    x[1, 2:] = 0
    outputs = Stream(small)(x)
    assert outputs.mask[..., 0].tolist() == [[False] * 4, [False, True, True, True]]
    assert str(ksl.decoding.ctc_greedy(outputs)) == str(ksl.decoding.ctc_greedy(small(x)))


def test_a_layer_of_ones_own_is_taken_on_a_promise_that_is_tried():
    alone, summing = stock.Lambda(lambda x: x**2), stock.Lambda(lambda x: ops.cumsum(x, axis=1), name="sums")
    model, x = sequential(alone), normal(1, 4, 3)
    assert_close(streamed(Stream(model, per_step=[alone]), x, 2), x**2)
    with pytest.raises(ValueError, match="Lambda 'sums' is listed in `per_step`, but"):
        Stream(sequential(summing), per_step=[summing])


@quick_on_torch_only
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(
    "function",
    [lambda x: ops.flip(x, 1), lambda x: ops.flip(x, 0), lambda x: ops.roll(x, -1, 1)],
    ids=["reversed", "other sequence", "next step"],
)
def test_a_false_promise_is_found_out(function, dtype):
    inputs, layer = (
        keras.Input((None,), dtype=dtype),
        stock.Lambda(function, output_shape=lambda shape: shape),
    )
    with pytest.raises(ValueError, match="is listed in `per_step`, but"):
        Stream(keras.Model(inputs, layer(inputs)), per_step=[layer])


def test_a_stream_follows_changes_that_no_variable_shows():
    norm, dense, x = stock.Normalization(), stock.Dense(2, "softmax"), normal(1, 2, 3)
    model = keras.Sequential([keras.Input((None, 3)), norm, dense])
    stream = Stream(model)

    def with_lora():
        dense.enable_lora(1)
        dense.lora_kernel_b.assign(np.ones((1, 2)))

    streamed(stream, x, 2)
    for change in lambda: norm.adapt(3 * x + 1), lambda: setattr(dense, "activation", ops.tanh), with_lora:
        change()
        assert_close(streamed(stream, x, 2), model(x))


@quick_on_torch_only
def test_subsampling_by_one_closes_the_gaps():
    model = sequential(stock.Masking(), layers.Subsample(1), stock.Conv1D(2, 2, padding="causal"))
    x = normal(1, 6, 3) * np.array([0, 1, 1, 0, 1, 1], "float32")[:, None]
    assert_close(streamed(Stream(model), x, 2), model(x)[:, :4])


class Peeking(layers.SimpleRNN):
    def project(self, inputs, cell):
        return super().project(ops.roll(inputs, -1, axis=0), cell)


def at_two_moments(x):
    return stock.Add(name="culprit")([layers.Subsample(2, mode="pick")(x), stock.Conv1D(3, 1, strides=2)(x)])


def under_two_masks(x):
    halves = [chain(x, stock.Masking(value), layers.Subsample(2)) for value in (0.0, 1.0)]
    return stock.Add(name="culprit")(halves)


NAME = {"name": "culprit"}
REFUSED = {
    "is bidirectional": lambda x: layers.WeightNoise(layers.BRNN(layers.GRU(2), **NAME))(x),
    "is bidirectional,": lambda x: stock.Bidirectional(stock.GRU(2), **NAME)(x),
    "has `go_backwards": lambda x: keras.Sequential([layers.GRU(2, go_backwards=True, **NAME)])(x),
    "has `padding='same'": lambda x: layers.Masked(stock.Conv1D(2, 3, padding="same", **NAME))(x),
    "adds steps": lambda x: chain(x, stock.ZeroPadding1D(1, **NAME), stock.Conv1D(2, 3)),
    "attends": lambda x: layers.TransformerEncoder(4, 1, **NAME)(x),
    "scores whole": lambda x: layers.CRF(3, **NAME)(x),
    "is not known": lambda x: stock.Lambda(lambda x: x, **NAME)(x),
    "works along the time": lambda x: stock.LayerNormalization(axis=[1, 2], **NAME)(x),
    "works along": lambda x: stock.Flatten(**NAME)(x),
    "moves values": lambda x: stock.Reshape((3, 6), **NAME)(x),
    "is called with `training": lambda x: stock.BatchNormalization(**NAME)(x, training=True),
    "gives each step a summary": lambda x: layers.GRU(2, **NAME)(x, initial_state=layers.GRU(2)(x)),
    "reads other steps": lambda x: Peeking(2, **NAME)(x),
    "reads a whole sequence": lambda x: Reading(3, **NAME)(x, context=x),
    "joins sequences": at_two_moments,
    "joins sequences whose": under_two_masks,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_layer_that_may_look_ahead_is_refused_by_name(reason):
    inputs = keras.Input((6, 3))
    model = keras.Model(inputs, REFUSED[reason](inputs))
    with pytest.raises(ValueError, match=f"cannot be streamed: .*'culprit' {reason}"):
        Stream(model)


def test_bad_arguments(small):
    with pytest.raises(ValueError, match="Sequential or Functional"):
        Stream(layers.GRU(2))
    stream = Stream(small)
    for shape in [(5, 3), (1, 5, 4)]:
        with pytest.raises(ValueError, match=r"shape \(batch, time, 3\)"):
            stream(np.ones(shape))
    with pytest.raises(ValueError, match=r"`mask` needs the shape \(batch, time\)"):
        stream(np.ones((1, 1, 3)), mask=[True])
    assert stream.finish().shape == (1, 0, 2)
    stream.finish([0])  # it does not fix the batch size
    stream(np.ones((2, 1, 3)))
    stream.reset()
    stream([[[1, 2, 3]]])
    with pytest.raises(ValueError, match="carries a batch of 1"):
        stream(np.ones((2, 1, 3)))
    with pytest.raises(ValueError, match="indices in the batch of 1"):
        stream.reset([1])


@quick_on_torch_only
def test_the_caller_may_reuse_its_arrays_before_finish():
    steps, start = keras.Input((None, 3)), keras.Input((2,))
    model = keras.Model(
        [steps, start], layers.GRU(2, **STEPS)(layers.Subsample(2)(steps), initial_state=start)
    )
    randomize(model)
    inputs, stream = [normal(1, 1, 3), normal(1, 2, seed=1)], Stream(model)
    wanted = ops.convert_to_numpy(model(inputs))
    stream(inputs)  # half a group, so the GRU has not begun
    for values in inputs:
        values[:] = 9
    assert_close(stream.finish(), wanted)
