"""The solvers against known minima, the equations in NumPy, and Keras's own loss."""

import itertools
from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

import keras_seqlab as ksl
from keras_seqlab.solvers import conjugate_gradient, lbfgs, rprop, stochastic_meta_descent
from tests.helpers import MASK, array, assert_close, normal, with_filler
from tests.reference import optimizers as reference

X, Y = normal(10, 3), normal(10, 1, seed=1)
LINE_SEARCHES = [lbfgs, conjugate_gradient]
EVERY = [*LINE_SEARCHES, rprop, stochastic_meta_descent]


def solve(solver, model, steps, x=X, y=Y, **options):
    length = "epochs" if solver is stochastic_meta_descent else "max_iterations"
    return solver(model, x, y, **{"loss": "mse", "verbose": 0, length: steps, **options})


def dense(**options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False, **options)])
    model.set_weights([np.array([[0.6], [-0.3], [0.4]])])
    return model


def vector(model):
    return np.concatenate([array(weight).ravel() for weight in model.trainable_weights])


def error(model, x=X, y=Y):
    return np.mean((x @ vector(model) - y[:, 0]) ** 2)


def recorder(model, path):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: path.append(vector(model)))


class Surface(keras.Model):
    """Outputs a function of its own weights, whatever the input."""

    def __init__(self, function, start):
        super().__init__()
        self.function = function
        self.point = self.add_weight(shape=(len(start),), initializer="zeros")
        self.point.assign(start)

    def call(self, x):
        return 0 * x[:, :1] + self.function(ops.convert_to_tensor(self.point))

    def descend(self, solver, steps, **options):
        return solve(solver, self, steps, X[:1], Y[:1], loss=lambda _, height: height, **options)


def rosenbrock(w):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2


class Batches(keras.utils.PyDataset):
    def __init__(self, *arrays, cuts=(0, 4, 8, 10)):
        super().__init__()
        self.batches = [tuple(values[a:b] for values in arrays) for a, b in itertools.pairwise(cuts)]
        self.events = []

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.events.append(index)
        return self.batches[index]

    def on_epoch_end(self):
        self.events.append("end")


@pytest.mark.parametrize("solver", LINE_SEARCHES)
def test_rosenbrock(solver):
    model = Surface(rosenbrock, [-1.2, 1.0])
    history = model.descend(solver, 200)
    assert_close(vector(model), [1, 1], 1e-4)
    assert history.stop_reason in ("converged", "no progress")
    assert (np.diff(history.history["loss"]) <= 0).all()


@pytest.mark.contract
@pytest.mark.parametrize("solver", LINE_SEARCHES)
def test_weighted_ridge_regression_in_unequal_batches(solver):
    weights = np.linspace(0, 2, 10, dtype="float32")
    expected = np.linalg.solve(X.T * weights @ X / 10 + 0.1 * np.eye(3), X.T * weights @ Y[:, 0] / 10)
    model = dense(kernel_regularizer=keras.regularizers.L2(0.1))
    solve(solver, model, 50, sample_weight=weights, batch_size=4)
    assert_close(vector(model), expected, 3e-4)  # float32 resolves a minimum to the root of its precision

    model, data = dense(), Batches(X, Y)
    model.compile(loss="mse")
    solve(solver, model, 50, data, None, loss=None)
    assert_close(vector(model), np.linalg.lstsq(X, Y[:, 0])[0], 3e-4)
    assert data.events == [0, 1, 2]
    again = solve(solver, model, 50, tolerance=1e-2)
    assert (again.history, again.stop_reason) == ({"loss": []}, "converged")


