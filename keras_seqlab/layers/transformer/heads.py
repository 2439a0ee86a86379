"""BERT's two pretraining heads."""

from typing import Any, Self

import keras
from keras import activations, initializers, ops

from keras_seqlab import _backend, _checks, _export, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Shape, Tensor
from keras_seqlab.initializers import BertNormal
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.layers.transformer._parts import as_matrix, at_once, dense, norm


@register
class MaskedLMHead(keras.Layer):
    """BERT's masked language model head, which scores every token of the vocabulary at chosen positions.

        logits = LN(gelu(dense(h))) Eᵀ + bias

    `LN` is layer normalization. `E` is the table of the model's token embedding, which the head shares and
    does not copy.

    Args:
        token_embedding: The `keras.layers.ReversibleEmbedding` that embeds the model's input.
        activation, layer_norm_epsilon, kernel_initializer: Options of the dense layer and the normalization.
        use_bias: Whether the dense layer and the normalization have biases. The final `bias` is always added.

    Call arguments:
        inputs: (batch, time, features).
        mask_positions: (batch, positions), indices into the time axis. Only these time steps are computed. By
            default all are computed, and padded time steps output zeros.
        mask: (batch, time), false at padding. The default is the Keras mask of `inputs`.

    Returns:
        Logits, (batch, positions, vocabulary).

    Example:
        >>> embedding = keras.layers.ReversibleEmbedding(100, 16)
        >>> hidden = embedding(np.array([[5, 6, 7, 8]]))
        >>> tuple(ksl.layers.MaskedLMHead(embedding)(hidden, mask_positions=np.array([[1, 3]])).shape)
        (1, 2, 100)
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(
        self,
        token_embedding: keras.layers.ReversibleEmbedding,
        *,
        activation: Any = "gelu",
        layer_norm_epsilon: float = 1e-12,
        kernel_initializer: Any = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        settings = kwargs.pop("settings", None)
        super().__init__(**kwargs)
        self._settings = settings
        if not isinstance(token_embedding, keras.layers.ReversibleEmbedding):
            raise ValueError(
                "`token_embedding` must be the `keras.layers.ReversibleEmbedding` that embeds the model's "
                f"input. Received: {token_embedding!r}"
            )
        self.token_embedding = token_embedding
        self.activation = activations.get(activation)
        self.layer_norm_epsilon = _checks.positive("layer_norm_epsilon", layer_norm_epsilon)
        self.kernel_initializer = initializers.get(kernel_initializer or BertNormal())
        self._use_bias = use_bias
        self.supports_masking = True

    def build(self, inputs_shape: Shape) -> None:
        self._width = _checks.sequence_shape(self, inputs_shape)
        if not self.token_embedding.built:
            self.token_embedding.build()
        width, activation = self.token_embedding.output_dim, _export.activation(self.activation)
        self.dense = dense(self, "dense", self._width, width, activation=activation, use_bias=self._use_bias)
        self.norm = norm(self, "norm", width, self._use_bias)
        self.bias = self.add_weight(name="bias", shape=(self.token_embedding.input_dim,), initializer="zeros")
        _settings.restore(self)

    def call(
        self,
        inputs: Tensor,
        mask_positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        inputs_mask: Tensor | None = None,
    ) -> Tensor:
        _export.check(self)
        _checks.sequence_shape(self, inputs.shape, self._width)
        mask = _masks.resolve(inputs, mask, inputs_mask)
        hidden = _masks.zero_padding(inputs, mask)
        if mask_positions is None:
            return _masks.attach(_masks.zero_padding(self._logits(hidden), mask), mask)
        positions, outside = _masks.check_steps(inputs, mask_positions, "mask_positions")
        return self._logits(_checks.nan_where(outside, _masks.gather_steps(hidden, positions)))

    def _logits(self, hidden: Tensor) -> Tensor:
        return as_matrix(self._scores, at_once(lambda steps: self.norm(self.dense(steps)), hidden))

    def _scores(self, steps: Tensor) -> Tensor:
        logits = self.token_embedding(steps, reverse=True)
        return _backend.add_bias(
            ops.cast(logits, self.compute_dtype), ops.cast(self.bias, self.compute_dtype)
        )

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None  # `call` attaches it, where the outputs have the inputs' time axis

    def compute_output_shape(self, inputs_shape: Shape, mask_positions_shape: Shape | None = None) -> Shape:
        return (*(mask_positions_shape or inputs_shape)[:2], self.token_embedding.input_dim)

    def get_config(self) -> Config:
        own = config_of(self, "activation", "layer_norm_epsilon", "kernel_initializer")
        own |= {} if self._use_bias else {"use_bias": False}
        own["token_embedding"] = keras.saving.serialize_keras_object(self.token_embedding)
        return super().get_config() | _settings.record(self) | own

    @classmethod
    def from_config(cls, config: Config) -> Self:
        embedding = keras.saving.deserialize_keras_object(config["token_embedding"])
        return cls(**config | {"token_embedding": embedding})


@register
class NextSentenceHead(keras.Layer):
    """BERT's next sentence prediction head, which computes two logits as `pooled W + b`.

    Class 0 means that the second text follows the first, and class 1 means that it is random. Inputs are
    (batch, features) and outputs are (batch, 2). For packed sequences, they are (batch, examples, features)
    and (batch, examples, 2).

    Example:
        >>> tuple(ksl.layers.NextSentenceHead()(np.ones((3, 16))).shape)
        (3, 2)
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(self, *, kernel_initializer: Any = None, **kwargs: Any) -> None:
        settings = kwargs.pop("settings", None)
        super().__init__(**kwargs)
        self._settings = settings
        self.kernel_initializer = initializers.get(kernel_initializer or BertNormal())

    def build(self, inputs_shape: Shape) -> None:
        if len(inputs_shape) not in (2, 3):
            raise ValueError(
                "NextSentenceHead needs the pooled output, of shape (batch, features) or "
                f"(batch, examples, features). Received shape {tuple(inputs_shape)}."
            )
        self.dense = dense(self, "dense", inputs_shape[-1], 2)
        _settings.restore(self)

    def call(self, inputs: Tensor) -> Tensor:
        return self.dense(inputs)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return (*inputs_shape[:-1], 2)

    def get_config(self) -> Config:
        return super().get_config() | _settings.record(self) | config_of(self, "kernel_initializer")
