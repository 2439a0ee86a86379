"""The two methods that search along a line, on `scipy.optimize`."""

from typing import Any

import keras
import numpy as np

from keras_seqlab import _checks
from keras_seqlab._types import Nested
from keras_seqlab.solvers._run import FullBatchRun
from keras_seqlab.solvers._total import flatten


def lbfgs(
    model: keras.Model,
    x: Any,
    y: Nested = None,
    *,
    loss: Any = None,
    sample_weight: Nested = None,
    batch_size: int | None = None,
    max_iterations: int = 100,
    memory: int = 10,
    tolerance: float = 1e-7,
    validation_data: Any = None,
    callbacks: Any = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Trains the model in place by limited-memory BFGS, on the loss over all the data.

    Each iteration searches along the direction `-B g`, where `g` is the gradient. `B` estimates the inverse
    Hessian from the latest steps and the changes that they made in the gradient.

    The model runs in inference mode, without dropout, noise or batch statistics. Masks, sample weights,
    regularizers and frozen weights work as they do in `fit`. Weight constraints and stateful layers raise an
    error.

    The line search is SciPy's and works in float64, but the model computes in its own dtype. In float32, a
    run usually ends with `"no progress"`, once rounding hides any further decrease, even along the negative
    gradient. A search that meets NaN tries shorter steps, and stops with a warning if none helps. NaN at the
    starting weights raises an error.

    Args:
        x, y, sample_weight: Arrays, nested as for `fit`. `x` may also be a `keras.utils.PyDataset`, which is
            read once and kept in memory.
        loss: Any loss that `compile` accepts. The default is the compiled loss.
        batch_size: The number of examples to compute at once. The default is all of them. It changes the
            memory use, but not the result.
        max_iterations: The maximum number of iterations. Callbacks see each one as an epoch.
        memory: The number of recent steps that make up `B`. They take `2 * memory` copies of the weights.
        tolerance: Training stops once no entry of the gradient is larger than this.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a `PyDataset`. It adds `val_loss` and the
            compiled metrics to the logs.
        callbacks, verbose: As for `fit`.

    Returns:
        A `History` of the loss after each iteration, computed as if the data were one batch. If its
            `stop_reason` is `"limit"` or `"callback"`, the model has the last weights. After `"converged"`,
            `"no progress"`, `"not finite"` or an exception, it has those with the lowest training loss.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> x = np.array([[0.0], [1.0], [2.0]])
        >>> history = ksl.solvers.lbfgs(model, x, 3 * x + 1, loss="mse", verbose=0)
        >>> [round(weight.item(), 3) for weight in model.get_weights()]
        [3.0, 1.0]
    """
    # SciPy's test on the loss is absolute for losses under 1, and would end a run on a plateau.
    options = {"maxcor": _checks.count("memory", memory), "ftol": 0, "maxfun": np.inf}
    run = FullBatchRun(
        model,
        (x, y, sample_weight),
        loss=loss,
        batch_size=batch_size,
        max_iterations=max_iterations,
        validation_data=validation_data,
        callbacks=callbacks,
        verbose=verbose,
    )
    return _Search(run, tolerance).minimize("L-BFGS-B", maxiter=max_iterations, **options)


def conjugate_gradient(
    model: keras.Model,
    x: Any,
    y: Nested = None,
    *,
    loss: Any = None,
    sample_weight: Nested = None,
    batch_size: int | None = None,
    max_iterations: int = 100,
    tolerance: float = 1e-7,
    validation_data: Any = None,
    callbacks: Any = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Trains the model in place by nonlinear conjugate gradients (Polak-Ribière+), on all the data.

    Let `g` be the gradient, and let a prime mark the previous iteration. Each iteration searches along

        d = -g + β*d'        β = max(0, g·(g - g') / g'·g')

    The arguments, the limits and the result are those of `lbfgs`.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> x = np.array([[0.0], [1.0], [2.0]])
        >>> history = ksl.solvers.conjugate_gradient(model, x, 3 * x + 1, loss="mse", verbose=0)
        >>> history.history["loss"][-1] < 1e-6
        True
    """
    run = FullBatchRun(
        model,
        (x, y, sample_weight),
        loss=loss,
        batch_size=batch_size,
        max_iterations=max_iterations,
        validation_data=validation_data,
        callbacks=callbacks,
        verbose=verbose,
    )
    return _Search(run, tolerance).minimize("CG", maxiter=max_iterations)


class _Search:
    """Stands between SciPy and a run."""

    def __init__(self, run: FullBatchRun, tolerance: float) -> None:
        self._run = run
        self._tolerance = 0.0 if tolerance == 0 else _checks.positive("tolerance", tolerance)
        self._start_loss: float | None = None
        self._last_nan: np.ndarray | None = None
        self._latest: tuple[np.ndarray, tuple[float, np.ndarray] | None] = np.zeros(0), None
        for variable in run.objective.variables:
            if variable.constraint is not None:
                raise ValueError(
                    f"The weight '{variable.path}' has a constraint, which a line search cannot enforce. "
                    "Use a regularizer instead, or `solvers.rprop`."
                )

    def minimize(self, method: str, **options: Any) -> keras.callbacks.History:
        from scipy.optimize import minimize  # type: ignore[import-untyped, unused-ignore]

        options["gtol"] = self._tolerance
        with self._run as run:
            weights = run.objective.weights()
            # SciPy gives up when one search fails. Starting afresh, straight downhill, often gets further.
            while run.goes_on:
                self._start_loss = self._last_nan = None
                result = minimize(
                    self._evaluate,
                    flatten(weights),
                    method=method,
                    jac=True,
                    callback=self._report,
                    options=options,
                )
                if not run.goes_on:
                    break
                if np.abs(result.jac).max() <= self._tolerance and result.fun <= run.best_loss:
                    run.stop("converged")
                elif result.nit and run.best_loss != self._start_loss:
                    weights = [*run.best_weights]
                elif self._is_blocked_by_nan():
                    run.stop_at_nan()
                else:
                    run.stop("no progress")
        return run.history

    def _evaluate(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        weights = self._run.total.unflatten(vector)
        # A failing search ends in dozens of steps too small to change a float32 weight.
        if not np.array_equal(rounded := flatten(weights), self._latest[0]):
            self._latest = rounded, self._run.evaluate(weights)
        found = self._latest[1]
        if found is not None:
            self._start_loss = found[0] if self._start_loss is None else self._start_loss
            return found[0], found[1].copy()
        self._last_nan = vector.copy()
        if self._start_loss is None:
            self._run.stop_at_nan()
        # A level point above the start: no search accepts it, and each then tries a shorter step.
        return 2 * abs(self._start_loss or 0) + 1, np.zeros_like(vector)

    def _is_blocked_by_nan(self) -> bool:
        """Whether even a very short step met NaN. A long one may do so from a true minimum."""
        best = flatten(self._run.best_weights)
        return self._last_nan is not None and np.allclose(self._last_nan, best, rtol=1e-3, atol=1e-3)

    def _report(self, intermediate_result: Any) -> None:  # SciPy looks for this very name
        self._run.end_iteration(
            float(intermediate_result.fun), self._run.total.unflatten(intermediate_result.x)
        )
        if not self._run.goes_on:
            raise StopIteration
