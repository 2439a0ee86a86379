"""From a CTC model's frames to text."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_seqlab import _checks, _limits, _probabilities
from keras_seqlab.decoding._ctc.alphabet import Alphabet
from keras_seqlab.decoding._ctc.beam import check_n_best
from keras_seqlab.decoding._ctc.frames import log_probabilities
from keras_seqlab.decoding._ctc.ngrams import NGrams
from keras_seqlab.decoding._ctc.reading import Reading
from keras_seqlab.decoding._ctc.vocabulary import Vocabulary, finite
from keras_seqlab.decoding._ctc.words import WordScores


class CTCDecoder:
    """Turns a CTC model's outputs into text, by a beam search for the text with the highest score:

        ln p(text | frames) + language_model_weight · ln p(text) + word_bonus · words + the hotwords' bonuses

    `p(text | frames)` is summed over all alignments, including those with doubled separators or with
    separators at the ends. `p(text)` is the language model's probability of the text as one sentence. Time
    and memory are linear in the number of frames.

    **Unknown words.** Without a lexicon, a word that the language model lacks can still be written. It gets
    the probability of `<unk>`, or 1e-10 if that is more, times the probability of choosing its letters at
    random. That last factor is left out for a word that is in the lexicon or the hotwords.

    **Letter case.** The lexicon, the hotwords and the language model may each use another case than the
    labels. The text has the lexicon's spelling, or that of the labels if there is no lexicon. If the labels
    have both cases, a word may also be written with a capital or in capitals.

    Args:
        labels: The name of each class in order of id, including the blank, or a dictionary of names and ids,
            such as wav2vec2's `tokenizer.get_vocab()`. They may be characters, subword tokens with a space or
            "▁" in front of a word, WordPiece tokens, or whole words. Special tokens such as `<s>`, `</s>`,
            `<unk>` and `[PAD]` count as blanks.
        lexicon: The only words that may be written, as a list or a UTF-8 file with a word on each line. A
            warning names any words that the labels cannot spell.
        language_model: The path of an n-gram model of words in the ARPA format, which may be gzipped. With a
            `lexicon`, KenLM's binary format works too. It needs the extra `ngrams`.
        language_model_weight: Multiplies the language model's log-probabilities, after the file's logarithms
            to base 10 are converted to natural ones.
        word_bonus: Added to the score for each word. Raise it if words go missing, which happens where
            silence fits the frames better than any word of the lexicon. Lower it if words are split. By
            default it is 0, and the decoder warns when words go missing.
        hotwords: Words or phrases to favour, as a list or a dictionary with a bonus for each. They are added
            to the lexicon. One that the labels cannot spell raises an error.
        hotword_bonus: Added to the score each time that an entry of a list of `hotwords` is written.
        separator: The label between words. By default it is " ", or else "|". With "", each label is a word.
        num_beams: How many prefixes are kept after each frame.
        from_logits, blank_index: As for `ksl.losses.CTC`.

    Example:
        >>> labels = ["<blank>", " ", "a", "c", "t", "u"]
        >>> logits = 9 * np.eye(6)[[[3, 5, 4, 1, 0, 2, 4]]]
        >>> logits[0, 1, 2] = 8  # "a" is nearly as likely as "u"
        >>> ksl.decoding.CTCDecoder(labels)(logits)
        ['cut at']
        >>> (result,) = ksl.decoding.CTCDecoder(labels, lexicon=["Cat", "at"])(logits, return_details=True)
        >>> [(word.text, word.start, word.stop, round(word.confidence, 2)) for word in result.words]
        [('Cat', 0, 3, 0.27), ('at', 5, 7, 1.0)]
    """

    def __init__(
        self,
        labels: Sequence[str] | Mapping[str, int],
        *,
        lexicon: Iterable[str] | str | os.PathLike[str] | None = None,
        language_model: str | os.PathLike[str] | None = None,
        language_model_weight: float = 0.5,
        word_bonus: float | None = None,
        hotwords: Iterable[str] | Mapping[str, float] | None = None,
        hotword_bonus: float = 5.0,
        separator: str | None = None,
        num_beams: int = 32,
        from_logits: bool | None = None,
        blank_index: int = 0,
    ) -> None:
        self._alphabet = Alphabet(labels, blank_index, separator)
        self._from_logits, self._blank_index = _probabilities.option(from_logits), blank_index
        self._num_beams = _checks.count("num_beams", num_beams)
        _limits.check_batch(num_beams=num_beams, labels=len(self._alphabet.labels))
        if (weight := finite("language_model_weight", language_model_weight)) < 0:
            raise ValueError(f"`language_model_weight` cannot be negative. Received: {weight!r}.")
        # No bonus suits every model: one that restores an overconfident model's words invents another's.
        self._warns = word_bonus is None and not (lexicon is None and language_model is None)
        word_bonus = finite("word_bonus", 0 if word_bonus is None else word_bonus)
        hotword_bonus = finite("hotword_bonus", hotword_bonus)
        ngrams = None if language_model is None else NGrams(language_model)
        self._vocabulary = Vocabulary(self._alphabet, lexicon, ngrams, hotwords, hotword_bonus)
        self._scores = WordScores(self._alphabet, self._vocabulary, ngrams, weight, word_bonus)

    def __call__(
        self, logits: Any, mask: Any = None, *, n_best: int | None = None, return_details: bool = False
    ) -> list:
        """Returns the text of each sequence.

        Args:
            logits: (batch, frames, classes), or a list of unpadded sequences.
            mask: (batch, frames), false at padding. By default, the mask that comes with a tensor.
            n_best: If given, each sequence gets a list of up to this many results, with the best first.
            return_details: Whether to return a `Transcript`, with the words' times and confidences, instead
                of a string.
        """
        start, results = self._starter(n_best, return_details), []
        for frames in self._frames(logits, mask):
            reading = start()
            reading.advance(frames)
            results.append(reading.finish())
        return results

    def stream(self, *, n_best: int | None = None, return_details: bool = False) -> "CTCStream":
        """Makes a new, independent `CTCStream`. The arguments apply to the results of its `finish`."""
        return CTCStream(self._frames, self._starter(n_best, return_details))

    def _starter(self, n_best: int | None, return_details: bool) -> Callable[[], Reading]:
        check_n_best(n_best, self._num_beams)
        parts = self._alphabet, self._vocabulary, self._scores
        return functools.partial(Reading, *parts, self._num_beams, self._warns, n_best, return_details)

    def _frames(self, logits: Any, mask: Any) -> Iterable[np.ndarray]:
        rows = log_probabilities(logits, mask, self._from_logits, self._blank_index)
        return (self._alphabet.merge(frames) for frames, _ in rows)


class CTCStream:
    """Decodes a batch of sequences as their frames arrive. `CTCDecoder.stream` makes one.

    `finish` gives exactly what the decoder gives for the whole sequences, however they were cut into chunks.
    The streams of one decoder are independent but share its language model, so a server can make one for
    each client.

    Example:
        >>> stream = ksl.decoding.CTCDecoder(["<blank>", " ", "a", "b"]).stream()
        >>> [stream(9 * np.eye(4)[[chunk]]) for chunk in ([2, 3], [3, 1, 2])]
        [['ab'], ['ab a']]
        >>> stream.finish()
        ['ab a']
    """

    def __init__(
        self, frames: Callable[[Any, Any], Iterable[np.ndarray]], start: Callable[[], Reading]
    ) -> None:
        self._frames, self._start = frames, start
        self._readings: list[Reading] = []

    def __call__(self, logits: Any, mask: Any = None) -> list[str]:
        """Takes the next frames, and returns each sequence's whole text so far. Later frames may revise it.

        Args:
            logits: (batch, frames, classes), or a list of unpadded chunks. A chunk may have no frames.
            mask: (batch, frames), false at padding. By default, the mask that comes with a tensor.
        """
        chunks = list(self._frames(logits, mask))  # so that a bad chunk changes nothing
        self._readings = self._readings or [self._start() for _ in chunks]
        if len(chunks) != len(self._readings):
            raise ValueError(
                f"This stream holds {len(self._readings)} sequences, but the chunk has {len(chunks)}. Mask "
                "the frames of a sequence that has none, or call `finish()` before another batch."
            )
        for reading, frames in zip(self._readings, chunks, strict=True):
            reading.advance(frames)
        return [reading.so_far() for reading in self._readings]

    def finish(self, rows: int | Iterable[int] | None = None) -> list:
        """Ends the sequences and returns their results. The next frames then start new sequences.

        Args:
            rows: Which sequences of the batch to end, as indices or as a boolean for each. By default, all.
        """
        indices = self._indices(rows)
        results = [self._readings[index].finish() for index in indices]
        self.reset(None if rows is None else indices)
        return results

    def reset(self, rows: int | Iterable[int] | None = None) -> None:
        """Discards the sequences that `rows` selects, as in `finish`.

        After a reset without `rows`, the next chunk may have another batch size.
        """
        if rows is None:
            self._readings = []
        for index in self._indices(rows):
            self._readings[index] = self._start()

    def _indices(self, rows: int | Iterable[int] | None) -> list[int]:
        indices = np.arange(len(self._readings))
        if rows is None:
            return indices.tolist()
        chosen = np.ravel(list(rows) if isinstance(rows, Iterable) else rows)
        try:
            return indices[chosen].tolist() if len(chosen) and len(indices) else []
        except IndexError:
            raise ValueError(
                f"`rows` must be indices among this stream's {len(indices)} sequences. Received: {rows!r}."
            ) from None
