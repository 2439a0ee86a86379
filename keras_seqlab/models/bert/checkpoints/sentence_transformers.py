"""What a sentence-transformers checkpoint puts around its encoder: modules.json and the files it names."""

import contextlib
import dataclasses
import json
import math
import types
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.numpy

from keras_seqlab._files import PathLike, staged
from keras_seqlab._hub import Source, read_bytes, read_json
from keras_seqlab._types import Config
from keras_seqlab.data._checks import brief
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.models.bert import pooling, rows
from keras_seqlab.models.bert.checkpoints import files, weights

# By Keras's name. Each is the same function there as in PyTorch with its default arguments.
ACTIVATIONS = {
    "linear": "torch.nn.modules.linear.Identity",
    **{
        name.lower(): f"torch.nn.modules.activation.{name}"
        for name in ("Tanh", "ReLU", "ReLU6", "GELU", "SiLU", "Mish", "ELU", "SELU", "Sigmoid", "Softplus")
    },
}
# The older layout has a flag for each mode, and joins them in this order.
_FLAGS = dict(
    zip(
        pooling.MODES,
        (
            "cls_token",
            "max_tokens",
            "mean_tokens",
            "mean_sqrt_len_tokens",
            "weightedmean_tokens",
            "lasttoken",
        ),
        strict=True,
    )
)
_ENCODER_FILES = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")
)
_MODEL_FILE = "config_sentence_transformers.json"
# Settings that we take only at these values. Any other that we do not read has to be empty.
_PLAIN: dict[str, Config] = {
    "Transformer": {
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    },
    "Pooling": {},
    **dict.fromkeys(
        ("Dense", "Normalize"),
        dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding"),
    ),
}


@dataclasses.dataclass(frozen=True)
class Modules:
    """What a checkpoint asks for.

    Attributes:
        source: The checkpoint.
        encoder: Where its encoder lies.
        projections: Where each `Dense` module lies.
        arguments: Those of `BertEmbedder`.
    """

    source: Source
    encoder: Source
    projections: tuple[Source, ...]
    arguments: Config

    def projection_files(self) -> list[Path]:
        paths = [source.find(files._WEIGHTS) for source in self.projections]
        if None in paths:
            raise FileNotFoundError(
                f"'{self.projections[paths.index(None)]}' has no {files._WEIGHTS}. Any weights in "
                "pytorch_model.bin are a pickle, which can run code, so they are never opened. If you trust "
                "them, load the model in sentence-transformers and write it again with its `save_pretrained`."
            )
        return [path for path in paths if path]


def read(source: Source) -> Modules | None:
    """The checkpoint's modules, or None if it lists none. It reads no weights."""
    if (path := source.find("modules.json")) is None:
        return None
    kinds, places = _listed(source, path)
    middle = kinds[2 : len(kinds) - (kinds[-1:] == ["Normalize"])]
    if kinds[:2] != ["Transformer", "Pooling"] or set(middle) - {"Dense"}:
        raise ValueError(
            f"'{source}' has the modules {kinds}. `BertEmbedder` computes a Transformer, then Pooling, any "
            "number of Dense, and at most a Normalize. Choose such a checkpoint."
        )
    projections = tuple(places[2 : 2 + len(middle)])
    arguments = _model_arguments(source) | _encoder_arguments(places[0]) | _pooling_arguments(places[1])
    arguments |= {"projections": list(map(_projection, projections)), "normalize": kinds[-1] == "Normalize"}
    if arguments["normalize"]:
        _refuse_others(places[-1], "Normalize", read_json(places[-1].find("config.json")))
    return Modules(source, places[0], projections, arguments)


def tokenizer_limit(source: Source) -> int | None:
    """The tokenizer's maximum length, which counts unless the modules name another."""
    config = read_json(source.find("tokenizer_config.json"))
    if config.get("truncation_side", "right") != "right":
        raise ValueError(
            f"'{source}' cuts the start of a long text, but this library can only cut its end. Choose "
            "another checkpoint."
        )
    limit = config.get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and limit < 2**31 else None  # 1e30 stands for none


def load_projection(path: Path, layer: Any) -> None:
    """Fills the `Dense` layer with the weights of a module."""
    slots = _slots(layer)
    with files._open(path) as file:
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118, it is no dictionary
    shapes, needed = ({name: each.shape for name, each in side.items()} for side in (stored, slots))
    if shapes != needed or any(values.dtype.kind in "biu" for values in stored.values()):
        raise ValueError(
            f"'{path}' stores {shapes}, but the projection needs floats in {needed}. If you overrode "
            "`pooling`, pass `projections` too. Otherwise download or save the checkpoint again."
        )
    for name, slot in slots.items():
        slot.write(stored[name])


