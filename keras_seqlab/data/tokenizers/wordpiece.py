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
    """BERT's WordPiece tokenizer. Create one with `train`, with `from_pretrained`, or from a list of tokens.

    It keeps two rules of the original BERT code, where `Tokenizer.from_pretrained` follows `transformers`.
    In `[CLS] A [SEP] B [SEP]`, the second text is always segment 1. And when both texts of a pair are
    truncated to fill an odd number of positions, the first text keeps the extra token, not the longer one.

    A word becomes `[UNK]` if the vocabulary cannot spell it, or if it has more than 100 characters. There is
    a warning if that happens to text in a script without spaces, such as Thai, because of its length.

    A tokenizer made from a list of tokens normalizes text by BERT's original rules. It warns if those rules
    would strip marks that the tokens have, or if the tokens were trained under other rules.

    Args:
        vocabulary: The tokens in order of id, with `[PAD]`, `[UNK]`, `[CLS]`, `[SEP]` and `[MASK]` among
            them. A token that continues a word starts with `##`.
        lowercase: Whether to lowercase text and strip its accents, as "uncased" models do.
        strip_accents: Whether to strip accents and all other marks. By default, as `lowercase`.

    Attributes:
        vocabulary_size: The number of ids, including added tokens. Size the model's embedding with it.
        pad_token_id, unk_token_id, cls_token_id, sep_token_id, mask_token_id: The ids of those tokens.
        special_token_ids: Those five ids and any other special ones, in ascending order.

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
                f"`vocabulary` has {_checks.brief(lost)}, which can never match, because marks are stripped "
                "from the text. Pass `strip_accents=False`, or True to strip them anyway. To copy a trained "
                "tokenizer, use `save_pretrained`.",
                stacklevel=2,
            )
        unspaced = [
            t for t in tokens if (found := _UNSPACED_PIECE.match(t)) and _scripts.kind(found[1]) != "mark"
        ]
        if len(unspaced) > 2 and not any(t.startswith(_wordpiece.CONTINUATION) for t in unspaced):
            warnings.warn(
                f"`vocabulary` has {_checks.brief(unspaced)}, but no token that continues them, so under "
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
        any_script: bool | None = None,
        cache: PathLike | None = None,
        verbose: bool = True,
    ) -> Self:
        """Trains a WordPiece tokenizer. The same corpus always gives the same vocabulary.

        The vocabulary always covers 99.9% of the corpus's characters, and a size too small for that raises an
        error. Rarer characters are added while single characters take up less than half of the vocabulary,
        or when there are no more merges to learn.

        Text is normalized by one of two sets of rules. The rules for any script are used if more than one
        character in 10,000 needs them, so English with an occasional foreign name keeps BERT's original
        rules. Either way, `transformers` gives the same ids after `save_pretrained`.

        | | BERT's original rules | The rules for any script |
        |---|---|---|
        | Accents on Latin letters | stripped | stripped |
        | Vowel signs, tone and voicing marks, hamza, й, Greek accents | stripped | kept |
        | Hangul | decomposed | composed |
        | Chinese characters | each is a word | each is a word |
        | Thai, Lao, Khmer, Myanmar and kana | a whole run is one word | each letter with its marks is one |
        | Class in `transformers` | `BertTokenizer` | `PreTrainedTokenizerFast` |

        Training reads the corpus twice, or three times under the rules for any script, and holds only its
        distinct words in memory.

        Args:
            corpus: A file, a folder, a list of files, or a `Corpus`.
            vocabulary_size: The number of tokens, special ones included. A small corpus may yield fewer,
                so size the model by `tokenizer.vocabulary_size`.
            lowercase: Whether to lowercase text. With False, no marks are stripped by default either.
            strip_accents: Whether to strip the accents of Latin letters. By default, as `lowercase`.
            any_script: True for the rules for any script, and False for BERT's original ones, which release
                0.1.0 always used. By default, the corpus decides.
            cache: A folder that keeps the vocabulary for later runs, as for `PretrainingDataset`.
            verbose: Whether to show progress.
        """
        size = _checks.count("vocabulary_size", vocabulary_size, minimum=len(_wordpiece.SPECIAL_TOKENS) + 1)
        rules = _wordpiece.Rules(bool(lowercase), None if strip_accents is None else bool(strip_accents))
        tokenizer = cls.__new__(cls)
        any_script = None if any_script is None else bool(any_script)
        pipeline = _wordpiece.train(as_corpus(corpus), size, rules, any_script, cache, verbose)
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

        A tokenizer that is not WordPiece raises an error. Load it with `Tokenizer.from_pretrained`.

        Args:
            name_or_folder: A folder, or a name such as "google-bert/bert-base-uncased".
            revision: A branch, tag or commit on the Hub.
            lowercase, strip_accents: These override the saved settings. A `vocab.txt` without settings is
                treated as uncased, so pass `lowercase=False` if it is not.
            subfolder: Where the files are within the folder or the model's repository.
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
