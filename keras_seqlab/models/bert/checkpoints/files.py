"""Reading and writing a checkpoint's files. Nothing is unpickled, and no code in them runs."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from keras_seqlab._files import PathLike, staged
from keras_seqlab._hub import Source, read_json
from keras_seqlab._types import Config, Shape
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.models.bert.checkpoints import configuration

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_SHARDS = 10_000
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


class Checkpoint:
    """A model's configuration, and its tensors, which are read one at a time.

    Attributes:
        config: The content of config.json.
        table: Its architecture.
        shapes: Each tensor's shape, by today's name without the table's prefix. The MLM decoder's matrix
            is among them only if it is not tied to the embedding.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        path = source.find("config.json")
        if path is None:
            at = f" at {source.revision!r}" if source.revision else ""
            raise FileNotFoundError(
                f"'{source}' has no config.json{at}. Give a model's "
                "name, or a folder written by `save_pretrained`. For .keras files, use Keras's `load_model`."
            )
        self.config = read_json(path)
        self.table = configuration.architecture_of(self.config, source)  # before the large download

        self.shapes: dict[str, Shape] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(source):
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118, the file is no dictionary
                    if (name := _canonical(key.removeprefix(self.table.prefix))) not in self.table.ignored:
                        self.shapes[name] = tuple(file.get_slice(key).get_shape())
                        self._places[name] = path, key
                        # The file's size bounds every other shape.
                        if 0 in self.shapes[name] and any(self.shapes[name]):
                            raise ValueError(
                                f"'{path}' stores {key} in the empty shape {self.shapes[name]}. Download or "
                                "save it again."
                            )
        for copy, original in self.table.tied.items():
            is_bias = copy.endswith("bias")
            if copy not in self.shapes or not (is_bias or self.config.get("tie_word_embeddings", True)):
                continue
            if original not in self.shapes or np.array_equal(self.read(copy), self.read(original)):
                self.shapes.setdefault(original, self.shapes.pop(copy))
                self._places.setdefault(original, self._places.pop(copy))
            elif is_bias:  # `transformers` computes with the decoder's, so the other one goes unused
                self.shapes[original], self.shapes[copy] = self.shapes[copy], self.shapes[original]
                self._places[original], self._places[copy] = self._places[copy], self._places[original]

    def check_shape(self, name: str, needed: Shape) -> None:
        if self.shapes.get(name, needed) != needed:
            raise ValueError(
                f"'{self.source}' stores {self.stored_name(name)} in the shape {self.shapes[name]}, but the "
                f"model needs {needed}. Unless you overrode a size, config.json and the weights come from "
                "different models: download or save them again."
            )

    def foreign_head(self, kind: str) -> tuple[str, ...]:
        """The tensors that have the names of this kind of head, but belong to another kind."""
        heads, classes = self.table.heads, self.config.get("architectures") or []
        name = heads[kind].layers.get("head")
        owners = [head for head in heads.values() if head.class_name in classes]
        is_foreign = name and any(head != heads[kind] and head.layers.get("head") == name for head in owners)
        return (f"{name}.weight", f"{name}.bias") if is_foreign else ()

    def stored_name(self, name: str) -> str:
        return self._places[name][1]

    def read(self, name: str) -> np.ndarray:
        path, key = self._places[name]
        # The pages of a mapped file count as this process's memory until it is closed.
        with _open(path) as file:
            dtype = file.get_slice(key).get_dtype()
            if dtype not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(
                    f"'{path}' stores {key} as {dtype}, so it is quantized. Load the original model instead."
                )
            return file.get_tensor(key)


def write(
    folder: PathLike,
    config: Config,
    tensors: Mapping[str, np.ndarray],
    tokenizer: Tokenizer | None,
    tokenizer_config: Config,
) -> None:
    with staged(folder) as stage:
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
            path = stage / "tokenizer_config.json"
            _write_json(path, read_json(path) | tokenizer_config)
        _write_json(stage / "config.json", config)
        safetensors.numpy.save_file(dict(tensors), stage / _WEIGHTS, metadata={"format": "pt"})
        # safetensors ignores the umask, and would leave the file to its owner alone.
        (stage / _WEIGHTS).chmod((stage / "config.json").stat().st_mode)


def _write_json(path: Path, content: Config) -> None:
    text = json.dumps(content, indent=2, default=float)  # a dropout rate may be a NumPy number
    path.write_text(text + "\n", encoding="utf-8", newline="\n")


def _canonical(key: str) -> str:
    owner, dot, leaf = key.rpartition(".")
    return owner + dot + _OLD_NAMES.get(leaf, leaf)


def _open(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, framework="np")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"'{path}' is cut off or damaged ({path.stat().st_size:,} bytes; {error}). Delete it, and "
            "download or save it again. A Git clone needs `git lfs pull`."
        ) from None


def _weight_files(source: Source) -> list[Path]:
    path = source.find(_WEIGHTS, _INDEX)
    if path is None:
        raise FileNotFoundError(
            f"'{source}' has no {_WEIGHTS}. Any weights in pytorch_model.bin are a pickle, which can run "
            "code, so they are never opened. If you trust them, load the model in `transformers` and write "
            "it again with its `save_pretrained`. On the Hub, a `revision` may hold converted weights."
        )
    if path.name == _WEIGHTS:
        return [path]
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
        raise ValueError(f"'{path}' needs a `weight_map` from tensors to the files beside it. Save it again.")
    names = sorted(set(places.values()))
    if len(names) > _MOST_SHARDS:
        raise ValueError(
            f"'{path}' lists {len(names):,} files, over the limit of {_MOST_SHARDS:,}. Save it again."
        )
    shards = {name: source.find(name) for name in names}
    if missing := [name for name, shard in shards.items() if shard is None]:
        raise FileNotFoundError(f"'{source}' lacks {missing}, which its index lists. Copy every shard.")
    return [shard for shard in shards.values() if shard]
