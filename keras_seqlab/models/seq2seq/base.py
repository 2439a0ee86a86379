"""The encoder and decoder stacks that both Transformers are made of."""

from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _limits, _masks
from keras_seqlab._config import config_of
from keras_seqlab._types import Config, Named, Nested, Tensor
from keras_seqlab.layers import PositionalEncoding, TransformerDecoder, TransformerEncoder
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import norm
from keras_seqlab.models.seq2seq.common import SOURCE, Seq2Seq
from keras_seqlab.optimizers import TransformerSchedule


class EncoderDecoder(Seq2Seq):
    """The weights, the encoder's pass and the paper's training defaults. `Transformer` lists the options."""

    def __init__(
        self,
        source_vocabulary_size: int,
        target_vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        *,
        num_decoder_layers: int | None = None,
        start_token_id: int = 1,
        end_token_id: int = 2,
        tie_embeddings: str | None = None,
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        activation: Any = "relu",
        layer_norm_epsilon: float = 1e-5,
        normalize_first: bool = False,
        label_smoothing: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            source_vocabulary_size,
            target_vocabulary_size,
            start_token_id=start_token_id,
            end_token_id=end_token_id,
            hidden_dim=hidden_dim,
            tie_embeddings=tie_embeddings,
            label_smoothing=label_smoothing,
            **kwargs,
        )
        self.num_layers = _checks.count("num_layers", num_layers)
        self.num_heads = _checks.count("num_heads", num_heads)
        self.intermediate_dim = _checks.count("intermediate_dim", intermediate_dim)
        self.num_decoder_layers = _checks.count(
            "num_decoder_layers", num_layers if num_decoder_layers is None else num_decoder_layers
        )
        self.dropout = _checks.rate("dropout", dropout)
        self.attention_dropout = self.dropout if attention_dropout is None else attention_dropout
        self.activation = keras.activations.get(activation)
        self.layer_norm_epsilon = layer_norm_epsilon
        self.normalize_first = normalize_first
        self._make_layers()

    def _make_layers(self) -> None:
        dtype, shape = self.dtype_policy, (None, None, self.hidden_dim)
        tables = self.source_vocabulary_size + self.target_vocabulary_size
        blocks = (self.num_layers + self.num_decoder_layers) * (
            4 * self.hidden_dim + 2 * self.intermediate_dim
        )
        _limits.check_weights(self, self.hidden_dim * (tables + blocks))

        def built(layer: keras.Layer, *shapes: Nested) -> keras.Layer:
            layer.build(*shapes)
            return layer

        def block(kind: type, name: str, *shapes: Nested) -> keras.Layer:
            options = ("dropout", "attention_dropout", "activation", "layer_norm_epsilon", "normalize_first")
            chosen = {option: getattr(self, option) for option in options} | {"dtype": dtype, "name": name}
            return built(kind(self.intermediate_dim, self.num_heads, **chosen), *shapes)

        self._make_tables()
        self.positional_encoding = built(PositionalEncoding(dtype=dtype, name="positional_encoding"), shape)
        self._embedding_dropout = Dropout(self.dropout, dtype=dtype, name="embedding_dropout")
        self.encoder_blocks = [
            block(TransformerEncoder, f"encoder_block_{index}", shape) for index in range(self.num_layers)
        ]
        self.decoder_blocks = [
            block(TransformerDecoder, f"decoder_block_{index}", shape, shape)
            for index in range(self.num_decoder_layers)
        ]
        for layer in (*self.encoder_blocks, *self.decoder_blocks):
            _backend.track(self, layer.name, layer)
        if self.normalize_first:
            self.encoder_norm = norm(self, "encoder_norm", self.hidden_dim)
            self.decoder_norm = norm(self, "decoder_norm", self.hidden_dim)
        self._make_output_dense()

    def _embed(
        self, name: str, ids: Tensor, mask: Tensor | None, training: bool, positions: Tensor | None = None
    ) -> Tensor:
        x = self.positional_encoding(self._vectors_of(name, ids), mask=mask, positions=positions)
        return self._embedding_dropout(x, training=training)

    def _encode(self, source: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """The memory and its mask."""
        mask = ops.not_equal(source, 0)
        x = self._embed(SOURCE, source, mask, training)
        for block in self.encoder_blocks:
            x = block(x, mask=mask, training=training)
        return self.encoder_norm(x) if self.normalize_first else x, mask

    def _memory_caches(self, memory: Tensor, mask: Tensor) -> list[Named]:
        return [block.cache_of(memory, mask=mask) for block in self.decoder_blocks]

    def _logits(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        logits = self._token_scores(self.decoder_norm(x) if self.normalize_first else x)
        return _masks.attach(_masks.zero_padding(logits, mask), mask)

    def _compile_defaults(self) -> Config:
        rate = TransformerSchedule(self.hidden_dim)
        optimizer = keras.optimizers.Adam(rate, beta_1=0.9, beta_2=0.98, epsilon=1e-9)
        return super()._compile_defaults() | {"optimizer": optimizer}

    def get_config(self) -> Config:
        sizes = ("num_layers", "num_decoder_layers", "num_heads", "intermediate_dim")
        others = ("layer_norm_epsilon", "normalize_first", "activation")
        return super().get_config() | config_of(self, *sizes, "dropout", "attention_dropout", *others)
