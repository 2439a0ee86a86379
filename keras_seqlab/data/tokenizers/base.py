"""Any tokenizer: encoding text, and arranging its tokens as a model's input sequences."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from keras_seqlab import _limits
from keras_seqlab._files import PathLike
from keras_seqlab._hub import Source
from keras_seqlab.data import _checks
from keras_seqlab.data.text.corpus import CorpusLike, as_corpus
from keras_seqlab.data.tokenizers import _byte_level, _template, _tokenizer_files, _wordpiece
from keras_seqlab.data.tokenizers._cutting import Cutter, naming_unknowns
from keras_seqlab.data.tokenizers._template import Batch, Segment

_TEXTS_AT_ONCE = 4096  # an encoding with offsets takes far more room than its `Pieces`


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """The subword tokens ("pieces") of one text, without `[CLS]` or `[SEP]`. All arrays are int32.

    Attributes:
        token_ids: `(tokens,)`, the id of each token.
        offsets: `(tokens, 2)`, where each token starts and stops, in characters of the text as it was given.
            Offsets leave out white space, so a token that is only white space has an empty span. Tokens that
            each hold some bytes of one character all have the offsets of that character.
        word_ids: `(tokens,)`, the word that each token belongs to, counted from 0. A lone `Ġ` or `▁` belongs
            to the word after it, and other white space to the word before it.

    Example:
        >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] cat ##s nap".split())
        >>> (pieces,) = tokenizer.tokenize(["Cats nap"])
        >>> pieces.offsets.tolist(), pieces.word_ids.tolist(), pieces.first_pieces.tolist()
        ([[0, 3], [3, 4], [5, 8]], [0, 0, 1], [0, 2])
    """

    token_ids: np.ndarray
    offsets: np.ndarray
    word_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def first_pieces(self) -> np.ndarray:
        """`(words,)`, the index of each word's first token, which carries the word's label in tagging."""
        return np.flatnonzero(np.diff(self.word_ids, prepend=-1))


class Tokenizer:
    """Turns text into a model's inputs, with WordPiece, byte-level BPE, Unigram or any `tokenizer.json`.

    Create one with `from_pretrained` or `train`. The special tokens depend on the model. This reference
    calls them `[CLS]`, `[SEP]`, `[MASK]` and `[UNK]`, however a model spells them.

    | Model | Subword tokens | A pair of texts |
    |---|---|---|
    | BERT, ELECTRA, DistilBERT | WordPiece: `cat`, `##s` | `[CLS] A [SEP] B [SEP]` |
    | MPNet | WordPiece | `<s> A </s></s> B </s>` |
    | RoBERTa | byte-level BPE: `Ġcat`, `s` | `<s> A </s></s> B </s>` |
    | ModernBERT | byte-level BPE | `[CLS] A [SEP] B [SEP]` |
    | XLM-RoBERTa | Unigram: `▁cat`, `s` | `<s> A </s></s> B </s>` |

    Attributes:
        vocabulary_size: The number of ids, including added tokens. Size the model's embedding with it.
        pad_token_id, unk_token_id, cls_token_id, sep_token_id, mask_token_id: The ids of the special tokens.
            An id is None if the tokenizer has no such token, as GPT-2's has none for padding, and whatever
            needs that token then raises an error. To supply one, set its key, such as `pad_token`, in the
            folder's `tokenizer_config.json`.
        special_token_ids: Those ids and any other special ones, in ascending order.

    Example:
        ```python
        tokenizer = ksl.data.Tokenizer.from_pretrained("FacebookAI/roberta-base")
        model.predict(tokenizer(["Cats purr.", "Dogs <mask>."]))
        ```
    """

    # Which of two truncated texts keeps the extra token of an odd length. In `transformers`, the longer does.
    _favours_first = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "Load a tokenizer with `Tokenizer.from_pretrained(name_or_folder)`, or create one with "
            "`Tokenizer.train(corpus)`, `WordPieceTokenizer.train(corpus)` or "
            "`WordPieceTokenizer(vocabulary)`."
        )

    @classmethod
    def train(
        cls,
        corpus: CorpusLike,
        *,
        vocabulary_size: int,
        lowercase: bool = False,
        cache: PathLike | None = None,
        verbose: bool = True,
    ) -> Self:
        """Trains a byte-level BPE tokenizer. The same corpus always gives the same vocabulary.

        The vocabulary starts from the 256 bytes, so it needs no `[UNK]`, and `decode` gives back exactly the
        text that `tokenize` was given, with its case, accents and white space. A token never joins letters
        with digits or punctuation, and the marks of Hindi or Thai stay with their letters.

        Ids 0 to 3 are `[PAD]`, `[CLS]`, `[SEP]` and `[MASK]`, so the tokenizer suits BERT as well as the
        sequence-to-sequence models, whose outputs start with `[CLS]` and end with `[SEP]`.

        Training reads the corpus once, and holds only its distinct words in memory.

        Args:
            corpus: A file, a folder, a list of files, or a `Corpus`. For a list of sentences, pass
                `Corpus.from_texts(sentences)`.
            vocabulary_size: The number of tokens, including the 4 special ones and the 256 bytes. A small
                corpus may yield fewer, so size the model by `tokenizer.vocabulary_size`.
            lowercase: Whether to lowercase text, which then decodes in lower case.
            cache: A folder that keeps the vocabulary for later runs, as for `PretrainingDataset`.
            verbose: Whether to show progress.

        Example:
            >>> corpus = ksl.data.Corpus.from_texts(["A dog runs.", "Ein Hund läuft."])
            >>> tokenizer = ksl.data.Tokenizer.train(corpus, vocabulary_size=300, verbose=False)
            >>> (pieces,) = tokenizer.tokenize(["Ein  Hund 🐕 [SEP]"])
            >>> tokenizer.decode(pieces.token_ids)
            'Ein  Hund 🐕 [SEP]'
        """
        size = _checks.count("vocabulary_size", vocabulary_size, minimum=_byte_level.SMALLEST)
        tokenizer = cls.__new__(cls)
        pipeline = _byte_level.train(as_corpus(corpus), size, bool(lowercase), cache, verbose)
        tokenizer._adopt(pipeline, _byte_level.SPECIAL_TOKENS)
        return tokenizer

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: PathLike,
        *,
        revision: str | None = None,
        lowercase: bool | None = None,
        strip_accents: bool | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Loads a model's tokenizer from a folder or from the Hugging Face Hub, as `transformers` would.

        It reads `tokenizer.json`, or else `vocab.txt`, or else `vocab.json` with `merges.txt`, together with
        the settings and added tokens that are saved beside it. Saved settings for truncation and padding are
        ignored. Downloads use the usual Hugging Face cache, and obey `HF_HUB_OFFLINE`.

        The tokenizer classes of `transformers` override some settings of `tokenizer.json`. For the models
        listed under `Tokenizer`, this method does the same. If the files name another class, or do not fit
        the class that they name, it follows `tokenizer.json` and warns that the ids may differ.

        Args:
            name_or_folder: A folder, or a name such as "FacebookAI/roberta-base".
            revision: A branch, tag or commit on the Hub.
            lowercase, strip_accents: For WordPiece, these override the saved settings. A `vocab.txt` without
                settings is treated as uncased, as in `transformers`, so pass `lowercase=False` if it is not.
            subfolder: Where the files are within the folder or the model's repository.
            token, cache_dir, local_files_only: As in `huggingface_hub.hf_hub_download`.
        """
        source = Source(name_or_folder, revision, subfolder, token, cache_dir, local_files_only)
        tokenizer = cls.__new__(cls)
        tokenizer._adopt(*_tokenizer_files.load(source, lowercase, strip_accents, as_bert=False))
        return tokenizer

    def save_pretrained(self, folder: PathLike) -> None:
        """Saves the tokenizer and its added tokens for `from_pretrained` or `transformers.AutoTokenizer`."""
        _tokenizer_files.save(self._pipeline, self._special_tokens, folder)

    def add_tokens(self, tokens: str | Iterable[str]) -> int:
        """Adds tokens at the end of the vocabulary, in place, and returns how many ids are new.

        As in `transformers`, an added token matches wherever its characters occur, even inside a longer word.
        Such a word is still one word for tagging and whole-word masking. An uncased tokenizer matches the
        token in any letter case. Byte-level BPE uses a separate token for the space before it.

        The model then needs an embedding for each new id, which its `with_vocabulary` method adds.

        Example:
            >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] a".split())
            >>> tokenizer.add_tokens(["kinase"])
            1
            >>> tokenizer("A Kinase")["token_ids"].tolist()
            [[2, 5, 6, 3]]
        """
        listed, normalizer = as_list("tokens", tokens), self._pipeline.normalizer
        if isinstance(tokens, set | frozenset):  # whose order, and so the ids, would differ between runs
            listed.sort()
        for token in listed:
            if not (normalizer.normalize_str(token) if normalizer else token):
                raise ValueError(f"`tokens` has {token!r}, which this tokenizer reads as nothing. Remove it.")
        added = {token.content for token in self._pipeline.get_added_tokens_decoder().values()}
        wanted = [token for token in dict.fromkeys(listed) if token not in added]
        if known := [token for token in wanted if self._pipeline.token_to_id(token) is not None]:
            warnings.warn(
                f"The vocabulary already has {_checks.brief(known)}. They keep their ids, but now also match "
                "inside longer words, as in `transformers`. Add only tokens that are not in `vocabulary`.",
                stacklevel=2,
            )
        size = self.vocabulary_size
        self._pipeline.add_tokens(wanted)
        self._adopt(self._pipeline, self._special_tokens)
        return self.vocabulary_size - size

    def __call__(
        self,
        texts: str | Iterable[str],
        pairs: str | Iterable[str] | None = None,
        *,
        sequence_length: int | None = None,
        truncate: bool = False,
    ) -> dict[str, np.ndarray]:
        """Turns texts into a padded batch for a model.

        A special token that is written in a text, such as `[MASK]`, is read as that token. Only this call
        does so. In `tokenize`, in `tokenize_words`, in a corpus and in translation, it stays ordinary text.

        Args:
            texts: The texts. A single string makes a batch of one.
            pairs: A second text for each, which gives `[CLS] text [SEP] pair [SEP]` or its equivalent.
            sequence_length: The length to pad to, on the right. By default, that of the longest sequence.
            truncate: Whether a sequence longer than `sequence_length` loses its end. A pair loses the end of
                its longer text. With False, such a sequence raises an error.

        Returns:
            A dictionary of `token_ids` (int32), `segment_ids` (int32) and `padding_mask` (bool, False at
                padding), each `(texts, length)`. The segment ids are the `token_type_ids` of `transformers`,
                and are 0 where it gives none.
        """
        if sequence_length is not None:
            shortest = self._num_special(1 if pairs is None else 2)
            _checks.count("sequence_length", sequence_length, minimum=shortest)
        first, second = as_list("texts", texts), None if pairs is None else as_list("pairs", pairs)
        _check_pairs(first, second)
        rows = self._encode(first, second, sequence_length)
        return self._assemble(rows, 1 if second is None else 2, sequence_length, truncate)

    def tokenize(self, texts: Iterable[str]) -> list[Pieces]:
        """Splits each text into subword tokens, and returns a `Pieces` with their ids, offsets and words.

        A word ends at white space, and each punctuation mark and Chinese character is a word of its own. With
        BPE and Unigram, so is each token of a script without spaces, but a word never ends inside a token
        such as `).`. A `[MASK]` written in a text stays ordinary text.
        """
        checked = _checks.strings("texts", texts)
        self._warn_of(checked)
        results = []
        for start in range(0, len(checked), _TEXTS_AT_ONCE):
            ids, offsets, starts_word, edges = self._cutter.texts(checked[start : start + _TEXTS_AT_ONCE])
            results += [
                _pieces(ids[a:b], offsets[a:b], starts_word[a:b].cumsum() - 1)
                for a, b in itertools.pairwise(edges.tolist())
            ]
        return results

    def tokenize_words(self, sentences: Iterable[Iterable[str]]) -> list[Pieces]:
        """Like `tokenize`, for texts that are lists of words. Offsets count from the start of each word.

        Each word is read as if a space came before it, as with `add_prefix_space=True` in `transformers`.
        Every word gets at least one token, so `first_pieces` has one entry per word. An empty or invisible
        word becomes `[UNK]`, or the token for a space if the tokenizer has no `[UNK]`.
        """
        checked = [_checks.strings(f"sentences[{index}]", words) for index, words in enumerate(sentences)]
        sizes = np.array([len(word) for words in checked for word in words], int)
        ids, offsets, owners = self._cutter.words(checked)
        if (lost := np.setdiff1d(np.arange(len(sizes)), owners)).size:
            stand_in = self._cutter.marker_id if self.unk_token_id is None else self.unk_token_id
            stand_in = self._required("unk_token", "An empty word") if stand_in is None else stand_in
            at = owners.searchsorted(lost)
            ids, owners = np.insert(ids, at, stand_in), np.insert(owners, at, lost)
            offsets = np.insert(offsets, at, np.c_[0 * lost, sizes[lost]], axis=0)
        firsts = np.cumsum([0, *map(len, checked)])
        edges = itertools.pairwise(owners.searchsorted(firsts).tolist())
        return [
            _pieces(ids[a:b], offsets[a:b], owners[a:b] - first)
            for (a, b), first in zip(edges, firsts, strict=False)
        ]

    def assemble(
        self,
        token_ids: Iterable[Segment],
        pairs: Iterable[Segment] | None = None,
        *,
        sequence_length: int | None = None,
        truncate: bool = False,
    ) -> dict[str, np.ndarray]:
        """Adds special tokens and padding to token ids, such as windows of `Pieces.token_ids`.

        The other arguments and the result are those of calling the tokenizer. With BERT's special tokens,
        token `i` of a first text is at position `1 + i`, and of a second text at `2 + len(first) + i`.
        """
        first = [self._check_ids(row) for row in token_ids]
        second = None if pairs is None else [self._check_ids(row) for row in pairs]
        _check_pairs(first, second)
        sides = [first] if second is None else [first, second]
        return self._assemble(list(zip(*sides, strict=True)), len(sides), sequence_length, truncate)

    def decode(self, token_ids: Any, *, skip_special_tokens: bool = False) -> str:
        """Turns one sequence of ids, `(length,)`, into text. Padding is always left out."""
        kept = [index for index in self._check_ids(token_ids).tolist() if index != self.pad_token_id]
        if not isinstance(decoder := self._pipeline.decoder, decoders.ByteLevel):
            return self._pipeline.decode(kept, skip_special_tokens=skip_special_tokens)
        # `tokenizers` would take the letters of an added token, such as "é", for bytes.
        added, spell = self._added, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokens = [
            spell.pre_tokenize_str(added[index])[0][0] if index in added else self.vocabulary[index]
            for index in kept
            if not (skip_special_tokens and index in self.special_token_ids)
        ]
        return decoder.decode(tokens)

    def token_to_id(self, token: str) -> int:
        """Returns the id of a token spelled as in `vocabulary`, or raises a `KeyError`."""
        index = self._pipeline.token_to_id(token)
        if index is None:
            raise KeyError(f"{token!r} is not a token of this vocabulary. Use `tokenize` to split it.")
        return index

    def id_to_token(self, index: int) -> str:
        """Returns the token with this id."""
        return self.vocabulary[self._check_ids([index])[0]]

    @functools.cached_property
    def vocabulary(self) -> tuple[str, ...]:
        """The tokens in order of id."""
        spell = self._pipeline.model.id_to_token
        return tuple(self._added.get(index) or spell(index) or "" for index in range(self.vocabulary_size))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.vocabulary_size} tokens>"

    def __getstate__(self) -> tuple[str, dict[str, str]]:
        return self._pipeline.to_str(), self._special_tokens

    def __setstate__(self, state: tuple[str, dict[str, str]]) -> None:
        self._adopt(tokenizers.Tokenizer.from_str(state[0]), state[1])

    def _adopt(self, pipeline: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        """Takes a pipeline, whose post-processor adds the special tokens, and the spelling of each."""
        ids = {role: pipeline.token_to_id(token) for role, token in special_tokens.items()}
        self.pad_token_id: int | None = ids.get("pad_token")
        self.unk_token_id: int | None = ids.get("unk_token")
        self.cls_token_id: int | None = ids.get("cls_token")
        self.sep_token_id: int | None = ids.get("sep_token")
        self.mask_token_id: int | None = ids.get("mask_token")

        # Some published files ask for truncation, which would cut text without a warning.
        pipeline.no_truncation()
        pipeline.no_padding()
        declared = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
        pipeline.add_special_tokens([token for token in special_tokens.values() if token not in declared])
        added = pipeline.get_added_tokens_decoder()
        self._template = _template.read(pipeline)
        special_ids = {index for index, token in added.items() if token.special} | self._template.token_ids
        self.special_token_ids = tuple(sorted(special_ids))
        self.vocabulary_size: int = max(pipeline.get_vocab().values(), default=-1) + 1
        self._pipeline, self._is_wordpiece = pipeline, isinstance(pipeline.model, models.WordPiece)
        self._special_tokens, self._special_ids = dict(special_tokens), ids
        self._added = {index: token.content for index, token in added.items()}
        for cached in "vocabulary", "_cutter":
            self.__dict__.pop(cached, None)

    @functools.cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self._pipeline)

    def _required(self, role: str, job: str) -> int:
        """The id of a special token, such as "mask_token", that a job cannot do without."""
        if role not in self._special_ids:
            raise ValueError(
                f"{job} needs a `{role}`, and this tokenizer has none. Set `{role}` to one of its tokens in "
                "its tokenizer_config.json, or use another tokenizer."
            )
        return self._special_ids[role]

    def _encode(
        self, texts: list[str], pairs: list[str] | None, limit: int | None
    ) -> list[Sequence[Segment]]:
        """The tokens for each sequence, read far enough to be cut to `limit`."""
        if pairs is None:
            return [(ids,) for ids in self._ids(texts, limit)]
        rows: list[Sequence[Segment]] = list(
            zip(self._ids(texts, limit), self._ids(pairs, limit), strict=True)
        )
        if limit is not None and (limit - self._num_special(2)) % 2 and not self._favours_first:
            for index, row in enumerate(rows):
                if min(map(len, row)) == self._enough(limit):  # only their ends tell which is the longer
                    rows[index] = self._ids([texts[index], pairs[index]], None)
        return rows

    def _ids(self, texts: list[str], limit: int | None) -> list[list[int]]:
        """Each text's ids. A text with far more than `limit` tokens is not read to its end."""

        def encode(parts: list[str]) -> list[list[int]]:
            self._warn_of(parts)
            with naming_unknowns():
                encodings = self._pipeline.encode_batch_fast(parts, add_special_tokens=False)
            return [text.ids for text in encodings]

        def start_of(text: str, size: int) -> str:
            # In Unigram and BPE, the end of a word may change its first tokens, however long it is.
            stop = size if self._is_wordpiece else text.find(" ", size)
            return text if stop < 0 else text[:stop]

        if limit is None:
            return encode(texts)
        enough = self._enough(limit)
        size = 8 * enough
        found = encode([start_of(text, size) for text in texts])
        while short := [i for i, text in enumerate(texts) if len(text) > size and len(found[i]) < enough]:
            size *= 4
            for index, ids in zip(short, encode([start_of(texts[i], size) for i in short]), strict=True):
                found[index] = ids
        return [ids[:enough] for ids in found]

    def _enough(self, limit: int) -> int:
        """So many tokens that the first `limit` do not depend on a word or token that a cut has split."""
        return limit + 2 * getattr(self._pipeline.model, "max_input_chars_per_word", _wordpiece.LONGEST_WORD)

    def _count(self, row: Sequence[Segment], limit: int) -> str:
        """The length of a sequence that came from `_ids`, for a message."""
        is_cut = any(len(segment) == self._enough(limit) for segment in row)
        return f"{'at least ' * is_cut}{self._length(row)} tokens"

    def _warn_of(self, texts: list[str]) -> None:
        if self._is_wordpiece:
            _wordpiece.warn_of_long_runs(self._pipeline, texts)

    def _identity(self) -> dict[str, Any]:
        """Everything that a text's sequences and words depend on, for the key of a cache."""
        if not self._is_wordpiece:
            return {"pipeline": self._pipeline.to_str()}
        # The keys of BERT's existing caches have neither of these entries.
        identity = _wordpiece.identity(self._pipeline)
        if (self._num_special(1), self._num_special(2)) != (2, 3):
            identity["template"] = self._template
        if not self._cutter.ids_show_words:
            identity["words"] = "from the text"
        return identity

    def _num_special(self, segments: int) -> int:
        """The special tokens in a sequence of one text, or of two."""
        return len(self._template.slots(segments)) - segments

    def _num_segments(self, segments: int) -> int:
        """The segment embeddings that a sequence of one text, or of two, needs."""
        return max(slot.segment_id for slot in self._template.slots(segments)) + 1

    def _length(self, row: Sequence[Segment]) -> int:
        return self._num_special(len(row)) + sum(map(len, row))

    def _start(self, *earlier: Segment) -> int:
        """The position of a text's first token: in a sequence by itself, or after an `earlier` text."""
        slots = self._template.slots(len(earlier) + 1)
        last = max(place for place, slot in enumerate(slots) if slot.token_id is None)
        return last + sum(len(text) - 1 for text in earlier)

    def _cls_position(self) -> int:
        """The position of the token that stands for the whole sequence."""
        if self._start() == 0:
            raise ValueError(
                "This task needs sequences that start with a token such as [CLS] or <s>, and this tokenizer "
                "adds none. Use the tokenizer of an encoder."
            )
        return 0

    def _shorten(self, row: Sequence[Segment], length: int) -> list[Segment]:
        """Drops tokens from the end of the longer text, until the sequence fits `length`."""
        room = length - self._num_special(len(row))
        if len(row) == 1:
            return [row[0][:room]]
        first, second = row
        half = (room + (self._favours_first or len(first) > len(second))) // 2
        first = first[: max(room - len(second), half)]
        return [first, second[: room - len(first)]]

    def _lay_out(self, rows: Sequence[Sequence[Segment]], length: int, fill: int | None = None) -> Batch:
        """Arrays of shape `(rows, length)`. A `fill` stands in for every special token, and for padding."""
        padding = (self.pad_token_id or 0) if fill is None else fill
        batch = _template.lay_out(self._template, rows, length, padding, fill)
        if self.pad_token_id is None and not batch["padding_mask"].all():
            self._required("pad_token", "Padding sequences to one length")
        return batch

    def _row(self, *segments: Segment) -> Batch:
        """The arrays of one sequence, without padding."""
        return {key: rows[0] for key, rows in self._lay_out([segments], self._length(segments)).items()}

    def _assemble(
        self, rows: list[Sequence[Segment]], segments: int, length: int | None, truncate: bool
    ) -> Batch:
        shortest = self._num_special(segments)
        if length is None:
            if truncate:
                raise ValueError("`truncate=True` needs a `sequence_length` to truncate to. Pass one.")
            length = max(map(self._length, rows), default=shortest)
        else:
            length = _checks.count("sequence_length", length, minimum=shortest)
        if length > 10_000:  # at a model's lengths, a whole corpus may be one call
            _limits.check_batch(texts=len(rows), length=length)
        for index, row in enumerate(rows):
            if self._length(row) > length:
                if not truncate:
                    raise ValueError(
                        f"Text {index} takes {self._count(row, length)}, but `sequence_length` is "
                        f"{length}. Increase it, or pass `truncate=True` to drop the end of long texts."
                    )
                rows[index] = self._shorten(row, length)
        return self._lay_out(rows, length)

    def _check_ids(self, ids: Any) -> np.ndarray:
        array = keras.ops.convert_to_numpy(ids) if keras.ops.is_tensor(ids) else np.asarray(ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(
                f"Expected one sequence of integer ids. Received shape {array.shape} and dtype {array.dtype}."
            )
        outside = array[(array < 0) | (array >= self.vocabulary_size)]
        if outside.size:
            raise ValueError(
                f"Id {outside[0]} is outside the vocabulary, whose ids run from 0 to "
                f"{self.vocabulary_size - 1}. Use the tokenizer that made these ids."
            )
        return array


def as_list(name: str, texts: str | Iterable[str]) -> list[str]:
    return _checks.strings(name, [texts] if isinstance(texts, str) else texts)


def _check_pairs(first: Sequence, second: Sequence | None) -> None:
    if second is not None and len(second) != len(first):
        raise ValueError(f"`pairs` has {len(second)} entries for {len(first)} texts. Give one for each.")


def _pieces(*arrays: np.ndarray) -> Pieces:
    return Pieces(*(array.astype(np.int32) for array in arrays))
