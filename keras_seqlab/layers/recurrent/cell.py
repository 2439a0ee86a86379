"""What a recurrent layer's equations may read while they run."""

import dataclasses
from collections.abc import Callable

from keras_seqlab._types import Nested, Tensor
from keras_seqlab.layers.recurrent._context import Context

# They are no members of `Cell`, since a layer that is given no context may name its weights so.
CONTEXT_NAMES = ("context", "context_mask")


@dataclasses.dataclass(frozen=True)
class Cell:
    """The `cell` argument of `Recurrent.step`, `Recurrent.project` and `Recurrent.project_context`.

    Each weight is an attribute under its own name, as in `cell.recurrent_kernel`. It is a plain tensor in the
    layer's compute dtype, which inside `step` is at least float32.

    If the layer is called with a context, `cell.context` is the result of `project_context`. A cell for which
    the context is optional reads `getattr(cell, "context", None)`. `cell.context_mask` is nested like the
    `context` argument. Each of its masks is (batch, steps), false at padding, and all true for a tensor that
    has no mask.

    Attributes:
        weights: The same tensors in a dictionary, by name.
        training: Whether this is a training call.
    """

    weights: dict[str, Tensor]
    training: bool = False
    _dropout_scale: Tensor | None = None
    _gates: dict[str, Tensor] | None = None
    _nudges: dict[str, Tensor] | None = None  # zeros on the gates' weighted inputs, to take derivatives at
    _context: Context | None = None

    def __getattr__(self, name: str) -> Nested:
        weights = self.__dict__.get("weights", {})
        if name in weights:
            return weights[name]
        if name not in CONTEXT_NAMES:
            raise AttributeError(f"The cell has no weight named '{name}'. It has {sorted(weights)}.")
        if self._context is None:
            raise AttributeError(
                f"The cell reads `cell.{name}`, and has no context and no weight of that name. Call the "
                "layer as `layer(sequences, context=memory)`."
            )
        return self._context.read(name)

    def _recording(self) -> "Cell":
        """The same cell, with an empty record for one step's gates."""
        return Cell(self.weights, self.training, self._dropout_scale, {}, None, self._context)

    def drop(self, hidden: Tensor) -> Tensor:
        """Applies recurrent dropout to the first state.

        Use the result in matrix products only, and carry the state itself on to the next time step.
        """
        return hidden if self._dropout_scale is None else hidden * self._dropout_scale

    def gate(self, name: str, weighted_input: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns `activation(weighted_input)`, and records it under `name` in the layer's trace."""
        if self._nudges is not None:
            weighted_input = weighted_input + self._nudges[name]
        value = activation(weighted_input)
        if self._gates is not None:
            self._gates[name] = value
        return value


def check_weight_names(owner: str, names: list[str]) -> None:
    """A `Cell` finds weights by name, so one that it cannot tell from another would never be trained."""
    taken = {*dir(Cell), "weights"}
    if clashes := sorted({name for name in names if name in taken or names.count(name) > 1}):
        raise ValueError(
            f"{owner}.build_cell gives the names {clashes} to several weights, or uses names that `cell` has "
            "already. Give each weight its own `name`."
        )
