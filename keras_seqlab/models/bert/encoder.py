"""BERT's encoder."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _limits, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Nested, Shape, Tensor
from keras_seqlab.data.tokenizers.base import Tokenizer, as_list
from keras_seqlab.initializers import BertNormal, undrawn
from keras_seqlab.layers import LearnedPositionalEncoding, TransformerEncoder
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import is_unobserved, look_up, norm, project, run
from keras_seqlab.models.base import Model
from keras_seqlab.models.bert import exporting, growing, keras_hub, rows
from keras_seqlab.models.bert.checkpoints import configuration, pretrained, sentence_transformers, weights
from keras_seqlab.models.bert.checkpoints.architecture import Architecture
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.layout import Layout
from keras_seqlab.models.bert.relative_bias import RelativeBias
from keras_seqlab.optimizers import _depths

_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
_LORA_TARGETS = {
    "query": ("self_attention.query_dense",),
    "key": ("self_attention.key_dense",),
    "value": ("self_attention.value_dense",),
    "attention_output": ("self_attention.output_dense",),
    "intermediate": ("intermediate_dense", "gated_dense"),
    "output": ("output_dense",),
}


@dataclasses.dataclass(frozen=True)
class _Variant:
    """The architecture, and the arguments that only some have, which are None in the others.

    They are no attributes of the encoder, where a subclass's own of the same names would change it.
    """

    architecture: str
    pad_token_id: int | None
    embedding_dim: int | None
    head_activation: Any
    local_attention: int | None
    global_every: int | None
    rotary_base: float | None
    local_rotary_base: float | None


@register
class BertEncoder(Model):
    """The BERT encoder of Devlin et al. (2019), and six related architectures.

        x = dropout(LN(token + segment + position)), then post-norm Transformer blocks
        pooled = tanh(dense(x at the first non-padding token))

    `architecture` decides which heads the task models put on top, and how the encoder differs from BERT's:

    - "bert", "roberta" and "xlm-roberta" have the same encoder. Only their files and heads differ.
    - "distilbert" has no segment embeddings and no pooler.
    - "electra" has no pooler. Its embeddings may be narrower than its blocks, with a linear map between.
    - "mpnet" has no segment embeddings, and adds a learned bias for the distance to each attention score.
    - "modernbert" has rotary positions and gated pre-norm blocks, most of which attend locally. It has no
      segment embeddings, pooler or biases.

    An encoder without segment embeddings ignores `segment_ids`. Without a pooler, `pooled` is `x` at the
    first non-padding token. Dropout is applied where BERT applies it. In `transformers`, DistilBERT and
    ModernBERT apply it at slightly different places, and some heads apply it once more, which affects only
    training.

    A model with a head holds its encoder as `model.encoder`. The output of KerasHub's BERT preprocessors can
    be passed to any of these models unchanged.

    Args:
        vocabulary_size: The number of token ids.
        num_layers, num_heads, hidden_dim, intermediate_dim: The sizes. `from_size` knows the published ones.
        max_sequence_length: The most tokens in a sequence. It is 512 for a RoBERTa whose config.json says
            514, because no token uses two of those positions.
        num_segments: The number of segment ids.
        dropout: The dropout rate on the embeddings and on each sublayer's output.
        attention_dropout: The dropout rate on attention weights. By default, `dropout`.
        activation: The feed-forward activation. "gelu" is the exact form.
        layer_norm_epsilon: Added to each variance.
        position_initializer: By default BERT's truncated normal. `initializers.Sinusoids` helps short runs.
        architecture: One of the names above.
        pad_token_id: The tokenizer's padding id, which `save_pretrained` records if it gets no tokenizer. The
            encoder itself finds padding by the mask.
        embedding_dim: For "electra", the embeddings' width. By default, `hidden_dim`.
        head_activation: For "modernbert", the activation of the layer before each head. By default "gelu".
        local_attention, global_every: For "modernbert", a token sees `local_attention // 2` tokens on each
            side, and all of them in blocks 0, `global_every` and so on. By default 128 and 3.
        rotary_base, local_rotary_base: For "modernbert", the `rotary_base` of the global and of the local
            blocks. By default 160,000 and 10,000.

    Call arguments:
        inputs: A dictionary of (batch, time) arrays, as the tokenizer returns it. It has `token_ids`, and
            optionally `segment_ids` and `padding_mask`, which is true at non-padding tokens. To pack several
            examples into one sequence, give each example's tokens their own number in `example_ids`. An
            example then attends only to itself and starts at position 0. `cls_positions`, (batch, examples),
            names the tokens to pool.
        return_hidden_states: Add `hidden_states`, a list of the embeddings and each block's output, all
            (batch, time, hidden_dim).
        return_attention_scores: Add `attention_scores`, a list of each block's (batch, heads, time, time).
        at_mask_positions: Compute `sequence_output` only at `inputs["mask_positions"]`, (batch, positions),
            which saves most of the last block's time.
        pooled_only: Return only `pooled_output` and the pooler's input, `cls_output`. The last block is then
            computed at the first token only, which saves time under a classification head of your own.

    Returns:
        A dictionary of `sequence_output`, (batch, time, hidden_dim), which carries the mask and is zero at
        padding, and `pooled_output`, (batch, hidden_dim), or (batch, examples, hidden_dim) if packed.

    Example:
        >>> encoder = ksl.models.BertEncoder.from_size("tiny", vocabulary_size=100)
        >>> tuple(encoder({"token_ids": np.array([[2, 17, 3]])})["sequence_output"].shape)
        (1, 3, 128)
    """

    _kind = "encoder"
    _returns = "values"
    _checkpoint_modules: sentence_transformers.Modules | str | None = None  # for `embed` to warn by
    architecture = "bert"
    loading_report: weights.LoadingReport | None = None
    """After `from_pretrained`, a `LoadingReport` of the weights that were missing or unused."""

    from_pretrained = classmethod(pretrained.from_pretrained)  # type: ignore[var-annotated]
    save_pretrained = pretrained.save_pretrained
    with_vocabulary = growing.with_vocabulary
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
        architecture: str = "bert",
        pad_token_id: int | None = None,
        embedding_dim: int | None = None,
        head_activation: Any = None,
        local_attention: int | None = None,
        global_every: int | None = None,
        rotary_base: float | None = None,
        local_rotary_base: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        tables = configuration.ARCHITECTURES
        keys = tables[_checks.one_of("architecture", architecture, tables)].keys
        self.vocabulary_size = _checks.count("vocabulary_size", vocabulary_size)
        self.num_layers = _checks.count("num_layers", num_layers)
        self.num_heads = _checks.count("num_heads", num_heads)
        self.hidden_dim = _checks.count("hidden_dim", hidden_dim)
        self.intermediate_dim = _checks.count("intermediate_dim", intermediate_dim)
        self.max_sequence_length = _checks.count("max_sequence_length", max_sequence_length)
        self.num_segments = _checks.count("num_segments", num_segments) if "num_segments" in keys else 0
        if num_segments not in (self.num_segments, 2):
            raise ValueError(f"A {architecture!r} encoder has no segments. Leave out `num_segments`.")
        self.dropout = _checks.rate("dropout", dropout)
        self.attention_dropout = self.dropout if attention_dropout is None else attention_dropout
        self.activation = keras.activations.get(activation)
        self.layer_norm_epsilon = layer_norm_epsilon
        self.position_initializer = keras.initializers.get(position_initializer or BertNormal())

        def option(name: str, value: Any, check: Callable[[str, Any], Any], default: Any = None) -> Any:
            if name in keys:
                return check(name, (default or keys[name][1]) if value is None else value)
            if value is not None:
                raise ValueError(f"A {architecture!r} encoder has no `{name}`. Received: {name}={value!r}")
            return None

        self._variant = _Variant(
            architecture,
            None if pad_token_id is None else _checks.count("pad_token_id", pad_token_id, minimum=0),
            option("embedding_dim", embedding_dim, _checks.count, hidden_dim),
            option("head_activation", head_activation, lambda _, name: keras.activations.get(name)),
            option("local_attention", local_attention, _checks.count),
            option("global_every", global_every, _checks.count),
            option("rotary_base", rotary_base, _checks.positive),
            option("local_rotary_base", local_rotary_base, _checks.positive),
        )
        if architecture != "bert":
            self.architecture = architecture
        self._make_layers()
        self.build()
        _depths.watch(self)

    @property
    def _table(self) -> Architecture:
        return configuration.ARCHITECTURES[self._variant.architecture]

    @classmethod
    def from_size(cls, size: str, vocabulary_size: int, **options: Any) -> Self:
        """Returns a randomly initialized encoder in one of BERT's published sizes.

        As layers x width, `size` is "tiny" (2 x 128), "mini" (4 x 256), "small" (4 x 512), "medium"
        (8 x 512), "base" (12 x 768) or "large" (24 x 1024). Each has attention heads of width 64, and a
        feed-forward network four times its own width. `options` are passed to the constructor.

        The dropout rate and the epsilon default to those of the `architecture`. A gated feed-forward network
        is made narrower, so that it has about as many weights as a plain one.
        """
        layers, width = _SIZES[_checks.one_of("size", size, _SIZES)]
        tables = configuration.ARCHITECTURES
        table = tables[_checks.one_of("architecture", options.get("architecture", "bert"), tables)]
        usual = {
            name: table.keys[name][1] for name in ("dropout", "layer_norm_epsilon") if name in table.keys
        }
        inner = 8 * width // 3 // 32 * 32 if table.block_options.get("gated") else 4 * width
        return cls(vocabulary_size, layers, width // 64, width, inner, **usual | options)

    def _make_layers(self) -> None:
        """A layer that the architecture lacks is None."""
        has, use_bias, dtype = self._table.outside_blocks, self._table.use_bias, self.dtype_policy
        width, narrow = self.hidden_dim, self._variant.embedding_dim or self.hidden_dim
        positions = self.max_sequence_length * ("position_embedding" in has)
        tables = narrow * (self.vocabulary_size + self.num_segments + positions)
        _limits.check_weights(
            self, tables + width * self.num_layers * (4 * width + 2 * self.intermediate_dim)
        )

        def make(name: str, input_shape: Shape, kind: Any, *args: Any, **options: Any) -> Any:
            if name not in has:
                return None
            layer = kind(*args, dtype=dtype, name=name, **options)
            layer.build(input_shape)
            return layer

        def table(name: str, kind: Any, size: int) -> Any:
            return make(name, (None, None), kind, size, narrow, embeddings_initializer=BertNormal())

        def dense(name: str, inputs: int, activation: str | None) -> Any:
            return make(name, (None, inputs), keras.layers.Dense, width, activation, True, BertNormal())

        self.token_embedding = table(
            "token_embedding", keras.layers.ReversibleEmbedding, self.vocabulary_size
        )
        self.segment_embedding = table("segment_embedding", keras.layers.Embedding, self.num_segments)
        self.position_embedding = make(
            "position_embedding",
            (None, None, narrow),
            LearnedPositionalEncoding,
            positions,
            initializer=self.position_initializer,
        )
        self.embedding_norm = norm(self, "embedding_norm", narrow, use_bias)
        self._embedding_dropout = Dropout(self.dropout, dtype=dtype, name="embedding_dropout")
        for name in ("embedding_projection", "relative_bias", "final_norm"):
            if not hasattr(self, name):  # a subclass of BERT may have something of its own under that name
                setattr(self, name, None)
        if narrow != width:
            self.embedding_projection = dense("embedding_projection", narrow, None)
        if "relative_bias" in has:
            self.relative_bias = make("relative_bias", (None, None), RelativeBias, self.num_heads)
        self.blocks: list[keras.Layer] = [self._make_block(index) for index in range(self.num_layers)]
        for block in self.blocks:
            _backend.track(self, block.name, block)
            block.build((None, None, width))
        if "final_norm" in has:
            self.final_norm = norm(self, "final_norm", width, use_bias)
        self.pooler = dense("pooler", width, "tanh")

    def _make_block(self, index: int) -> keras.Layer:
        options, own = dict(self._table.block_options), self._variant
        if options.get("normalize_first"):
            options["use_attention_norm"] = index > 0  # the embeddings' norm comes just before
        if own.local_attention and own.global_every and index % own.global_every:
            options |= {"rotary_base": own.local_rotary_base, "sliding_window": own.local_attention // 2 + 1}
        elif own.rotary_base:
            options["rotary_base"] = own.rotary_base
        return TransformerEncoder(
            self.intermediate_dim,
            self.num_heads,
            dropout=self.dropout,
            attention_dropout=self.attention_dropout,
            activation=self.activation,
            layer_norm_epsilon=self.layer_norm_epsilon,
            kernel_initializer=BertNormal(),
            dtype=self.dtype_policy,
            name=f"block_{index}",
            **options,
        )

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

        hidden_states, scores, placing = [x], [], self._placing(layout, None)
        for block in self.blocks:
            is_last = block is self.blocks[-1]
            queries = layout.read_positions if is_last else None
            x = run(
                self,
                block,
                x,
                mask=layout.mask,
                attention_mask=layout.attention_mask(queries),
                output_positions=queries,
                return_attention_scores=return_attention_scores,
                training=training,
                **(placing if queries is None else self._placing(layout, queries)),
            )
            if return_attention_scores:
                x, block_scores = x
                scores.append(block_scores)
            if is_normalized := is_last and "final_norm" in self._table.outside_blocks:
                x = run(self, self.final_norm, x)  # it has no bias, so padding stays zero
            if (layout.mask is None or is_normalized) and queries is None:
                x = _masks.attach(x, layout.given_mask)
            hidden_states.append(x)

        first_tokens, sequence = layout.read(x)
        outputs = {"cls_output": first_tokens} if sequence is None else {"sequence_output": sequence}
        outputs["pooled_output"] = (
            first_tokens if self.pooler is None else run(self, self.pooler, first_tokens)
        )
        if return_hidden_states:
            outputs["hidden_states"] = [
                _masks.zero_padding(hidden_states[0], layout.mask),
                *hidden_states[1:],
            ]
        if return_attention_scores:
            outputs["attention_scores"] = scores
        return outputs

    def _placing(self, layout: Layout, queries: Tensor | None) -> Config:
        """What a block is told about positions, where attention itself depends on them."""
        if "relative_bias" in self._table.outside_blocks:
            keys = layout.positions()
            return {"attention_bias": self.relative_bias(_masks.positions_at(keys, queries), keys)}
        return {} if self._variant.rotary_base is None else {"positions": layout.positions()}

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
        if self.segment_embedding is not None:
            # The tables may differ in dtype, which TensorFlow's own `+` refuses.
            x = ops.add(x, embed(self.segment_embedding, "segment_ids", "Raise `num_segments` for more."))
        if self.position_embedding is not None:
            x = run(self, self.position_embedding, x, mask=layout.mask, positions=layout.packed_positions())
        x = run(self, self._embedding_dropout, run(self, self.embedding_norm, x), training=training)
        is_narrow = self._variant.embedding_dim not in (None, self.hidden_dim)
        return project(self, self.embedding_projection, x) if is_narrow else x

    def embed(
        self,
        texts: rows.Texts,
        tokenizer: Tokenizer,
        *,
        pooling: str = "mean",
        normalize: bool = False,
        max_length: int | None = None,
        truncate: bool = False,
        batch_size: int = 32,
    ) -> np.ndarray:
        """Returns a vector for each text: (texts, hidden_dim), or (hidden_dim,) for a single string.

        It pools as you ask, whatever the checkpoint says, and warns if the checkpoint expects something else.
        `BertEmbedder` follows a checkpoint's own settings. A special token that is typed in a text, such as
        `[SEP]`, is read as that token.

        Args:
            texts: A string, or a list of strings.
            tokenizer: The model's tokenizer.
            pooling: "mean" averages the last block's output over the non-padding tokens, `[CLS]` and `[SEP]`
                included, as sentence-transformers does. "cls" takes the output at `[CLS]`.
            normalize: Scale each vector to length 1, so that dot products are cosines.
            max_length: The most tokens in a text. By default, `max_sequence_length`.
            truncate: Whether to drop the end of a longer text. Otherwise it raises an error.
            batch_size: How many sequences run together. Short texts are packed into one sequence, where each
                attends only to itself. That saves padding and compiling, so pass many texts in one call. Each
                text gets the vector that it would get alone, up to rounding.

        Example:
            >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] a cat".split())
            >>> ksl.models.BertEncoder(7, 1, 2, 8, 16).embed("A cat", tokenizer).shape
            (8,)
        """
        _checks.one_of("pooling", pooling, ("mean", "cls"))
        limit = rows.row_limit(self, tokenizer, max_length)
        listed = as_list("texts", texts)
        inputs = rows.whole_texts(tokenizer, listed, None, limit, truncate)
        if (asked := self._checkpoint_modules) is not None:
            sentence_transformers.warn_of_differences(asked, listed, inputs, tokenizer, pooling, normalize)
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

        Call `compile` afterwards. This uses Keras's own LoRA, which gives each attention head its own `A`, so
        a given rank trains more weights than it does in the PEFT library.

        Every form of saving merges `A B` into the kernel. A `.keras` file therefore loads as a plain model,
        with every weight trainable and a new optimizer, and `save` warns about that. Under mixed precision,
        `save` rounds the merged kernels to 16 bits, whereas `save_pretrained` does not.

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
        named = [_LORA_TARGETS[_checks.one_of("targets", name, _LORA_TARGETS)] for name in listed or [""]]
        paths = [path for paths in named for path in paths if path in self._table.block]
        own = [
            weight for slot in weights.encoder_slots(self._table, self).values() for weight in slot.weights
        ]
        if any(getattr(weight.layer, "lora_enabled", False) for weight in own):
            raise ValueError("This encoder has LoRA already. Save and load it first, which merges that LoRA.")
        self.trainable = True  # a frozen layer would hide its new weights from training
        for weight in own:
            weight.layer.trainable = True
        for weight in own:
            weight.variable.trainable = False
        for block in self.blocks:
            for path in paths:
                operator.attrgetter(path)(block).enable_lora(rank, lora_alpha=alpha)
        self.predict_function = None  # a graph traced earlier would not see the new weights

    @classmethod
    def from_keras_hub(cls, backbone: Any, **options: Any) -> Self:
        """Returns an encoder with the sizes and weights of a `keras_hub.models.BertBackbone`.

        It keeps KerasHub's tanh form of GELU and its epsilon of 1e-12.

        Args:
            backbone: The backbone. For a task model, pass its `backbone`.
            **options: Other arguments of the encoder, such as `dropout` or `dtype`.
        """
        with undrawn():
            encoder = cls(**keras_hub.encoder_arguments(backbone) | options)
        keras_hub.copy(backbone, encoder)
        return encoder

    def to_keras_hub(self) -> Any:
        """Returns a `keras_hub.models.BertBackbone` with these weights, and with any LoRA merged.

        Only the "bert" architecture converts. KerasHub always uses the tanh form of GELU and an epsilon of
        1e-12. Most checkpoints of `transformers` use the exact GELU, so their outputs differ slightly after
        converting, and a warning says so. Another epsilon gives the same warning, and another activation
        raises an error.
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
        given = [name for name, value in vars(self._variant).items() if value not in (None, "bert")]
        return (
            super().get_config()
            | config_of(self, *sizes, *positions, *others)
            | config_of(self._variant, *given)
        )