@pytest.mark.parametrize("variant", ["rprop-", "irprop-", "rprop+", "irprop+"])
def test_rprop_follows_the_equations(variant):
    from scipy.optimize import rosen, rosen_der

    def equations(variant):
        path = reference.rprop(lambda w: (rosen(w), rosen_der(w)), np.array([-1.2, 1.0]), variant, size=0.07)
        return np.array([*itertools.islice(path, 30)])

    model, path = Surface(rosenbrock, [-1.2, 1.0]), []
    history = model.descend(rprop, 30, variant=variant, learning_rate=0.07, callbacks=[recorder(model, path)])
    assert_close(np.array(path), equations(variant))
    assert_close(history.history["loss"], [rosen(w) for w in path], 1e-4)
    others = {"rprop-", "irprop-", "rprop+", "irprop+"} - {variant}
    assert all(np.abs(equations(other) - path).max() > 1e-3 for other in others)


@pytest.mark.contract
@pytest.mark.parametrize("curvature", ["gauss_newton", "hessian"])
def test_meta_descent_follows_the_equations(curvature):
    def derivatives(rows, w):
        x, outputs = X[rows].astype("float64"), np.tanh(X[rows] @ w)
        errors, slopes = outputs - Y[rows, 0], 1 - outputs**2
        bends = slopes**2 - (2 * errors * outputs * slopes if curvature == "hessian" else 0)
        return 2 * x.T @ (errors * slopes) / len(x) + 0.2 * w, 2 * x.T * bends @ x / len(x) + 0.2 * np.eye(3)

    model, path = dense(activation="tanh", kernel_regularizer=keras.regularizers.L2(0.1)), []
    batches = [partial(derivatives, slice(start, start + 5)) for start in (0, 5)] * 8
    expected = np.array([*reference.meta_descent(batches, vector(model), 1.0, 3.0, 0.9)])
    # Rates so large that some overshoot, and are halved.
    options = {"learning_rate": 1.0, "meta_rate": 3.0, "trace_decay": 0.9, "curvature": curvature}
    options |= {"batch_size": 5, "shuffle": False, "callbacks": [recorder(model, path)]}
    solve(stochastic_meta_descent, model, 8, **options)
    assert_close(np.array(path), expected)


def test_meta_descent_without_its_meta_rate_is_fit_with_sgd():
    def build():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.GaussianNoise(0.3, seed=1), keras.layers.BatchNormalization()]
        return keras.Sequential([keras.Input((3,)), *layers, dense(kernel_constraint="non_neg").layers[0]])

    ours, stock, data = build(), build(), Batches(X, Y, Y[:, 0] ** 2, cuts=(0, 5, 10))
    history = solve(
        stochastic_meta_descent, ours, 3, data, None, meta_rate=0, learning_rate=0.05, shuffle=False
    )
    assert data.events[-9:] == [0, 1, "end"] * 3
    stock.compile(keras.optimizers.SGD(0.05), "mse")
    expected = stock.fit(X, Y, 5, sample_weight=Y[:, 0] ** 2, epochs=3, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), stock.get_weights())
    assert_close(history.history["loss"], expected.history["loss"])


def test_meta_descent_shuffles_by_the_seed():
    def train(seed):
        keras.utils.set_random_seed(seed)
        solve(stochastic_meta_descent, model := dense(), 2, batch_size=5)
        return vector(model).tolist()

    assert train(1) == train(1) != train(2)


def test_padding_batches_and_frozen_weights():
    def build():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((5, 2))
        hidden = ksl.layers.SimpleRNN(2, return_sequences=True)(inputs, mask=ops.isfinite(inputs[..., 0]))
        return keras.Model(inputs, keras.layers.Dense(1, trainable=False)(hidden))

    x, y = with_filler(normal(4, 5, 2), MASK[:4]), np.where(MASK[:4, :, None], normal(4, 5, 1, seed=1), 1e3)
    whole, parts = build(), build()
    frozen = whole.layers[-1].get_weights()
    expected, history = solve(lbfgs, whole, 3, x, y), solve(lbfgs, parts, 3, x, y, batch_size=2)
    assert_close(history.history["loss"], expected.history["loss"])
    assert_close(parts.get_weights(), whole.get_weights(), 1e-4)
    assert_close(history.history["loss"][-1], np.mean((array(parts(x)) - y)[MASK[:4]] ** 2))
    assert_close(parts.layers[-1].get_weights(), frozen, 0)


