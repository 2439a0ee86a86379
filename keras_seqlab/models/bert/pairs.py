"""Batches of texts that belong together, for training with in-batch negatives."""

import collections
import itertools
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from keras_seqlab import _internals
from keras_seqlab._types import Nested
from keras_seqlab.data import BucketedDataset
from keras_seqlab.data.batching._order import digest
from keras_seqlab.data.batching._shares import current_share
from keras_seqlab.models.bert import rows

_SAMPLED_BATCHES = 200
_USUAL_SHARE = 0.8  # of the batches fit the smallest shape
_GROWTH = 4 / 3  # from one shape's tokens to the next's
_DEALS = 5
_NEGATIVE = -(2**24)  # the label of a negative: no anchor has this number, and float32 holds it


class Example(NamedTuple):
    """An anchor, its positive and any negatives, and `keys` that another example shares if it repeats one."""

    texts: list[rows.Row]
    keys: frozenset[Hashable]


def example(texts: Sequence[tuple[str, rows.Row]]) -> Example:
    """From each text and its row. Texts are equal if they are spelled alike, or have the same tokens."""
    kept: list[rows.Row] = []
    keys: set[Hashable] = set()
    for text, row in texts:
        own = {text, row["token_ids"].tobytes()}
        if len(kept) < 2 or keys.isdisjoint(own):  # an anchor may be its own positive, as in SimCSE
            kept.append(row)
            keys |= own
    return Example(kept, frozenset(keys))


