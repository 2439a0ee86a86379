"""Reading and writing a tokenizer in the files that `transformers` uses."""

import itertools
import json
import re
import string
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from keras_seqlab._files import PathLike, staged
from keras_seqlab._hub import OfflineError, Source, read_bytes, read_json
from keras_seqlab.data.tokenizers import _families, _template
from keras_seqlab.data.tokenizers._families import BERT, GENERIC_CLASSES, Family
from keras_seqlab.data.tokenizers._wordpiece import SPECIAL_TOKENS, Rules, build_pipeline

# The key in tokenizer_config.json for each attribute of BERT's normalizer.
_NORMALIZER_KEYS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MOST_UNUSED_IDS = 1_000_000


def load(
    source: Source, lowercase: bool | None, strip_accents: bool | None, *, as_bert: bool
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns the pipeline, and the spelling of each special token.

    `as_bert` is for `WordPieceTokenizer`: it takes WordPiece only, and keeps the segment ids of BERT.
    """
    path = source.find("tokenizer.json", "vocab.txt", *(() if as_bert else ("vocab.json",)))
    if path is None:
        raise FileNotFoundError(
            f"'{source}' has neither tokenizer.json nor vocab.txt"
            f"{f' at {source.revision!r}' if source.revision else ''}. Load the tokenizer of the model that "
            "it was trained from, or save one with `save_pretrained`, here or in `transformers`."
        )
    is_bare = path.name != "tokenizer.json"

    def settings(filename: str, excused: type[Exception] = OfflineError) -> dict[str, Any]:
        """For the files that few models need, which a cache that was filled elsewhere has no record of."""
        try:
            return read_json(source.find(filename))
        except excused:
            return {}

    config, model = _read_config(source), {}
    if not config.get("tokenizer_class"):  # older models name it in config.json alone, or not at all
        model = settings("config.json", OfflineError if is_bare else ConnectionError)
        config["tokenizer_class"] = model.get("tokenizer_class")
    named = config["tokenizer_class"]
    family = _families.find(named, model.get("model_type"))
    given = {"do_lower_case": lowercase, "strip_accents": strip_accents}
    chosen = {key: bool(value) for key, value in given.items() if value is not None}
    pipeline = _read_bare(source, path, family, config | chosen) if is_bare else _read_pipeline(path)
    is_wordpiece = isinstance(pipeline.model, models.WordPiece)
    if as_bert and not is_wordpiece:
        raise ValueError(
            f"'{path}' holds a {type(pipeline.model).__name__} tokenizer, not WordPiece. Load it with "
            "`ksl.data.Tokenizer.from_pretrained`."
        )
    # As in `transformers`, the configuration overrules tokenizer.json, except for a generic class.
    _overrule(pipeline, path, {} if named in GENERIC_CLASSES else config, chosen)
    if difference := _difference(pipeline, family, config | chosen):
        warnings.warn(
            f"'{source}' {difference}. Text is split as {path.name} says, so the ids may differ from those "
            "that the model was trained on. Compare them with those of `transformers`; if they differ, "
            "tokenize there and pass the ids to `assemble`.",
            stacklevel=3,
        )
    if family and not family.suits(pipeline) and not (family is BERT and is_wordpiece):
        family = None
    if family and family.rebuild:
        family.rebuild(pipeline, config)
    if is_wordpiece and not (named or family or _template.read(pipeline).token_ids):
        family = BERT

    added = {int(index): entry for index, entry in config.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in config:  # older releases keep these in files of their own
        config |= settings("special_tokens_map.json")
        added = {index: {"content": token} for token, index in settings("added_tokens.json").items()}
    elif not as_bert:
        _overrule_flags(pipeline, added)
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    extra = [_spelling(token) for token in (extra.values() if isinstance(extra, dict) else extra)]
    _add_tokens(pipeline, added, extra, source)
    special = _special_tokens(pipeline, family, config, as_bert)
    if is_bare and is_wordpiece:
        pipeline.model.unk_token = special.get("unk_token", pipeline.model.unk_token)
    _set_template(pipeline, family, config, special, as_bert)
    if lowercase is None and is_wordpiece and _loses_capitals(pipeline):
        warnings.warn(
            f"'{source}' does not lowercase text, but its vocabulary has no capital letters, so a word such "
            "as 'IBM' or 'Google' becomes the unknown token. Pass `lowercase=True` to read such words, or "
            "`lowercase=False` to keep the ids that `transformers` gives.",
            stacklevel=3,
        )
    return pipeline, special


def _loses_capitals(pipeline: tokenizers.Tokenizer) -> bool:
    """Whether it keeps the case of text but knows only a to z, as `bert-base-chinese` does."""
    return (
        isinstance(pipeline.normalizer, normalizers.BertNormalizer)
        and not pipeline.normalizer.lowercase
        and all(pipeline.token_to_id(letter) is not None for letter in string.ascii_lowercase)
        and all(pipeline.token_to_id(letter) is None for letter in string.ascii_uppercase)
    )


def save(pipeline: tokenizers.Tokenizer, special: Mapping[str, str], folder: PathLike) -> None:
    added = sorted(pipeline.get_added_tokens_decoder().items())
    has_segments = any(slot.segment_id for slot in _template.read(pipeline).pair)
    config: dict[str, Any] = {
        **_families.that_rebuilds(pipeline, special),
        "model_input_names": ["input_ids", *["token_type_ids"] * has_segments, "attention_mask"],
        **special,
        "additional_special_tokens": [
            token.content for _, token in added if token.special and token.content not in special.values()
        ],
        # With this key present, readers ignore the older files that an earlier save may have left.
        "added_tokens_decoder": {
            index: {"content": token.content} | {flag: getattr(token, flag) for flag in _ADDED_TOKEN_FLAGS}
            for index, token in added
        },
    }
    if isinstance(pipeline.normalizer, normalizers.BertNormalizer):
        config |= {key: getattr(pipeline.normalizer, name) for name, key in _NORMALIZER_KEYS.items()}
    files = {"tokenizer.json": pipeline.to_str(pretty=True)}
    if isinstance(pipeline.model, models.WordPiece):
        tokens = {index: token for token, index in pipeline.get_vocab(with_added_tokens=False).items()}
        # A line's number is its id, so an id without a token keeps its line.
        files["vocab.txt"] = "\n".join(tokens.get(index, "") for index in range(max(tokens) + 1))
    files["tokenizer_config.json"] = json.dumps(config, indent=2, ensure_ascii=False)
    with staged(folder) as stage:
        for filename, content in files.items():
            (stage / filename).write_text(content + "\n", encoding="utf-8", newline="\n")


def _read_config(source: Source) -> dict[str, Any]:
    try:
        return read_json(source.find("tokenizer_config.json"))
    except OfflineError as error:
        # A whole model that was downloaded at once has no record of the files that it lacks.
        try:
            is_whole = source.find("config.json") is not None
        except OfflineError:
            is_whole = False
        if not is_whole:
            raise error from error.__cause__
    warnings.warn(
        f"The cache has no tokenizer_config.json of '{source}', and the Hub is unreachable. If the model "
        "has that file, casing and added tokens may be wrong. Load the tokenizer once while online.",
        stacklevel=4,
    )
    return {}


def _overrule(
    pipeline: tokenizers.Tokenizer, path: Path, config: Mapping[str, Any], chosen: Mapping[str, bool]
) -> None:
    """Sets the normalizer as `config` says, and then as the user has `chosen`."""
    if isinstance(pipeline.normalizer, normalizers.BertNormalizer):
        settings = {**config, **chosen}
        for attribute, key in _NORMALIZER_KEYS.items():
            if key in settings:
                setattr(pipeline.normalizer, attribute, settings[key])
    elif chosen:
        state = pipeline.normalizer and pipeline.normalizer.__getstate__()
        for lowercase, strips in itertools.product((False, True), repeat=2):
            if Rules(lowercase, strips, any_script=True).normalizer().__getstate__() == state:
                stripping = chosen.get("strip_accents", None if strips == lowercase else strips)
                rules = Rules(chosen.get("do_lower_case", lowercase), stripping, any_script=True)
                pipeline.normalizer = rules.normalizer()
                return
        name = "lowercase" if "do_lower_case" in chosen else "strip_accents"
        raise ValueError(f"'{path}' has its own normalizer, which `{name}` cannot change. Leave it out.")


def _difference(
    pipeline: tokenizers.Tokenizer, family: Family | None, config: Mapping[str, Any]
) -> str | None:
    """Why `transformers` may give other ids than `pipeline` does, if it may."""
    kind, code = config.get("tokenizer_class"), config.get("auto_map")
    if code and (not isinstance(code, dict) or "AutoTokenizer" in code):
        return "has a tokenizer with code of its own (`auto_map`), which is never run"
    if kind and kind not in GENERIC_CLASSES and family is None:
        return f"belongs to a {kind}, which has its own rules for splitting text"
    if config.get("do_basic_tokenize") is False:
        return "has `do_basic_tokenize` off, which is ignored"
    if set(config.get("never_split") or ()) - set(SPECIAL_TOKENS.values()):
        return "lists words in `never_split`, which is ignored"
    if config.get("truncation_side") == "left":
        return "asks for long texts to be truncated on the left (`truncation_side`), which is ignored"
    if family is None or (family is BERT and not kind):
        return None
    lowercase = config.get("do_lower_case", True)
    if not family.suits(pipeline) or getattr(pipeline.normalizer, "lowercase", lowercase) != lowercase:
        return f"names the class {kind or family.name}, whose rules are not those of its tokenizer.json"
    return None


def _special_tokens(
    pipeline: tokenizers.Tokenizer, family: Family | None, config: Mapping[str, Any], as_bert: bool
) -> dict[str, str]:
    """By the configuration, or else by the class, or else by their usual spellings. Some may be missing."""
    added = pipeline.get_added_tokens_decoder().values()
    declared = {token.content for token in added if token.special}
    usual = {r: t for names in _families.USUAL_SPELLINGS[::-1] for r, t in names.items() if t in declared}
    spellings = (SPECIAL_TOKENS if as_bert else {}) | dict(family.special_tokens if family else usual)
    special = {}
    for role in _families.ROLES:
        entry = config.get(role) or spellings.get(role)
        token = entry and _spelling(entry)
        if token and pipeline.token_to_id(token) is not None:
            special[role] = token
            if isinstance(entry, dict) and token not in declared:
                pipeline.add_tokens([_added_token(entry | {"special": True})])
        elif as_bert and role in SPECIAL_TOKENS:
            special[role] = str(token)  # which `WordPieceTokenizer` refuses
    return special


def _set_template(
    pipeline: tokenizers.Tokenizer,
    family: Family | None,
    config: Mapping[str, Any],
    special: Mapping[str, str],
    as_bert: bool,
) -> None:
    """Leaves in the post-processor the template that `transformers` would feed the model."""
    template = _template.read(pipeline)
    ends = [pipeline.token_to_id(special.get(role, "")) for role in ("cls_token", "sep_token")]
    if as_bert and None in ends:
        return
    if family and family.row:
        if None in ends:
            raise ValueError(
                "The vocabulary lacks the special tokens that start and end a sequence, `cls_token` and "
                "`sep_token`. Name them in tokenizer_config.json."
            )
        template = family.row(*ends)
    elif as_bert and template != _template.of_roberta(*ends):
        template = _template.of_bert(*ends)
    named = str(config["tokenizer_class"] or "")
    if named and family is None:  # of a class that we do not know, the file is the best guide
        has_segments = named not in GENERIC_CLASSES
    else:
        has_segments = family is BERT or (family is None and bool(template.token_ids))
        has_segments &= not named.startswith("DistilBert")
    if "model_input_names" in config:
        has_segments = "token_type_ids" in config["model_input_names"]
    _template.write(template if has_segments or as_bert else template.without_segments(), pipeline)


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    content = json.dumps(read_json(path))
    try:
        pipeline = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"'{path}' is not a tokenizer ({error}). Download or save it again.") from None
    if isinstance(pipeline.model, models.BPE):
        pipeline.model.dropout = None  # it is for training, and makes the ids random
    ids = pipeline.get_vocab().values()
    if max(ids, default=0) > len(ids) + _MOST_UNUSED_IDS:
        raise ValueError(
            f"'{path}' has the id {max(ids):,} among {len(ids):,} tokens, and the limit is "
            f"{_MOST_UNUSED_IDS:,} unused ids. Download or save it again."
        )
    return pipeline


def _read_bare(
    source: Source, path: Path, family: Family | None, config: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    """A vocabulary without tokenizer.json, whose steps only its class knows."""
    kind = config.get("tokenizer_class")
    if path.name == "vocab.txt" and (family.bare_file == path.name if family else not kind):
        return _read_vocabulary(path, config)
    merges = source.find("merges.txt") if family and family.bare_file == path.name else None
    if merges is None:
        raise ValueError(
            f"'{path}' belongs to a {kind or 'tokenizer'}, which has its own rules for splitting text. "
            "Save it with `transformers`, and load the folder if it then has a tokenizer.json."
        )
    try:
        lines = re.split("\r\n?|\n", read_bytes(merges).decode("utf-8-sig"))
        pairs = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
        pipeline = tokenizers.Tokenizer(models.BPE(read_json(path), pairs))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(
            f"'{path}' and merges.txt are not a tokenizer ({error}). Download or save them again."
        ) from None
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return pipeline


def _read_vocabulary(path: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    try:
        # Not `splitlines`: published vocabularies hold U+2028 as a token.
        lines = re.split("\r\n?|\n", read_bytes(path).decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeError as error:
        raise ValueError(f"'{path}' is not UTF-8 text ({error}). Save it as UTF-8.") from None
    vocabulary = [line.rstrip(" \t") for line in lines]
    if "do_lower_case" not in config and "The" in vocabulary:
        warnings.warn(
            f"'{path}' has capitals, but no saved setting says that it is cased, so text is lowercased, as "
            "`transformers` would do. Pass `lowercase=False` to keep case.",
            stacklevel=5,
        )
    return build_pipeline(vocabulary, Rules(lowercase=True))


def _add_tokens(
    pipeline: tokenizers.Tokenizer, added: Mapping[int, dict[str, Any]], special: list[str], source: Source
) -> None:
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    for index, entry in sorted(added.items()):
        content = entry["content"]
        if content not in known:
            pipeline.add_tokens([_added_token({"special": content in special} | entry)])
        if pipeline.token_to_id(content) != index:
            raise ValueError(
                f"'{source}' lists the token {content!r} with id {index}, but its vocabulary gives it id "
                f"{pipeline.token_to_id(content)}. Its files come from different tokenizers: save it again."
            )
    pipeline.add_special_tokens([token for token in special if token not in known])


def _overrule_flags(pipeline: tokenizers.Tokenizer, added: Mapping[int, dict[str, Any]]) -> None:
    """Where both files list an added token, the configuration says how it matches, as in `transformers`."""
    known = pipeline.get_added_tokens_decoder()
    both = [
        entry for index, entry in added.items() if index in known and known[index].content == entry["content"]
    ]
    pipeline.add_tokens([_added_token(entry) for entry in both])


def _added_token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags)


def _spelling(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
