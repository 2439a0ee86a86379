"""One test for each use of something that Keras does not promise. A failure here names what has changed."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import _backend, _internals
from tests.helpers import BACKEND

pytestmark = pytest.mark.contract


def test_trainer_call():
    seen = []

    class Watching(keras.utils.PyDataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            if (call := _internals.trainer_call()) and call.is_reading_shapes:
                seen.append("shapes")
            return np.ones((1, 1)), np.zeros((1, 1))

        def on_epoch_begin(self):
            call = _internals.trainer_call()
            seen.append((call.method, call.model is model, call.class_weight))

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(Watching(), class_weight={0: 2}, verbose=0)
    assert seen[-1] == ("fit", True, {0: 2})
    assert ("shapes" in seen) == (BACKEND == "tensorflow")
    for method in "evaluate", "predict":
        getattr(model, method)(Watching(), verbose=0)
        assert seen[-1] == (method, True, None)
    assert _internals.trainer_call() is None


def test_is_called_from():
    found = []
    keras.layers.Lambda(lambda x: found.append(_internals.is_called_from("keras.")) or x)(ops.ones(1))
    assert (found, _internals.is_called_from("keras.")) == ([True], False)


@pytest.mark.parametrize("method", ["predict", "predict_on_batch"])
def test_is_traced_by_the_trainer(method):
    found = []

    def ask(x):
        found.append([_internals.is_traced_by_the_trainer(name) for name in ("no_framework.", "functools")])
        return x

    layer = keras.layers.Lambda(functools.singledispatch(ask), lambda shape: shape)
    getattr(keras.Sequential([keras.Input((1,)), layer]), method)(np.ones((1, 1)))
    ask(None)
    assert found[-2:] == [[True, False], [False, False]]


def test_layers_in():
    layer = ksl.layers.WeightNoise(ksl.layers.BRNN(ksl.layers.GRU(1)))
    assert _internals.layers_in(layer, recursive=False) == [layer.layer]
    assert len(_internals.layers_in(layer)) == 3


@pytest.mark.skipif(BACKEND != "torch", reason="the others give a tensor its mask through a layer")
def test_set_mask():
    first, second = ops.convert_to_tensor([[True, False]]), ops.convert_to_tensor([[False, True]])
    x = _internals.set_mask(_internals.set_mask(ops.reshape(ops.arange(3.0, 5.0), (1, 2, 1)), first), second)
    assert float(keras.layers.GlobalAveragePooling1D()(x)) == 3


def test_needs_no_wrapping():
    def needs_none(prepare=lambda layer: None, dtype="float32", **options):
        layer = keras.layers.Dense(2, **options)
        layer.build((None, 2))
        prepare(layer)
        return _internals.needs_no_wrapping(layer, keras.Layer(), ops.ones((1, 2), dtype))

    assert needs_none()
    assert not needs_none(dtype="float16")
    assert not needs_none(activity_regularizer="l2")
    assert not needs_none(lambda layer: layer.quantize("int8"))
    with keras.RematScope("full"):
        assert not needs_none()


def test_is_calibrated():
    layer, seen = keras.layers.Dense(1), []
    assert not _internals.is_calibrated(layer)
    with _internals.replaced(layer, "_calibration_capture", seen.append):
        layer(ops.ones((1, 1)))
        assert _internals.is_calibrated(layer)
    assert len(seen) == (not keras.version().startswith("3.15."))


def test_ready_for_and_decays():
    kernel, bias, stranger = (keras.Variable([1.0], name=name) for name in ("kernel", "bias", "other"))
    ours, stock = (keras.optimizers.AdamW(name="adam") for _ in range(2))
    ours.exclude_from_weight_decay([bias])
    _internals.ready_for(ours, [kernel, bias])
    stock.apply([ops.ones(1)] * 2, [kernel, bias])
    assert [each.path for each in ours.variables] == [each.path for each in stock.variables]
    assert [_internals.decays(ours, each) for each in (kernel, bias)] == [True, False]
    with pytest.raises(ValueError, match="Unknown variable"):
        _internals.ready_for(ours, [stranger])


def test_decay_weights():
    kernel, optimizer = keras.Variable([1.0], name="kernel"), keras.optimizers.AdamW(0.5, weight_decay=0.25)
    optimizer.build([kernel])
    _internals.decay_weights(optimizer, [kernel], 2)
    assert (kernel.numpy().item(), optimizer.weight_decay) == (0.75, 0.25)


def test_in_stateless_scope():
    with keras.StatelessScope():
        assert _internals.in_stateless_scope()
    assert not _internals.in_stateless_scope()


def test_in_symbolic_scope():
    with keras.SymbolicScope():
        assert _internals.in_symbolic_scope()
    assert not _internals.in_symbolic_scope()


def test_outermost_layer():
    found = []

    class Asking(keras.Layer):
        def call(self, x):
            found.append(_internals.outermost_layer(self))
            return x

    layer = Asking()
    model = keras.Sequential([keras.Sequential([layer])])
    for call, wanted in (model, model), (layer, layer), (layer.call, layer), (model, model):
        call(ops.ones((1, 1)))
        assert found[-1] is wanted


def test_producer():
    masking, dense = keras.layers.Masking(), keras.layers.Dense(1)
    assert _internals.producer(dense(masking(keras.Input((2, 1))))) is dense
    assert _internals.producer(ops.ones(1)) is None


def test_is_implicit_mask():
    ids = keras.Input((None,), dtype="int32")
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(ids)
    found = []

    class Witness(keras.layers.Identity):
        def call(self, inputs, mask=None):
            return inputs

        def compute_output_spec(self, inputs, mask=None):
            found.append(_internals.is_implicit_mask(mask, inputs))
            return keras.KerasTensor(inputs.shape)

    Witness()(embedded)
    Witness()(embedded, mask=ids > 0)
    assert found == [True, False]


def test_has_symbolic_mask():
    ids = keras.Input((None,), dtype="int32")
    assert _internals.has_symbolic_mask(keras.layers.Embedding(3, 2, mask_zero=True)(ids))
    assert not _internals.has_symbolic_mask(keras.layers.Embedding(3, 2)(ids))


def test_compile_arguments():
    model, loss = keras.Sequential([keras.layers.Dense(1)]), keras.losses.Huber()
    assert _internals.compile_arguments(model) == {}
    model.compile("sgd", loss)
    assert _internals.compile_arguments(model)["loss"] is loss


def test_as_if_in():
    layer = ksl.layers.GRU(2, dtype="mixed_bfloat16")
    stand_in = _internals.as_if_in(layer, "float32")
    assert (stand_in.units, stand_in.compute_dtype, layer.compute_dtype) == (2, "float32", "bfloat16")


def test_remat_mode():
    with keras.RematScope(mode="activations"):
        layer = keras.layers.Dense(1, "relu")
    assert _internals.remat_mode(layer) == "activations"
    _internals.cancel_remat(layer)
    assert layer.rematerialized_call(len) is len


def test_set_own_trainable():
    layer = ksl.layers.BRNN(ksl.layers.GRU(1))
    _internals.set_own_trainable(layer, False)
    assert (layer.trainable, layer.forward_layer.trainable) == (False, True)


def test_copy_of_lambda():
    layer = keras.layers.Lambda(lambda x, by: ops.tile(x, (1, by)), (2,), arguments={"by": 2})
    assert _internals.copy_of_lambda(layer)(keras.Input((1,))).shape == (None, 2)


def test_graph_of_and_calls_in():
    class Own(keras.Sequential):
        def call(self, inputs):
            return inputs

    dense = keras.layers.Dense(1)
    graph = _internals.graph_of(keras.Sequential([keras.Input((1,)), dense]))
    ((operation, args, kwargs, outputs),) = _internals.calls_in(graph)
    assert (operation, kwargs) == (dense, {})
    assert args[0] is graph.inputs[0]
    assert outputs[0] is graph.outputs[0]
    assert _internals.graph_of(graph) is graph
    assert _internals.graph_of(Own([keras.Input((1,)), dense])) is None


def test_compiled_loss_and_scoring_with():
    x = keras.Input((1,))
    model = keras.Model(x, [keras.layers.Identity(name=name)(x) for name in "ab"])
    model.compile("sgd", {"a": "mse", "b": "mae"}, loss_weights={"a": 1, "b": 10})

    def score(position, loss, y, y_pred, sample_weight):
        return (position + 1) * loss(y, y_pred, sample_weight)

    scoring = _internals.scoring_with(model, _internals.compiled_loss(model, None), score, [ops.array(0.5)])
    truth, outputs = [ops.zeros((1, 1))] * 2, [ops.full((1, 1), 3.0)] * 2
    assert float(scoring.compute_loss(None, truth, outputs)) == 9 + 2 * 10 * 3 + 0.5
    assert float(model.compute_loss(None, truth, outputs)) == 9 + 10 * 3


def test_index_of():
    optimizer, variables = keras.optimizers.SGD(), [keras.Variable(0.0), keras.Variable(1.0)]
    optimizer.build(variables)
    assert [_internals.index_of(optimizer, variable) for variable in variables] == [0, 1]


def test_start_at_epoch_and_replace_next_step():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    def begin(logs):
        _internals.start_at_epoch(model, 1)
        _internals.replace_next_step(model, _backend.idle_step({"loss": 0.0}, batches=1))

    callback = keras.callbacks.LambdaCallback(on_train_begin=begin)
    history = model.fit(np.ones((2, 1)), np.ones((2, 1)), 1, epochs=3, callbacks=[callback], verbose=0)
    assert (history.epoch, int(model.optimizer.iterations.numpy())) == ([1, 2], 3)


def test_replaced():
    layer, x = keras.layers.Identity(), ops.ones(1)
    with _internals.replaced(layer, "call", lambda inputs: 2 * inputs):
        assert float(layer(x)[0]) == 2
    assert float(layer(x)[0]) == 1


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("holds", ["layer", "metric"])
def test_metrics_see_the_mask_in_fit(holds, run_eagerly):
    ids = np.array([[1, 2, 0, 0], [1, 0, 0, 0]])
    ours = [ksl.layers.Standardize()] * (holds == "layer")
    head = keras.layers.Dense(
        3, kernel_initializer="identity", bias_initializer=keras.initializers.Constant(1)
    )
    model = keras.Sequential([keras.layers.Embedding(3, 3, "identity", mask_zero=True), *ours, head])
    metric = "accuracy" if holds == "layer" else ksl.metrics.TokenAccuracy(name="accuracy")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=[metric], run_eagerly=run_eagerly)
    assert model.fit(ids, np.where(ids, ids, 1), verbose=0).history["accuracy"] == [1]


@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_class_weights_on_a_tagger_are_told(method):
    x, tags = np.ones((3, 3, 1)), np.array([[0, 1, 1], [1, 0, 0], [1, 1, 1]])
    model = keras.Sequential([keras.Input((3, 1)), ksl.layers.GRU(2, return_sequences=True)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(UserWarning, match="`sample_weight`"):
        getattr(model, method)(x, tags, class_weight={0: 1, 1: 5})
    classifier = keras.Sequential([keras.Input((3, 1)), ksl.layers.GRU(3)])
    classifier.compile("sgd", "mse")
    getattr(classifier, method)(x, np.eye(3), class_weight={0: 1, 1: 5})


def test_with_sorted_keys():
    assert keras.tree.flatten(_internals.with_sorted_keys([{"x": {"b": 2, "a": 1}}])) == [1, 2]


def test_schedule_of():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 5)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(schedule))
    assert _internals.schedule_of(optimizer) is schedule


def test_copy_decay_exclusions():
    old, new = ([keras.Variable([1.0], name=name) for name in ("first", "second", "third")] for _ in range(2))
    optimizer, copy = (keras.optimizers.SGD(0.5, weight_decay=1.0) for _ in range(2))
    optimizer.exclude_from_weight_decay(old[:1], ["second"])
    _internals.copy_decay_exclusions(optimizer, copy, list(zip(old, new, strict=True)))
    copy.apply([ops.zeros((1,))] * 3, new)
    assert [variable.numpy().item() for variable in new] == [1, 1, 0.5]


def test_batches_done():
    weight, optimizer = keras.Variable([1.0]), keras.optimizers.SGD(gradient_accumulation_steps=2)
    for _ in range(3):
        optimizer.apply([keras.ops.ones((1,))], [weight])
    assert _internals.batches_done(keras.optimizers.LossScaleOptimizer(optimizer)) == 3


def test_build_from_first_shape():
    class Pair(keras.Layer):
        def build(self, first_shape, second_shape=None):
            self.shapes = first_shape, second_shape

        def call(self, x, y):
            return x + y

    layer = Pair()
    _internals.build_from_first_shape(layer)
    layer(np.ones((2, 3)), np.ones((2, 1)))
    assert tuple(layer.shapes) == ((2, 3), None)
