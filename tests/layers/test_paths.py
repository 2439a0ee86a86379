"""Which path a recurrent layer takes, and that a kernel never stands in the way of what the loop allows."""

import signal
import sys
from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab import _backend, layers
from keras_seqlab.layers.recurrent import _shortcuts
from keras_seqlab.layers.recurrent.kernels import batch, machine_code
from tests.helpers import (
    BACKEND,
    MASK,
    SLOW_WHERE_COMPILED,
    array,
    assert_close,
    derivative,
    gradients,
    normal,
    quick_on_torch_only,
    run_python,
    with_filler,
)
from tests.layers.kernels import CELLS, built, paths, score
from tests.reference import recurrent

pytestmark = pytest.mark.usefixtures("with_kernels")

X = normal(5, 5, 4)


def only_on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"it uses {backend}'s own functions")


def blstm_model(**compiling):
    layer = built(layers.BRNN(layers.PeepholeLSTM(3, return_sequences=True)))
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), layer])
    model.compile(keras.optimizers.SGD(0.5), "mse", **compiling)
    return model


def has_reason(layer, words):
    (path,) = paths(layer)
    return path.startswith("loop, because ") and words in path


@pytest.fixture
def kernel_calls(monkeypatch):
    """The passes of machine code that have run."""
    calls = []

    def counted(name, run):
        return lambda: lambda *arguments: calls.append(name) or run(*arguments)

    for name in ("forward", "backward"):
        monkeypatch.setattr(machine_code, name, counted(name, getattr(machine_code, name)()))
    return calls


@pytest.mark.contract
@pytest.mark.parametrize(
    "compiling",
    [
        {},
        *[{"steps_per_execution": 2}] * (BACKEND != "torch"),  # Keras 3.15 refuses it there
        pytest.param({"run_eagerly": True}, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_really_run_in_the_steps_of_keras(compiling, kernel_calls):
    model, x, y = blstm_model(**compiling), with_filler(X, MASK, 0)[:4], normal(4, 5, 6)
    assert paths(model) == {"not called yet"}
    for run, passes in [
        (partial(model.fit, x, y, batch_size=2, verbose=0), {"forward", "backward"}),
        (partial(model.evaluate, x, y, batch_size=2, verbose=0), {"forward"}),
        (partial(model.predict, x, batch_size=2, verbose=0), {"forward"}),
        (partial(model, x), {"forward"}),
    ]:
        kernel_calls.clear()
        run()
        assert set(kernel_calls) == passes
        assert paths(model) == {"CPU kernel"}


def test_they_can_be_turned_off_for_a_while_or_for_good(kernel_calls):
    layer = layers.GRU(3)
    with layers.use_kernels(False):
        layer(X)
    assert has_reason(layer, "turned off")
    layers.use_kernels(False)
    try:
        layer(X)
    finally:
        layers.use_kernels("auto")
    assert not kernel_calls
    layer(X)
    assert kernel_calls == ["forward"]
    with pytest.raises(ValueError, match="`mode` must be one of"):
        layers.use_kernels("off")


@pytest.mark.slow
def test_the_environment_turns_them_off(monkeypatch):
    monkeypatch.setenv("SEQLAB_KERNELS", "0")
    call = "import sys, numpy, keras_seqlab as k; g = k.layers.GRU(2); g(numpy.ones((1, 1, 1)))"
    shown = run_python("-c", f"{call}; print(k.layers.paths_taken(g), 'numba' in sys.modules)").stdout
    assert "turned off'} False" in shown


def test_without_numba_the_loop_runs_and_names_the_extra(monkeypatch):
    layer = built(layers.GRU(3))
    wanted = layer(X)
    monkeypatch.setattr(_shortcuts, "_without_numba", _shortcuts._without_numba.__wrapped__)
    monkeypatch.delattr(sys.modules[machine_code.__package__], "machine_code")
    monkeypatch.delitem(sys.modules, machine_code.__name__)
    monkeypatch.setitem(sys.modules, "numba", None)
    assert_close(layer(X), wanted)
    assert has_reason(layer, "keras-seqlab[fast]")


class Halved(layers.GRU):
    def step_weights(self):
        return {name: weight / 2 for name, weight in super().step_weights().items()}


class Renamed(layers.GRU):
    pass


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.SimpleRNN(3, "relu"), "equations"),
        (lambda: layers.GRU(3, recurrent_activation="hard_sigmoid"), "equations"),
        (lambda: layers.LSTM(3, cell_clip=0.1), "equations"),
        (lambda: Halved(3), "equations"),
        (lambda: layers.LSTM(3, dtype="mixed_bfloat16"), "bfloat16"),
    ],
)
@quick_on_torch_only
def test_other_equations_and_dtypes_take_the_loop(make, reason):
    layer = layers.BRNN(make())
    layer(X)
    assert has_reason(layer, reason)