@contextlib.contextmanager
def writing(folder: PathLike, model: Any) -> Iterator[Path]:
    """Writes an embedder's modules, and yields the folder for its encoder. All arrive together, or none.

    The layout is the older one, which every release of sentence-transformers opens.
    """
    modes = list(model.pooling)
    pooled: Config = {f"pooling_mode_{flag}": mode in modes for mode, flag in _FLAGS.items()}
    if modes != [mode for mode in _FLAGS if mode in modes]:
        pooled = {"pooling_mode": modes}  # flags have no order
    pooled |= {"word_embedding_dimension": model.encoder.hidden_dim, "include_prompt": model.include_prompt}
    modules: list[tuple[str, Config, dict[str, np.ndarray]]] = [("Pooling", pooled, {})]
    for layer, settings in zip(model.projection_layers, model.projections, strict=True):
        tensors = {name: slot.read() for name, slot in _slots(layer).items()}
        outputs, inputs = tensors["linear.weight"].shape
        config = {"in_features": inputs, "out_features": outputs, "bias": settings["use_bias"]}
        modules.append(
            ("Dense", config | {"activation_function": ACTIVATIONS[settings["activation"]]}, tensors)
        )
    modules += [("Normalize", {}, {})] * model.normalize

    with contextlib.ExitStack() as stack:
        root, listed = stack.enter_context(staged(folder)), [("Transformer", "")]
        for index, (kind, config, tensors) in enumerate(modules, 1):
            listed.append((kind, f"{index}_{kind}"))
            stage = stack.enter_context(staged(Path(folder, listed[-1][1])))
            files._write_json(stage / "config.json", config)
            if tensors:
                (stage / files._WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        entries = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(listed)
        ]
        (root / "modules.json").write_text(json.dumps(entries, indent=2) + "\n", "utf-8", newline="\n")
        reading = {"max_seq_length": model.max_length, "do_lower_case": model.lowercase}
        files._write_json(root / _ENCODER_FILES[0], reading)
        settings = {
            "prompts": dict(model.prompts),
            "default_prompt_name": model.default_prompt,
            "similarity_fn_name": model.similarity,
            "truncate_dim": model.truncate_dim,
        }
        files._write_json(root / _MODEL_FILE, settings)
        yield root


def wishes(source: Source) -> Modules | str | None:
    """For an encoder, which loads whatever is around it: the modules, or why they cannot be followed."""
    try:
        return read(source)
    except ValueError as error:
        return str(error)
    except OSError:  # offline, with a cache that holds the encoder alone
        return None


def warn_of_differences(
    asked: Modules | str,
    texts: list[str],
    inputs: list[rows.Row],
    tokenizer: Tokenizer,
    pooling: str,
    normalize: bool,
) -> None:
    """Says where `BertEncoder.embed`, with these arguments, gives other vectors than the checkpoint means."""
    if isinstance(asked, str):
        warnings.warn(
            f"These are not the vectors that the checkpoint's authors meant, and `ksl.models.BertEmbedder` "
            f"cannot give those either. {asked}",
            stacklevel=3,
        )
        return
    wanted = asked.arguments
    prompt, length = wanted["prompts"].get(wanted["default_prompt"]), wanted["max_length"] or math.inf
    lacks_prompt = prompt and not (
        wanted["include_prompt"] and all(text.startswith(prompt) for text in texts)
    )
    keeps_case = wanted["lowercase"] and tokenizer._ids(["A"], None) != tokenizer._ids(["a"], None)
    differences = {
        f"{' and '.join(map(repr, wanted['pooling']))} pooling": wanted["pooling"] != [pooling],
        "a dense projection": wanted["projections"],
        "vectors of length 1 (`normalize=True`)": wanted["normalize"] and not normalize,
        f"the first {wanted['truncate_dim']} features only": wanted["truncate_dim"],
        f"the prompt {prompt!r}": lacks_prompt,
        "lowercased text": keeps_case and any(text != text.lower() for text in texts),
        f"at most {length} tokens of a text": any(len(row["token_ids"]) > length for row in inputs),
    }
    if found := [difference for difference, applies in differences.items() if applies]:
        warnings.warn(
            f"'{asked.source}' asks for {', '.join(found)}, so these are not the vectors that its authors "
            "meant. `ksl.models.BertEmbedder.from_pretrained` follows the checkpoint.",
            stacklevel=3,
        )


def warn_if_not_followed(asked: Modules | str, given: Config) -> None:
    """For a `BertEmbedder` that is put by hand on the encoder of such a checkpoint."""
    if isinstance(asked, str):
        warnings.warn(
            f"This embedder leaves out the modules of its encoder's checkpoint. {asked}", stacklevel=3
        )
        return
    wanted = asked.arguments | {
        "max_length": min(asked.arguments["max_length"] or math.inf, given["max_length"])
    }
    names = (
        "pooling",
        "normalize",
        "truncate_dim",
        "max_length",
        "lowercase",
        "default_prompt",
        "include_prompt",
    )
    found = [f"{name}={wanted[name]!r}" for name in names if wanted[name] != given[name]]
    if found := found + ["its trained projections"] * bool(wanted["projections"]):
        warnings.warn(
            f"The encoder comes from '{asked.source}', which asks for {', '.join(found)}. "
            "`BertEmbedder.from_pretrained` follows the checkpoint, and takes the arguments that you do want "
            "to change.",
            stacklevel=3,
        )


