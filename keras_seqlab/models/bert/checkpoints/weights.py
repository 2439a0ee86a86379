"""Where each tensor of a checkpoint lives in our layers."""

import collections
import dataclasses
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np

from keras_seqlab import _checks
from keras_seqlab._types import Config, Shape
from keras_seqlab.initializers import BertNormal
from keras_seqlab.models.bert.checkpoints.architecture import Architecture, Names
from keras_seqlab.models.bert.checkpoints.files import Checkpoint

_SIZES = (
    "vocabulary_size",
    "max_sequence_length",
    "hidden_dim",
    "intermediate_dim",
    "num_layers",
)
_MOST_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class LoadingReport:
    """The weights that `from_pretrained` could not match, under the names that `transformers` uses.

    Attributes:
        fresh: The model's weights that the checkpoint did not supply, which are randomly initialized.
        unused: The checkpoint's tensors that the model did not take.
    """

    fresh: tuple[str, ...]
    unused: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Weight:
    """One weight of a layer, read and written in the checkpoint's `shape`: kernels are (outputs, inputs)."""

    layer: keras.Layer
    variable: keras.Variable
    shape: Shape

    def write(self, values: np.ndarray) -> None:
        values = values.T if self.variable.name == "kernel" else values
        self.variable.assign(np.ascontiguousarray(values, self.variable.dtype).reshape(self.variable.shape))

    def read(self) -> np.ndarray:
        values, layer, name = _float32(self.variable), self.layer, self.variable.name
        if name in ("kernel", "embeddings") and getattr(layer, "lora_enabled", False):
            # The layer's own merged kernel is rounded to its compute dtype.
            a, b = (_float32(getattr(layer, f"lora_{name}_{part}")) for part in "ab")
            values = values + np.float32(layer.lora_alpha / layer.lora_rank) * (a @ b)
        values = values.reshape(self.shape[::-1]).T if name == "kernel" else values.reshape(self.shape)
        return np.ascontiguousarray(values)


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor of a checkpoint: `unused_rows` that no token reads, then one weight or several alike."""

    weights: tuple[Weight, ...]
    unused_rows: int = 0

    @property
    def shape(self) -> Shape:
        height, *others = self.weights[0].shape
        return (self.unused_rows + height * len(self.weights), *others)

    def write(self, values: np.ndarray) -> None:
        parts = np.split(values[self.unused_rows :], len(self.weights))
        for weight, part in zip(self.weights, parts, strict=True):
            weight.write(part)

    def read(self) -> np.ndarray:
        unused = np.zeros((self.unused_rows, *self.shape[1:]), "float32")
        return np.concatenate([unused, *(weight.read() for weight in self.weights)])


def slots(owner: keras.Layer, names: Names, prefix: str = "") -> dict[str, Slot]:
    """The weights of the embeddings, norms and linear maps that `names` finds in `owner`."""
    found = collections.defaultdict(list)
    for path, name in names.items():
        layer = operator.attrgetter(path)(owner)
        if isinstance(layer, keras.Variable):
            found[prefix + name].append(Weight(owner, layer, tuple(layer.shape)))
        elif layer is not None:
            for leaf, weight in _weights_of(layer).items():
                found[f"{prefix}{name}.{leaf}"].append(weight)
    return {name: Slot(tuple(weights)) for name, weights in found.items()}


def _weights_of(layer: keras.Layer) -> dict[str, Weight]:
    if layer.quantization_mode:
        raise ValueError(
            f"The layer '{layer.name}' is quantized to {layer.quantization_mode}, which only Keras "
            "reads. Call `save_pretrained` before `quantize`, or use `model.save`."
        )
    found = {}
    for variable in layer.weights:
        shape = tuple(variable.shape)
        if variable.name == "kernel":
            # An einsum's inputs are a batch, a time, and the axes that it sums.
            summed = len(getattr(layer, "equation", "btd").partition(",")[0]) - 2
            shape = (math.prod(shape[summed:]), math.prod(shape[:summed]))
        if variable.name in ("kernel", "embeddings", "gamma"):
            found["weight"] = Weight(layer, variable, shape)
        elif variable.name in ("bias", "beta"):
            found["bias"] = Weight(layer, variable, (math.prod(shape),))
    return found


def encoder_slots(table: Architecture, encoder: Any, pad_token_id: int | None = None) -> dict[str, Slot]:
    """`pad_token_id` is the checkpoint's, if it differs from the encoder's."""
    found = slots(encoder, table.outside_blocks)
    if name := table.outside_blocks.get("position_embedding"):
        first = table.unused_positions(
            encoder._variant.pad_token_id if pad_token_id is None else pad_token_id
        )
        found[f"{name}.weight"] = dataclasses.replace(found[f"{name}.weight"], unused_rows=first)
    for index, block in enumerate(encoder.blocks):
        found |= slots(block, table.block, table.block_prefix.format(index))
    return found


def check_sizes(checkpoint: Checkpoint, stored: Config, options: Config) -> None:
    """Compares the encoder's `stored` arguments, and the user's, with the tensors, before any is made."""
    table, first_block = checkpoint.table, checkpoint.table.block_prefix.format(0)
    if not any(name.startswith(first_block) for name in checkpoint.shapes):
        raise ValueError(
            f"'{checkpoint.source}' holds none of the weights of BERT's blocks. Its tensors begin with "
            f"{[checkpoint.stored_name(name) for name in checkpoint.shapes][:3]}. Choose a BERT checkpoint."
        )
    given = stored | options
    try:
        tokens, positions, width, inner, layers = (_checks.count(name, given[name]) for name in _SIZES)
        segments = _checks.count("num_segments", given["num_segments"], minimum=0)
        narrow = _checks.count("embedding_dim", given.get("embedding_dim", width))
    except ValueError as error:
        raise ValueError(f"The sizes in config.json of '{checkpoint.source}' are unusable. {error}") from None
    positions += table.unused_positions(given["pad_token_id"])
    heights = {"token_embedding": tokens, "segment_embedding": segments, "position_embedding": positions}
    heights = {name: heights[path] for path, name in table.outside_blocks.items() if path in heights}
    for name, height in heights.items():
        checkpoint.check_shape(f"{name}.weight", (height, narrow))
    name = table.block["intermediate_dense"]
    checkpoint.check_shape(
        f"{first_block}{name}.weight", (inner * [*table.block.values()].count(name), width)
    )
    # Tensors that the file lacks are randomly initialized, so no stored shape bounds their sizes.
    needed = narrow * sum(heights.values()) + width * layers * (4 * width + 2 * inner)
    held = sum(map(math.prod, checkpoint.shapes.values()))
    if needed > _MOST_GROWTH * held and options.keys().isdisjoint((*_SIZES, "num_segments")):
        raise ValueError(
            f"config.json of '{checkpoint.source}' describes {needed:,} weights in {layers:,} blocks, and "
            f"the limit is {_MOST_GROWTH} times the {held:,} that its files hold. Save them again."
        )


def load(wanted: Mapping[str, Slot], checkpoint: Checkpoint, skip: Collection[str] = ()) -> LoadingReport:
    """Fills the slots from the checkpoint, except those in `skip`, and draws the ones that remain."""
    taken = {name: slot for name, slot in wanted.items() if name in checkpoint.shapes and name not in skip}
    for name, slot in taken.items():
        checkpoint.check_shape(name, slot.shape)
    for name, slot in wanted.items():
        if name in taken:
            slot.write(checkpoint.read(name))
        elif len(slot.shape) == 2:  # biases and norms have their starting values already
            for variable in (weight.variable for weight in slot.weights):
                variable.assign(BertNormal()(variable.shape, variable.dtype))
    return LoadingReport(
        fresh=tuple(name for name in wanted if name not in taken),
        unused=tuple(checkpoint.stored_name(name) for name in checkpoint.shapes if name not in taken),
    )


def _float32(variable: keras.Variable) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(variable), "float32")
