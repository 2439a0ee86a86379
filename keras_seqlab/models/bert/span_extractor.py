"""BERT for finding the answer to a question in a passage."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Nested, Tensor
from keras_seqlab.data import BucketedDataset, Pieces, Tokenizer
from keras_seqlab.data._checks import brief
from keras_seqlab.data.tokenizers.base import as_list
from keras_seqlab.losses import TokenCrossentropy
from keras_seqlab.models.bert import rows, words
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.task import BertTask

_ENDS = ("start", "end")
_PADDING_LOGIT = -1e4  # its softmax is 0, and float16 holds it
_USUAL_LENGTH = 384  # the sequence length that published models were fine-tuned on


@dataclasses.dataclass(frozen=True)
class Answer:
    """The answer to a question, whose `text` is exactly the characters `start:stop` of the passage.

    `probability` is `P(start) P(end)` within the window where the answer was found.
    """

    text: str
    start: int
    stop: int
    probability: float


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a row comes from: its example, its part of the passage, and the position of that part."""

    example: int
    window: rows.Window
    position: int


@register
class BertSpanExtractor(BertTask):
    """Scores each token as the first and as the last of an answer: `start, end = dense(sequence_output)`.

        loss = (cross-entropy of the start + cross-entropy of the end) / 2

    `compile()` supplies that loss, both accuracies and an optimizer for fine-tuning.

    As in `transformers`, a target past the end of its sequence is left out, and a negative one means position
    0. That library includes padding in the softmax, so its loss changes with the padding. This loss leaves
    padding out, and always equals the loss of `transformers` on unpadded sequences.

    Args:
        encoder: A `BertEncoder`.

    Call arguments:
        inputs: The encoder's dictionary, as `tokenizer(questions, passages)` returns it.

    Returns:
        Logits: `start` and `end`, each (batch, time). Targets are positions, (batch,), under the same keys.

    Example:
        >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] who cat ##s purr".split())
        >>> model = ksl.models.BertSpanExtractor(ksl.models.BertEncoder(9, 1, 2, 8, 16))
        >>> x, y = model.make_dataset(["Who"], ["Cats purr"], [(0, 4)], tokenizer)[0]
        >>> tokenizer.decode(x["token_ids"][0, y["start"][0] : y["end"][0] + 1])
        'cats'
    """

    _kind = "span_extractor"
    _returns = "softmax"

    def __init__(self, encoder: BertEncoder, **kwargs: Any) -> None:
        super().__init__(encoder, **kwargs)
        self.head = self._linear_head(2)
        self.build()

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        logits = self.head(self._encode_tokens(inputs, training))
        if (mask := _masks.resolve(logits, inputs.get("padding_mask"))) is not None:
            logits = _masks.select(mask, logits, ops.cast(_PADDING_LOGIT, logits.dtype))
        return {"start": logits[..., 0], "end": logits[..., 1]}

    def make_dataset(
        self,
        questions: Iterable[str],
        passages: rows.Texts,
        answers: Iterable[tuple[int, int] | None],
        tokenizer: Tokenizer,
        *,
        max_length: int | None = None,
        overlap: int | None = None,
        sample_weight: Iterable[float] | None = None,
        **options: Any,
    ) -> BucketedDataset:
        """Returns a `BucketedDataset` for `fit` and `evaluate`, with one sequence for each window.

        A window that lacks the answer, or holds only a part of it, has `[CLS]` as both targets. An answer
        that fits in no window raises an error.

        Args:
            questions, passages, tokenizer, max_length, overlap: As in `answer`.
            answers: For each question, `(start, stop)` in characters of its passage, or None for no answer.
            sample_weight: A number for each question, which applies to each of its windows.
            **options: Passed to `BucketedDataset`, such as `batch_size`.
        """
        limit = self._row_limit(tokenizer, max_length)
        texts, pieces, inputs, places = _windows(questions, passages, tokenizer, limit, overlap)
        answers = rows.in_order("answers", answers)
        rows.same_count(questions=texts, answers=answers)
        spans = [
            _answer_pieces(*parts) for parts in zip(range(len(texts)), answers, texts, pieces, strict=True)
        ]
        targets = np.full((len(inputs), 2), tokenizer._cls_position(), "int32")
        unseen = {index for index, span in enumerate(spans) if span}
        for row, place in enumerate(places):
            span, window = spans[place.example], place.window
            if span and window.start <= span[0] and span[1] < window.stop:
                targets[row] = np.add(span, place.position - window.start)
                unseen.discard(place.example)
        if unseen:
            raise ValueError(
                f"The answers {brief(sorted(unseen))} fit in no window. Raise `overlap` to their length "
                "in tokens, and `max_length` above that."
            )
        if sample_weight is not None:
            given = rows.in_order("sample_weight", sample_weight)
            rows.same_count(questions=texts, sample_weight=given)
            options["sample_weight"] = [given[place.example] for place in places]
        return rows.dataset(inputs, dict(zip(_ENDS, targets.T, strict=True)), **options)

    def answer(
        self,
        questions: rows.Texts,
        passages: rows.Texts,
        tokenizer: Tokenizer,
        *,
        max_answer_length: int = 30,
        allow_no_answer: bool = False,
        max_length: int | None = None,
        overlap: int | None = None,
        batch_size: int = 32,
    ) -> Any:
        """Returns the most probable `Answer`, or a list of them unless both arguments are single strings.

        A long passage is read in overlapping windows, each with the whole question. In each window, a softmax
        over `[CLS]` and the passage gives the probability of each start and of each end. The answer is the
        span with the largest product of the two in any window. A typed `[SEP]` or `[MASK]` is read as
        ordinary text.

        The span is widened to whole words. In Korean and in scripts without spaces it is widened only to
        whole letters with their marks, so a particle that the model left out stays out.

        Args:
            questions, passages: A string or a list of each. A single string is paired with every entry of the
                other argument.
            tokenizer: The model's tokenizer.
            max_answer_length: The most tokens in an answer.
            allow_no_answer: Return an empty answer if, in every window, `[CLS]` is more probable than the
                best span of all. This is for models that were trained with unanswerable questions, as in
                SQuAD 2.0.
            max_length: The most tokens in a window. By default 384, or the encoder's `max_sequence_length` if
                that is smaller.
            overlap: How many tokens neighbouring windows share. An answer of this length is always whole in
                some window. By default, half of the passage's part of a window, and at most 128.
            batch_size: How many windows run together.
        """
        longest = _checks.count("max_answer_length", max_answer_length)
        limit = self._row_limit(tokenizer, max_length)
        texts, pieces, inputs, places = _windows(questions, passages, tokenizer, limit, overlap)
        candidates: list[list[tuple[float, int, int]]] = [[] for _ in texts]
        nothing = [1.0] * len(texts)
        for row, logits in rows.predict(self, inputs, batch_size, limit):
            place, window = places[row], places[row].window
            if window.stop == window.start:
                continue
            passage = place.position + np.arange(window.stop - window.start)
            choices = np.r_[tokenizer._cls_position(), passage]
            start, end = (rows.softmax(logits[key][choices].astype("float64")) for key in _ENDS)
            chances = np.tril(np.triu(np.outer(start[1:], end[1:])), longest - 1)
            first, last = np.unravel_index(chances.argmax(), chances.shape)
            candidates[place.example].append(
                (float(chances[first, last]), window.start + int(first), window.start + int(last))
            )
            nothing[place.example] = min(nothing[place.example], float(start[0] * end[0]))
        results = [
            _whole_words(text, its_pieces, *max(found))
            if found and not (allow_no_answer and empty > max(found)[0])
            else Answer("", 0, 0, empty)
            for text, its_pieces, found, empty in zip(texts, pieces, candidates, nothing, strict=True)
        ]
        return results[0] if isinstance(questions, str) and isinstance(passages, str) else results

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Nested = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        y, sample_weight = _inside_rows(y, y_pred, sample_weight)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Nested, y: Nested, y_pred: Nested, sample_weight: Nested = None) -> Config:
        y, sample_weight = _inside_rows(y, y_pred, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def _row_limit(self, tokenizer: Tokenizer, max_length: int | None) -> int:
        limit = rows.row_limit(self.encoder, tokenizer, max_length, segments=2)
        return min(limit, _USUAL_LENGTH) if max_length is None else limit

    def _compile_defaults(self) -> Config:
        return super()._compile_defaults() | {
            "loss": {key: TokenCrossentropy(from_logits=True) for key in _ENDS},
            "loss_weights": dict.fromkeys(_ENDS, 0.5),
            "weighted_metrics": {key: [keras.metrics.SparseCategoricalAccuracy("accuracy")] for key in _ENDS},
        }


def _inside_rows(y: Nested, logits: Nested, sample_weight: Nested) -> tuple[Nested, Nested]:
    """Targets that index the logits, and weights that are 0 for those that lay outside their sequences."""
    if not isinstance(y, Mapping) or set(y) != set(_ENDS):
        received = f"the keys {list(y)}" if isinstance(y, Mapping) else f"a {type(y).__name__}"
        raise ValueError(
            f"The targets must be positions under the keys 'start' and 'end'. Received {received}."
        )
    targets, counted = {}, {}
    for key in _ENDS:
        given = ops.maximum(ops.cast(ops.reshape(y[key], (-1,)), "int32"), 0)
        length = ops.shape(logits[key])[1]
        targets[key] = ops.minimum(given, length - 1)
        at_target = ops.take_along_axis(logits[key], targets[key][:, None], axis=1)[:, 0]
        is_padding = ops.cast(at_target, "float32") < _PADDING_LOGIT / 2
        counted[key] = ops.cast(ops.logical_and(given < length, ops.logical_not(is_padding)), "float32")
        weight = sample_weight.get(key) if isinstance(sample_weight, Mapping) else sample_weight
        if weight is not None:
            counted[key] = counted[key] * ops.cast(ops.reshape(weight, (-1,)), "float32")
    return targets, counted


def _windows(
    questions: rows.Texts,
    passages: rows.Texts,
    tokenizer: Tokenizer,
    limit: int,
    overlap: int | None,
) -> tuple[list[str], list[Pieces], list[rows.Row], list[_Place]]:
    """Each example's passage and its pieces, then every row and its place."""
    asked, texts = as_list("questions", questions), as_list("passages", passages)
    if isinstance(passages, str):
        texts *= len(asked)
    elif isinstance(questions, str):
        asked *= len(texts)
    rows.same_count(questions=asked, passages=texts)
    for index, ids in enumerate(tokenizer._ids(asked, limit)):  # which reads no further than it must
        if len(ids) > limit:
            raise ValueError(
                f"Question {index} is over the limit of {limit} tokens in a window. Shorten it or raise "
                "`max_length`, and pass questions before passages."
            )
    distinct = list(dict.fromkeys(texts))  # many questions share a passage
    pieces_of = dict(zip(distinct, tokenizer.tokenize(distinct), strict=True))
    inputs, places = [], []
    for index, question in enumerate(tokenizer.tokenize(asked)):
        if (room := limit - tokenizer._num_special(2) - len(question)) < 1:
            raise ValueError(
                f"Question {index} takes {len(question)} tokens, leaving the passage no room in a window of "
                f"{limit}. Shorten it or raise `max_length`, and pass questions before passages."
            )
        passage = pieces_of[texts[index]]
        for window in rows.windows(len(passage), room, overlap):
            inputs.append(tokenizer._row(question.token_ids, passage.token_ids[window.start : window.stop]))
            places.append(_Place(index, window, tokenizer._start(question.token_ids)))
    return texts, [pieces_of[text] for text in texts], inputs, places


def _answer_pieces(index: int, answer: Any, passage: str, pieces: Pieces) -> tuple[int, int] | None:
    """The first and the last token that an answer's characters touch."""
    if answer is None:
        return None
    ends = list(answer) if isinstance(answer, Iterable) else []
    if len(ends) == 2 and all(isinstance(end, numbers.Integral) for end in ends):
        starts, stops = pieces.offsets.T
        touched = np.flatnonzero((stops > ends[0]) & (starts < ends[1]) & (starts < stops))
        if touched.size and 0 <= ends[0] < ends[1] <= len(passage):
            return int(touched[0]), int(touched[-1])
    raise ValueError(
        f"`answers[{index}]` must be None, or the `(start, stop)` of some text among the {len(passage)} "
        f"characters of its passage. Received: {brief(answer)}."
    )


def _whole_words(passage: str, pieces: Pieces, probability: float, first: int, last: int) -> Answer:
    # An answer neither starts nor ends with a piece of white space.
    if not (shown := np.flatnonzero(np.diff(pieces.offsets)).tolist()):
        return Answer("", 0, 0, probability)
    first = next((index for index in shown if index >= first), shown[-1])
    last = max(index for index in shown if index <= max(first, last))
    whole = words.in_text(passage, pieces)
    first, last = np.searchsorted(whole.pieces.first_pieces, (first, last), side="right") - 1
    start, stop = whole.spans[first][0], whole.spans[last][1]
    return Answer(passage[start:stop], start, stop, probability)
