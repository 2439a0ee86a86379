"""BERT's WordPiece pipeline in the `tokenizers` library: building it, and learning its vocabulary."""

import dataclasses
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from keras_seqlab._files import PathLike
from keras_seqlab.data.text._cache import ArrayWriter
from keras_seqlab.data.text.corpus import Corpus
from keras_seqlab.data.tokenizers import _scripts

CONTINUATION = "##"
LONGEST_WORD = 100  # characters; WordPiece makes one [UNK] of a longer one
SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_COVERAGE = 0.999  # the least fraction of a corpus's characters that its vocabulary must spell
_STRAY = 1e-4  # up to this fraction of a corpus, characters of other scripts leave it to BERT's own rules
_LATIN_ACCENTS = "(?<=\\p{Latin})\\p{Mn}+|[\ufe00-\ufe0f\U000e0100-\U000e01ef]"  # and variation selectors
_UNSPACED_LETTER = f"[{_scripts.UNSPACED}][\\p{{M}}\uff9e\uff9f]*"
_LONG_RUN = re.compile(f"(?<![{_scripts.UNSPACED}])[{_scripts.UNSPACED}]{{{LONGEST_WORD + 1}}}")
# Two letters from Greek to the alphabets of Asia, or two kana.
_FOREIGN_MERGE = re.compile("[\u0370-\u1dff\u3041-\u30ff]{2}")


@dataclasses.dataclass(frozen=True)
class Rules:
    """How text becomes words.

    Attributes:
        lowercase: Whether to lowercase it.
        strip_accents: Whether to strip accents. None follows `lowercase`.
        any_script: BERT's own rules strip every mark, and take a clause of Thai or kana as one word. These
            strip Latin accents alone, compose the rest, and take each letter of such a clause as a word.
    """

    lowercase: bool
    strip_accents: bool | None = None
    any_script: bool = False

    @property
    def strips(self) -> bool:
        return self.lowercase if self.strip_accents is None else self.strip_accents

    def normalizer(self) -> normalizers.Normalizer:
        if not self.any_script:
            return normalizers.BertNormalizer(lowercase=self.lowercase, strip_accents=self.strip_accents)
        steps: list[Any] = [normalizers.BertNormalizer(lowercase=self.lowercase, strip_accents=False)]
        if self.strips:
            steps += [normalizers.NFD(), normalizers.Replace(tokenizers.Regex(_LATIN_ACCENTS), "")]
        return normalizers.Sequence([*steps, normalizers.NFC()])


def losing_marks(characters: Iterable[str]) -> list[str]:
    """Those of `characters` that uncased BERT strips or takes apart, and the rules for any script keep."""
    bert, ours = (Rules(True, any_script=flag).normalizer() for flag in (False, True))
    return [c for c in characters if c > "\u036f" and bert.normalize_str(c) != ours.normalize_str(c)]


def build_pipeline(vocabulary: Sequence[str], rules: Rules) -> tokenizers.Tokenizer:
    ids = {token: index for index, token in enumerate(vocabulary)}
    pipeline = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=SPECIAL_TOKENS["unk_token"]))
    pipeline.normalizer = rules.normalizer()
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if rules.any_script:
        letters = pre_tokenizers.Split(tokenizers.Regex(_UNSPACED_LETTER), "isolated")
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([pipeline.pre_tokenizer, letters])
    pipeline.decoder = decoders.WordPiece()
    return pipeline