def test_a_subclass_keeps_its_own_projection_of_the_inputs():
    class Doubled(layers.SimpleRNN):
        def project(self, inputs, cell):
            return super().project(2 * inputs, cell)

    layer = built(Doubled(3, return_sequences=True))
    assert_close(layer(X)[0], recurrent.simple(layer.get_weights(), 2 * X[0])[0])


@pytest.mark.parametrize(
    "backward_layer",
    [
        partial(layers.GRU, 2),
        partial(layers.LSTM, 3),
        partial(Renamed, 3),
        partial(layers.GRU, 3, use_bias=False, dropout=0.5),
        partial(layers.GRU, 3, activity_regularizer="l2"),
    ],
)
def test_directions_that_differ_are_each_run_as_they_are(backward_layer):
    forward, backward = layers.GRU(3), backward_layer(go_backwards=True)
    layer = built(layers.BRNN(forward, backward_layer=backward))
    both = layer(X, mask=MASK)
    assert paths(layer) == {"CPU kernel"}
    assert len(layer.losses) == (backward.activity_regularizer is not None)
    assert_close(both, np.hstack([array(forward(X, mask=MASK)), array(backward(X, mask=MASK))]))


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch traces nothing")
def test_an_own_trace_takes_the_loop_unless_it_asks():
    layer = built(layers.GRU(3))
    wanted = _backend.compiled(lambda x: layer(x))(X)
    assert has_reason(layer, "use_kernels(True)")
    with layers.use_kernels(True):
        assert_close(_backend.compiled(lambda x: layer(x))(X), wanted)
    assert paths(layer) == {"CPU kernel"}


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch traces nothing")
def test_an_own_trace_inside_predict_takes_the_loop():
    class Tracing(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = built(layers.GRU(3))

        def call(self, x):
            return _backend.compiled(lambda x: self.gru(x))(x)

    model = Tracing()
    model.predict_on_batch(X)
    assert has_reason(model, "outside Keras's own steps")


def equal_on_both_paths(function):
    found = function()
    with layers.use_kernels(False):
        assert_close(found, function())


def test_vmap_and_second_derivatives_in_eager_code():
    layer, x = built(layers.GRU(2)), ops.array(normal(2, 2, 3, 4))
    equal_on_both_paths(lambda: _backend.vmap(layer, x))
    slope = derivative(lambda x: score(layer(x, mask=MASK[1:3, 1:4])))
    equal_on_both_paths(lambda: gradients(lambda x: score(slope(x)), layer, x[0]))


@only_on("tensorflow")
class TestTensorFlow:
    def test_jit_compile(self):
        model = blstm_model(jit_compile=True)
        assert_close(model.predict_on_batch(X), blstm_model().predict_on_batch(X))
        assert has_reason(model, "XLA")

    def test_a_gradient_penalty_in_an_own_train_step(self):
        import tensorflow as tf

        class Critic(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = score(derivative(lambda x: score(self(x)))(data[0]))
                self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
                return {"loss": loss}

        def trained():
            model = Critic([keras.Input((5, 4)), built(layers.GRU(2))])
            model.compile("sgd")
            model.fit(X, X, batch_size=5, shuffle=False, verbose=0)
            return model.get_weights()

        equal_on_both_paths(trained)

    def test_jacobians_forward_mode_and_gradients_of_a_graph(self):
        import tensorflow as tf

        layer, x = built(layers.GRU(2)), tf.constant(normal(1, 2, 4))

        def found():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x)
            with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
                pushed = accumulator.jvp(layer(x))
            twice = tf.function(lambda x: tf.gradients(tf.gradients(layer(x), x)[0] ** 2, x)[0])
            return [tape.jacobian(y, x), pushed, twice(x)]

        with layers.use_kernels(True):
            equal_on_both_paths(found)

    def test_a_trained_model_is_saved_without_a_call_to_the_host(self, tmp_path):
        import tensorflow as tf

        model = blstm_model()
        model.train_on_batch(X, normal(5, 5, 6))
        wanted, module = model.predict_on_batch(X), tf.Module()
        module.model, module.serve = model, tf.function(model)
        module.serve(X)
        tf.saved_model.save(module, tmp_path)
        assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
        loaded = tf.saved_model.load(tmp_path)
        assert_close(loaded.serve(X), wanted)


@only_on("jax")
class TestJax:
    def test_forward_mode_and_export_after_predict(self):
        import jax

        model = blstm_model()
        wanted = model.predict_on_batch(X)
        assert_close(jax.jvp(model, (X,), (X,))[0], wanted)
        with layers.use_kernels(True):
            exported = jax.export.export(jax.jit(lambda x: model(x)))(X)
        assert_close(exported.call(X), wanted)

    def test_vmap_of_a_gradient_that_asked(self):
        import jax

        layer = built(layers.GRU(2))
        with layers.use_kernels(True):
            equal_on_both_paths(lambda: jax.vmap(jax.grad(lambda x: score(layer(x))))(normal(3, 2, 3, 4)))

    @pytest.mark.contract
    @pytest.mark.parametrize("method", ["fit", "predict", "train_on_batch"])
    def test_ctrl_c_in_a_step_keeps_the_weights(self, method, monkeypatch):
        model, calls, mask_of = blstm_model(), [], batch._mask

        def interrupted(inputs):
            calls.append(calls or signal.raise_signal(signal.SIGINT))
            return mask_of(inputs)

        monkeypatch.setattr(batch, "_mask", interrupted)
        data = (X,) if method == "predict" else (X, normal(5, 5, 6))
        with pytest.raises(KeyboardInterrupt):
            getattr(model, method)(*data, **({} if "batch" in method else {"batch_size": 1, "verbose": 0}))
        assert len(calls) == (1 if method == "predict" else 2)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def test_several_devices(self, monkeypatch):
        monkeypatch.setattr("jax.device_count", lambda: 2)
        layer = layers.GRU(2)
        layer(X)
        assert has_reason(layer, "several devices")


@only_on("torch")
class TestPyTorch:
    def test_jacobians_forward_mode_and_tracing(self):
        import torch
        from torch.autograd import forward_ad

        layer, x = built(layers.BRNN(layers.GRU(2))), torch.tensor(normal(1, 2, 4))

        def found():
            with forward_ad.dual_level():
                pushed = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
            traced = torch.jit.trace(layer, x, check_trace=False)
            return [torch.autograd.functional.jacobian(layer, x, vectorize=True), pushed, traced(2 * x)]

        equal_on_both_paths(found)

    @pytest.mark.parametrize("return_sequences", [False, True])
    def test_shapes_are_inferred_without_a_loop(self, return_sequences, monkeypatch):
        layer = layers.BRNN(layers.LSTM(2, return_sequences=return_sequences, return_state=True))
        wanted = [(None, *output.shape[1:]) for output in layer(X)]
        monkeypatch.setattr(_backend, "scan", None)
        specs = keras.layers.Lambda(lambda x: [*layer(x)]).compute_output_shape((None, 5, 4))
        assert [tuple(shape) for shape in specs] == wanted

    def test_outputs_that_stand_apart_may_be_changed_in_place(self):
        forward, backward = built(layers.BRNN(layers.GRU(2, return_sequences=True), None))(X)
        wanted = array(forward + backward)
        forward += backward
        assert_close(forward, wanted)

    def test_a_direction_s_hook_is_called(self):
        layer, seen = built(layers.BRNN(layers.GRU(2))), []
        layer.backward_layer.register_forward_hook(lambda *_: seen.append(True))
        layer(X)
        assert seen == [True]


class TestCudnn:
    """The route through the stock layer, which on a CPU ends in that layer's loop."""

    @pytest.fixture(autouse=True)
    def _as_on_a_gpu(self, monkeypatch):
        monkeypatch.setattr(_backend, "has_cudnn", lambda cell: True)
        monkeypatch.setattr(_backend, "device_type", lambda tensor: "gpu")

    @pytest.mark.contract
    @pytest.mark.parametrize(
        ("make", "mask"),
        [
            (lambda **options: layers.BRNN(layers.LSTM(3, learn_initial_state=True, **options)), MASK),
            pytest.param(partial(layers.GRU, 3, go_backwards=True), MASK, marks=SLOW_WHERE_COMPILED),
            pytest.param(partial(layers.GRU, 3, use_bias=False), None, marks=SLOW_WHERE_COMPILED),
            pytest.param(partial(layers.CoupledLSTM, 3, use_bias=False), None, marks=SLOW_WHERE_COMPILED),
        ],
    )
    def test_it_equals_the_plain_loop(self, make, mask):
        x, found = X if mask is None else with_filler(X, mask), {}
        for mode in (True, False):
            options = {"return_sequences": True, "return_state": True, "dropout": 0.3, "seed": 0}
            layer = built(make(**options))
            with layers.use_kernels(mode):
                found[mode] = gradients(
                    lambda x, layer=layer: score(layer(x, mask=mask, training=True)), layer, x, graph=True
                )
            assert (paths(layer) == {"cuDNN"}) == mode
        assert_close(found[True], found[False])

    @pytest.mark.parametrize("policy", ["float32", pytest.param("mixed_float16", marks=SLOW_WHERE_COMPILED)])
    def test_it_trains_and_adds_nothing_to_the_model(self, policy, tmp_path, monkeypatch):
        def make():
            layer = built(layers.LSTM(3, dtype=policy))
            model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), layer])
            model.compile("sgd", "mse")
            model.train_on_batch(with_filler(X, MASK, 0), normal(5, 3))
            return model

        model = make()
        assert paths(model) == {"cuDNN"}
        model.save_weights(tmp_path / "model.weights.h5")
        monkeypatch.undo()
        plain = make()
        assert len(model.variables) == len(plain.variables)
        assert_close(model.get_weights(), plain.get_weights(), 1e-5 if policy == "float32" else 1e-3)
        plain.load_weights(tmp_path / "model.weights.h5")

    @quick_on_torch_only
    @pytest.mark.parametrize(
        ("make", "reason"),
        [
            (partial(CELLS["peephole"], 3), "equations"),
            (partial(CELLS["gru_reset_before"], 3), "equations"),
            (partial(layers.LSTM, 3, recurrent_dropout=0.5), "recurrent dropout"),
            (partial(layers.GRU, 3, use_cudnn=False), "use_cudnn=False"),
        ],
    )
    def test_what_it_lacks_takes_the_loop(self, make, reason):
        layer = make()
        layer(X, training=True)
        assert has_reason(layer, reason)

    def test_under_remat(self):
        def found(mode):
            with keras.RematScope(mode):
                layer = built(layers.LSTM(3))
            with layers.use_kernels(True):
                return gradients(lambda x: score(layer(x)), layer, X, graph=True)

        assert_close(found("full"), found(None))

    def test_xla_gives_way_on_tensorflow_before_the_layer_is_built(self):
        assert layers.LSTM(3).supports_jit == (BACKEND != "tensorflow")
        assert layers.PeepholeLSTM(3).supports_jit
        assert layers.BRNN(layers.GRU(3, use_cudnn=False)).backward_layer.supports_jit