def cross_encoder_wishes(source: Source) -> tuple[str, int | None]:
    """A saved `CrossEncoder`'s prompt before a query, and its most tokens in a pair."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):  # the classifier loads anyway
        config = read_json(source.find(_MODEL_FILE))
        if config.get("model_type") == "CrossEncoder":
            prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name"))
            return str(prompt or ""), tokenizer_limit(source)
    return "", None


def _listed(source: Source, path: Path) -> tuple[list[str], list[Source]]:
    """Each module's kind and place. A class of the checkpoint's own keeps its whole name."""
    try:
        entries = [(entry["type"], PurePosixPath(entry["path"])) for entry in json.loads(read_bytes(path))]
        kinds = [
            kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
            for kind, _ in entries
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"'{path}' must list modules in JSON, each with a `type` and a `path` ({error!r}). Download or "
            "save it again."
        ) from None
    places = []
    for _, folder in entries:
        if folder.is_absolute() or ".." in folder.parts or set(str(folder)) & set("\\:"):
            raise ValueError(f"'{path}' names '{folder}', which is outside the checkpoint. Save it again.")
        subfolder = "/".join((*Path(source.subfolder or "").parts, *folder.parts))
        places.append(dataclasses.replace(source, subfolder=subfolder or None))
    return kinds, places


def _model_arguments(source: Source) -> Config:
    config = read_json(source.find(_MODEL_FILE))
    if (kind := config.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise ValueError(f"'{source}' is a {kind}, not a SentenceTransformer. Choose one of those.")
    prompts = config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise ValueError(f"`prompts` of '{source}' must map names to texts. Found: {brief(prompts)}.")
    return {
        "prompts": {name: text or "" for name, text in prompts.items()},
        "default_prompt": config.get("default_prompt_name"),
        "similarity": config.get("similarity_fn_name") or "cosine",
        "truncate_dim": config.get("truncate_dim"),
    }


def _encoder_arguments(source: Source) -> Config:
    config = read_json(source.find(*_ENCODER_FILES))
    config.pop("unpad_inputs", None)  # it changes only the speed
    stored, fallback = config.pop("max_seq_length", None), tokenizer_limit(source)
    if not isinstance(stored, int | None):
        raise ValueError(f"`max_seq_length` of '{source}' must be an integer. Found: {brief(stored)}.")
    lowercase = bool(config.pop("do_lower_case", False))
    _refuse_others(source, "Transformer", config)
    return {"max_length": stored or fallback, "lowercase": lowercase}


def _pooling_arguments(source: Source) -> Config:
    config = _required_config(source)
    flagged = [mode for mode, flag in _FLAGS.items() if config.pop(f"pooling_mode_{flag}", False)]
    modes = config.pop("pooling_mode", None) or flagged or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if lacking := [mode for mode in modes if mode not in pooling.MODES]:
        raise ValueError(f"'{source}' pools by {lacking}. Choose a checkpoint with some of {pooling.MODES}.")
    include_prompt = bool(config.pop("include_prompt", True))
    for repeated in "embedding_dimension", "word_embedding_dimension":  # the encoder has it too
        config.pop(repeated, None)
    _refuse_others(source, "Pooling", config)
    return {"pooling": modes, "include_prompt": include_prompt}


def _projection(source: Source) -> Config:
    config = _required_config(source)
    function = str(config.pop("activation_function", ACTIVATIONS["tanh"]))
    by_class = {path.rpartition(".")[2]: name for name, path in ACTIVATIONS.items()}
    if not function.startswith("torch.") or (activation := by_class.get(function.rpartition(".")[2])) is None:
        raise ValueError(
            f"'{source}' has the activation {function!r}. Choose a checkpoint with one of {list(by_class)}."
        )
    units, use_bias = config.pop("out_features", None), config.pop("bias", True)
    config.pop("in_features", None)  # the weights' shape is checked instead
    _refuse_others(source, "Dense", config)
    return {"units": units, "activation": activation, "use_bias": use_bias}


def _required_config(source: Source) -> Config:
    if (path := source.find("config.json")) is None:
        raise ValueError(
            f"'{source}' has no config.json, though modules.json lists it. Copy the checkpoint with its "
            "subfolders."
        )
    return read_json(path)


def _refuse_others(source: Source, kind: str, unread: Config) -> None:
    for key, value in unread.items():
        if value and value != _PLAIN[kind].get(key):
            raise ValueError(
                f"The {kind} module of '{source}' has {key}={brief(value)}, a setting that `BertEmbedder` "
                "lacks. Choose a checkpoint without it."
            )


def _slots(layer: Any) -> dict[str, weights.Slot]:
    return weights.slots(types.SimpleNamespace(linear=layer), {"linear": "linear"})