def is_plain(pipeline: tokenizers.Tokenizer) -> bool:
    """Whether `transformers.BertTokenizer`, which builds its own steps, does the same."""
    return (
        isinstance(pipeline.model, models.WordPiece)
        and isinstance(pipeline.normalizer, normalizers.BertNormalizer)
        and pipeline.normalizer.clean_text
        and isinstance(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and pipeline.model.continuing_subword_prefix == CONTINUATION
        and pipeline.model.max_input_chars_per_word == LONGEST_WORD
    )


def warn_of_long_runs(pipeline: tokenizers.Tokenizer, texts: list[str]) -> None:
    if isinstance(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer) and any(
        not text.isascii() and _LONG_RUN.search(text) for text in texts
    ):
        warnings.warn(
            f"A text has over {LONGEST_WORD} letters without a space, which this tokenizer reads as one "
            "unknown word, as in `transformers`. Put spaces between the words, or `train` a tokenizer on "
            "this script.",
            stacklevel=4,
        )


def identity(pipeline: tokenizers.Tokenizer) -> dict[str, Any]:
    """All that decides a text's ids. The saved JSON would not do: its fields vary between releases."""

    def settings(part: Any, *names: str) -> dict[str, Any]:
        return {name: getattr(part, name) for name in names}

    def step(part: Any, bert_class: type, *names: str) -> Any:
        if isinstance(part, bert_class):
            return settings(part, *names)
        return None if part is None else json.loads(part.__getstate__())

    normalizing = ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")
    matching = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    added = pipeline.get_added_tokens_decoder()
    return {
        "normalizer": step(pipeline.normalizer, normalizers.BertNormalizer, *normalizing),
        "pre_tokenizer": step(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer),
        "model": settings(
            pipeline.model, "unk_token", "continuing_subword_prefix", "max_input_chars_per_word"
        ),
        "vocabulary": pipeline.get_vocab(with_added_tokens=False),
        "added": {str(index): settings(token, *matching) for index, token in added.items()},
    }


def train(
    corpus: Corpus, size: int, rules: Rules, any_script: bool | None, cache: PathLike | None, verbose: bool
) -> tokenizers.Tokenizer:
    """A pipeline from the cache, or else from the corpus.

    An entry is a list of tokens for BERT's own rules, or a record that names its rules. With
    `any_script=None` the key cannot name them, since they are known only once the corpus has been read.
    """
    key = {} if rules.strips == rules.lowercase else {"strip_accents": rules.strips}
    key |= {} if any_script is None else {"any_script": any_script}
    entry = corpus._entry(cache, "vocabulary", verbose=verbose, size=size, lowercase=rules.lowercase, **key)

    def write(tokens: ArrayWriter) -> None:
        learned, chosen = _learn_vocabulary(corpus, size, rules, any_script, verbose)
        corpus._check_unchanged(entry)
        record = {"tokens": learned, "any_script": chosen}
        tokens.extend(list(json.dumps(record if chosen or _is_foreign(learned) else learned).encode()))

    stored = json.loads(entry.arrays(write, tokens="u1")["tokens"].tobytes())
    if isinstance(stored, dict):
        rules = dataclasses.replace(rules, any_script=stored["any_script"])
        return build_pipeline(stored["tokens"], rules)
    if rules.strips and _is_foreign(stored):
        warnings.warn(
            f"'{entry.cache}' holds a vocabulary of release 0.1.0, which still strips vowel signs and "
            "other marks that distinguish words. For a new model, pass `any_script=True`.",
            stacklevel=3,
        )
    return build_pipeline(stored, rules)


def _is_foreign(tokens: list[str]) -> bool:
    return sum(bool(_FOREIGN_MERGE.search(token)) for token in tokens) > len(tokens) / 100


def _learn_vocabulary(
    corpus: Corpus, size: int, rules: Rules, any_script: bool | None, verbose: bool
) -> tuple[list[str], bool]:
    """Returns at most `size` tokens, and whether they need the rules for any script.

    The special tokens come first, then single characters, then merges in the order learned.
    """
    if verbose:
        print("Counting characters")
    raw = _count(sentence for _, sentence in corpus.sentences(verbose=verbose))
    if any_script is None:
        # The last range is that of decomposed Hangul.
        foreign = {*re.findall(f"[{_scripts.UNSPACED}\u1100-\u11ff]", "".join(raw))}
        foreign.update(losing_marks(raw) if rules.lowercase or rules.strips else ())
        any_script = sum(raw[character] for character in foreign) > _STRAY * raw.total()
    rules = dataclasses.replace(rules, any_script=any_script)
    pipeline = build_pipeline([], rules)
    normalize = pipeline.normalizer.normalize_str
    if rules.any_script:  # what becomes of a character then depends on its neighbours
        counts = _count(normalize(sentence) for _, sentence in corpus.sentences(verbose=verbose))
    else:
        counts = Counter()
        for character, count in raw.items():
            for normalized in normalize(character):
                counts[normalized] += count
    ranked = sorted((item for item in counts.items() if not item[0].isspace()), key=lambda x: (-x[1], x[0]))
    if not ranked:
        raise ValueError(f"{corpus} holds only invisible characters. Pass one that holds text.")
    return _learn_merges(corpus, size, pipeline, dict(ranked), verbose), rules.any_script


def _learn_merges(
    corpus: Corpus, size: int, pipeline: tokenizers.Tokenizer, counts: Mapping[str, int], verbose: bool
) -> list[str]:
    forms = {character: _forms(character, pipeline) for character in counts}
    alphabet = _choose_alphabet(counts, forms, size)

    # The trainer breaks ties between merges by id, and numbers "##x" tokens in hash order, so two runs would
    # disagree. It numbers special tokens as given, so declaring the whole alphabet special fixes every id.
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*SPECIAL_TOKENS.values(), *sorted(form for c in alphabet for form in forms[c])],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    if verbose:
        print("Learning tokens")
    pipeline.train_from_iterator((sentence for _, sentence in corpus.sentences(verbose=verbose)), trainer)
    ids = pipeline.get_vocab(with_added_tokens=False)
    # Chinese has few merges to learn, which leaves room for rare characters after all.
    rare = [form for character in list(counts)[len(alphabet) :] for form in forms[character]]
    return [*sorted(ids, key=ids.get), *rare][:size]


def _count(sentences: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(sentence)
    return counts


def _forms(character: str, pipeline: tokenizers.Tokenizer) -> list[str]:
    """The tokens that spell a character. Punctuation and Han characters never continue a word."""
    words = pipeline.pre_tokenizer.pre_tokenize_str(pipeline.normalizer.normalize_str("a" + character))
    continues = len(words) == 1 or _scripts.kind(character) == "mark"
    return [character, CONTINUATION + character] if continues else [character]


def _choose_alphabet(counts: Mapping[str, int], forms: Mapping[str, list[str]], size: int) -> list[str]:
    """Takes characters by frequency. Rare ones get no more than half the vocabulary, to leave merges room."""
    alphabet: list[str] = []
    slots, uncovered = len(SPECIAL_TOKENS), _COVERAGE * sum(counts.values())
    for character, count in counts.items():
        if uncovered <= 0 and slots + len(forms[character]) > size // 2:
            break
        alphabet.append(character)
        slots += len(forms[character])
        uncovered -= count
    if slots > size:
        raise ValueError(
            f"`vocabulary_size` {size} cannot hold the {len(alphabet)} characters that make up "
            f"{_COVERAGE:.1%} of this corpus. Use at least {slots}."
        )
    return alphabet
