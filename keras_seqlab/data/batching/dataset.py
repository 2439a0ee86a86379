"""Batches of sequences of similar length."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _blank, _compact, _internals, _masks
from keras_seqlab._types import Nested
from keras_seqlab.data import _checks
from keras_seqlab.data.batching import _buckets, _class_weights, _targets
from keras_seqlab.data.batching._order import EpochCounter, digest
from keras_seqlab.data.batching._shares import current_share


class BucketedDataset(keras.utils.PyDataset):
    """Batches of sequences of similar length, padded on the right with zeros to one of a few lengths.

    Little time is spent on padding, and JAX and XLA compile only once for each length and once for a last,
    smaller batch. An epoch holds every sequence once. The model finds the padding with
    `Embedding(mask_zero=True)`, `Masking()` or a `padding_mask` input.

    With `shuffle=False` or without targets, the sequences keep the order given, and each batch is padded to
    the first of `lengths` that holds it. `model.predict` also keeps the order, but pads all batches to one
    length. Predicting never advances `epoch`. Once `fit` trains on a dataset without targets, it is shuffled
    like any other.

    **Checks of the targets.** When `fit` or `evaluate` begins, these raise an error:

    - With a CTC loss, this library's or Keras's, a label has the blank's id, or `label_padding` does not suit
      the blank. In an array of ids that is already padded, trailing zeros count as padding.
    - With any other loss of Keras or this library, a sequence has fewer or more targets than the model has
      output steps for it. Fewer are allowed if the loss's `ignore_class` equals `label_padding`.
    - A sequence has sample weights for its steps, but not one for each target.

    If the targets' lengths differ from those of every input, as when the model subsamples, the dataset runs
    the model on the two sequences whose lengths agree least, and reads the output's mask. A loss of your own
    may align the targets itself, so there a mismatch gives at most a warning.

    Args:
        x: A list of unpadded sequences, each (steps, ...), or a ragged tensor. For several inputs, a
            dictionary of those.
        y: The targets in the same form. A sequence's target is a label for each step, a sequence of its own
            length, or a single label.
        sample_weight: A weight for each sequence, or for each of its steps.
        labels: The labels' names in order of id. `y` and decoded predictions then hold names instead of ids.
            For CTC, one name stands for the blank, by default the first.
        class_weight: Weights by label name or id. Each sequence or step gets the weight of its label, or 1 if
            the label is not listed, times its `sample_weight`. With `labels`, a key that is neither a name
            nor an id among them raises an error.
        label_padding: The padding value of the targets. CTC with a blank other than 0 needs -1.
        batch_size: The number of sequences in a batch.
        lengths: The lengths to pad to. Given a number, the dataset chooses that many lengths so as to pad
            least.
        shuffle: Whether the sequences for training are grouped by length, and shuffled for each epoch.
        augment: A function `(x, rng) -> x` that varies each batch of inputs, except in prediction.
        seed: Together with the epoch and the index, it determines a batch.
        **kwargs: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.

    Attributes:
        lengths: The lengths in use, ascending.

    Example:
        >>> data = ksl.data.BucketedDataset([[5, 6, 7], [8], [9, 4]], batch_size=2, shuffle=False)
        >>> [x.tolist() for (x,) in data]
        [[[5, 6, 7], [8, 0, 0]], [[9, 4]]]
        >>> model = keras.Sequential([keras.layers.Embedding(10, 4, mask_zero=True)])
        >>> [output.shape for output in data.predict(model)]
        [(3, 4), (1, 4), (2, 4)]
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        labels: Iterable[str] | None = None,
        class_weight: Mapping[Any, float] | None = None,
        label_padding: int = 0,
        batch_size: int = 32,
        lengths: int | Iterable[int] = 4,
        shuffle: bool = True,
        augment: Callable[[Nested, np.random.Generator], Nested] | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.labels = None if labels is None else _checks.strings("labels", labels)
        if self.labels is not None and len(set(self.labels)) < len(self.labels):
            raise ValueError(f"`labels` must list each name once. Received: {_checks.brief(self.labels)}.")
        self.batch_size = _checks.count("batch_size", batch_size, minimum=1)
        self._seed = _checks.count("seed", seed, minimum=0)
        self._shuffle, self._augment = shuffle, augment
        self._keeps_order, self._keeps_order_in_fit = y is None or not shuffle, not shuffle
        if y is None and (sample_weight is not None or class_weight is not None):
            raise ValueError(
                "`sample_weight` and `class_weight` apply to the targets, but there is no `y`. Pass it too."
            )
        if y is not None and self.labels is not None:
            y = _buckets.label_ids(y, self.labels)
        given = {"x": x, "y": y, "sample_weight": sample_weight}
        padding = {"y": _checks.count("label_padding", label_padding, minimum=-(2**31))}
        self._parts = tuple(
            _buckets.columns(name, part, padding.get(name, 0))
            for name, part in given.items()
            if part is not None
        )

        columns = tree.flatten(self._parts)
        counts = {column.name: len(column.rows) for column in columns}
        if len(set(counts.values())) > 1:
            raise ValueError(f"Inputs and targets need the same number of sequences. Received: {counts}.")
        self._steps = _buckets.row_steps(tree.flatten(self._parts[0]))
        self.lengths = _buckets.bucket_lengths(self._steps, lengths)
        self._bucket_of = np.searchsorted(self.lengths, self._steps)
        for column in columns:
            column.choose_shapes(self._steps, self._bucket_of, self.lengths)
        if class_weight is not None:
            self._parts = self._weighted_parts(class_weight)
        self._epochs = EpochCounter()
        self._plan: tuple[int, list[np.ndarray]] | None = None
        self._checked: tuple[weakref.ref, Nested] | None = None  # the last model and loss that fitted
        self._predictor: _WithMask | None = None
        self._windows: list[range] | None = None  # the rows of each sequence, if a tagger has cut any up

    def __len__(self) -> int:
        return -(-len(self._steps) // self.batch_size)

    def __getitem__(self, index: int) -> tuple[Nested, ...]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no batch {index}: the indices run from 0 to {len(self) - 1}.")
        call, make = _internals.trainer_call(), self._batch
        is_probe = call is not None and call.is_reading_shapes
        if self._epochs.is_predicting or (call is not None and is_probe and call.method == "predict"):
            make = self._batch_to_predict
        elif is_probe and self._keeps_order:
            make = self._extreme_batch
        return self._epochs.serve(make, index % len(self))

    def predict(self, model: keras.Model, *, decode: Callable[[list], Sequence] | None = None) -> list:
        """Returns a list of the model's outputs, in the order given and without their padding.

        Args:
            model: A model with one output.
            decode: Turns the list of outputs into label ids, as `ksl.decoding.viterbi` does. The result then
                holds each sequence's labels, by name if the dataset has `labels`. `ctc_greedy` and
                `ctc_beam_search` get the `blank_index` and `from_logits` of the model's loss. A `CTCDecoder`
                uses its own, and its texts are returned as they are.
        """
        if decode is None:
            return self._predict(model)[0]
        for loss in tree.flatten(getattr(model, "loss", None)):
            decode = _blank.decoder_for(loss, decode) if hasattr(loss, "blank_index") else decode
        results = list(self._predict(model, decode)[0])
        return results if all(isinstance(row, str) for row in results) else self._named(results)

    @property
    def epoch(self) -> int:
        """The epoch that `data[index]` draws from. `fit` advances it; set it to `initial_epoch` to resume."""
        return self._epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epochs = EpochCounter(_checks.count("epoch", epoch, minimum=0))

    def on_epoch_begin(self) -> None:
        call = _internals.trainer_call()
        if call is not None and call.method == "predict":
            self._warn_of_order()
        elif call is not None and len(self._parts) > 1:
            if call.class_weight:
                _targets.check_class_weight(self._parts[1], call.class_weight)
            self._check_targets(call.model, getattr(call.model, "loss", None))
        self._epochs.begin(self.batch_size)

    def on_epoch_end(self) -> None:
        # `fit` calls this before its first epoch too. A model with `add_loss` trains without targets.
        if (call := _internals.trainer_call()) is not None and call.method == "fit":
            self._keeps_order = self._keeps_order_in_fit
        self._epochs.end(len(self))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_predictor": None, "_checked": None}  # worker processes need no model

    def _batch(self, epoch: int, index: int) -> tuple[Nested, ...]:
        if self._keeps_order:
            return self._augmented(self._rows_in_order(index), epoch, index)
        return self._batch_by_length(epoch, index)

    def _batch_by_length(self, epoch: int, index: int) -> tuple[Nested, ...]:
        plan = self._plan
        if plan is None or plan[0] != epoch:
            plan = self._plan = epoch, self._batches(self._rng(epoch) if self._shuffle else None)
        return self._augmented(plan[1][index], epoch, index)

    def _batch_to_predict(self, epoch: int, index: int) -> tuple[Nested, ...]:
        """All have one length, since Keras joins their outputs into one array."""
        return (self._padded(self._parts[0], self._rows_in_order(index), self._bucket_of.max()),)

    def _extreme_batch(self, epoch: int, index: int) -> tuple[Nested, ...]:
        """The shortest, then the longest: TensorFlow fixes each axis on which the first two batches agree."""
        batches = [*map(self._rows_in_order, range(len(self))), *self._batches(None)]  # `Resume` needs both
        batches.sort(key=lambda rows: self._bucket_of[rows].max())
        return self._augmented(batches[-1 if index else 0], epoch, index)

    def _rows_in_order(self, index: int) -> np.ndarray:
        return np.arange(index * self.batch_size, min((index + 1) * self.batch_size, len(self._steps)))

    def _augmented(self, rows: np.ndarray, epoch: int, index: int) -> tuple[Nested, ...]:
        x, *targets = self._padded(self._parts, rows, self._bucket_of[rows].max())
        return (x if self._augment is None else self._augment(x, self._rng(epoch, index)), *targets)

    def _warn_of_order(self) -> None:
        if not self._keeps_order:
            warnings.warn(
                "`predict` returns the sequences in the order given, but iterating over this dataset "
                "shuffles them. Compare with the targets as you gave them, or make the dataset with "
                "`shuffle=False`.",
                stacklevel=2,
            )
        share = current_share(self.batch_size)
        if share.workers > 1 or len(self._steps) % share.replicas:
            warnings.warn(
                "`predict` splits each batch among the devices, and repeats sequences until the last batch "
                "divides evenly. For exactly one output for each sequence, call `data.predict(model)` on "
                "one device.",
                stacklevel=2,
            )

    def _check_targets(self, model: keras.Model, loss: Nested) -> None:
        def inputs(rows: np.ndarray) -> tuple[Nested, int]:
            if _targets.has_fixed_batch(model):
                rows = np.resize(rows, max(self.batch_size, len(rows)))
            bucket = self._bucket_of.max()
            return self._padded(self._parts[0], rows, bucket), self.lengths[bucket]

        if len(self._parts) == 1:
            return
        if self._checked is None or self._checked[0]() is not model or self._checked[1] is not loss:
            _targets.check(self._parts, self.labels, self._steps, inputs, model, loss)
            self._checked = weakref.ref(model), loss

    def _weighted_parts(self, class_weight: Any, count: int = 0) -> tuple[Nested, ...]:
        x, y, *given = self._parts
        is_plain = all(isinstance(part, _buckets.Column) for part in (y, *given))
        if not is_plain or (y.shapes[:, 1:] != 1).any() or any((row % 1).any() for row in y.rows):
            raise ValueError(
                "`class_weight` needs a single target that holds a label for each sequence or step. For "
                "other targets, pass `sample_weight`."
            )
        count = count or len(self.labels or ()) or 2**31  # a split may lack some classes
        weights = _class_weights.by_id(class_weight, self.labels or (), count)
        ids = (row.reshape(row.shape[:1]) for row in y.rows)
        rows = map(functools.partial(_class_weights.of_targets, weights), ids, *(part.rows for part in given))
        column = _buckets.Column("sample_weight", rows)
        column.choose_shapes(self._steps, self._bucket_of, self.lengths)
        return x, y, column

    @contextlib.contextmanager
    def _weighted(self, class_weight: Any, count: int) -> Iterator[None]:
        """For one `fit`. A copy would not do, since `Resume` holds this very object."""
        parts, self._parts = self._parts, self._weighted_parts(class_weight, count)
        try:
            yield
        finally:
            self._parts = parts

    def _identity(self) -> dict[str, Any]:
        """What fixes the batches."""
        return {
            "batch_size": self.batch_size,
            "lengths": self.lengths,
            "shuffle": self._shuffle,
            "keeps order": self._keeps_order_in_fit,
            "augment": self._augment is not None,
            "seed": self._seed,
            "digest of the rows": digest(row for column in tree.flatten(self._parts) for row in column.rows),
        }

    def _sequences(self, name: str) -> list[np.ndarray] | None:
        """The rows of "y" or "sample_weight", if each is a plain sequence of numbers."""
        found = (part for part in self._parts if isinstance(part, _buckets.Column) and part.name == name)
        return next((part.rows for part in found if part.shapes.shape[1] == 1), None)

    def _rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def _batches(self, rng: np.random.Generator | None) -> list[np.ndarray]:
        """Each batch's indices. What is left of a bucket joins the next, so only one batch is not full."""
        order = np.lexsort((self._steps if rng is None else rng.random(len(self._steps)), self._bucket_of))
        first, *others = np.split(order, range(self.batch_size, len(order), self.batch_size))
        middle = (
            others[:-1] if rng is None else [others[index] for index in rng.permutation(len(others[:-1]))]
        )
        # TensorFlow fixes each axis on which the first two batches agree, so those are the two extremes.
        return [first, *others[-1:], *middle]

    def _padded(self, columns: Nested, rows: np.ndarray, bucket: int) -> Nested:
        return tree.map_structure(lambda column: column.padded(rows, bucket), columns)

    def _predict(self, model: keras.Model, decode: Callable[[list], Any] | None = None) -> tuple[list, list]:
        """Each sequence's unpadded output, or what `decode` makes of that, and the mask of its steps."""
        if self._predictor is None or self._predictor.model is not model:
            self._predictor = _WithMask(model)  # kept, since a new one would compile again
        outputs: list = [None] * len(self._steps)
        masks, weights = outputs.copy(), 0
        for rows in self._batches(None):
            x = self._padded(self._parts[0], rows, self._bucket_of[rows[-1]])
            output, *found = self._predictor.predict_on_batch(x)
            weights = _compact.count_weights(output)
            mask = found[0].astype(bool) if found else self._input_mask(rows, output.shape, weights)
            batch = [output[at] if mask is None else output[at][mask[at]] for at in range(len(rows))]
            if weights and mask is not None:  # each row of a compact CRF has a copy of them, so keep few
                batch, mask = batch if decode is None or self._windows else decode(batch), mask[:, :-weights]
            for place, row in enumerate(rows):
                outputs[row], masks[row] = batch[place], None if mask is None else mask[place]
        if decode is not None and weights and self._windows:
            whole = decode([_compact.join_rows([outputs[row] for row in rows]) for rows in self._windows])
            ends = np.cumsum([len(output) - weights for output in outputs])
            return np.split(np.array([tag for tags in whole for tag in tags]), ends[:-1]), masks
        return outputs if decode is None or weights else decode(outputs), masks

    def _input_mask(self, rows: np.ndarray, output_shape: tuple[int, ...], weights: int) -> np.ndarray | None:
        """The real steps of an output that came without a mask, or None if it has no time axis."""
        length = self.lengths[self._bucket_of[rows[-1]]]
        if len(output_shape) < 3:
            return None
        if (steps := output_shape[1] - weights) != length:
            raise ValueError(
                f"The model turns {length} steps into {steps} and gives them no mask, so their "
                "padding is unknown. Begin it with `Masking()`, and use layers that pass the mask on."
            )
        return np.pad(np.arange(length) < self._steps[rows, None], ((0, 0), (0, weights)), constant_values=1)

    def _named(self, results: Iterable[Any]) -> list:
        """Each sequence's label id, or ids, as plain Python values: names, if there are any."""
        rows = [np.asarray(row) for row in results]
        if any(row.size and row.dtype.kind not in "iu" for row in rows):
            raise TypeError(
                "`decode` must give label ids for each sequence. For anything else, such as probabilities "
                "or hypotheses, call the decoder yourself on the result of `predict(model)`."
            )
        if (names := self.labels) is None:
            return [row.tolist() for row in rows]
        if (largest := max(row.max(initial=0) for row in rows)) >= len(names):
            raise ValueError(f"The model predicts id {largest}, but `labels` has only {len(names)} names.")
        table = np.array(names, object)
        return [table[row.astype(int)].tolist() if row.ndim else names[row] for row in rows]


class _WithMask(keras.Model):
    """Returns a model's output and then its mask, if it has one, which `predict` would drop."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="with_mask", autocast=False)  # TensorFlow refuses a name that starts with "_"
        self.model = model
        self.run_eagerly, self.jit_compile = model.run_eagerly, model.jit_compile
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        """Does nothing: the inner model builds itself."""

    def call(self, inputs: Nested) -> Nested:
        output = self.model(inputs, training=False)
        if tree.is_nested(output):
            raise ValueError(
                "`predict` needs a model with one output. Wrap it in one that picks that output."
            )
        mask = _masks.attached_to(output)
        return (output,) if mask is None else (output, ops.copy(mask))