def test_rprop_keeps_constraints():
    solve(rprop, model := dense(kernel_constraint="non_neg"), 40, y=X @ [[1.0], [-1.0], [2.0]])
    assert vector(model)[1] == 0 < vector(model)[2]


@pytest.mark.parametrize("solver", EVERY)
def test_callbacks_and_validation(solver, tmp_path):
    model, held_out = dense(), (normal(10, 3, seed=2), normal(10, 1, seed=3))
    model.compile(loss="mse", metrics=["mae"] if solver is lbfgs else None)
    events = []
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: events.append(f"begin {epoch}"),
            on_epoch_end=lambda epoch, _: events.append(f"end {epoch}"),
        ),
        keras.callbacks.EarlyStopping(min_delta=100, patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history = solve(solver, model, 20, validation_data=held_out, callbacks=callbacks)
    assert history is model.history
    assert (history.epoch, history.stop_reason) == ([0, 1, 2], "callback")
    assert events == [f"{edge} {epoch}" for epoch in range(3) for edge in ("begin", "end")]
    logged = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)
    assert_close(logged["loss"], history.history["loss"])
    assert_close(error(model, *held_out), logged["val_loss"][0])
    assert_close(
        error(keras.saving.load_model(tmp_path / "3.keras", compile=False), *held_out), logged["val_loss"][2]
    )
    if solver is lbfgs:
        assert_close(np.abs(held_out[0] @ vector(model) - held_out[1][:, 0]).mean(), logged["val_mae"][0])


@pytest.mark.parametrize("solver", EVERY)
def test_an_interruption_leaves_the_best_weights(solver):
    model, ended = dense(), []
    seen = [error(model)]

    def interrupt(epoch, logs):
        seen.append(error(model))
        if epoch == 2:
            model.set_weights([np.full((3, 1), 9.0)])
            raise KeyboardInterrupt

    callback = keras.callbacks.LambdaCallback(on_epoch_end=interrupt, on_train_end=ended.append)
    # Steps so long that the last weights are not the best.
    options = {} if solver in LINE_SEARCHES else {"learning_rate": 8.0 if solver is rprop else 3.0}
    with pytest.raises(KeyboardInterrupt):
        solve(solver, model, 20, callbacks=[callback], **options)
    assert_close(error(model), min(seen))
    assert solver in LINE_SEARCHES or min(seen) < seen[-1]
    assert (len(ended), model.history.stop_reason) == (1, "interrupted")


@pytest.mark.parametrize("solver", EVERY)
def test_nan_leaves_the_best_weights(solver):
    # A slope that ends at 2, in a cliff of NaN.
    model = Surface(lambda w: 0 * ops.sqrt(2 - w[0]) - w[0], [0.0])
    with pytest.warns(RuntimeWarning, match="NaN or infinite in epoch"):
        history = model.descend(solver, 100)
    assert history.stop_reason == "not finite"
    assert 1 < vector(model)[0] <= 2
    assert -vector(model)[0] <= min(history.history["loss"], default=0)

    model.point.assign([3.0])
    with pytest.raises(ValueError, match="at the starting weights"):
        model.descend(solver, 100)
    assert vector(model)[0] == 3


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("solver", LINE_SEARCHES)
def test_a_search_steps_back_from_nan(solver):
    model = Surface(lambda w: 10 * w[0] - ops.log(w[0]), [0.5])  # the first trial is at -0.5
    model.descend(solver, 50)
    assert_close(vector(model), [0.1], 1e-4)


def test_progress_is_printed(capsys):
    solve(lbfgs, dense(), 50, tolerance=1e-2, verbose=2)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Epoch 1/50", "loss: ", "converged"))


