"""BERT's encoder."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _limits, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Nested, Tensor
from keras_seqlab.data import WordPieceTokenizer
from keras_seqlab.initializers import BertNormal, undrawn
from keras_seqlab.layers import LearnedPositionalEncoding, TransformerEncoder
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import is_unobserved, look_up, norm, run
from keras_seqlab.models.base import Model
from keras_seqlab.models.bert import exporting, keras_hub, rows
from keras_seqlab.models.bert.checkpoints import configuration, pretrained, weights
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.layout import Layout

_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


@register
class BertEncoder(Model):
    """The encoder of Devlin et al. (2019):

        x = dropout(LN(token + segment + position)), then post-norm Transformer blocks
        pooled = tanh(dense(x at the first real token))

    Args:
        vocabulary_size: The number of token ids.
        num_layers, num_heads, hidden_dim, intermediate_dim: The sizes. `from_size` knows the published ones.
        max_sequence_length: The number of positions.
        num_segments: The number of segment ids.
        dropout: The rate on the embeddings and on each sublayer's output.
        attention_dropout: The rate on attention weights. By default, `dropout`.
        activation: The feed-forward activation. "gelu" is the exact form.
        layer_norm_epsilon: Added to each variance.
        position_initializer: By default BERT's truncated normal. `initializers.Sinusoids` helps short runs.

    Call arguments:
        inputs: A dictionary of (batch, time) arrays, as the tokenizer returns it: `token_ids`, and
            optionally `segment_ids` and `padding_mask`, which is true at real tokens. In a packed row,
            tokens with equal `example_ids` form an example, which sees only itself and starts at position
            0. `cls_positions`, (batch, examples), then names the tokens to pool.
        return_hidden_states: Add `hidden_states`, a list of the embeddings and each block's output.
        return_attention_scores: Add `attention_scores`, a list of each block's (batch, heads, time, time).
        at_mask_positions: Compute `sequence_output` only at `inputs["mask_positions"]`, (batch, positions),
            which saves most of the last block's time.
        pooled_only: Return `pooled_output` alone, which saves that time too.

    Returns:
        A dictionary of `sequence_output`, (batch, time, hidden_dim), which carries the mask and is zero at
        padding, and `pooled_output`, (batch, hidden_dim), or (batch, examples, hidden_dim) if packed.

    Example:
        >>> encoder = ksl.models.BertEncoder.from_size("tiny", vocabulary_size=100)
        >>> tuple(encoder({"token_ids": np.array([[2, 17, 3]])})["sequence_output"].shape)
        (1, 3, 128)
    """

    _kind = "encoder"
    _model_type = "bert"
    _returns = "values"
    loading_report: weights.LoadingReport | None = None
    """After `from_pretrained`, the names of the `fresh` and the `unused` weights."""

    from_pretrained = classmethod(pretrained.from_pretrained)  # type: ignore[var-annotated]
    save_pretrained = pretrained.save_pretrained
    export = exporting.export

    def __init__(
        self,
        vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        *,
        max_sequence_length: int = 512,
        num_segments: int = 2,
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        activation: Any = "gelu",
        layer_norm_epsilon: float = 1e-12,
        position_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.vocabulary_size = _checks.count("vocabulary_size", vocabulary_size)
        self.num_layers = _checks.count("num_layers", num_layers)
        self.num_heads = _checks.count("num_heads", num_heads)
        self.hidden_dim = _checks.count("hidden_dim", hidden_dim)
        self.intermediate_dim = _checks.count("intermediate_dim", intermediate_dim)
        self.max_sequence_length = _checks.count("max_sequence_length", max_sequence_length)
        self.num_segments = _checks.count("num_segments", num_segments)
        self.dropout = _checks.rate("dropout", dropout)
        self.attention_dropout = self.dropout if attention_dropout is None else attention_dropout
        self.activation = keras.activations.get(activation)
        self.layer_norm_epsilon = layer_norm_epsilon
        self.position_initializer = keras.initializers.get(position_initializer or BertNormal())
        self._make_layers()
        self.build()

    @classmethod
    def from_size(cls, size: str, vocabulary_size: int, **options: Any) -> Self:
        """A new encoder of a published size. As layers x width:

        tiny 2 x 128, mini 4 x 256, small 4 x 512, medium 8 x 512, base 12 x 768, large 24 x 1024.
        """
        layers, width = _SIZES[_checks.one_of("size", size, _SIZES)]
        return cls(vocabulary_size, layers, width // 64, width, 4 * width, **options)

    def _make_layers(self) -> None:
        width, dtype = self.hidden_dim, self.dtype_policy
        tables = self.vocabulary_size + self.num_segments + self.max_sequence_length
        _limits.check_weights(
            self, width * (tables + self.num_layers * (4 * width + 2 * self.intermediate_dim))
        )
        self.token_embedding, self.segment_embedding = (
            kind(size, width, embeddings_initializer=BertNormal(), dtype=dtype, name=name)
            for kind, size, name in (
                (keras.layers.ReversibleEmbedding, self.vocabulary_size, "token_embedding"),
                (keras.layers.Embedding, self.num_segments, "segment_embedding"),
            )
        )
        self.position_embedding = LearnedPositionalEncoding(
            self.max_sequence_length,
            initializer=self.position_initializer,
            dtype=dtype,
            name="position_embedding",
        )
        self.embedding_norm = norm(self, "embedding_norm", width)
        self._embedding_dropout = Dropout(self.dropout, dtype=dtype, name="embedding_dropout")
        self.blocks: list[keras.Layer] = [
            TransformerEncoder(
                self.intermediate_dim,
                self.num_heads,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                activation=self.activation,
                layer_norm_epsilon=self.layer_norm_epsilon,
                kernel_initializer=BertNormal(),
                dtype=dtype,
                name=f"block_{index}",
            )
            for index in range(self.num_layers)
        ]
        for block in self.blocks:
            _backend.track(self, block.name, block)
        self.pooler = keras.layers.Dense(
            width, activation="tanh", kernel_initializer=BertNormal(), dtype=dtype, name="pooler"
        )
        for layer in (self.token_embedding, self.segment_embedding):
            layer.build((None, None))
        for layer in (self.position_embedding, *self.blocks):
            layer.build((None, None, width))
        self.pooler.build((None, width))

    def call(
        self,
        inputs: Mapping[str, Tensor],
        training: bool = False,
        return_hidden_states: bool = False,
        return_attention_scores: bool = False,
        at_mask_positions: bool = False,
        pooled_only: bool = False,
    ) -> dict[str, Nested]:
        if at_mask_positions and (return_hidden_states or return_attention_scores):
            raise ValueError("Hidden states and attention scores need `at_mask_positions=False`.")
        if pooled_only and (return_hidden_states or return_attention_scores or at_mask_positions):
            raise ValueError("Hidden states, attention scores and mask positions need `pooled_only=False`.")
        layout = Layout(inputs, at_mask_positions, pooled_only)
        x = self._embed(inputs, layout, training)

        hidden_states, scores = [x], []
        for block in self.blocks:
            queries = layout.read_positions if block is self.blocks[-1] else None
            x = run(
                self,
                block,
                x,
                mask=layout.mask,
                attention_mask=layout.attention_mask(queries),
                output_positions=queries,
                return_attention_scores=return_attention_scores,
                training=training,
            )
            if return_attention_scores:
                x, block_scores = x
                scores.append(block_scores)
            if layout.mask is None and queries is None:
                x = _masks.attach(x, layout.given_mask)
            hidden_states.append(x)

        first_tokens, sequence = layout.read(x)
        outputs = {} if sequence is None else {"sequence_output": sequence}
        outputs["pooled_output"] = run(self, self.pooler, first_tokens)
        if return_hidden_states:
            outputs["hidden_states"] = [
                _masks.zero_padding(hidden_states[0], layout.mask),
                *hidden_states[1:],
            ]
        if return_attention_scores:
            outputs["attention_scores"] = scores
        return outputs

    def _is_unobserved(self, blocks: Iterable[keras.Layer]) -> bool:
        """Whether nobody's code or penalty would notice other shapes in this call, or in these blocks."""
        return (
            type(self) is BertEncoder
            and vars(self).keys().isdisjoint(("call", "forward"))
            and self.activity_regularizer is None
            and not _backend.is_hooked(self)
            and all(map(is_unobserved, blocks))
        )

    def _embed(self, inputs: Mapping[str, Tensor], layout: Layout, training: bool) -> Tensor:
        def embed(embedding: keras.layers.Embedding, name: str, remedy: str) -> Tensor:
            ids = inputs[name] if name in inputs else ops.zeros_like(inputs["token_ids"])
            ids, outside = _checks.indices(
                _masks.zero_padding(ids, layout.mask), embedding.input_dim, name, remedy
            )
            vectors = embedding(ids) if embedding.quantization_mode else look_up(embedding, ids)
            return _checks.nan_where(outside, vectors)

        x = embed(self.token_embedding, "token_ids", "Use the tokenizer that this model was made for.")
        x = x + embed(self.segment_embedding, "segment_ids", "Raise `num_segments` for more.")
        x = run(self, self.position_embedding, x, mask=layout.mask, positions=layout.packed_positions())
        return run(self, self._embedding_dropout, run(self, self.embedding_norm, x), training=training)

    def embed(
        self,
        texts: rows.Texts,
        tokenizer: WordPieceTokenizer,
        *,
        pooling: str = "mean",
        normalize: bool = False,
        max_length: int | None = None,
        truncate: bool = False,
        batch_size: int = 32,
    ) -> np.ndarray:
        """A vector for each text: (texts, hidden_dim), or (hidden_dim,) for a lone string.

        Args:
            texts: A string, or several.
            tokenizer: The model's tokenizer.
            pooling: "mean" averages the last block's output over the real tokens, `[CLS]` and `[SEP]`
                included, as sentence-transformers does. "cls" takes it at `[CLS]`.
            normalize: Scale each vector to length 1, so that dot products are cosines.
            max_length: The most tokens in a row. By default, the model's positions.
            truncate: Whether a longer text loses its end. Otherwise it is an error.
            batch_size: Rows that run together. Short texts share a row, where each sees only itself.

        Example:
            >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] a cat".split())
            >>> ksl.models.BertEncoder(7, 1, 2, 8, 16).embed("A cat", tokenizer).shape
            (8,)
        """
        _checks.one_of("pooling", pooling, ("mean", "cls"))
        limit = rows.row_limit(self, tokenizer, max_length)
        inputs = rows.whole_texts(tokenizer, texts, None, limit, truncate)
        vectors = np.zeros((len(inputs), self.hidden_dim), "float32")
        share_rows = len(inputs) > 1 and self._is_unobserved(self.blocks)
        for index, tokens in rows.sequence_outputs(self, inputs, batch_size, limit, share_rows):
            vectors[index] = tokens.mean(axis=0) if pooling == "mean" else tokens[tokenizer._cls_position()]
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(texts, str) else vectors

    def enable_lora(
        self, rank: int, *, lora_alpha: float | None = None, targets: Iterable[str] = ("query", "value")
    ) -> None:
        """Freezes the encoder, and trains `kernel + (lora_alpha / rank) A B` in some layers of each block.

        It uses Keras's own LoRA. Call `compile` afterwards. Saving and exporting merge `A B` into the kernel.

        Args:
            rank: The inner width of `A B`.
            lora_alpha: By default, `rank`.
            targets: Any of "query", "key", "value", "attention_output", "intermediate" and "output".

        Example:
            >>> encoder = ksl.models.BertEncoder(20, 1, 2, 8, 16)
            >>> encoder.enable_lora(2, targets=["output"])
            >>> [tuple(weight.shape) for weight in encoder.trainable_weights]
            [(16, 2), (2, 8)]
        """
        rank = _checks.count("rank", rank)
        alpha = rank if lora_alpha is None else _checks.positive("lora_alpha", lora_alpha)
        listed = dict.fromkeys([targets] if isinstance(targets, str) else targets)
        table = configuration.ARCHITECTURES[self._model_type]
        known = table.lora_targets
        paths = [known[_checks.one_of("targets", name, known)] for name in listed or [""]]
        slots = weights.encoder_slots(table, self)
        if any(getattr(slot.layer, "lora_enabled", False) for slot in slots.values()):
            raise ValueError("This encoder has LoRA already. Save and load it to merge that, and start anew.")
        self.trainable = True  # a frozen layer would hide its new weights from training
        for slot in slots.values():
            slot.layer.trainable = True
        for slot in slots.values():
            slot.variable.trainable = False
        for block in self.blocks:
            for path in paths:
                operator.attrgetter(path)(block).enable_lora(rank, lora_alpha=alpha)
        self.predict_function = None  # a graph traced earlier would not see the new weights

    @classmethod
    def from_keras_hub(cls, backbone: Any, **options: Any) -> Self:
        """An encoder with the sizes, weights and tanh GELU of a `keras_hub.models.BertBackbone`.

        Args:
            backbone: The backbone. For a task model, pass its `backbone`.
            **options: Other arguments of the encoder, such as `dropout` or `dtype`.
        """
        with undrawn():
            encoder = cls(**keras_hub.encoder_arguments(backbone) | options)
        keras_hub.copy(backbone, encoder)
        return encoder

    def to_keras_hub(self) -> Any:
        """A `keras_hub.models.BertBackbone` with these weights, and LoRA merged.

        That class always has the tanh GELU and an epsilon of 1e-12. The exact GELU or another epsilon draws
        a warning, since outputs then differ slightly, and another activation is an error.
        """
        backbone = keras_hub.backbone_like(self)
        keras_hub.copy(self, backbone)
        return backbone

    @classmethod
    def _shaped_like(cls, checkpoint: Checkpoint, options: Config) -> Self:
        arguments = configuration.encoder_arguments(checkpoint.table, checkpoint.config)
        weights.check_sizes(checkpoint, arguments, options)
        if "dropout" in options:
            del arguments["attention_dropout"]  # it follows `dropout`, as in the constructor
        with undrawn():
            return cls(**arguments | options)

    def get_config(self) -> Config:
        sizes = ("vocabulary_size", "num_layers", "num_heads", "hidden_dim", "intermediate_dim")
        positions = ("max_sequence_length", "position_initializer", "num_segments")
        others = ("dropout", "attention_dropout", "layer_norm_epsilon", "activation")
        return super().get_config() | config_of(self, *sizes, *positions, *others)
