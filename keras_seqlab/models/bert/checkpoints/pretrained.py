"""`from_pretrained` and `save_pretrained`, which `BertEncoder` and `BertTask` take as their methods.

A model gives `_kind`, which names its head in a table, and `_shaped_like`, which makes one to be filled.
"""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, TypeVar

import keras
from tokenizers.pre_tokenizers import ByteLevel

from keras_seqlab._files import PathLike
from keras_seqlab._hub import Source
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.models.bert import labelled, rows
from keras_seqlab.models.bert.checkpoints import configuration, files, sentence_transformers, weights

_Model = TypeVar("_Model", bound=keras.Model)
_NAMES_SHOWN = 12


def from_pretrained(
    cls: type[_Model],
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    **options: Any,
) -> _Model:
    """Loads a model from a folder or the Hugging Face Hub, with this class's head if the checkpoint has one.

    The checkpoint may be a BERT, DistilBERT, RoBERTa, XLM-RoBERTa, ELECTRA, MPNet or ModernBERT. Its sizes,
    dropout rates, activation, epsilon and label names are kept. The weights follow Keras's dtype policy,
    whatever the file holds.

    It reads config.json with model.safetensors or its shards, in float32, float16 or bfloat16. Normalization
    weights may be named `gamma` and `beta`, and a prefix such as `bert.` is optional. Nothing is unpickled,
    and no code from the checkpoint runs. One that comes with code loads as its plain architecture, with a
    warning. A truncated file, a missing shard, or a shape that contradicts config.json raises an error, and
    the sizes are checked before the model is built.

    A warning lists the weights that are randomly initialized or unused, and `loading_report` keeps their
    names. `transformers` saves no pooler with a tagger, a span model or an MLM head alone, so the pooler is
    listed for those, although their outputs do not depend on it. ELECTRA's replaced-token head is never used.

    For a classifier or a tagger, the labels that you pass decide what happens to the head:

    - With no labels, or the same number of classes, the head and its labels are kept. If the checkpoint has
      no head, a new one has two classes by default.
    - With the checkpoint's labels in another order, the head is kept and reordered to match.
    - With as many labels under other names, the head is kept and renamed. There is a warning unless its names
      were "LABEL_0" and so on.
    - With another number of labels, the head is randomly initialized. The same holds if you load a tagger as
      a classifier, or the reverse.

    If the checkpoint's `id2label` skips an id or repeats a name, you have to pass `labels`.

    An unknown name or revision raises an error. A file on the Hub counts as absent only after the HTTP status
    404, which the cache remembers. If the cache knows nothing about a file:

    - The status 429 or 5xx, or a timeout, raises a `ConnectionError`.
    - Offline, config.json, the weights and the vocabulary raise a `ConnectionError` too.
    - Offline, so does tokenizer_config.json. If config.json is cached, as it is after a download of the whole
      model, there is only a warning.
    - Offline, the tokenizer's other files, which few models have, count as absent.

    Args:
        name_or_folder: A folder, or a name such as "google-bert/bert-base-uncased".
        revision: A branch, tag or commit on the Hub.
        subfolder: Where the files are within the folder or the Hub repository.
        token, cache_dir, local_files_only: As in `huggingface_hub.hf_hub_download`. They have no effect for a
            local folder.
        **options: This class's own arguments, such as `labels`, and the encoder's `dropout`,
            `attention_dropout` and `dtype`. They override the checkpoint's.

    Example:
        >>> ksl.models.BertEncoder(20, 1, 2, 8, 16).save_pretrained("bert")
        >>> ksl.models.BertEncoder.from_pretrained("bert").loading_report
        LoadingReport(fresh=(), unused=())
    """
    source = Source(name_or_folder, revision, subfolder, token, cache_dir, local_files_only)
    checkpoint = files.Checkpoint(source)
    model = cls._shaped_like(checkpoint, options)
    table, head = checkpoint.table, getattr(model, "_head_entry", checkpoint.table.heads["encoder"])
    if model is encoder_of(model):
        model._checkpoint_modules = sentence_transformers.wishes(source)
    slots = weights.encoder_slots(table, encoder_of(model)) | weights.slots(model, head.layers)
    if model._kind in labelled.COUNT_ARGUMENTS:
        report = labelled.load(model, slots, checkpoint)
    else:
        report = weights.load(slots, checkpoint, skip=checkpoint.foreign_head(model._kind))
    report = dataclasses.replace(report, fresh=report.fresh + getattr(model, "_beyond_checkpoints", ()))
    model.loading_report = report
    reads_pooler = head.reads_pooler or getattr(model, "next_sentence", False)
    idle = () if reads_pooler else tuple(name for name in report.fresh if name.startswith("pooler."))
    needed = tuple(name for name in report.fresh if name not in idle)
    if not table.heads["classifier"].reads_pooler:
        idle = ()  # no later task would read it either
    findings = {
        "These weights are randomly initialized, so train the model before you rely on them": needed,
        "These weights are randomly initialized, but this model's outputs do not depend on them": idle,
        "These weights of the checkpoint go unused": report.unused,
    }
    if lines := [f"{finding}: {_listed(names)}." for finding, names in findings.items() if names]:
        warnings.warn(f"{cls.__name__} from '{source}'. {' '.join(lines)}", stacklevel=2)
    return model


def save_pretrained(self: Any, folder: PathLike, *, tokenizer: Tokenizer | None = None) -> None:
    """Writes a checkpoint that `from_pretrained` and `transformers` open, in float32, with LoRA merged.

    If it fails, `folder` stays as it was. To keep the optimizer too, or to save a quantized model, use
    `save`.

    The architecture stays the same. An encoder's pooler is always written, so that the checkpoint can later
    train a classifier. `transformers` reports it as unexpected where its own class has none, which is
    harmless. The two unused position embeddings of RoBERTa, XLM-RoBERTa and MPNet are written as zeros.

    Args:
        folder: Where to write. Other files in it are kept.
        tokenizer: Saved beside the model, if given.
    """
    encoder = encoder_of(self)
    table, pad_token_id = encoder._table, encoder._variant.pad_token_id
    if tokenizer is not None:
        rows.check_tokenizer(tokenizer, encoder.vocabulary_size)
        pad_token_id = pad_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    head, prefix = table.heads[self._kind], ""
    config = {"architectures": [head.class_name], **configuration.of_encoder(table, encoder, pad_token_id)}
    if encoder is not self:
        config, prefix = config | self._head_config(), table.prefix
    slots = {
        prefix + name: slot for name, slot in weights.encoder_slots(table, encoder, pad_token_id).items()
    }
    tensors = {name: slot.read() for name, slot in (slots | weights.slots(self, head.layers)).items()}
    for_tokenizer = {"model_max_length": encoder.max_sequence_length}
    if (
        self._kind == "tagger"
        and tokenizer is not None
        and isinstance(tokenizer._pipeline.pre_tokenizer, ByteLevel)
    ):
        for_tokenizer["add_prefix_space"] = True  # as the tagger read each word
    if (
        self is encoder
        and self._checkpoint_modules
        and not Path(folder, "modules.json").expanduser().exists()
    ):
        warnings.warn(
            "This encoder came with the pooling and the other modules of sentence-transformers, which it "
            "does not write. To keep them, load and save it as a `ksl.models.BertEmbedder`.",
            stacklevel=2,
        )
    files.write(folder, config, tensors, tokenizer, for_tokenizer)


def encoder_of(model: Any) -> Any:
    return model.encoder if hasattr(model, "_head_entry") else model


def _listed(names: tuple[str, ...]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more in `loading_report`" if rest > 0 else "")
