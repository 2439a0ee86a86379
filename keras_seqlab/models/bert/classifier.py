"""BERT for labelling a whole text, or a pair of texts."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, Self

import keras
import numpy as np

from keras_seqlab import _checks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Tensor
from keras_seqlab.data import BucketedDataset
from keras_seqlab.data._checks import brief
from keras_seqlab.data.batching import _class_weights
from keras_seqlab.data.tokenizers.base import Tokenizer, as_list
from keras_seqlab.losses import TokenCrossentropy
from keras_seqlab.models.bert import labelled, rows
from keras_seqlab.models.bert.checkpoints import sentence_transformers
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.layout import Layout
from keras_seqlab.models.bert.task import BertTask

_PROBLEM_TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


@dataclasses.dataclass(frozen=True)
class Label:
    """One of a classifier's `labels`, and its probability for a text."""

    name: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Match:
    """A passage, its `index` among those that were ranked, and its `score` for the query."""

    index: int
    text: str
    score: float


@register
class BertClassifier(BertTask):
    """Labels or scores a text, or a pair of texts: `logits = dense(dropout(pooled_output))`.

    Each architecture gets the head that it has in `transformers`, so those other than BERT have a dense layer
    of their own in place of the pooler. `compile()` supplies `BertAdam` at a constant learning rate of 3e-5,
    which suits BERT-base, and the loss and metric of the `task`:

        task            targets                     loss                    metric
        single_label    ids, (batch,)               cross-entropy           accuracy
        multi_label     0 or 1, (batch, classes)    binary cross-entropy    accuracy over all labels
        regression      values, (batch, classes)    mean squared error      mean absolute error

    Train on the result of `make_dataset`, or on plain arrays with `model.fit(tokenizer(texts), ids)`.

    To save time, the encoder's last block is computed at the first token only. That shortcut is off if the
    encoder is a subclass, or if its last block has a hook or an activity regularizer.

    Args:
        encoder: A `BertEncoder`.
        num_classes: The number of outputs. It can be left out if `labels` is given.
        labels: The outputs' names in order of id.
        task: One of the tasks above. The default is "regression" for one output and "single_label" for more.
            A head that is loaded from a checkpoint keeps its own task.
        head_dropout: The dropout rate before the head. By default, the encoder's.
        pooling: "cls" reads the first token. A "modernbert" encoder also takes "mean", which averages the
            non-padding tokens.

    Call arguments:
        inputs: The encoder's dictionary, as `tokenizer(texts, pairs)` returns it.

    Returns:
        Logits, (batch, classes).

    Example:
        >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] purr bark".split())
        >>> model = ksl.models.BertClassifier(ksl.models.BertEncoder(7, 1, 2, 8, 16), labels=["cat", "dog"])
        >>> x, y = model.make_dataset(["purr", "bark bark"], ["cat", "dog"], tokenizer, shuffle=False)[0]
        >>> x["token_ids"].tolist(), y.tolist()
        ([[2, 5, 3, 0], [2, 6, 6, 3]], [0, 1])
    """

    _kind = "classifier"
    _ranking_wishes: tuple[str, int | None] = ("", None)  # a saved cross-encoder's prompt and length

    def __init__(
        self,
        encoder: BertEncoder,
        num_classes: int | None = None,
        *,
        labels: Iterable[str] | None = None,
        task: str | None = None,
        head_dropout: float | None = None,
        pooling: str = "cls",
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.labels = labelled.names("num_classes", num_classes, labels, self)
        self.num_classes = len(self.labels)
        self.pooling = _checks.one_of(
            "pooling", pooling, ("cls", "mean") if self._head_entry.pooling_key else ("cls",)
        )
        self.head_dropout = _checks.rate(
            "head_dropout", encoder.dropout if head_dropout is None else head_dropout
        )
        self._dropout = keras.layers.Dropout(self.head_dropout, dtype=self.dtype_policy, name="dropout")
        self.head = self._linear_head(self.num_classes)
        self.build()
        default = "regression" if self.num_classes == 1 else "single_label"
        self.task = _checks.one_of("task", default if task is None else task, _PROBLEM_TYPES)
        if self.task == "single_label" and self.num_classes == 1:
            raise ValueError(
                "A softmax of one class is always 1. For yes or no, use two classes or `task='multi_label'`."
            )

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        first_only = self.pooling == "cls" and self.encoder._is_unobserved(self.encoder.blocks[-1:])
        outputs = self.encoder(inputs, training=training, **({"pooled_only": True} if first_only else {}))
        if self._head_entry.reads_pooler:
            pooled = outputs["pooled_output"]
        else:
            pooled = outputs["cls_output"] if first_only else self._pooled(inputs, outputs["sequence_output"])
            pooled = self._transformed(self._beside_the_pooler(pooled, outputs, training))
        return self.head(self._dropout(pooled, training=training))

    def _pooled(self, inputs: Mapping[str, Tensor], sequence: Tensor) -> Tensor:
        layout = Layout(inputs, at_mask_positions=False, pooled_only=False)
        return layout.mean(sequence) if self.pooling == "mean" else layout.read(sequence)[0]

    def make_dataset(
        self,
        texts: Iterable[str],
        targets: Iterable[Any],
        tokenizer: Tokenizer,
        *,
        pairs: Iterable[str] | None = None,
        max_length: int | None = None,
        truncate: bool = False,
        **options: Any,
    ) -> BucketedDataset:
        """Returns a `BucketedDataset` for `fit` and `evaluate`, whose batches hold texts of similar length.

        Args:
            texts, tokenizer, pairs, max_length, truncate: As in `score`.
            targets: For each text, a label's name or id. For "multi_label", a list of names, or a 0 or 1 for
                each class. For "regression", a number for each output.
            **options: Passed to `BucketedDataset`, such as `batch_size` and `sample_weight`. A "single_label"
                model also takes `class_weight` by name or id. A label that it leaves out has the weight 1,
                and an unknown label raises an error. With one output, the keys are the targets 0 and 1.
        """
        limit = rows.row_limit(self.encoder, tokenizer, max_length, segments=1 if pairs is None else 2)
        inputs = rows.whole_texts(tokenizer, texts, pairs, limit, truncate)
        targets = rows.in_order("targets", targets)
        rows.same_count(texts=inputs, targets=targets)
        class_weight = options.pop("class_weight", None)
        weights = None if class_weight is None else self._weights_by_id(class_weight)
        if self.task == "single_label":
            ids = labelled.ids(self.labels, targets, "targets")
            if weights is not None:  # the dataset knows only the classes that occur in it
                options["class_weight"] = {index: weights[index] for index in weights.keys() & ids}
            return rows.dataset(inputs, ids, **options)
        vectors = [self._target_vector(target, f"targets[{index}]") for index, target in enumerate(targets)]
        return rows.dataset(inputs, vectors, class_weight=weights, **options)

    def score(
        self,
        texts: rows.Texts,
        tokenizer: Tokenizer,
        *,
        pairs: rows.Texts | None = None,
        max_length: int | None = None,
        truncate: bool = False,
        batch_size: int = 32,
    ) -> np.ndarray:
        """Returns each label's probability, or a regression model's values.

        The shape is (texts, classes), or (classes,) for a single string. A special token that is typed in a
        text, such as `[SEP]`, is read as that token, as in `transformers`.

        Args:
            texts: A string, or a list of strings.
            tokenizer: The model's tokenizer.
            pairs: A second text for each of `texts`.
            max_length: The most tokens in a sequence. By default, the encoder's `max_sequence_length`.
            truncate: Whether to drop the end of a longer text, or of the longer text of a pair. Otherwise
                such a text raises an error. Either way, only its start is tokenized, and no batch is padded
                to its full length.
            batch_size: How many texts run together. Texts of over 512 tokens run in smaller batches, to bound
                the memory of attention.

        Example:
            >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] purr bark".split())
            >>> model = ksl.models.BertClassifier(ksl.models.BertEncoder(7, 1, 2, 8, 16), 3)
            >>> model.score(["purr", "bark"], tokenizer).shape
            (2, 3)
        """
        scores = self._scores_of_logits(
            self._text_logits(texts, tokenizer, pairs, max_length, truncate, batch_size)
        )
        return scores[0] if isinstance(texts, str) else scores

    def _text_logits(
        self,
        texts: rows.Texts,
        tokenizer: Tokenizer,
        pairs: rows.Texts | None,
        max_length: int | None = None,
        truncate: bool = False,
        batch_size: int = 32,
    ) -> np.ndarray:
        limit = rows.row_limit(self.encoder, tokenizer, max_length, segments=1 if pairs is None else 2)
        inputs = rows.whole_texts(tokenizer, texts, pairs, limit, truncate)
        found = np.zeros((len(inputs), self.num_classes), "float32")
        for index, logits in rows.predict(self, inputs, batch_size, limit):
            found[index] = logits
        return found

    def _scores_of_logits(self, logits: np.ndarray) -> np.ndarray:
        if self.task == "single_label":
            return rows.softmax(logits)
        return np.exp(-np.logaddexp(0, -logits)) if self.task == "multi_label" else logits

    def classify(
        self,
        texts: rows.Texts,
        tokenizer: Tokenizer,
        *,
        top_k: int | None = None,
        threshold: float = 0.5,
        **options: Any,
    ) -> Any:
        """Returns the most probable `Label` of a string, or a list of results for a list of strings.

        Args:
            texts, tokenizer, **options: As in `score`.
            top_k: Return a list of this many labels instead, the most probable first.
            threshold: Without `top_k`, a "multi_label" model lists every label that has at least this
                probability.
        """
        if self.task == "regression":
            raise ValueError("A regression model returns values, not labels. Call `score` for them.")
        count = None if top_k is None else _checks.count("top_k", top_k)
        threshold = 1.0 if threshold == 1 else _checks.rate("threshold", threshold)
        results: list[Label | list[Label]] = []
        for chances in np.atleast_2d(self.score(texts, tokenizer, **options)):
            ranked = [
                Label(self.labels[i], float(chances[i])) for i in np.argsort(-chances, kind="stable")[:count]
            ]
            if count:
                results.append(ranked)
            elif self.task == "multi_label":
                results.append([label for label in ranked if label.probability >= threshold])
            else:
                results.append(ranked[0])
        return results[0] if isinstance(texts, str) else results

    def rank(
        self,
        query: str,
        passages: Iterable[str],
        tokenizer: Tokenizer,
        *,
        top_k: int | None = None,
        label: str | int | None = None,
        **options: Any,
    ) -> list[Match]:
        """Sorts passages by their `score` with a query, and returns a `Match` for each, the best first.

        This is how a cross-encoder reranks search results. It warns if the checkpoint expects a prompt, or a
        shorter `max_length`, that you have not given.

        Args:
            query: One string, which is the first text of each pair.
            passages: The texts to sort. Passages with equal scores keep their order.
            tokenizer, **options: As in `score`.
            top_k: How many to return. By default, all.
            label: For a model with several outputs, the name or id of the one that means "relevant".

        Example:
            >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] purr bark".split())
            >>> model = ksl.models.BertClassifier(ksl.models.BertEncoder(7, 1, 2, 8, 16), 1)
            >>> (best,) = model.rank("purr", ["bark", "purr purr"], tokenizer, top_k=1)
        """
        if not isinstance(query, str) or isinstance(passages, str):
            raise TypeError(
                f"`rank` takes one query as a string, and then a list of passages. Received: {brief(query)} "
                f"and {brief(passages)}."
            )
        if label is None and self.num_classes > 1:
            raise ValueError(
                f"This model has the outputs {brief(self.labels)}. Pass `label=` to name the one that means "
                "a relevant passage."
            )
        (column,) = labelled.ids(self.labels, [0 if label is None else label], "label")
        count = None if top_k is None else _checks.count("top_k", top_k)
        texts = as_list("passages", passages)
        logits = self._text_logits([query] * len(texts), tokenizer, texts, **options)
        self._warn_of_ranking(query, texts, tokenizer, options.get("max_length"))
        # By the log-odds, since the probabilities of several good passages may all round to 1.
        odds, scores = logits[:, column], self._scores_of_logits(logits)[:, column]
        if self.task == "single_label":
            odds = odds - np.logaddexp.reduce(np.delete(logits, column, axis=1), axis=1)
        best = np.argsort(-odds, kind="stable")[:count].tolist()
        return [Match(index, texts[index], float(scores[index])) for index in best]

    def _warn_of_ranking(self, query: str, texts: list[str], tokenizer: Tokenizer, limit: int | None) -> None:
        prompt, length = self._ranking_wishes
        found = [] if query.startswith(prompt) else [f"put {prompt!r} before the query"]
        if length and length < (limit or self.encoder.max_sequence_length):
            pairs = rows.whole_texts(tokenizer, [query] * len(texts), texts, length + 1, truncate=True)
            if any(len(row["token_ids"]) > length for row in pairs):
                found.append(f"pass `max_length={length}, truncate=True`")
        if found:
            warnings.warn(
                f"For the scores that this cross-encoder's checkpoint asks for, {' and '.join(found)}.",
                stacklevel=3,
            )

    def _target_vector(self, target: Any, name: str) -> np.ndarray:
        is_lone = isinstance(target, str | Mapping) or not isinstance(target, Iterable)
        values = [target] if is_lone else list(target)
        several = self.task == "multi_label"
        if several and all(isinstance(value, str) for value in values):
            return np.isin(np.arange(self.num_classes), labelled.ids(self.labels, values, name)).astype(
                "float32"
            )
        vector = np.asarray(values)
        fits = (
            vector.dtype.kind in "biuf" and vector.shape == (self.num_classes,) and np.isfinite(vector).all()
        )
        if not fits or isinstance(target, Set) or (several and not ((vector >= 0) & (vector <= 1)).all()):
            wanted = "a list of label names, or a 0 or 1" if several else "a finite number"
            raise ValueError(
                f"`{name}` must be {wanted} for each of the {self.num_classes} outputs. "
                f"Received: {brief(target)}."
            )
        return vector.astype("float32")

    def _weights_by_id(self, class_weight: Any) -> dict[int, float]:
        if self.num_classes == 1:  # Keras's usual binary classifier, whose targets are 0 and 1
            return _class_weights.by_id(class_weight, (), 2)
        if self.task != "single_label":
            raise ValueError(
                f"`class_weight` needs one class for each text, which task={self.task!r} does not have. Give "
                "the texts a `sample_weight` instead."
            )
        return _class_weights.by_id(class_weight, self.labels, self.num_classes)

    @contextlib.contextmanager
    def _class_weighted(self, class_weight: Any, arguments: Config) -> Iterator[Config]:
        yield arguments | {"class_weight": self._weights_by_id(class_weight)}

    @property
    def _returns(self) -> str:  # type: ignore[override]
        return {"single_label": "softmax", "multi_label": "sigmoid", "regression": "values"}[self.task]

    def _compile_defaults(self) -> Config:
        if self.task == "single_label":
            loss = TokenCrossentropy(from_logits=True)
            metric = keras.metrics.SparseCategoricalAccuracy("accuracy")
        elif self.task == "multi_label":
            loss = keras.losses.BinaryCrossentropy(from_logits=True)
            metric = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)  # it sees logits
        else:
            loss, metric = keras.losses.MeanSquaredError(), keras.metrics.MeanAbsoluteError()
        return super()._compile_defaults() | {"loss": loss, "weighted_metrics": [metric]}

    def get_config(self) -> Config:
        own = {"labels": list(self.labels), "head_dropout": self.head_dropout, "task": self.task}
        pooling = {"pooling": self.pooling} if self._head_entry.pooling_key else {}
        return super().get_config() | own | pooling

    @classmethod
    def _shaped_like(cls, checkpoint: Checkpoint, options: Config) -> Self:
        model = super()._shaped_like(checkpoint, options)
        model._ranking_wishes = sentence_transformers.cross_encoder_wishes(checkpoint.source)
        return model

    @classmethod
    def _head_arguments(cls, checkpoint: Checkpoint, options: Config) -> Config:
        problem = checkpoint.config.get("problem_type")
        task = next((task for task, name in _PROBLEM_TYPES.items() if name == problem), None)
        if key := checkpoint.table.heads[cls._kind].pooling_key:
            options = {"pooling": checkpoint.config.get(key, "cls")} | options
        return labelled.head_arguments(cls._kind, checkpoint, options, task=task)

    def _head_config(self) -> Config:
        pooling = {self._head_entry.pooling_key: self.pooling} if self._head_entry.pooling_key else {}
        return labelled.head_config(self) | pooling | {"problem_type": _PROBLEM_TYPES[self.task]}
