"""The tokenizer classes of `transformers`, which build their own steps around the vocabulary of a file."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from keras_seqlab.data.tokenizers import _template, _wordpiece

_ANGLED = {
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "mask_token": "<mask>",
    "bos_token": "<s>",
    "eos_token": "</s>",
}
ROLES = tuple(_ANGLED)
USUAL_SPELLINGS = _wordpiece.SPECIAL_TOKENS, _ANGLED
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # which do what tokenizer.json says
_BERT_ALIASES = re.compile(r"((Distil|Mobile|Squeeze|Conv|Retri)?Bert|Electra|Lxmert|DPR\w+)Tokenizer")


def settings(step: Any) -> list[dict[str, Any]]:
    """The settings of a normalizer or a pre-tokenizer, or of each one in a sequence."""
    found = [] if step is None else [json.loads(step.__getstate__())]
    while any(part["type"] == "Sequence" for part in found):
        found = [
            inner for part in found for inner in part.get("normalizers", part.get("pretokenizers", [part]))
        ]
    return found


def _is_byte_level(pipeline: tokenizers.Tokenizer) -> bool:
    steps = pipeline.pre_tokenizer
    return (
        isinstance(pipeline.model, models.BPE)
        and pipeline.normalizer is None
        and isinstance(steps, pre_tokenizers.ByteLevel)
        and steps.use_regex
    )


def _is_sentencepiece(pipeline: tokenizers.Tokenizer) -> bool:
    """Files differ in how they tidy white space, which the class does its own way."""
    steps = {step["type"] for step in settings(pipeline.normalizer) + settings(pipeline.pre_tokenizer)}
    patterns = [step["pattern"] for step in settings(pipeline.normalizer) if step["type"] == "Replace"]
    return (
        isinstance(pipeline.model, models.Unigram)
        and steps - {"Precompiled", "Replace", "Strip", "WhitespaceSplit"} == {"Metaspace"}
        and all(pattern == {"Regex": " {2,}"} for pattern in patterns)
    )


def _rebuild_byte_level(pipeline: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))


def _rebuild_sentencepiece(pipeline: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    kept = [step for step in settings(pipeline.normalizer) if step["type"] == "Precompiled"]
    if kept != settings(pipeline.normalizer):
        normalizer = normalizers.Sequence([])
        normalizer.__setstate__(json.dumps({"type": "Sequence", "normalizers": kept}).encode())
        pipeline.normalizer = normalizer
    marker = pre_tokenizers.Metaspace(
        prepend_scheme="always" if config.get("add_prefix_space", True) else "never"
    )
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marker])


@dataclasses.dataclass(frozen=True)
class Family:
    """One class.

    Attributes:
        name: Its name in tokenizer_config.json.
        model_types: The architectures that get it when no class is named.
        special_tokens: The spelling of each role, unless the configuration gives another.
        row: Its template, from the ids of its first token and its separator. None keeps the file's.
        suits: Whether a pipeline is of the kind that the class builds.
        rebuild: Sets the steps of such a pipeline as the class does, given its configuration.
        bare_file: The vocabulary that it reads when there is no tokenizer.json.
    """

    name: str
    model_types: tuple[str, ...]
    special_tokens: Mapping[str, str]
    row: Callable[[int, int], _template.Template] | None
    suits: Callable[[tokenizers.Tokenizer], bool]
    rebuild: Callable[[tokenizers.Tokenizer, Mapping[str, Any]], None] | None = None
    bare_file: str | None = None


BERT = Family(
    "BertTokenizer",
    ("bert", "distilbert", "electra"),
    _wordpiece.SPECIAL_TOKENS,
    _template.of_bert,
    _wordpiece.is_plain,
    bare_file="vocab.txt",
)
FAMILIES = (
    BERT,
    Family(
        "MPNetTokenizer",
        ("mpnet",),
        _ANGLED | {"unk_token": "[UNK]"},
        _template.of_roberta,
        _wordpiece.is_plain,
        bare_file="vocab.txt",
    ),
    Family(
        "RobertaTokenizer",
        ("roberta", "bart", "longformer"),
        _ANGLED,
        _template.of_roberta,
        _is_byte_level,
        _rebuild_byte_level,
        "vocab.json",
    ),
    Family(
        "XLMRobertaTokenizer",
        ("xlm-roberta",),
        _ANGLED,
        _template.of_roberta,
        _is_sentencepiece,
        _rebuild_sentencepiece,
    ),
    Family(
        "GPT2Tokenizer",
        ("gpt2",),
        dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
        None,
        _is_byte_level,
        _rebuild_byte_level,
        "vocab.json",
    ),
)


def find(class_name: str | None, model_type: str | None) -> Family | None:
    """The family that `transformers.AutoTokenizer` takes, if it is one of these."""
    if not class_name:
        return next((family for family in FAMILIES if model_type in family.model_types), None)
    name = str(class_name).removesuffix("Fast")
    if _BERT_ALIASES.fullmatch(name):
        return BERT
    name = re.sub("^(Bart|Longformer)", "Roberta", name)
    return next((family for family in FAMILIES if family.name == name), None)


def that_rebuilds(pipeline: tokenizers.Tokenizer, special: Mapping[str, str]) -> dict[str, Any]:
    """The class, and its settings, under which `transformers` does just what `pipeline` does."""
    template = _template.read(pipeline)
    ends = [pipeline.token_to_id(special.get(role, "")) for role in ("cls_token", "sep_token")]
    for family in FAMILIES:
        if not (family.row and family.suits(pipeline) and family.special_tokens.keys() <= special.keys()):
            continue
        if template not in (family.row(*ends), family.row(*ends).without_segments()):
            continue
        if family.rebuild is None:
            return {"tokenizer_class": family.name}
        steps = settings(pipeline.normalizer), settings(pipeline.pre_tokenizer)
        for prefix in False, True:
            trial = tokenizers.Tokenizer(pipeline.model)
            trial.normalizer = pipeline.normalizer
            family.rebuild(trial, {"add_prefix_space": prefix})
            if (settings(trial.normalizer), settings(trial.pre_tokenizer)) == steps:
                return {"tokenizer_class": family.name, "add_prefix_space": prefix}
    return {"tokenizer_class": GENERIC_CLASSES[0]}
