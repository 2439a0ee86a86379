"""What every sequence-to-sequence model has, whatever its layers: embeddings, batches, text and metrics."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._config import config_of
from keras_seqlab._types import Config, Named, Nested, Tensor
from keras_seqlab.data import BucketedDataset, Tokenizer
from keras_seqlab.data._checks import brief
from keras_seqlab.decoding import _ids
from keras_seqlab.layers.transformer._parts import as_matrix, look_up
from keras_seqlab.losses import TokenCrossentropy
from keras_seqlab.models.base import Model
from keras_seqlab.models.seq2seq import _text

SOURCE, TARGET = "encoder_token_ids", "decoder_token_ids"


class Seq2Seq(Model):
    """A model from ids to ids, where 0 is padding. A subclass adds its layers, `call` and `generate`."""

    def __init__(
        self,
        source_vocabulary_size: int,
        target_vocabulary_size: int,
        *,
        start_token_id: int,
        end_token_id: int,
        hidden_dim: int,
        tie_embeddings: str | None,
        label_smoothing: float,
        **kwargs: Any,
    ) -> None:
        fingerprint = kwargs.pop("tokenizer_fingerprint", None)
        super().__init__(**kwargs)
        self._tokenizer_fingerprint = fingerprint
        self.source_vocabulary_size = _checks.count("source_vocabulary_size", source_vocabulary_size)
        self.target_vocabulary_size = _checks.count("target_vocabulary_size", target_vocabulary_size)
        self.start_token_id, self.end_token_id = _ids.special(
            start_token_id, end_token_id, self.target_vocabulary_size
        )
        self.hidden_dim = _checks.count("hidden_dim", hidden_dim)
        self.tie_embeddings = _checks.one_of("tie_embeddings", tie_embeddings, (None, "target", "all"))
        if tie_embeddings == "all" and source_vocabulary_size != target_vocabulary_size:
            raise ValueError(
                f"tie_embeddings='all' needs one vocabulary. Received the sizes {source_vocabulary_size} and "
                f"{target_vocabulary_size}. Use 'target' to tie only the decoder's embeddings and output."
            )
        self.label_smoothing = _checks.rate("label_smoothing", label_smoothing)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, **options: Any) -> Self:
        """Makes a model with the tokenizer's vocabulary, start token and end token.

        The model remembers that vocabulary, also when it is saved, and its text methods raise an error for
        any other. It skips start and end tokens in a source, so ids from `tokenizer(texts)`, which include
        both, give the same outputs as `translate`. A model from the constructor reads those tokens, so its
        `translate` warns that the two forms differ.

        Args:
            tokenizer: Any tokenizer that pads with id 0 and has a start and an end token, such as one from
                `Tokenizer.train`. A `WordPieceTokenizer` works, but does not restore the spaces around
                punctuation.
            **options: The constructor's other arguments. `tie_embeddings` defaults to "all", so that one
                embedding table serves both languages and the output.

        Example:
            >>> corpus = ksl.data.Corpus.from_texts(["A dog runs.", "Ein Hund läuft."])
            >>> tokenizer = ksl.data.Tokenizer.train(corpus, vocabulary_size=270, verbose=False)
            >>> sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 16}
            >>> ksl.models.Transformer.from_tokenizer(tokenizer, **sizes).target_vocabulary_size
            270
        """
        start, end = _text.end_ids(tokenizer)
        defaults: Config = {"start_token_id": start, "end_token_id": end, "tie_embeddings": "all"}
        model = cls(tokenizer.vocabulary_size, tokenizer.vocabulary_size, **defaults | options)
        model._tokenizer_fingerprint = _text.fingerprint(tokenizer)
        _text.check_tokenizer(model, tokenizer)  # the options may name other ids
        return model

    def make_dataset(
        self,
        sources: Iterable[Any],
        targets: Iterable[Any],
        tokenizer: Tokenizer | None = None,
        **options: Any,
    ) -> BucketedDataset:
        """Makes batches of similar length for `fit` and `evaluate`, and adds the start and end tokens.

        Args:
            sources, targets: With a `tokenizer`, a string for each example. Otherwise a list of ids for each
                example, or padded arrays. A target needs no start or end token.
            tokenizer: The model's tokenizer. The name of a special token in a string is treated as text.
            **options: Passed to `ksl.data.BucketedDataset`, such as `batch_size`, `lengths` and
                `sample_weight`.

        Example:
            >>> model = ksl.models.Transformer(9, 7, 1, 2, 8, 16)
            >>> x, y = model.make_dataset([[3, 4, 5]], [[6, 5]])[0]
            >>> x["decoder_token_ids"].tolist(), y.tolist()
            ([[1, 6, 5]], [[6, 5, 2]])
        """
        if tokenizer is not None:
            _text.check_tokenizer(self, tokenizer)
            sources, targets = _text.in_order("sources", sources), _text.in_order("targets", targets)
            _check_counts(sources, targets)
            sources, targets = _text.encode(tokenizer, sources), _text.encode(tokenizer, targets)
        sources = _unless_text("sources", sources, "Pass `tokenizer=` too.")
        targets = _unless_text("targets", targets, "Pass `tokenizer=` too, and the sources as text.")
        sources = [row[row != 0] for row in self._source_rows(sources)]
        labels = []
        for index, row in enumerate(_ids.rows("targets", targets, self.target_vocabulary_size)):
            ids = row[row != 0].tolist()
            ids = ids[ids[:1] == [self.start_token_id] : len(ids) - (ids[-1:] == [self.end_token_id])]
            if self.start_token_id in ids or self.end_token_id in ids:
                raise ValueError(
                    f"`targets[{index}]` holds the start or end token, {self.start_token_id} or "
                    f"{self.end_token_id}, among its other ids: {row.tolist()}. Reserve those two ids."
                )
            labels.append([*ids, self.end_token_id])
        _check_counts(sources, labels)
        if options.get("sample_weight") is not None:
            options["sample_weight"] = list(options["sample_weight"])  # it is read twice
        for index, (ids, given) in enumerate(zip(labels, options.get("sample_weight") or [], strict=False)):
            if np.ndim(given) and len(given) != len(ids):
                raise ValueError(
                    f"`sample_weight[{index}]` needs one number, or {len(ids)}: one for each token of the "
                    f"target and one for the end token. Received {len(given)}."
                )
        self._check_pairs(sources, labels)
        return BucketedDataset({SOURCE: sources, TARGET: self._decoder_rows(labels)}, labels, **options)

    def translate(
        self,
        texts: str | Iterable[str],
        tokenizer: Tokenizer,
        *,
        prefix: str | Iterable[str] | None = None,
        max_length: int | None = None,
        batch_size: int | None = None,
        verbose: bool | None = None,
        **options: Any,
    ) -> Any:
        """Returns the translation of each text, in the order given. A blank text gives an empty string.

        Texts of similar length are batched together, and no translation depends on the other texts.

        Args:
            texts: The source texts, of at most 4,096 tokens each. A single string gives a single result.
            tokenizer: The model's tokenizer.
            prefix: The words that every output must begin with, or a list with such a string for each text.
                Spaces at its end are ignored, and the model may lengthen its last word.
            max_length: The most tokens in an output, including the end token. By default, at least 64 and at
                least three times the length of its source. A warning names the texts that reach the limit.
            batch_size: The number of texts in a batch. By default 64, and fewer if they are long.
            verbose: Whether to show progress. By default, it is shown for more than 64 texts.
            **options: Passed to `generate`, such as `num_beams` and `no_repeat_ngram_size`. With `n_best`,
                each result is a list of strings, best first.

        Example:
            ```python
            model.translate(["A dog runs.", "Two men sit."], tokenizer, num_beams=4)
            ```
        """
        _text.check_tokenizer(self, tokenizer)
        listed = _text.in_order("texts", [texts] if isinstance(texts, str) else texts)
        is_shared = prefix is None or isinstance(prefix, str)
        prefixes = _text.in_order("prefix", [prefix or ""] * len(listed) if is_shared else prefix)
        if len(prefixes) != len(listed):
            raise ValueError(
                f"`prefix` has {len(prefixes)} strings for {len(listed)} texts. Give one string, or one for "
                'each text, with "" for none.'
            )
        max_length = None if max_length is None else _checks.count("max_length", max_length)
        batch_size = None if batch_size is None else _checks.count("batch_size", batch_size)
        if self._tokenizer_fingerprint is None:
            warnings.warn(
                "`translate` gives the model its sources without the start and end tokens, as `make_dataset` "
                "does with strings. If you trained it on ids from `tokenizer(texts)`, which have both, its "
                "translations will be worse: call `generate` on such ids. A model from `from_tokenizer` "
                "reads both forms alike, and gives no warning.",
                stacklevel=2,
            )
        verbose = len(listed) > 64 if verbose is None else verbose
        found = _text.translate(self, listed, tokenizer, prefixes, max_length, batch_size, verbose, options)
        return found[0] if isinstance(texts, str) else found

    def _room_for(self, source_length: int, prefix_length: int) -> int:
        """The default limit on the length of a translation: a power of 2, so that few shapes are compiled."""
        return 1 << (max(3 * source_length, 64) + prefix_length - 1).bit_length()

    def _check_pairs(self, sources: list[np.ndarray], labels: list[list[int]]) -> None:
        """Raises or warns for pairs that this model cannot learn. The labels have their end tokens."""

    def _decoder_rows(self, labels: list[list[int]]) -> list[list[int]]:
        """What the decoder is given in training, for these targets with their end tokens."""
        return [[self.start_token_id, *row[:-1]] for row in labels]

    def _make_tables(self) -> None:
        def table(name: str, size: int) -> keras.Layer:
            start = keras.initializers.RandomNormal(stddev=self.hidden_dim**-0.5)  # 1 once it is scaled
            layer = keras.layers.ReversibleEmbedding(
                size, self.hidden_dim, embeddings_initializer=start, dtype=self.dtype_policy, name=name
            )
            layer.build((None, None))
            return layer

        if self.tie_embeddings != "all":
            self.source_embedding = table("source_embedding", self.source_vocabulary_size)
        self.target_embedding = table("target_embedding", self.target_vocabulary_size)

    def _make_output_dense(self) -> None:
        if self.tie_embeddings is None:
            size = self.target_vocabulary_size
            self.output_dense = keras.layers.Dense(size, dtype=self.dtype_policy, name="output_dense")
            self.output_dense.build((None, None, self.hidden_dim))

    def _vectors_of(self, name: str, ids: Tensor) -> Tensor:
        """`√hidden_dim E[ids]`, from the table for the input of this name."""
        shared = name == TARGET or self.tie_embeddings == "all"
        table = self.target_embedding if shared else self.source_embedding
        remedy = "Use the ids that this model was made for."
        ids, outside = _checks.indices(ids, table.input_dim, name, remedy)
        vectors = _checks.nan_where(outside, table(ids) if table.quantization_mode else look_up(table, ids))
        return vectors * math.sqrt(self.hidden_dim)

    def _token_scores(self, x: Tensor) -> Tensor:
        if self.tie_embeddings is None:
            return as_matrix(self.output_dense, x)
        return as_matrix(lambda steps: self.target_embedding(steps, reverse=True), x)

    def _read(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        if not isinstance(inputs, Mapping) or not {SOURCE, TARGET} <= set(inputs):
            received = sorted(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"{type(self).__name__} takes a dictionary of `{SOURCE}` and `{TARGET}`. Received: "
                f"{received}. To decode a source, call `generate`."
            )
        source, target = inputs[SOURCE], inputs[TARGET]
        shapes = tuple(source.shape), tuple(target.shape)
        if len(shapes[0]) != 2 or not _checks.shapes_agree(shapes[1], (shapes[0][0], None)):
            raise ValueError(
                f"`{SOURCE}` and `{TARGET}` need the shape (batch, time), with equal batches. Received "
                f"{shapes[0]} and {shapes[1]}."
            )
        for index in self._skipped_ids:
            source = ops.where(ops.equal(source, index), ops.zeros_like(source), source)
        return source, target

    @property
    def _skipped_ids(self) -> tuple[int, ...]:
        """Those that count as padding in a source. Calling a tokenizer adds them; `translate` does not."""
        return () if self._tokenizer_fingerprint is None else (self.start_token_id, self.end_token_id)

    def _source_rows(self, sources: Any) -> list[np.ndarray]:
        rows, skipped = _ids.rows("sources", sources, self.source_vocabulary_size), self._skipped_ids
        return [row * ((row != skipped[0]) & (row != skipped[1])) for row in rows] if skipped else rows

    def _sources(self, sources: Any) -> np.ndarray | list[np.ndarray]:
        """The checked argument of `generate`: an array stays one, and anything else becomes a list."""
        rows = self._source_rows(_unless_text("sources", sources, "Call `translate(texts, tokenizer)`."))
        return np.stack(rows) if getattr(sources, "ndim", 0) == 2 and rows[0].size else rows

    def _compile_defaults(self) -> Config:
        return {
            "loss": TokenCrossentropy(label_smoothing=self.label_smoothing, ignore_class=0, from_logits=True),
            "weighted_metrics": [keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        }

    def compute_metrics(self, x: Nested, y: Tensor, y_pred: Tensor, sample_weight: Nested = None) -> Named:
        # The logits' mask is not enough: a padded target, shifted, has its end token over a label of 0.
        if y is not None and not isinstance(y, Mapping) and len(y.shape) == 2:
            sample_weight = token_weights(ops.not_equal(y, 0), sample_weight)
            y_pred = _masks.attach(ops.copy(y_pred), ops.not_equal(y, 0))  # for metrics without weights
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def get_config(self) -> Config:
        tokens = ("source_vocabulary_size", "target_vocabulary_size", "start_token_id", "end_token_id")
        config = super().get_config() | config_of(
            self, *tokens, "hidden_dim", "tie_embeddings", "label_smoothing"
        )
        if self._tokenizer_fingerprint is not None:
            config["tokenizer_fingerprint"] = self._tokenizer_fingerprint
        return config


def _check_counts(sources: list, targets: list) -> None:
    if len(sources) != len(targets):
        raise ValueError(f"Each source needs one target. Received {len(sources)} and {len(targets)}.")


def _unless_text(name: str, given: Any, remedy: str) -> Any:
    """`given`, or a list of its items if they can be read only once."""
    given = list(given) if isinstance(given, Iterator) else given
    is_flat = isinstance(given, Collection) and getattr(given, "ndim", 1) == 1
    if is_flat and not isinstance(given, Mapping) and isinstance(first := next(iter(given), None), str):
        raise ValueError(
            f"`{name}` must be (batch, time) ids, or a list of ids for each sequence, not text such as "
            f"{brief(given if isinstance(given, str) else first)}. {remedy}"
        )
    return given


def token_weights(counted: Tensor, sample_weight: Tensor | None) -> Tensor:
    """1 at the `counted` steps, (batch, time), times a user's weight for each sequence or each step."""
    weights = ops.cast(counted, "float32")
    if sample_weight is None:
        return weights
    given = ops.cast(sample_weight, "float32")
    return weights * (given[:, None] if len(given.shape) == 1 else given)
