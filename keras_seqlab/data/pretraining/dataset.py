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
    "Put a blank line between documents, or read one document per line with "
    "`Corpus(path, lines_are_documents=True)`"
)


class PretrainingDataset(keras.utils.PyDataset):
    """Batches for masked language modelling (MLM) and next-sentence prediction (NSP), for `model.fit`.

    The corpus is tokenized once, into memory-mapped files. The batches are then made in four steps.

    1. **Spans.** Each document is cut once into spans that fit in a sequence. A span ends at the end of a
       sentence if that fills half of the sequence, and otherwise at the end of a word. An epoch visits every
       span once, in a new order. Line breaks are not kept. For byte-level BPE, sentences are joined by one
       space, or by none after Chinese or Japanese.
    2. **Pairs.** A span is split into A and B at a random sentence boundary, or at a word boundary if it is
       one sentence. With probability 0.5, B is replaced by text from another document, and is not seen in
       that epoch. A span of one word has no B, and its NSP weight is 0.
    3. **Masks.** `max(1, round(mask_rate * length))` tokens are chosen, never a special token or `[UNK]`. Of
       those, 80% become `[MASK]`, 10% become a random ordinary token, and 10% stay as they are.
    4. **Batches.** No span is dropped. If the sequences do not fill the last batch, the shortfall is spread
       over all batches as empty sequences (`[CLS] [SEP]`, or only padding if packed) whose weights are 0.

    This differs from the original BERT in three ways. Text that overflows a sequence starts the next span,
    where the original drops it. A single sentence is split, where the original always gives it a random B.
    And a random B matches the true one in length and in whether it starts and ends at a sentence boundary, so
    that the shape of a sequence says little about its label.

    Each batch is `(x, y, weights)`, three dictionaries whose shapes are the same in every batch.

    | Array | Shape | Holds |
    |---|---|---|
    | `x["token_ids"]` | `(batch, sequence_length)` | `[CLS] A [SEP] B [SEP]`, masked and padded |
    | `x["segment_ids"]`, `x["padding_mask"]` | `(batch, sequence_length)` | as from a `Tokenizer` |
    | `x["mask_positions"]` | `(batch, max_predictions)` | the positions to predict |
    | `y["mlm"]` | `(batch, max_predictions)` | the true ids at those positions |
    | `y["nsp"]` | `(batch,)` | 0 if B follows A, and 1 if B is random |
    | `weights["mlm"]`, `weights["nsp"]` | as in `y` | 1 for a target, and 0 for padding |
    | `x["example_ids"]`, if packed | `(batch, sequence_length)` | the example that each token is in |
    | `x["cls_positions"]`, if packed | `(batch, examples)` | where each example starts. Only with NSP |

    In a packed batch, the `nsp` arrays have the shape of `cls_positions`. Which spans share a sequence is
    decided once. In random order, each goes to the fullest of 32 open sequences that has room for its tokens
    and predictions. With NSP, a span reserves an eighth more than its length, so that a random B can end with
    a sentence. Pairs, masks and the order of the sequences are still drawn anew in each epoch.

    Args:
        corpus: A file, a folder, a list of files, or a `Corpus`.
        tokenizer: The model's `Tokenizer`. Add any new tokens to it before you create the dataset.
        sequence_length: The number of tokens in a sequence, including `[CLS]` and `[SEP]`.
        batch_size: The number of sequences in a batch.
        seed: The random seed. Together with the epoch and the index, it determines a batch.
        next_sentence: Whether sequences are sentence pairs. That needs at least two documents, and some with
            two sentences. With False, a sequence is `[CLS] A [SEP]`, and `y` and `weights` have no `nsp`.
        mask_rate: The fraction of a sequence's tokens to predict.
        max_predictions: The most tokens to predict in a sequence. By default it is
            `ceil(mask_rate * sequence_length)`, which is 20 for the default settings.
        whole_words: Whether all the tokens of a word are masked together. True uses the tokenizer's words.
            For Chinese, pass a function from a sentence to its words, such as `jieba.lcut`.
        short_sequence_rate: The fraction of sequences that stop early, with the sentence that reaches a
            random length.
        packed: Whether several short examples may share a sequence, which saves the time spent on padding.
        fixed_masks: Whether every epoch is the same, for evaluation. The sequences then come in corpus
            order, and none stops early. Without NSP every token appears once, but with NSP a replaced B
            never does. The masks depend on `seed`, `sequence_length` and `batch_size`.
        short_first: The number of steps at the start of training in which each sequence is packed with
            examples of 16 tokens. From those, a new model learns much sooner to use a token's neighbours.
            Half of a short run is a good choice. Steps are counted by the optimizer, as for a learning rate
            schedule, so the count continues through `Resume` and later calls of `fit`, and restarts with a
            new optimizer. All batches have the packed form, so the model compiles only once. The option does
            not apply to `evaluate`, with `fixed_masks`, or if `sequence_length` is under 32.
        cache: A folder that keeps the tokens, spans, splits and packing, so that a later run starts at once.
            Several corpora, tokenizers and processes may share it. Without a cache, the tokens go to
            temporary files under `TMPDIR`, which are deleted with the dataset. Pickling a dataset copies its
            tokens, unless it has a cache. The pickle then refers to the cache, and needs it.
        whole_words_fingerprint: A name for the `whole_words` function and its dictionary. A cache needs it,
            because it cannot tell when they change. Change the name whenever they do.
        verbose: Whether to show progress.
        **kwargs: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.

    Example:
        ```python
        train, held_out = ksl.data.PretrainingDataset("corpus.txt", tokenizer).split(0.1)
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
        """Returns any batch of any epoch as `(x, y, weights)`, whichever batches were read before."""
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
        """A batch with one example per sequence, and how many of them each packed sequence takes."""
        options = self._options
        # Spread the shortfall over all batches: a last batch of one example would weigh as a full one.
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

        The held-out part has fixed masks. Neither part sees the other's text, not even as the random second
        half of a pair. In WikiText each section is a document, so one article can end up on both sides.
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
        """Returns a dataset of the same text with other options, at epoch 0, without tokenizing again.

        It takes the constructor's arguments from `sequence_length` to `short_first`. The word boundaries were
        found during tokenizing, so `whole_words` can only be True or False here.
        """
        refuse_unknown(changes)
        options = dataclasses.replace(self._options, tokenizer=self.tokenizer, **changes)
        if options.next_sentence and not self._options.next_sentence:
            _check_pairs_exist(self._store)
        return self._derive(self._store, options)

    @property
    def epoch(self) -> int:
        """The epoch that `data[index]` draws from.

        `fit` advances it, so a second `fit` continues from there. Keras does not tell a dataset about
        `initial_epoch`, so set this to the same value if you resume a run without `ksl.callbacks.Resume`.
        """
        return self._epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epochs = EpochCounter(_checks.count("epoch", epoch, minimum=0))

    @property
    def sequence_length(self) -> int:
        """The number of tokens in a sequence."""
        return self._options.sequence_length

    @property
    def batch_size(self) -> int:
        """The number of sequences in a batch, including any empty ones that fill it up."""
        return self._options.batch_size

    @property
    def num_rows(self) -> int:
        """The number of sequences in an epoch, not counting the empty ones that fill up batches."""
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
                    "`short_first` counts the batches that `fit` has read, which worker processes cannot do. "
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
        """A sequence for each span, and empty sequences up to `size`."""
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
            rows += [[values[:0]]] * (size - len(rows))  # empty texts fill up the batch
            return tokenizer._lay_out(rows, options.sequence_length, fill)

        x = lay_out(self._store.ids)
        ids = x["token_ids"]
        word_starts = np.ones(ids.shape, bool)
        if options.whole_words:
            word_starts = lay_out(self._store.boundaries, fill=WORD)["token_ids"] != PIECE
            word_starts[:, 0] = True  # also in a sequence that has no [CLS]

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
