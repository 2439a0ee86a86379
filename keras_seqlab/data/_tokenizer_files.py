"""Reading and writing a tokenizer in the files that `transformers` uses."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from keras_seqlab._files import PathLike, staged
from keras_seqlab._hub import find_file, read_json
from keras_seqlab.data._wordpiece import SPECIAL_TOKENS, build_pipeline

# The key in tokenizer_config.json for each attribute of BERT's normalizer.
_NORMALIZER_KEYS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load(
    source: PathLike, *, revision: str | None, lowercase: bool | None
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns the pipeline, and the spelling of each special token."""
    path = find_file(source, "tokenizer.json", "vocab.txt", revision=revision)
    if path is None:
        raise FileNotFoundError(
            f"'{source}' has neither tokenizer.json nor vocab.txt{f' at {revision!r}' if revision else ''}. "
            "Load the tokenizer of the model that it was trained from, or save one with `save_pretrained`."
        )

    def settings(filename: str) -> dict[str, Any]:
        return read_json(find_file(source, filename, revision=revision, optional=True))

    config = settings("tokenizer_config.json")
    if lowercase is not None:
        config["do_lower_case"] = lowercase
    if path.name == "vocab.txt" and not config.get("tokenizer_class"):  # older models name it here alone
        config["tokenizer_class"] = settings("config.json").get("tokenizer_class")
    pipeline = _read_vocabulary(path, config) if path.name == "vocab.txt" else _read_pipeline(path)
    # As in `transformers`, the configuration overrules tokenizer.json.
    if isinstance(pipeline.normalizer, normalizers.BertNormalizer):
        for attribute, key in _NORMALIZER_KEYS.items():
            if key in config:
                setattr(pipeline.normalizer, attribute, config[key])
    elif lowercase is not None:
        raise ValueError(f"'{path}' normalizes text its own way, which `lowercase` cannot change. Omit it.")

    added = {int(index): entry for index, entry in config.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in config:  # older releases keep these in files of their own
        config |= settings("special_tokens_map.json")
        added = {index: {"content": token} for token, index in settings("added_tokens.json").items()}
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    extra = [_spelling(token) for token in (extra.values() if isinstance(extra, dict) else extra)]
    _add_tokens(pipeline, added, extra, source)
    special = {role: _spelling(config.get(role) or token) for role, token in SPECIAL_TOKENS.items()}
    if path.name == "vocab.txt":
        pipeline.model.unk_token = special["unk_token"]
    return pipeline, special


def save(pipeline: tokenizers.Tokenizer, special: Mapping[str, str], folder: PathLike) -> None:
    added = sorted(pipeline.get_added_tokens_decoder().items())
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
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
        if isinstance(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer):
            config["tokenizer_class"] = "BertTokenizer"
    tokens = {index: token for token, index in pipeline.get_vocab(with_added_tokens=False).items()}
    files = {
        "tokenizer.json": pipeline.to_str(pretty=True),
        "tokenizer_config.json": json.dumps(config, indent=2, ensure_ascii=False),
        # A line's number is its id, so an id without a token keeps its line.
        "vocab.txt": "\n".join(tokens.get(index, "") for index in range(max(tokens) + 1)),
    }
    with staged(folder) as stage:
        for filename, content in files.items():
            (stage / filename).write_text(content + "\n", encoding="utf-8", newline="\n")


def _read_pipeline(path: Path) -> tokenizers.Tokenizer:
    content = json.dumps(read_json(path))
    try:
        pipeline = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"'{path}' is not a tokenizer ({error}). Download or save it again.") from None
    if not isinstance(pipeline.model, models.WordPiece):
        raise ValueError(
            f"'{path}' holds a {type(pipeline.model).__name__} tokenizer, not WordPiece. Choose a BERT model."
        )
    return pipeline


def _read_vocabulary(path: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    kind = config.get("tokenizer_class") or "BertTokenizer"
    if not kind.removesuffix("Fast").endswith(("BertTokenizer", "ElectraTokenizer")):
        raise ValueError(f"'{path}' belongs to a {kind}, which splits text its own way. Choose a BERT model.")
    try:
        # Not `splitlines`: published vocabularies hold U+2028 as a token.
        lines = path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    except UnicodeError as error:
        raise ValueError(f"'{path}' is not UTF-8 text ({error}). Save it as UTF-8.") from None
    vocabulary = [line.rstrip(" \t") for line in lines]
    if "do_lower_case" not in config and "The" in vocabulary:
        warnings.warn(
            f"'{path}' has capitals, but nothing beside it says that it is cased, so text is lowercased, as "
            "`transformers` would do. Pass `lowercase=False` to keep case.",
            stacklevel=4,
        )
    return build_pipeline(vocabulary, lowercase=True)


def _add_tokens(
    pipeline: tokenizers.Tokenizer, added: Mapping[int, dict[str, Any]], special: list[str], source: PathLike
) -> None:
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    for index, entry in sorted(added.items()):
        content = entry["content"]
        if content not in known:
            flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
            pipeline.add_tokens([tokenizers.AddedToken(content, **{"special": content in special} | flags)])
        if pipeline.token_to_id(content) != index:
            raise ValueError(
                f"'{source}' lists the token {content!r} with id {index}, but its vocabulary gives it id "
                f"{pipeline.token_to_id(content)}. Its files come from different tokenizers: save it again."
            )
    pipeline.add_special_tokens([token for token in special if token not in known])


def _spelling(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
