"""What an architecture's table says. The encoder, the loader and the writer know nothing else about it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_seqlab._types import Config

# From a path of our attributes to that layer's or weight's name in a checkpoint. Layers that share a name
# are stored as one, with their outputs in this order.
Names = dict[str, str]


class Head(NamedTuple):
    """A class of `transformers`, and what it puts on the encoder."""

    class_name: str
    layers: Names  # a task makes a `_head_dense` and a `_head_norm` before its `head` if they are here
    reads_pooler: bool = False
    activation: str | None = None  # of the transform, if it is not the encoder's
    dropout_key: tuple[str, float | None] | None = None  # and its default, where None is the encoder's rate
    pooling_key: str | None = None


class Architecture(NamedTuple):
    """An encoder has the layers that `outside_blocks` names, and takes the arguments in `keys`."""

    model_type: str
    class_prefixes: tuple[str, ...]  # by which a config.json without a `model_type` is known
    keys: dict[str, tuple[str, Any]]  # each encoder argument's key, and its value where the key is absent
    required: Config  # keys whose other values mean a model that we lack
    prefix: str  # before the encoder's weights, where there is a head
    outside_blocks: Names
    block_prefix: str  # with {} for the block's number
    block: Names
    heads: dict[str, Head]  # by each model's `_kind`
    tied: dict[str, str]  # each copy's original. A file stores either, or both
    ignored: tuple[str, ...] = ("embeddings.position_ids", "embeddings.token_type_ids")  # they are no weights
    fixed: Config = {}  # noqa: RUF012, the encoder's arguments for which there is no key
    block_options: Config = {}  # noqa: RUF012, for `TransformerEncoder`
    pad_token_id: int = 0  # where neither a tokenizer nor config.json says
    first_position: Callable[[int], int] = lambda pad_token_id: 0  # its row in the stored table
    reading: Callable[[Config], Config] = dict  # brings other spellings of config.json to `keys`
    writing: Callable[[Config], Config] = dict  # adds what `transformers` needs besides `keys`

    def unused_positions(self, pad_token_id: int | None) -> int:
        return self.first_position(self.pad_token_id if pad_token_id is None else pad_token_id)

    @property
    def use_bias(self) -> bool:
        return self.block_options.get("use_bias", True)