def stateful():
    return keras.Sequential([keras.Input(batch_shape=(5, 3, 1)), ksl.layers.SimpleRNN(1, stateful=True)])


@pytest.mark.slow
def test_meta_descent_carries_and_resets_states_as_fit_does():
    ours, stock = stateful(), stateful()
    stock.set_weights(ours.get_weights())
    options = {"batch_size": 5, "shuffle": False, "callbacks": [ksl.callbacks.ResetStates()]}
    solve(stochastic_meta_descent, ours, 3, X[..., None], meta_rate=0, learning_rate=0.1, **options)
    stock.compile(keras.optimizers.SGD(0.1), "mse")
    stock.fit(X[..., None], Y, epochs=3, verbose=0, **options)
    assert_close(vector(ours), vector(stock))


@pytest.mark.parametrize(
    ("solver", "options", "message"),
    [
        (lbfgs, {"steps": 0}, "max_iterations=0"),
        (lbfgs, {"memory": 0}, "memory=0"),
        (lbfgs, {"tolerance": -1}, "tolerance=-1"),
        (lbfgs, {"batch_size": 0}, "batch_size=0"),
        (lbfgs, {"loss": None}, "no loss"),
        (lbfgs, {"y": Y[:9]}, r"\(10, 3\), \(9, 1\)"),
        (lbfgs, {"x": X[:0], "y": Y[:0]}, "examples, and at least one"),
        (lbfgs, {"x": iter(X)}, "must be arrays"),
        (lbfgs, {"x": Batches(X, Y)}, r"Leave out \['y'\]"),
        (lbfgs, {"x": Batches(X, Y, cuts=[0]), "y": None}, "num_batches=0"),
        (lbfgs, {"validation_data": X}, "`validation_data` must be"),
        (lbfgs, {"callbacks": [print]}, "must list Keras callbacks"),
        (lbfgs, {"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "ReduceLROnPlateau adjusts"),
        (lbfgs, {"model": partial(dense, trainable=False)}, "no trainable weights"),
        (lbfgs, {"model": partial(dense, kernel_constraint="non_neg")}, "kernel' has a constraint"),
        (rprop, {"model": stateful, "x": X[..., None], "batch_size": 5}, "is stateful"),
        (rprop, {"variant": "best"}, "variant='best'"),
        (stochastic_meta_descent, {"steps": 0}, "epochs=0"),
        (stochastic_meta_descent, {"curvature": "fisher"}, "curvature='fisher'"),
        (stochastic_meta_descent, {"meta_rate": -1}, "meta_rate=-1"),
        (stochastic_meta_descent, {"trace_decay": 1.5}, "trace_decay=1.5"),
    ],
)
def test_bad_input(solver, options, message):
    with pytest.raises(ValueError, match=message):
        solve(solver, **{"steps": 2, **options, "model": options.get("model", dense)()})


def test_a_lucky_first_batch_does_not_stay_the_best():
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            raise KeyboardInterrupt

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    x = np.array([[0.0], [1.0], [1.0], [1.0]], "float32")  # the first row's loss is 0 from the start
    with pytest.raises(KeyboardInterrupt):
        stochastic_meta_descent(
            model, x, x, loss="mse", batch_size=1, shuffle=False, callbacks=[Interrupt()], verbose=0
        )
    assert model.get_weights()[0].item() > 0


def test_what_a_solver_would_lose_is_refused(tmp_path):
    x, y = normal(2, 3, 1), normal(2, 1)
    model = keras.Sequential([keras.Input(batch_shape=x.shape), keras.layers.SimpleRNN(1, stateful=True)])
    with pytest.raises(ValueError, match="cannot carry"):
        stochastic_meta_descent(model, x, y, loss="mse")
    with pytest.raises(ValueError, match="lose the mask"):
        lbfgs(model, keras.layers.Masking()(x), y, loss="mse")
    with pytest.raises(ValueError, match="cannot resume"):
        lbfgs(dense(), X, Y, loss="mse", callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
