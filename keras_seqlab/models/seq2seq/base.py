"""The encoder and decoder stacks that both Transformers are made of."""

import math
from typing import Any

import keras
from keras import ops

from keras_seqlab import _backend, _checks, _limits, _masks
from keras_seqlab._config import config_of
from keras_seqlab._types import Config, Named, Nested, Tensor
from keras_seqlab.layers import PositionalEncoding, TransformerDecoder, TransformerEncoder
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import as_matrix, look_up, norm
from keras_seqlab.models.seq2seq.common import SOURCE, TARGET, Seq2Seq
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
            label_smoothing=label_smoothing,
            **kwargs,
        )
        self.num_layers = _checks.count("num_layers", num_layers)
        self.num_heads = _checks.count("num_heads", num_heads)
        self.hidden_dim = _checks.count("hidden_dim", hidden_dim)
        self.intermediate_dim = _checks.count("intermediate_dim", intermediate_dim)
        self.num_decoder_layers = _checks.count(
            "num_decoder_layers", num_layers if num_decoder_layers is None else num_decoder_layers
        )
        self.tie_embeddings = _checks.one_of("tie_embeddings", tie_embeddings, (None, "target", "all"))
        if tie_embeddings == "all" and source_vocabulary_size != target_vocabulary_size:
            raise ValueError(
                f"tie_embeddings='all' needs one vocabulary. Received the sizes {source_vocabulary_size} and "
                f"{target_vocabulary_size}. Use 'target' to tie the decoder's table and the output alone."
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

        def table(name: str, size: int) -> keras.Layer:
            start = keras.initializers.RandomNormal(stddev=self.hidden_dim**-0.5)  # 1 once it is scaled
            layer = keras.layers.ReversibleEmbedding(
                size, self.hidden_dim, embeddings_initializer=start, dtype=dtype, name=name
            )
            return built(layer, shape[:2])

        def block(kind: type, name: str, *shapes: Nested) -> keras.Layer:
            options = ("dropout", "attention_dropout", "activation", "layer_norm_epsilon", "normalize_first")
            chosen = {option: getattr(self, option) for option in options} | {"dtype": dtype, "name": name}
            return built(kind(self.intermediate_dim, self.num_heads, **chosen), *shapes)

        if self.tie_embeddings != "all":
            self.source_embedding = table("source_embedding", self.source_vocabulary_size)
        self.target_embedding = table("target_embedding", self.target_vocabulary_size)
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
        if self.tie_embeddings is None:
            dense = keras.layers.Dense(self.target_vocabulary_size, dtype=dtype, name="output_dense")
            self.output_dense = built(dense, shape)

    def _embed(
        self, name: str, ids: Tensor, mask: Tensor | None, training: bool, positions: Tensor | None = None
    ) -> Tensor:
        shared = name == TARGET or self.tie_embeddings == "all"
        table = self.target_embedding if shared else self.source_embedding
        ids, outside = _checks.indices(
            ids, table.input_dim, name, "Use the ids that this model was made for."
        )
        rows = _checks.nan_where(outside, table(ids) if table.quantization_mode else look_up(table, ids))
        x = self.positional_encoding(rows * math.sqrt(self.hidden_dim), mask=mask, positions=positions)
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
        x = self.decoder_norm(x) if self.normalize_first else x
        if self.tie_embeddings is None:
            logits = as_matrix(self.output_dense, x)
        else:
            logits = as_matrix(lambda steps: self.target_embedding(steps, reverse=True), x)
        return _masks.attach(_masks.zero_padding(logits, mask), mask)

    def _compile_defaults(self) -> Config:
        rate = TransformerSchedule(self.hidden_dim)
        optimizer = keras.optimizers.Adam(rate, beta_1=0.9, beta_2=0.98, epsilon=1e-9)
        return super()._compile_defaults() | {"optimizer": optimizer}

    def get_config(self) -> Config:
        sizes = ("num_layers", "num_decoder_layers", "num_heads", "hidden_dim", "intermediate_dim")
        others = ("tie_embeddings", "layer_norm_epsilon", "normalize_first", "activation")
        return super().get_config() | config_of(self, *sizes, "dropout", "attention_dropout", *others)
