"""What every sequence-to-sequence model has, whatever its layers: ids, batches, text and metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._config import config_of
from keras_seqlab._types import Config, Named, Nested, Tensor
from keras_seqlab.data import BucketedDataset
from keras_seqlab.decoding import _ids
from keras_seqlab.losses import TokenCrossentropy
from keras_seqlab.models.base import Model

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
        label_smoothing: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source_vocabulary_size = _checks.count("source_vocabulary_size", source_vocabulary_size)
        self.target_vocabulary_size = _checks.count("target_vocabulary_size", target_vocabulary_size)
        self.start_token_id, self.end_token_id = _ids.special(
            start_token_id, end_token_id, self.target_vocabulary_size
        )
        self.label_smoothing = _checks.rate("label_smoothing", label_smoothing)

    def make_dataset(self, sources: Iterable[Any], targets: Iterable[Any], **options: Any) -> BucketedDataset:
        """Batches for `fit` and `evaluate`, with the start and end tokens where this model wants them.

        Args:
            sources, targets: A list of ids for each example, or padded arrays. A target needs no start or
                end token.
            **options: As for `ksl.data.BucketedDataset`: `batch_size`, `lengths`, `sample_weight` and so on.

        Example:
            >>> model = ksl.models.Transformer(9, 7, 1, 2, 8, 16)
            >>> x, y = model.make_dataset([[3, 4, 5]], [[6, 5]])[0]
            >>> x["decoder_token_ids"].tolist(), y.tolist()
            ([[1, 6, 5]], [[6, 5, 2]])
        """
        sources = [row[row != 0] for row in _ids.rows("sources", sources, self.source_vocabulary_size)]
        labels = []
        for index, row in enumerate(_ids.rows("targets", targets, self.target_vocabulary_size)):
            ids = row[row != 0].tolist()
            ids = ids[ids[:1] == [self.start_token_id] : len(ids) - (ids[-1:] == [self.end_token_id])]
            if self.start_token_id in ids or self.end_token_id in ids:
                raise ValueError(
                    f"`targets[{index}]` holds the start or end token, {self.start_token_id} or "
                    f"{self.end_token_id}, among its other ids: {row.tolist()}. Keep those two ids free."
                )
            labels.append([*ids, self.end_token_id])
        if len(sources) != len(labels):
            raise ValueError(f"Each source needs one target. Received {len(sources)} and {len(labels)}.")
        if options.get("sample_weight") is not None:
            options["sample_weight"] = list(options["sample_weight"])  # it is read twice
        for index, (ids, given) in enumerate(zip(labels, options.get("sample_weight") or [], strict=False)):
            if np.ndim(given) and len(given) != len(ids):
                raise ValueError(
                    f"`sample_weight[{index}]` needs one number, or {len(ids)}: one for each token of the "
                    f"target and one for the end token. Received {len(given)}."
                )
        return BucketedDataset({SOURCE: sources, TARGET: self._decoder_rows(labels)}, labels, **options)

    def _decoder_rows(self, labels: list[list[int]]) -> list[list[int]]:
        """What the decoder is given in training, for these targets with their end tokens."""
        return [[self.start_token_id, *row[:-1]] for row in labels]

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
        return source, target

    def _sources(self, sources: Any) -> np.ndarray | list[np.ndarray]:
        """The checked argument of `generate`: an array as an array, and anything else as a list of rows."""
        rows = _ids.rows("sources", sources, self.source_vocabulary_size)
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
        return super().get_config() | config_of(self, *tokens, "label_smoothing")


def token_weights(counted: Tensor, sample_weight: Tensor | None) -> Tensor:
    """1 at the `counted` steps, (batch, time), times a user's weight for each row or each step."""
    weights = ops.cast(counted, "float32")
    if sample_weight is None:
        return weights
    given = ops.cast(sample_weight, "float32")
    return weights * (given[:, None] if len(given.shape) == 1 else given)
