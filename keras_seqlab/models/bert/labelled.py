"""What the classifier and the tagger share: names for a head's outputs, in arguments and in checkpoints."""

import numbers
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_seqlab import _checks, _limits
from keras_seqlab._types import Config
from keras_seqlab.data._checks import brief, strings
from keras_seqlab.models.bert.checkpoints import weights
from keras_seqlab.models.bert.checkpoints.files import Checkpoint

COUNT_ARGUMENTS = {"classifier": "num_classes", "tagger": "num_tags"}  # by `_kind`


def names(argument: str, count: int | None, labels: Iterable[str] | None, model: Any = None) -> tuple:
    if labels is None:
        if not isinstance(count, numbers.Number):
            raise ValueError(
                f"Give `{argument}` a number, or list the names in `labels=`. Received: {brief(count)}."
            )
        width = 1 if model is None else model.encoder.hidden_dim
        _limits.check_weights(model, _checks.count(argument, count) * width)
        return _numbered(int(count))
    if isinstance(labels, set | frozenset):
        raise TypeError("`labels` is a set, whose order changes from run to run. Pass `sorted(labels)`.")
    found = tuple(map(str, strings("labels", labels)))
    if repeated := [name for name, times in Counter(found).items() if times > 1]:
        raise ValueError(f"`labels` repeats {brief(repeated)}. List each name once, in order of id.")
    if not found or count not in (None, len(found)):
        raise ValueError(f"`labels` has {len(found)} names, and `{argument}` is {count}. Name each output.")
    if not all(name.strip() for name in found):
        warnings.warn(
            "`labels` holds a blank name, so the model will learn it as a class. If it comes from empty "
            "cells in a table, leave out those examples.",
            stacklevel=2,
        )
    return found


def ids(labels: tuple[str, ...], given: Iterable[Any], name: str) -> list[int]:
    """Ids for labels that come as names or as ids."""
    known: dict[Any, int] = {label: index for index, label in enumerate(labels)}
    known |= {index: index for index in range(len(labels))}
    found = []
    for index, entry in enumerate(given):
        label = entry.item() if isinstance(entry, np.generic) else entry
        if not isinstance(label, str | numbers.Real) or label not in known:
            raise ValueError(
                f"`{name}[{index}]` is {brief(label)}, which is neither one of the model's `labels`, "
                f"{brief(labels)}, nor an id under {len(labels)}. Correct it, or list it in "
                "`labels` when you make the model."
            )
        found.append(known[label])
    return found


def head_arguments(kind: str, checkpoint: Checkpoint, options: Config, **if_kept: Any) -> Config:
    """The user's `options` over the checkpoint's. `if_kept` belongs to its head, and not to a new one."""
    stored, count = _stored(kind, checkpoint), options.get(COUNT_ARGUMENTS[kind])
    config, labels = checkpoint.config, options.get("labels")
    if labels is None and (count is None or (stored and count == len(stored))):
        if stored and config.get("id2label") and not _in_config(config):
            raise ValueError(
                f"`id2label` of '{checkpoint.source}' must give each id from 0 a name of its own. Found: "
                f"{brief(config['id2label'])}. Pass `labels=` to name its {len(stored)} outputs."
            )
        if stored:  # before a head is made for however many names there are
            kernel, _ = _tensors(kind, checkpoint)
            checkpoint.check_shape(kernel, (len(stored), checkpoint.shapes[kernel][1]))
        labels = stored or _numbered(2)  # two, as in `transformers`
    labels = names(COUNT_ARGUMENTS[kind], count, labels)
    defaults = if_kept if stored and len(stored) == len(labels) else {}
    key = checkpoint.table.heads[kind].dropout_key
    return {"head_dropout": key and config.get(*key), **defaults, **options, "labels": labels}


def load(model: Any, slots: dict[str, weights.Slot], checkpoint: Checkpoint) -> weights.LoadingReport:
    """As `weights.load`. The head is taken only if it is of this kind and size."""
    stored, head = _stored(model._kind, checkpoint), _tensors(model._kind, checkpoint)
    reads_another_layer = getattr(model, "_has_recurrent", False)
    if stored is None or len(stored) != len(model.labels) or reads_another_layer:
        return weights.load(slots, checkpoint, skip=head)
    report = weights.load(slots, checkpoint)
    if sorted(stored) == sorted(model.labels):
        for name in head:  # the user may list them in another order
            slots[name].write(slots[name].read()[[stored.index(label) for label in model.labels]])
    elif stored != _numbered(len(stored)):
        warnings.warn(
            f"The head of '{checkpoint.source}' was trained for {brief(stored)}. Its outputs are now "
            f"named {brief(model.labels)}, in that order. Train it if they mean something else.",
            stacklevel=3,
        )
    return report


def head_config(model: Any) -> Config:
    config: Config = {
        "id2label": dict(enumerate(model.labels)),
        "label2id": {label: index for index, label in enumerate(model.labels)},
    }
    if dropout_key := model._head_entry.dropout_key:
        key, default = dropout_key
        # None follows the encoder's dropout rate, even if that is overridden on loading.
        follows = default is None and model.head_dropout == model.encoder.dropout
        config[key] = None if follows else model.head_dropout
    return config


def _tensors(kind: str, checkpoint: Checkpoint) -> tuple[str, str]:
    name = checkpoint.table.heads[kind].layers["head"]
    return f"{name}.weight", f"{name}.bias"


def _stored(kind: str, checkpoint: Checkpoint) -> tuple[str, ...] | None:
    """The labels of the checkpoint's head, if it has one of this kind."""
    table, config, (kernel, _) = checkpoint.table, checkpoint.config, _tensors(kind, checkpoint)
    if kernel not in checkpoint.shapes or checkpoint.foreign_head(kind):
        return None
    shape = checkpoint.shapes[kernel]
    checkpoint.check_shape(kernel, (shape[0] if shape else 1, config.get(*table.keys["hidden_dim"])))
    return _in_config(config) or _numbered(_checks.count(COUNT_ARGUMENTS[kind], shape[0]))


def _in_config(config: Config) -> tuple[str, ...]:
    """The names in order of id, or none unless each id from 0 has one of its own."""
    given = config.get("id2label")
    if not isinstance(given, dict) or set(given) != set(map(str, range(len(given)))):
        return ()
    found = tuple(str(given[str(index)]) for index in range(len(given)))
    return found if len(set(found)) == len(found) else ()


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))