class PairDataset(BucketedDataset):
    """Examples in random batches where no text occurs twice, labelled for `MultipleNegativesRanking`.

    The batches are not grouped by length, which would give the positive away. Their texts are packed
    instead, so they take one call of the encoder, little padding and few shapes. An epoch holds each example
    once, and every epoch has as many batches.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 1,
        use_multiprocessing: bool = False,
        max_queue_size: int = 10,
    ) -> None:
        if not examples:
            raise ValueError("There are no examples to make a dataset from. Pass at least one.")
        super().__init__(
            [text["token_ids"] for example in examples for text in example.texts],
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            use_multiprocessing=use_multiprocessing,
            max_queue_size=max_queue_size,
        )
        self._keeps_order_in_fit = True  # it deals its own batches, which are never grouped by length
        self._examples, self._replicas = examples, 1
        self._longest = np.array([max(len(text["token_ids"]) for text in each.texts) for each in examples])
        self._mean_length = self._steps.mean()
        # Rows hold the longest text of all, or a half or a quarter of that if the batch's texts allow it.
        widths = [max(int(self._longest.max()), rows._SHARED_ROW)]
        while widths[-1] >= 2 * rows._SHARED_ROW:
            widths.append(-(-widths[-1] // 2))
        self.lengths = tuple(widths[::-1])

        self._kin, self._uses = _most_used_keys(examples)
        count = max(-(-len(examples) // self.batch_size), int(self._uses.max()))
        while (first := self._deal(count, self._rng(0))) is None:
            count = min(count + 1 + count // 50, len(examples))
        self._first_epoch = first
        self._check_batch_sizes()
        epochs = range(-(-_SAMPLED_BATCHES // count) if shuffle else 1)
        sample = itertools.islice(
            (batch for epoch in epochs for batch in self._epoch(epoch)), _SAMPLED_BATCHES
        )
        needed = [len(self._packing(batch, self._width(batch))) * self._width(batch) for batch in sample]
        self._usual_tokens = int(np.quantile(needed, _USUAL_SHARE, method="higher"))

    def __len__(self) -> int:
        return len(self._first_epoch)

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises an error, since the texts of a batch are packed in no useful order."""
        raise ValueError(
            "This dataset is for `fit` and `evaluate`. For the texts' vectors, call "
            "`model.embed(texts, tokenizer)`."
        )

    def on_epoch_begin(self) -> None:
        if (call := _internals.trainer_call()) is not None:
            if call.method == "predict":
                self.predict()
            _refuse_stock_loss(call.model)
        self._replicas = current_share(self.batch_size).replicas
        self._epochs.begin(self.batch_size)

    def _batch(self, epoch: int, index: int) -> tuple[Nested, ...]:
        batch = self._epoch(epoch)[index]
        return self._arrays(batch, self._width(batch))

    def _batch_to_predict(self, epoch: int, index: int) -> NoReturn:
        self.predict()

    def _extreme_batch(self, epoch: int, index: int) -> tuple[Nested, ...]:
        """The narrowest, then the widest: TensorFlow fixes each axis on which the first two batches agree."""
        batch = np.array([self._longest.argmin()])
        if len(self) == 1 or index:
            return self._arrays(batch, self.lengths[-1])
        return self._arrays(batch, self._width(batch))

    def _identity(self) -> dict[str, Any]:
        sizes = np.array([len(example.texts) for example in self._examples])
        return super()._identity() | {"digest of the examples": digest([sizes, *self._first_epoch])}

    def _epoch(self, epoch: int) -> list[np.ndarray]:
        """Each batch's examples."""
        if epoch == 0 or not self._shuffle:
            return self._first_epoch
        plan = self._plan
        if plan is None or plan[0] != epoch:
            rng = self._rng(epoch)
            # Where repeats leave almost no choice, only the order of the batches changes.
            batches = self._deal(len(self), rng) or [
                self._first_epoch[index] for index in rng.permutation(len(self))
            ]
            plan = self._plan = epoch, batches
        return plan[1]

    def _deal(self, count: int, rng: np.random.Generator) -> list[np.ndarray] | None:
        return next(filter(None, (self._try_to_deal(count, rng) for _ in range(_DEALS))), None)

    def _try_to_deal(self, count: int, rng: np.random.Generator) -> list[np.ndarray] | None:
        """Assigns the examples to `count` batches in turn, skipping a batch that has one of their texts.

        Those whose texts are used most go first, while every batch has room. None if one finds no place.
        """
        size = len(self._examples)
        order = np.lexsort((rng.random(size), rng.permutation(size)[self._kin], -self._uses))
        rounds = (rng.permutation(count).tolist() for _ in range(min(self.batch_size, size)))
        turns: collections.deque[int] = collections.deque()
        batches: list[list[int]] = [[] for _ in range(count)]
        taken: list[set[Hashable]] = [set() for _ in range(count)]
        for index in order.tolist():
            keys = self._examples[index].keys
            while (
                place := next((k for k, b in enumerate(turns) if keys.isdisjoint(taken[b])), None)
            ) is None:
                if (more := next(rounds, None)) is None:
                    return None
                turns.extend(more)
            batches[turns[place]].append(index)
            taken[turns[place]] |= keys
            del turns[place]
        return [np.array(batch) for batch in batches]

    def _check_batch_sizes(self) -> None:
        size, most = len(self._examples), self._uses.max()
        if size == len(self) and all(len(example.texts) == 2 for example in self._examples):
            raise ValueError(
                "Each batch would hold one pair, which leaves no negatives to learn from. There are "
                f"{size} pairs, one text occurs in {most} of them, and `batch_size` is {self.batch_size}. "
                "Pass more pairs that share no text, a larger `batch_size`, or `negatives`."
            )
        if len(self) > 2 * -(-size // self.batch_size):
            warnings.warn(
                f"One text occurs in {most} of the {size} examples, and no batch may hold a text twice, so a "
                f"batch has about {size / len(self):.0f} examples, not {self.batch_size}. That leaves few "
                "negatives. Repeat the texts less, or lower `batch_size`.",
                stacklevel=4,
            )

    def _width(self, batch: np.ndarray) -> int:
        return next(width for width in self.lengths if width >= self._longest[batch].max())

    def _slots(self, width: int) -> int:
        """The most texts in a row. The loss compares every slot with every other, so they are few."""
        return math.ceil(3 * width / self._mean_length)

    def _packing(self, batch: np.ndarray, width: int, first: int = 1) -> list[list[tuple[rows.Row, int]]]:
        """The texts of each row, with their labels. The examples are numbered from `first`."""
        labelled = [
            (text, (number, -number, _NEGATIVE)[min(role, 2)])
            for number, index in enumerate(batch, first)
            for role, text in enumerate(self._examples[index].texts)
        ]
        groups, slots = (
            rows._groups([len(text["token_ids"]) for text, _ in labelled], width),
            self._slots(width),
        )
        return [
            [labelled[index] for index in group[start : start + slots]]
            for group in groups
            for start in range(0, len(group), slots)
        ]

    def _arrays(self, batch: np.ndarray, width: int) -> tuple[Nested, ...]:
        # Each device gets an equal run of rows, and may see no other, so an example stays within one run.
        shares = [
            self._packing(share, width, first=1 + device * len(batch))
            for device, share in enumerate(np.array_split(batch, self._replicas))
        ]
        height = -(-self._usual_tokens // (width * self._replicas))
        while height < max(map(len, shares)):
            height = math.ceil(height * _GROWTH)
        labels = np.zeros((len(shares) * height, self._slots(width)), "int32")
        sample = rows._packed(self._examples[0].texts)
        x = {key: np.zeros((len(labels), width), steps.dtype) for key, steps in sample.items()}
        x["cls_positions"] = np.zeros_like(labels)
        for device, share in enumerate(shares):
            for place, row in enumerate(share, device * height):
                labels[place, : len(row)] = [label for _, label in row]
                for key, steps in packed([text for text, _ in row]).items():
                    x[key][place, : len(steps)] = steps
        return x, labels


def packed(texts: list[rows.Row]) -> rows.Row:
    """One row of all these texts, with the position at which each starts."""
    starts = np.cumsum([0, *(len(text["token_ids"]) for text in texts[:-1])], dtype="int32")
    return rows._packed(texts) | {"cls_positions": starts}


def _most_used_keys(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    """For each example, the first one that has its most used text, and how many have that."""
    holders = collections.defaultdict(list)
    for index, example in enumerate(examples):
        for key in example.keys:
            holders[key].append(index)
    uses, kin = np.array([max((len(holders[k]), holders[k][0]) for k in each.keys) for each in examples]).T
    return kin, uses


def is_stock(loss_or_metric: Any) -> bool:
    return isinstance(loss_or_metric, str) or getattr(loss_or_metric, "__module__", "").startswith("keras.")


def _refuse_stock_loss(model: keras.Model) -> None:
    for loss in keras.tree.flatten(getattr(model, "loss", None)):
        if is_stock(loss):
            raise ValueError(
                f"This dataset's labels only say which texts belong together, which the loss {loss!r} would "
                "treat as targets. Compile with `ksl.losses.MultipleNegativesRanking()`, the default."
            )
