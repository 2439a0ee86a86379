"""Scoring decoded labels during training."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_seqlab import _blank, decoding, losses
from keras_seqlab.data.batching.dataset import BucketedDataset
from keras_seqlab.metrics import EntityScores, LabelScores, entity_f1, entity_scores, impossible_rows

Decoder = Callable[[list], Sequence]
Metric = Callable[[list, list], float | EntityScores | LabelScores]


class LabellingMetrics(keras.callbacks.Callback):
    """Decodes held-out data after each epoch, and writes scores into the logs as `val_<metric's name>`.

    List it before the callbacks that read the scores, such as `EarlyStopping` and `ModelCheckpoint`, and give
    those `mode="max"` or `mode="min"`. Some metrics write several scores:

    - `ksl.metrics.entity_scores` writes `val_entity_precision`, `val_entity_recall` and `val_entity_f1`. It
      writes the same three for each entity type in `data`, as in `val_entity_f1_person`.
    - `ksl.metrics.label_scores` writes `val_macro_precision`, `val_macro_recall`, `val_macro_f1` and
      `val_label_accuracy`. It also writes three scores for each label in `data`, as in `val_label_f1_NOUN`.

    With `ksl.losses.CTC` it also writes `val_impossible_rows`, which is the number of sequences with too few
    frames for their labels. The loss's `from_logits` and `blank_index` are passed to any decoder that takes
    them.

    Args:
        data: A `BucketedDataset` with targets, or a pair `(x, y)` of padded arrays. A step is not scored if
            the model's mask marks it as padding, if its own sample weight is 0, or if its label is the loss's
            `ignore_class`. If a `BertTagger` has cut a long sentence into windows, they are scored together.
        metrics: Functions of references and predictions, such as those in `ksl.metrics`. Pass a dictionary to
            choose their names.
        decode: Turns a list of unpadded outputs into label ids. By default it is `ctc_greedy` with
            `ksl.losses.CTC`, `viterbi` for a CRF's potentials, and otherwise `argmax`.
        labels: For a pair of arrays, the labels' names in order of id. Entity scores need them.
        prefix: What the names in the logs begin with.

    Example:
        ```python
        scores = ksl.callbacks.LabellingMetrics(dev, [ksl.metrics.entity_f1])
        stop = keras.callbacks.EarlyStopping("val_entity_f1", mode="max", restore_best_weights=True)
        model.fit(train, epochs=20, callbacks=[scores, stop])
        ```
    """

    def __init__(
        self,
        data: BucketedDataset | tuple[Any, Any],
        metrics: Iterable[Metric] | Mapping[str, Metric],
        *,
        decode: Decoder | None = None,
        labels: Iterable[str] | None = None,
        prefix: str = "val_",
    ) -> None:
        super().__init__()
        self._given_by_name = isinstance(data, BucketedDataset) and data.labels is not None
        if isinstance(data, tuple | list) and len(data) == 2:
            data = BucketedDataset(*data, shuffle=False)
            data.labels = None if labels is None else list(labels)
        elif labels is not None:
            raise ValueError("`labels` is for a pair of arrays. Give a `BucketedDataset` its own `labels`.")
        if not isinstance(data, BucketedDataset) or (targets := data._sequences("y")) is None:
            raise ValueError(
                "`data` must be a `BucketedDataset`, or a pair `(x, y)`, with a sequence of labels for each "
                "example."
            )
        if not isinstance(metrics, Mapping):
            listed = list(metrics) if isinstance(metrics, Iterable) else [metrics]
            metrics = {getattr(metric, "__name__", ""): metric for metric in listed}
            if len(metrics) < len(listed) or not all(map(str.isidentifier, metrics)):
                raise ValueError(
                    "`metrics` must list functions with distinct names, such as `ksl.metrics.entity_f1`, or "
                    f"name them in a dictionary. Received: {listed}."
                )
        if isinstance(decode, decoding.CTCDecoder):
            raise TypeError(
                "`decode` must give label ids, as `ksl.decoding.ctc_beam_search` does, and a `CTCDecoder` "
                "gives text. To count word errors, split the texts of `data.predict(model, decode=decoder)` "
                "and pass them to `ksl.metrics.label_error_rate`."
            )
        if data.labels is None and {entity_f1, entity_scores} & {*metrics.values()}:
            raise ValueError("Entity scores need the tags' names. Pass them in order of id, as `labels`.")
        self._data, self._metrics, self._decode, self._prefix = data, metrics, decode, prefix
        self._targets = targets

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        # An index from the end has to wait until the outputs show the number of classes.
        if (ctc := self._ctc) is not None and ctc.blank_index >= 0:
            self._check_blank_is_free(ctc.blank_index)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is None:
            return
        if (ctc := self._ctc) is not None:
            outputs, _ = self._data._predict(self.model)
            references, predictions = self._transcripts(outputs, ctc)
            impossible = impossible_rows(references, outputs, blank_index=ctc.blank_index)
            logs[f"{self._prefix}impossible_rows"] = len(impossible)
        else:
            references, predictions = self._tags()
        self._check_references(references)
        if windows := self._data._windows:
            references, predictions = _joined(references, windows), _joined(predictions, windows)
        named = self._data._named(row.astype(int) for row in references), self._data._named(predictions)
        for name, metric in self._metrics.items():
            logs.update({self._prefix + key: value for key, value in _logs(name, metric(*named)).items()})

    @property
    def _ctc(self) -> losses.CTC | None:
        return next(
            (loss for loss in keras.tree.flatten(self.model.loss) if isinstance(loss, losses.CTC)), None
        )

    def _check_blank_is_free(self, blank: int) -> None:
        # Names need no padding, so the blank among them is a label that CTC would drop unnoticed.
        if not (self._given_by_name and self._data.labels):
            return
        if rows := [index for index, row in enumerate(self._targets) if blank in row]:
            raise ValueError(
                f"Sequence {rows[0]} has the label {self._data.labels[blank]!r}, but its id, {blank}, is "
                "CTC's blank. Put a name such as '<blank>' at that position of `labels`, and give the model "
                "one more class."
            )

    def _transcripts(self, outputs: list, ctc: losses.CTC) -> tuple[list, Sequence]:
        """The true and the predicted labels, without padding and blanks."""
        size = outputs[0].shape[-1]
        blank = _blank.among(ctc.blank_index, size)
        self._check_blank_is_free(blank)
        predictions = _blank.decoder_for(ctc, self._decode or decoding.ctc_greedy)(outputs)
        if blank and any(blank in row for row in predictions if isinstance(row, list | np.ndarray)):
            raise ValueError(
                f"`decode` returned the blank, {blank}, as a label. Give it `blank_index={ctc.blank_index}`."
            )
        return [np.array(_blank.unpadded(row.tolist(), blank, size)) for row in self._targets], predictions

    def _check_references(self, references: list[np.ndarray]) -> None:
        size = np.inf if self._data.labels is None else len(self._data.labels)
        for index, row in enumerate(references):
            if (strays := row[(row < 0) | (row >= size)]).size:
                raise ValueError(
                    f"Sequence {index} of `data` has the id {strays[0]}, which is not a label. Correct it, "
                    "or leave that step out by a mask, a sample weight of 0 or the loss's `ignore_class`."
                )

    def _tags(self) -> tuple[list, Sequence]:
        """The true and the predicted tags, at the steps that count."""
        predictions, masks = self._data._predict(self.model, self._decode or _best_tags)
        references = list(map(_at_real_steps, self._targets, masks))
        objects = [loss for loss in keras.tree.flatten(self.model.loss) if isinstance(loss, keras.Loss)]
        ignored = {loss.get_config().get("ignore_class") for loss in objects} - {None}
        weights = self._data._sequences("sample_weight")
        if weights is None and not ignored:
            return references, predictions
        counted = [~np.isin(row, np.array([*ignored])) for row in references]
        if weights is not None:
            counted = list(map(np.logical_and, counted, map(_at_real_steps, weights, masks)))
        return list(map(np.compress, counted, references)), list(map(np.compress, counted, predictions))


def _best_tags(outputs: list) -> Sequence:
    return decoding.viterbi(outputs) if outputs[0].ndim == 3 else decoding.argmax(outputs)


def _joined(rows: Sequence, windows: list[range]) -> list[np.ndarray]:
    """Whole sequences, since an entity may run from one window into the next."""
    return [np.array([tag for row in parts for tag in rows[row]]) for parts in windows]


def _at_real_steps(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Drops the values of masked steps, such as padding or a word's later tokens."""
    if mask is None or len(values) > len(mask) or len(values) == mask.sum():
        return values
    return values[mask[: len(values)]]


def _logs(name: str, result: float | EntityScores | LabelScores) -> dict[str, float]:
    if isinstance(result, EntityScores):
        return _report("entity", result, "entity", result.by_type)
    if isinstance(result, LabelScores):
        return _report("macro", result, "label", result.by_label) | {"label_accuracy": result.accuracy}
    return {name: float(result)}


def _report(name: str, whole: Any, parts_name: str, parts: Mapping[Any, Any]) -> dict[str, float]:
    scores = ("precision", "recall", "f1")
    # A part that is only predicted comes and goes, and its history would not line up with the epochs.
    return {f"{name}_{score}": getattr(whole, score) for score in scores} | {
        f"{parts_name}_{score}_{key}": getattr(part, score)
        for key, part in parts.items()
        if part.support
        for score in scores
    }
