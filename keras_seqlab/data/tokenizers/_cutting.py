"""Cutting plain text into tokens that know their characters and their words. A typed `[MASK]` stays text."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from keras_seqlab.data.tokenizers import _families, _scripts, _words
from keras_seqlab.data.tokenizers._words import Flat, flatten


@contextlib.contextmanager
def naming_unknowns() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `tokenizers` raises nothing narrower
        if type(error) is not Exception or "unk" not in str(error).lower():
            raise
        raise ValueError(
            "A text has a character or a word that is not in the vocabulary, and this tokenizer has no "
            f"unknown token to stand for it ({error}). Remove it, or add it with `add_tokens`."
        ) from None


class Cutter:
    """Works on copies of a pipeline, since toggling the one would race between threads."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._source = pipeline
        self._pipeline = _literal_copy(pipeline)
        added = pipeline.get_added_tokens_decoder()
        self._added_ids = [index for index, token in added.items() if not token.special]
        self._is_wordpiece = isinstance(pipeline.model, models.WordPiece)
        markers = [
            "Ġ" if step["type"] == "ByteLevel" else step["replacement"]
            for step in _families.settings(pipeline.pre_tokenizer)
            if step["type"] in ("ByteLevel", "Metaspace")
        ]
        self.marker_id: int | None = pipeline.token_to_id([*markers, "▁"][0])

    @property
    def ids_show_words(self) -> bool:
        """Whether a token is the same wherever its word stands, and says if it starts that word."""
        return self._is_wordpiece and not self._added_ids

    @functools.cached_property
    def reads_spaces(self) -> bool:
        """Whether a word at the start of a text gets other tokens than after a space, as in RoBERTa."""
        if self._is_wordpiece:
            return False
        tokens = map(self._source.model.id_to_token, range(self._source.get_vocab_size(False)))
        word = next((token for token in tokens if token and token.isalnum()), "")
        alone, both = self.ids([word, f"{word} {word}"])
        return both != alone * 2

    @naming_unknowns()
    def ids(self, texts: list[str]) -> list[list[int]]:
        """The ids that `texts` gives, sooner, since no offsets are tracked."""
        return [text.ids for text in self._pipeline.encode_batch_fast(texts)]

    def word_starts(self, texts: list[str]) -> Flat:
        """Like `texts`, but the offsets may be missing."""
        if not self.ids_show_words:
            return self.texts(texts)
        rows = self.ids(texts)
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return Flat(ids, np.zeros((0, 2), np.int32), self._opens[ids], np.cumsum([0, *map(len, rows)]))

    @naming_unknowns()
    def texts(self, texts: list[str]) -> Flat:
        encodings = self._pipeline.encode_batch(texts)
        edges = np.cumsum([0, *map(len, encodings)])
        owners = np.arange(len(texts)).repeat(np.diff(edges))
        ids, offsets = flatten(encodings, "ids"), flatten(encodings, "offsets")
        if not self._is_wordpiece:
            return Flat(ids, *_words.locate(texts, ids, offsets, owners, self.marker_id), edges)
        starts_word = (np.diff(flatten(encodings, "word_ids"), prepend=-1) | np.diff(owners, prepend=-1)) != 0
        if (is_added := np.isin(ids, self._added_ids)).any():  # such a token may be a part of a longer word
            _, in_text = _words.locate(texts, ids, offsets, owners, None)
            starts_word &= in_text | ~(is_added | np.roll(is_added, 1))
        return Flat(ids, self._with_marks(texts, offsets, owners), starts_word, edges)

    @naming_unknowns()
    def words(self, sentences: list[list[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each token's id, its offsets in its word, and the index of that word among all the sentences'."""
        encodings = self._word_pipeline.encode_batch(sentences, is_pretokenized=True)
        sizes = np.array([len(found) for found in encodings], int)
        earlier = np.cumsum([0, *map(len, sentences)])[:-1].repeat(sizes)
        ids, offsets = flatten(encodings, "ids"), flatten(encodings, "offsets")
        words, owners = list(itertools.chain(*sentences)), flatten(encodings, "word_ids") + earlier
        if self._is_wordpiece:
            return ids, self._with_marks(words, offsets, owners), owners
        return ids, _words.locate(words, ids, offsets, owners, self.marker_id)[0], owners

    @functools.cached_property
    def _opens(self) -> np.ndarray:
        """For each id, whether it starts a word."""
        vocabulary = self._pipeline.get_vocab()
        prefix = self._pipeline.model.continuing_subword_prefix
        opens = np.ones(max(vocabulary.values()) + 1, bool)
        opens[[index for token, index in vocabulary.items() if token.startswith(prefix)]] = False
        return opens

    @functools.cached_property
    def _word_pipeline(self) -> tokenizers.Tokenizer:
        """Reads each word as if a space came before it, as `add_prefix_space=True` does in `transformers`."""
        if not self.reads_spaces:
            return self._pipeline
        pipeline = _literal_copy(self._source)
        if isinstance(step := pipeline.pre_tokenizer, pre_tokenizers.ByteLevel):
            pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=step.use_regex)
        else:
            earlier = [] if pipeline.normalizer is None else [pipeline.normalizer]
            pipeline.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])
        return pipeline

    def _with_marks(self, texts: list[str], offsets: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """`tokenizers` leaves out the marks that it composes with a letter."""
        if isinstance(self._pipeline.normalizer, normalizers.BertNormalizer):
            return offsets
        places, numbers = offsets.tolist(), owners.tolist()
        for index, owner in enumerate(numbers):
            text, is_last = texts[owner], numbers[index + 1 : index + 2] != [owner]
            limit = len(text) if is_last else places[index + 1][0]
            offsets[index, 1] = _scripts.past_marks(text, places[index][1], limit)
        return offsets


def _literal_copy(source: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """It shares the vocabulary, which may be large, and adds no special tokens."""
    pipeline = tokenizers.Tokenizer(source.model)
    pipeline.normalizer, pipeline.pre_tokenizer = source.normalizer, source.pre_tokenizer
    added = [token for _, token in sorted(source.get_added_tokens_decoder().items())]
    pipeline.add_tokens(added)
    pipeline.encode_special_tokens = True
    special = [token.content for token in added if token.special and len(token.content) > 1]
    if special and isinstance(source.model, models.Unigram):
        # Its vocabulary holds the special tokens as ordinary tokens, so each is broken after one character.
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special)
        breaker = pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
        earlier = [] if source.pre_tokenizer is None else [source.pre_tokenizer]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*earlier, breaker])
    return pipeline
