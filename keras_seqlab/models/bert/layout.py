"""What BERT's input dictionary says about its sequences: padding, packed examples, and the tokens to read."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_seqlab import _backend, _checks, _masks
from keras_seqlab._types import Tensor

_BY_TOKEN = ("token_ids", "segment_ids", "padding_mask", "example_ids")
_KEYS = (*_BY_TOKEN, "mask_positions", "cls_positions")


class Layout:
    """The layout of one batch.

    Attributes:
        given_mask: True at real tokens, or None.
        mask: The same, but None too where it is known to hide nothing.
        read_positions: The only steps that the last block has to compute, or None for all: those to pool,
            then with `at_mask_positions` those to predict.
    """

    def __init__(self, inputs: Mapping[str, Tensor], at_mask_positions: bool, pooled_only: bool) -> None:
        _check_inputs(inputs)
        token_ids = self._token_ids = inputs["token_ids"]
        mask = self.given_mask = _masks.resolve(token_ids, inputs.get("padding_mask"), name="padding_mask")
        self.mask = None if mask is None or _backend.is_plainly_full(mask) else mask
        self._example_ids = inputs.get("example_ids")
        self._pools_several = "cls_positions" in inputs
        if self._pools_several:
            self._pooled = _masks.check_steps(token_ids, inputs["cls_positions"], "cls_positions")
        else:
            first = _masks.first_real_index(token_ids, self.mask)
            self._pooled = first, ops.zeros_like(first, "bool")
        self.read_positions = self._pooled[0] if pooled_only else None
        self._pooled_only = pooled_only
        if at_mask_positions:
            if "mask_positions" not in inputs:
                raise ValueError(f"`at_mask_positions` needs 'mask_positions'. Received {list(inputs)}.")
            chosen, self._chosen_outside = _masks.check_steps(
                token_ids, inputs["mask_positions"], "mask_positions"
            )
            self.read_positions = ops.concatenate([self._pooled[0], chosen], axis=1)

    def attention_mask(self, queries: Tensor | None = None) -> Tensor | None:
        """In packed sequences, whether a query and a key belong to one example: (batch, queries, time)."""
        ids = self._example_ids
        if ids is None:
            return None
        return ops.equal(
            (ids if queries is None else _masks.gather_steps(ids, queries))[:, :, None], ids[:, None]
        )

    def packed_positions(self) -> Tensor | None:
        """In packed sequences, how many real tokens of its own example stand before each token."""
        if self._example_ids is None:
            return None
        index = _masks.positions(self._example_ids, None)
        earlier = ops.logical_and(self.attention_mask(), index[:, None] < index[:, :, None])
        if self.mask is not None:
            earlier = ops.logical_and(earlier, self.mask[:, None])
        return ops.sum(ops.cast(earlier, "int32"), axis=-1)

    def positions(self) -> Tensor:
        """Each token's place among the real ones of its example: (batch or 1, time)."""
        packed = self.packed_positions()
        return _masks.positions(self._token_ids, self.mask) if packed is None else packed

    def mean(self, sequence: Tensor) -> Tensor:
        """The mean over the real tokens of each example that is pooled."""
        positions, outside = self._pooled
        own = self.attention_mask(positions)
        real = ops.ones_like(self._token_ids, "bool") if self.mask is None else self.mask
        if own is None:
            own = ops.ones_like(positions, "bool")[:, :, None]
        shares = ops.cast(ops.logical_and(own, real[:, None]), "float32")
        shares = shares / ops.maximum(ops.sum(shares, axis=-1, keepdims=True), 1)
        means = ops.cast(ops.matmul(shares, ops.cast(sequence, "float32")), sequence.dtype)
        means = _checks.nan_where(outside, means)
        return means if self._pools_several else means[:, 0]

    def read(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        """Splits the last block's output into the tokens to pool and the sequence output, if any."""
        positions, outside = self._pooled
        if self._pooled_only:
            pooled, output = output, None
        elif self.read_positions is None:
            pooled = _masks.gather_steps(output, positions)
        else:
            count = ops.shape(positions)[1]
            pooled, output = output[:, :count], _checks.nan_where(self._chosen_outside, output[:, count:])
        pooled = _checks.nan_where(outside, pooled)
        return pooled if self._pools_several else pooled[:, 0], output


def _check_inputs(inputs: Any) -> None:
    if not isinstance(inputs, Mapping) or "token_ids" not in inputs or set(inputs) - set(_KEYS):
        received = f"the keys {list(inputs)}" if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        raise ValueError(
            f"BERT takes a dictionary with 'token_ids', and optionally {list(_KEYS[1:])}, as "
            f"`tokenizer(texts)` returns it. Received {received}."
        )
    shapes = {key: tuple(inputs[key].shape) for key in _BY_TOKEN if key in inputs}
    if not all(
        len(shape) == 2 and _checks.shapes_agree(shape, shapes["token_ids"]) for shape in shapes.values()
    ):
        raise ValueError(f"BERT's inputs need one shape, (batch, time). Received {shapes}.")
