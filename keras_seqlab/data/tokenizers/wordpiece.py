"""BERT's WordPiece tokenizer."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

import tokenizers
from tokenizers import processors

from keras_seqlab._files import PathLike
from keras_seqlab._hub import Source
from keras_seqlab.data import _checks
from keras_seqlab.data.text.corpus import CorpusLike, as_corpus
from keras_seqlab.data.tokenizers import _scripts, _template, _tokenizer_files, _wordpiece
from keras_seqlab.data.tokenizers.base import Tokenizer

_UNSPACED_PIECE = re.compile(f"(?:##)?([{_scripts.UNSPACED}])")


class WordPieceTokenizer(Tokenizer):
    """BERT's own `Tokenizer`. Get one from `train`, from `from_pretrained`, or from a list of tokens.

    Args:
        vocabulary: The tokens in order of id, with `[PAD]`, `[UNK]`, `[CLS]`, `[SEP]` and `[MASK]` among
            them. A piece that continues a word starts with `##`.
        lowercase: Whether to lowercase text and strip its accents, as "uncased" models do.
        strip_accents: Whether to strip accents and all other marks. By default, as `lowercase`.

    Attributes:
        vocabulary_size: The rows that an embedding needs, added tokens included.
        pad_token_id, unk_token_id, cls_token_id, sep_token_id, mask_token_id: The ids of those tokens.
        special_token_ids: Those five ids and any other special ones, in order.

    Example:
        >>> vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "##s"]
        >>> tokenizer = ksl.data.WordPieceTokenizer(vocabulary)
        >>> tokenizer(["Cats", "[MASK]"])["token_ids"].tolist()
        [[2, 5, 6, 3], [2, 4, 3, 0]]
    """

    _favours_first = True  # as BERT's own code does

    def __init__(
        self, vocabulary: Iterable[str], *, lowercase: bool = True, strip_accents: bool | None = None
    ) -> None:
        tokens = _checks.strings("vocabulary", vocabulary)
        if repeated := [token for token, count in Counter(tokens).items() if count > 1]:
            raise ValueError(f"`vocabulary` repeats {_checks.brief(repeated)}. List each token once.")
        rules = _wordpiece.Rules(lowercase, strip_accents)
        if (
            lowercase
            and strip_accents is None
            and (lost := _wordpiece.losing_marks(sorted(set("".join(tokens)))))
        ):
            warnings.warn(
                f"`vocabulary` has {_checks.brief(lost)}, which no text yields once its marks are stripped. "
                "Pass `strip_accents=False`, or True to strip them all the same. To copy a trained "
                "tokenizer, use `save_pretrained`.",
                stacklevel=2,
            )
        unspaced = [
            t for t in tokens if (found := _UNSPACED_PIECE.match(t)) and _scripts.kind(found[1]) != "mark"
        ]
        if len(unspaced) > 2 and not any(t.startswith(_wordpiece.CONTINUATION) for t in unspaced):
            warnings.warn(
                f"`vocabulary` has {_checks.brief(unspaced)}, but no piece that continues them, so under "
                "BERT's rules their words are unknown. To copy a trained tokenizer, use `save_pretrained`.",
                stacklevel=2,
            )
        self._adopt(_wordpiece.build_pipeline(tokens, rules), _wordpiece.SPECIAL_TOKENS)

    @classmethod
    def train(
        cls,
        corpus: CorpusLike,
        *,
        vocabulary_size: int,
        lowercase: bool = True,
        strip_accents: bool | None = None,
        cache: PathLike | None = None,
        verbose: bool = True,
    ) -> Self:
        """Learns a vocabulary in two or three streaming passes. The same corpus always gives the same one.

        Marks that spell a word, such as Hindi's vowel signs, are kept. In scripts without spaces, such as
        Thai and kana, each letter with its marks is a word.

        Args:
            corpus: A file, a folder, a list of files, or a `Corpus`.
            vocabulary_size: The number of tokens, special ones included. A small corpus may yield fewer,
                so size the model by `tokenizer.vocabulary_size`.
            lowercase: Whether to lowercase text.
            strip_accents: Whether to strip the accents of Latin letters. By default, as `lowercase`.
            cache: A folder that keeps the vocabulary for later runs, as for `PretrainingDataset`.
            verbose: Whether to show progress.
        """
        size = _checks.count("vocabulary_size", vocabulary_size, minimum=len(_wordpiece.SPECIAL_TOKENS) + 1)
        rules = _wordpiece.Rules(bool(lowercase), None if strip_accents is None else bool(strip_accents))
        tokenizer = cls.__new__(cls)
        pipeline = _wordpiece.train(as_corpus(corpus), size, rules, cache, verbose)
        tokenizer._adopt(pipeline, _wordpiece.SPECIAL_TOKENS)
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
        """Loads `tokenizer.json`, or else `vocab.txt`, from a folder or from the Hugging Face Hub.

        Args:
            name_or_folder: A folder, or a name such as "google-bert/bert-base-uncased".
            revision: A branch, tag or commit on the Hub.
            lowercase, strip_accents: Overrule the saved settings, which a bare `vocab.txt` lacks.
            subfolder: Where the files lie within the folder or the model.
            token, cache_dir, local_files_only: As in `huggingface_hub.hf_hub_download`.
        """
        source = Source(name_or_folder, revision, subfolder, token, cache_dir, local_files_only)
        tokenizer = cls.__new__(cls)
        tokenizer._adopt(*_tokenizer_files.load(source, lowercase, strip_accents, as_bert=True))
        return tokenizer

    def _adopt(self, pipeline: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        if missing := [token for token in special_tokens.values() if pipeline.token_to_id(token) is None]:
            raise ValueError(f"The vocabulary lacks the special tokens {missing}. Use a BERT vocabulary.")
        if not _template.read(pipeline).token_ids:
            ends = (special_tokens[role] for role in ("sep_token", "cls_token"))
            pipeline.post_processor = processors.BertProcessing(*((t, pipeline.token_to_id(t)) for t in ends))
        super()._adopt(pipeline, special_tokens)
