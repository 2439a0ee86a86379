"""Batches for BERT's two pretraining tasks."""

import copy
import dataclasses
import itertools
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_seqlab._files import PathLike
from keras_seqlab.data import _checks
from keras_seqlab.data.batching._order import EpochCounter, Permutation, digest
from keras_seqlab.data.pretraining import _masking, _packing, _pairs
from keras_seqlab.data.pretraining._options import Options, refuse_unknown
from keras_seqlab.data.pretraining._steps import StepCounter
from keras_seqlab.data.pretraining._store import PIECE, WORD, TokenStore, tokenize_corpus
from keras_seqlab.data.text.corpus import CorpusLike, as_corpus
from keras_seqlab.data.tokenizers._scripts import Splitter
from keras_seqlab.data.tokenizers._template import Batch
from keras_seqlab.data.tokenizers.base import Tokenizer

_SPLIT, _ORDER, _DRAWS, _PACKING = range(4)  # one random stream for each purpose
_SETUP_OPTIONS = ("cache", "whole_words_fingerprint", "verbose")
_DOCUMENTS_REMEDY = (
    "Put a blank line between documents, or read one document a line with "
    "`Corpus(path, lines_are_documents=True)`"
)


class PretrainingDataset(keras.utils.PyDataset):
    """Masked-token and next-sentence batches for `model.fit`, drawn anew each epoch.

    The corpus is tokenized once and cut into spans that each fill at most a row. An epoch visits every span
    once, in random order. Each batch is `(x, y, weights)`, and all have the same shapes:

    - `x`: `token_ids`, `segment_ids` and `padding_mask`, each `(batch, sequence_length)`; `mask_positions`,
      `(batch, max_predictions)`.
    - `y`: `mlm`, the ids to predict, `(batch, max_predictions)`; `nsp`, `(batch,)`, 0 where B follows A and 1
      where B is from another document.
    - `weights`: `mlm` and `nsp`, shaped like `y`: 1 for a real target, 0 for an unused slot or a filler row.

    A packed row holds several examples. `x` then has `example_ids`, `(batch, sequence_length)`, and for NSP
    `cls_positions`, `(batch, examples)`, which is also the shape of `nsp`.

    Args:
        corpus: A file, a folder, a list of files, or a `Corpus`.
        tokenizer: The `Tokenizer` of the model.
        sequence_length: Tokens in a row, `[CLS]` and `[SEP]` included.
        batch_size: Rows in a batch.
        seed: With the epoch and the index, it fixes a batch.
        next_sentence: Whether rows are sentence pairs. If not, `y` and `weights` have no `nsp`.
        mask_rate: The share of a row to predict.
        max_predictions: The most tokens to predict in a row. By default, `mask_rate` of a full row.
        whole_words: Whether a word's pieces are chosen together. True goes by the tokenizer. For Chinese,
            pass a function from a sentence to its words, such as `jieba.lcut`.
        short_sequence_rate: The share of rows that stop early, at a random length.
        packed: Whether short examples share a row. It saves the time spent on padding.
        fixed_masks: For evaluation: every epoch is the same, in corpus order, and no row stops early.
        short_first: For this many steps of `fit`, counted by the optimizer as a schedule counts them, each
            row is packed with sequences of 16 tokens. In those a new model finds a token's neighbours much
            sooner. Half of a short run is a good choice. All batches then have the packed form. It does not
            apply to `evaluate`, with `fixed_masks`, or to rows under 32 tokens.
        cache: A folder that keeps the tokens, spans, splits and packing, so that a later run starts at once.
            Another text or tokenizer gets entries of its own. Several processes may share it.
        whole_words_fingerprint: A name for the `whole_words` function and its dictionary, which a cache
            cannot see into. Change it when they change.
        verbose: Whether to show progress.
        **kwargs: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.

    Example:
        ```python
        train, held_out = PretrainingDataset("corpus.txt", tokenizer, sequence_length=64).split(0.1)
        model.fit(train, validation_data=held_out, epochs=3)
        ```
    """

    def __init__(
        self,
        corpus: CorpusLike,
        tokenizer: Tokenizer,
        *,
        sequence_length: int = 128,
        batch_size: int = 32,
        seed: int = 0,
        next_sentence: bool = True,
        mask_rate: float = 0.15,
        max_predictions: int | None = None,
        whole_words: bool | Splitter = False,
        short_sequence_rate: float = 0.1,
        packed: bool = False,
        fixed_masks: bool = False,
        short_first: int = 0,
        cache: PathLike | None = None,
        whole_words_fingerprint: str | None = None,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        refuse_unknown(kwargs, *_SETUP_OPTIONS, "workers", "use_multiprocessing", "max_queue_size")
        super().__init__(**kwargs)
        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(
                f"`tokenizer` must be a `ksl.data.Tokenizer`. Received: {_checks.brief(tokenizer)}. "
                "Get one from `WordPieceTokenizer.train` or `Tokenizer.from_pretrained`."
            )
        options = Options(
            sequence_length=sequence_length,
            batch_size=batch_size,
            seed=seed,
            next_sentence=next_sentence,
            mask_rate=mask_rate,
            max_predictions=max_predictions,
            whole_words=True if callable(whole_words) else whole_words,
            short_sequence_rate=short_sequence_rate,
            packed=packed,
            fixed_masks=fixed_masks,
            short_first=short_first,
            tokenizer=tokenizer,
        )
        self.tokenizer = tokenizer
        self._mask_id = tokenizer._required("mask_token", "Pretraining")
        tokenizer._required("pad_token", "Pretraining")

        store = tokenize_corpus(
            as_corpus(corpus),
            tokenizer,
            segmenter=whole_words if callable(whole_words) else None,
            segmenter_fingerprint=whole_words_fingerprint,
            cache=cache,
            verbose=verbose,
        )
        unknown = (
            0 if tokenizer.unk_token_id is None else store.counts[tokenizer.unk_token_id] / len(store.ids)
        )
        if unknown > 0.2:
            warnings.warn(
                f"{unknown:.0%} of the corpus's tokens are unknown to the tokenizer, and cannot be learned. "
                "Use a tokenizer trained on this kind of text.",
                stacklevel=2,
            )
        if next_sentence:
            _check_pairs_exist(store)
        self._set_up(store, options)

    def __len__(self) -> int:
        return math.ceil(self.num_rows / self._options.batch_size)

    def __getitem__(self, index: int) -> tuple[Batch, Batch, Batch]:
        return self._epochs.serve(self.batch if self._short is None else self._batch_for_keras, index)

    def batch(self, epoch: int, index: int) -> tuple[Batch, Batch, Batch]:
        """Returns `(x, y, weights)`. It depends on the text, the options and these two numbers alone."""
        return self._batch(_checks.count("epoch", epoch, minimum=0), index, None)

    def _batch_for_keras(self, epoch: int, index: int) -> tuple[Batch, Batch, Batch]:
        method = self._steps.method if self._epochs.is_in_a_pass else None
        if self._epochs.is_predicting or method == "evaluate":
            step: int | None = self._options.short_first  # scores must not change with the step
        elif (playlist := self._epochs.playlist) is not None:
            step = playlist.step(epoch, index)
        else:
            step = self._steps.next() if method == "fit" else None
        return self._batch(epoch, index, step)

    def _batch(self, epoch: int, index: int, step: int | None) -> tuple[Batch, Batch, Batch]:
        """`step` is the batch's place in training. By default it follows from the epoch and the index."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no batch {index}: the indices run from 0 to {len(self) - 1}.")
        options, index, short = self._options, int(index) % len(self), self._short
        number = epoch * len(self) + index
        if short is not None and (number if step is None else step) < options.short_first:
            examples = short.batch(*divmod(number, len(short)))
            counts = np.full(options.batch_size, options.short_per_row)
        else:
            examples, counts = self._examples(epoch, index)
        if short is None and self._plan is None:
            return examples
        row = _packing.Size(options.sequence_length, options.slots)
        most = 1 if self._plan is None else self._plan.most_examples
        if short is not None:  # TensorFlow needs one shape for all batches, and JAX compiles once
            row = row._replace(predictions=max(options.slots, options.short_per_row * short._options.slots))
            most = max(most, options.short_per_row)
        return _packing.pack(examples, counts, row, most, self.tokenizer)

    def _examples(self, epoch: int, index: int) -> tuple[tuple[Batch, Batch, Batch], np.ndarray]:
        """A batch with one example a row, and how many of them each row takes if they are packed."""
        options = self._options
        # Spread the shortfall over all batches: a last batch of one row would count as much as a full one.
        rows = np.arange(index * self.num_rows // len(self), (index + 1) * self.num_rows // len(self))
        rng = self._rng(_DRAWS, 0 if options.fixed_masks else epoch, index)
        if not options.fixed_masks:
            rows = np.fromiter(map(Permutation(self.num_rows, self._rng(_ORDER, epoch)), rows.tolist()), int)
        if self._plan is None:
            return self._draw(self._spans(rows), options.batch_size, rng), np.ones(options.batch_size, int)
        spans, counts = self._plan.examples_in(rows)
        examples = self._draw(self._spans(spans), len(spans), rng)
        return examples, np.pad(counts, (0, options.batch_size - len(rows)))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """Holds out a random `fraction` of the documents, and returns `(train, held_out)`.

        The held-out part has fixed masks. Neither part sees the other's text, not even as a random B.
        """
        fraction = _checks.probability("fraction", fraction, strict=True)
        total, least = self._store.num_documents, 2 if self._options.next_sentence else 1
        if total < 2 * least:
            raise ValueError(
                f"A split by document needs {least} on each side, but the corpus has {total} in all. "
                f"{_DOCUMENTS_REMEDY}."
            )
        count = min(max(round(fraction * total), least), total - least)
        rank = Permutation(total, self._rng(_SPLIT))
        recipe = {"seed": self._options.seed, "order": _first_of(rank, total), "count": count}
        train = self._store.select(lambda document: rank(document) >= count, held_out=False, **recipe)
        held_out = self._store.select(lambda document: rank(document) < count, held_out=True, **recipe)
        fixed = dataclasses.replace(self._options, tokenizer=self.tokenizer, fixed_masks=True)
        return self._derive(train, self._options), self._derive(held_out, fixed)

    def with_options(self, **changes: Any) -> Self:
        """Returns the same text under other options, at epoch 0, without tokenizing it again.

        It takes the constructor's options from `sequence_length` to `short_first`. Word boundaries stay as
        they were found, so `whole_words` is True or False here.
        """
        refuse_unknown(changes)
        options = dataclasses.replace(self._options, tokenizer=self.tokenizer, **changes)
        if options.next_sentence and not self._options.next_sentence:
            _check_pairs_exist(self._store)
        return self._derive(self._store, options)

    @property
    def epoch(self) -> int:
        """The epoch that `data[index]` draws from. `fit` advances it; set it to `initial_epoch` to resume."""
        return self._epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epochs = EpochCounter(_checks.count("epoch", epoch, minimum=0))

    @property
    def sequence_length(self) -> int:
        """Tokens in a row."""
        return self._options.sequence_length

    @property
    def batch_size(self) -> int:
        """Rows in a batch, fillers included."""
        return self._options.batch_size

    @property
    def num_rows(self) -> int:
        """Real rows in an epoch."""
        return len(self._edges if self._plan is None else self._plan.edges) - 1

    @property
    def token_counts(self) -> np.ndarray:
        """`(vocabulary_size,)`, how often each token occurs in this dataset's own text."""
        return self._store.counts.copy()

    def on_epoch_begin(self) -> None:
        self._epochs.begin(self.batch_size)
        if self._short is not None and not self._epochs.is_predicting:
            self._steps.begin()

    def on_epoch_end(self) -> None:
        self._epochs.end(len(self))

    def _identity(self) -> dict[str, Any]:
        """What fixes the batches. The counts and a sample stand for the text, which may be huge."""
        ids = self._store.ids
        text = digest([self._store.counts, ids[:: len(ids) // 4096 + 1]])
        options = dataclasses.asdict(self._options)
        if self._short is None:
            del options["short_first"]  # the checkpoints of release 0.1.0 do not name it
        return options | {"num_rows": self.num_rows, "digest of the tokens": text}

    def _set_up(self, store: TokenStore, options: Options) -> None:
        self._store, self._options, self._epochs = store, options, EpochCounter()
        self._room = options.sequence_length - self.tokenizer._num_special(2 if options.next_sentence else 1)
        self._is_ordinary = np.ones(self.tokenizer.vocabulary_size, bool)
        self._is_ordinary[list(self.tokenizer.special_token_ids)] = False
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        self._reads_spaces = self.tokenizer._cutter.reads_spaces
        self._edges = _pairs.cut_spans(store, self._room)
        self._plan = self._pack() if options.packed else None
        self._short: PretrainingDataset | None = None
        if options.short_first and options.short_per_row > 1 and not options.fixed_masks:
            if self.use_multiprocessing:
                raise ValueError(
                    "`short_first` counts the batches that `fit` has read, which worker processes cannot. "
                    "Leave out `use_multiprocessing`."
                )
            self._steps = StepCounter()
            self._short = self._derive(store, options.shortened(self.tokenizer))

    def _pack(self) -> _packing.Plan:
        options, total = self._options, len(self._edges) - 1
        order = Permutation(total, self._rng(_PACKING))
        entry = self._store.entry.derive(
            "packing",
            seed=options.seed,
            order=_first_of(order, total),
            sequence_length=options.sequence_length,
            next_sentence=options.next_sentence,
            mask_rate=float(options.mask_rate),
            max_predictions=options.slots,
        )
        sizes = self._sizes(map(order, range(total)))
        return _packing.plan(sizes, _packing.Size(options.sequence_length, options.slots), entry)

    def _sizes(self, order: Iterator[int]) -> Iterator[tuple[int, _packing.Size]]:
        """Each span's number and the most that its example can take."""
        options = self._options
        special_tokens = options.sequence_length - self._room
        while spans := list(itertools.islice(order, 256)):
            tokens = self._room_for(self._edges[1:][spans] - self._edges[spans]) + special_tokens
            sizes = map(_packing.Size, tokens.tolist(), options.predictions(tokens).tolist())
            yield from zip(spans, sizes, strict=True)

    def _room_for(self, span_lengths: np.ndarray) -> np.ndarray:
        """The tokens of text that each span's example may hold."""
        if not self._options.packed:
            return np.full_like(span_lengths, self._room)
        # A random B needs some slack to end as the true one does, or its end would give it away.
        slack = span_lengths // 8 if self._options.next_sentence else 0
        return np.minimum(self._room, span_lengths + slack)

    def _draw(self, spans: _pairs.Ranges, size: int, rng: np.random.Generator) -> tuple[Batch, Batch, Batch]:
        """A row for each span, and filler rows up to `size`."""
        options, store = self._options, self._store
        rooms = self._room_for(spans.stops - spans.starts)
        if not options.fixed_masks:
            spans = _pairs.shorten(store, spans, self._room, options.short_sequence_rate, rng)
        if not options.next_sentence:
            return self._masked_batch([spans], size, rng)

        first, second, is_random = _pairs.draw_pairs(store, spans, rooms, self._reads_spaces, rng)
        x, y, weights = self._masked_batch([first, second], size, rng)
        y["nsp"], weights["nsp"] = np.zeros(size, np.int32), np.zeros(size, np.float32)
        y["nsp"][: len(rooms)], weights["nsp"][: len(rooms)] = is_random, second.stops > second.starts
        return x, y, weights

    def _masked_batch(
        self, segments: list[_pairs.Ranges], size: int, rng: np.random.Generator
    ) -> tuple[Batch, Batch, Batch]:
        options, tokenizer = self._options, self.tokenizer
        edges = np.transpose(segments, (2, 0, 1)).tolist()  # (rows, segments, start and stop)

        def lay_out(values: np.ndarray, fill: int | None = None) -> Batch:
            rows = [[values[start:stop] for start, stop in row if stop > start] for row in edges]
            rows += [[values[:0]]] * (size - len(rows))  # fillers hold an empty text
            return tokenizer._lay_out(rows, options.sequence_length, fill)

        x = lay_out(self._store.ids)
        ids = x["token_ids"]
        word_starts = np.ones(ids.shape, bool)
        if options.whole_words:
            word_starts = lay_out(self._store.boundaries, fill=WORD)["token_ids"] != PIECE
            word_starts[:, 0] = True  # also in a row that has no [CLS]

        wanted = options.predictions(x["padding_mask"].sum(axis=1))
        chosen = _masking.choose_positions(word_starts, self._is_ordinary[ids], wanted, rng)
        targets, counts = ids[chosen], chosen.sum(axis=1)
        ids[chosen] = _masking.corrupt(targets, self._mask_id, self._ordinary_ids, rng)

        x["mask_positions"] = _masking.into_slots(chosen.nonzero()[1].astype(np.int32), counts, options.slots)
        y = {"mlm": _masking.into_slots(targets, counts, options.slots)}
        weights = {"mlm": _masking.into_slots(np.ones(len(targets), np.float32), counts, options.slots)}
        return x, y, weights

    def _spans(self, numbers: np.ndarray) -> _pairs.Ranges:
        return _pairs.Ranges(self._edges[numbers], self._edges[numbers + 1])

    def _derive(self, store: TokenStore, options: Options) -> Self:
        derived = copy.copy(self)
        derived._set_up(store, options)
        return derived

    def _rng(self, purpose: int, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._options.seed, spawn_key=(purpose, *key)))


def _first_of(order: Permutation, size: int) -> list[int]:
    """For a cache's key. A later NumPy may draw otherwise, and the two sides of a split must agree."""
    return [order(index) for index in range(min(size, 8))]


def _check_pairs_exist(store: TokenStore) -> None:
    switch_off = "pass `next_sentence=False` to both the dataset and the model"
    if store.num_documents == 1:
        raise ValueError(
            "The corpus is a single document, but next-sentence prediction draws its random sentences from "
            f"other documents. {_DOCUMENTS_REMEDY}; or {switch_off}."
        )
    if store.num_sentences == store.num_documents:
        raise ValueError(
            f"Each of the corpus's {store.num_documents} documents is one sentence, so none has a next "
            f"sentence to predict. Keep blank lines only between documents, or {switch_off}."
        )
