"""BERT for sentence embeddings: one vector a text, for search, clustering and comparing."""

import numbers
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _export, _limits, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._files import PathLike
from keras_seqlab._hub import Source
from keras_seqlab._types import Config, Tensor
from keras_seqlab.data import BucketedDataset
from keras_seqlab.data._checks import brief, strings
from keras_seqlab.data.tokenizers.base import Tokenizer, as_list
from keras_seqlab.losses.ranking import MultipleNegativesRanking, unit_length
from keras_seqlab.models.bert import pairs, rows
from keras_seqlab.models.bert import pooling as poolings
from keras_seqlab.models.bert.checkpoints import pretrained, sentence_transformers
from keras_seqlab.models.bert.checkpoints.architecture import Head
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.layout import Layout
from keras_seqlab.models.bert.task import BertTask

_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_FIXED = ("pooling", "projections", "normalize", "truncate_dim")
# Attributes that users of sentence-transformers set out of habit, and ours for the same.
_OTHER_NAMES = {
    "max_seq_length": "max_length",
    "default_prompt_name": "default_prompt",
    "similarity_fn_name": "similarity",
}


@register
class BertEmbedder(BertTask):
    """One vector for each text, as in sentence-transformers: `normalize(projections(pool(tokens)))`.

    `compile()` supplies `BertAdam` at a constant learning rate of 3e-5, and the loss
    `ksl.losses.MultipleNegativesRanking`.

    An embedder can be part of a larger Keras model, be saved as a `.keras` file, and be frozen, quantized or
    trained with LoRA. It exports with one output, which ONNX names `embeddings`. A direct call and an export
    start from token ids, so they apply no prompt, lowercasing or truncation.

    `from_pretrained` takes the settings below from the checkpoint. If you put an embedder on such a
    checkpoint's encoder yourself, it warns about the settings that differ.

    Args:
        encoder: A `BertEncoder`.
        pooling: How the tokens' vectors are combined, special tokens included. One of "mean", "max", "cls"
            (the first token), "lasttoken", "mean_sqrt_len_tokens" (the sum divided by the square root of the
            count) and "weightedmean" (the n-th token has the weight n). For a list, the results are
            concatenated.
        projections: Dense layers after the pooling. Each is a number of units, or a dictionary such as
            `{"units": 256, "activation": "tanh", "use_bias": True}`.
        normalize: Scale each vector to length 1, so that dot products are cosines.
        truncate_dim: Keep only this many features. As in sentence-transformers, this comes after `normalize`.
        max_length: The most tokens in a text, including special tokens and a prompt. By default, the
            encoder's `max_sequence_length`.
        lowercase: Whether `embed` and `make_dataset` lowercase a text before the tokenizer sees it.
        prompts: Named prefixes that can be put before a text, such as `{"query": "query: "}`.
        default_prompt: The name of the prompt that is used unless another is asked for.
        include_prompt: Whether a prompt's tokens are pooled. The text attends to them either way.
        similarity: How the vectors are meant to be compared: "cosine", "dot", "euclidean" or "manhattan".
            It is kept for whoever reads the checkpoint, and changes no vector.

    Attributes:
        output_dim: The number of features in a vector.

    Call arguments:
        inputs: The encoder's dictionary, as `tokenizer(texts)` returns it. An optional `pooling_mask`,
            (batch, time), is false at tokens that are not to be pooled. To leave out a prompt, make it false
            at the first special token and at the prompt's tokens.

    Returns:
        Vectors, (batch, output_dim), or (batch, examples, output_dim) for packed sequences. They are float32
        even under mixed precision.

    Example:
        >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] a cat".split())
        >>> model = ksl.models.BertEmbedder(ksl.models.BertEncoder(7, 1, 2, 8, 16), projections=[4])
        >>> model.embed(["A cat", "cat"], tokenizer).shape
        (2, 4)
    """

    _kind = "encoder"  # config.json and the weights beside it are those of a bare encoder
    _returns = "values"
    _output_name = "embeddings"

    def __init__(
        self,
        encoder: BertEncoder,
        *,
        pooling: str | Sequence[str] = "mean",
        projections: Sequence[int | Mapping[str, Any]] = (),
        normalize: bool = False,
        truncate_dim: int | None = None,
        max_length: int | None = None,
        lowercase: bool = False,
        prompts: Mapping[str, str] | None = None,
        default_prompt: str | None = None,
        include_prompt: bool = True,
        similarity: str = "cosine",
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        modes: Any = pooling if isinstance(pooling, list | tuple) and pooling else [pooling]
        self.pooling = tuple(_checks.one_of("pooling", mode, poolings.MODES) for mode in modes)
        listed = projections if isinstance(projections, list | tuple) else [projections]
        self.projections = [_projection(entry) for entry in listed]
        self.normalize, self.lowercase = bool(normalize), bool(lowercase)
        self.truncate_dim = None if truncate_dim is None else _checks.count("truncate_dim", truncate_dim)
        positions = encoder.max_sequence_length
        self.max_length = positions if max_length is None else _checks.count("max_length", max_length)
        if self.max_length > positions:
            raise ValueError(
                f"`max_length` is {max_length}, but the model has {positions} positions. Lower it."
            )
        self.prompts = _checked_prompts({} if prompts is None else prompts)
        self.default_prompt = _checks.one_of("default_prompt", default_prompt, [None, *self.prompts])
        self.include_prompt = bool(include_prompt)
        self.similarity = _checks.one_of("similarity", similarity, _SIMILARITIES)

        width = encoder.hidden_dim * len(self.pooling)
        self.projection_layers: list[keras.Layer] = []
        for index, settings in enumerate(self.projections):
            _limits.check_weights(self, width * settings["units"])
            activation = _export.activation(keras.activations.get(settings["activation"]))
            layer = keras.layers.Dense(
                **dict(settings, activation=activation), dtype=self.dtype_policy, name=f"projection_{index}"
            )
            layer.build((None, width))
            self.projection_layers.append(layer)
            _backend.track(self, layer.name, layer)
            width = layer.units
        self.output_dim = min(width, self.truncate_dim or width)
        self.build()
        if encoder._checkpoint_modules is not None:
            sentence_transformers.warn_if_not_followed(encoder._checkpoint_modules, self._settings_config())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OTHER_NAMES:
            raise AttributeError(f"A `BertEmbedder` has no `{name}`. Set `{_OTHER_NAMES[name]}` instead.")
        if name in _FIXED and name in vars(self) and value != vars(self)[name]:
            raise AttributeError(
                f"`{name}` is fixed once the model is made, since compiled code holds it. Pass "
                f"`{name}={value!r}` to `BertEmbedder.from_pretrained`, or to `BertEmbedder(model.encoder)`."
            )
        super().__setattr__(name, value)

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        counted = inputs.get("pooling_mask") if isinstance(inputs, Mapping) else None
        if counted is not None:
            inputs = {key: steps for key, steps in inputs.items() if key != "pooling_mask"}
        owned, outside = _tokens_of_each_text(inputs)
        # The pooling needs no pooler, so the encoder is not told of every text's first token.
        tokens = self._encode_tokens({k: v for k, v in inputs.items() if k != "cls_positions"}, training)

        exact = keras.backend.result_type(self.compute_dtype, "float32")
        counted = _masks.resolve(inputs["token_ids"], counted, name="pooling_mask")
        vectors = poolings.pool(self.pooling, ops.cast(tokens, exact), owned, counted)
        vectors = vectors[:, 0] if outside is None else _checks.nan_where(outside, vectors)
        for layer in self.projection_layers:
            vectors = ops.cast(layer(vectors), exact)
        vectors = unit_length(vectors) if self.normalize else vectors
        return vectors if self.truncate_dim is None else vectors[..., : self.truncate_dim]

    def embed(
        self,
        texts: rows.Texts,
        tokenizer: Tokenizer,
        *,
        truncate: bool = True,
        prompt: str | None = None,
        max_length: int | None = None,
        batch_size: int = 32,
    ) -> np.ndarray:
        """Returns a vector for each text: (texts, output_dim), or (output_dim,) for a single string.

        White space around a text reaches the tokenizer unchanged, as in sentence-transformers 6. A special
        token that is typed in a text, such as `[SEP]`, is read as that token.

        Args:
            texts: A string, or a list of strings.
            tokenizer: The model's tokenizer.
            truncate: Whether to drop the end of a text of over `max_length` tokens, as sentence-transformers
                does. With False, such a text raises an error.
            prompt: The name of one of the model's `prompts`, or a prefix to put before each text, such as
                "query: ". By default, the model's `default_prompt` if it has one. Pass "" for no prompt.
            max_length: The most tokens of a text. By default, the model's `max_length`.
            batch_size: How many sequences run together. Short texts are packed into one sequence, where each
                attends only to itself. That saves padding and compiling, so pass many texts in one call. Each
                text gets the vector that it would get alone, up to rounding.
        """
        limit = rows.row_limit(self.encoder, tokenizer, self.max_length if max_length is None else max_length)
        inputs = self._rows(as_list("texts", texts), tokenizer, prompt, limit, truncate)
        vectors = np.zeros((len(inputs), self.output_dim), "float32")
        # The maximum would take a copy of a shared row for each of its texts.
        may_share = type(self) is BertEmbedder and "max" not in self.pooling and len(inputs) > 1
        share_rows = may_share and self.encoder._is_unobserved(self.encoder.blocks)
        lengths, room = [len(row["token_ids"]) for row in inputs], min(limit, rows._SHARED_ROW) * share_rows
        long = [index for index, length in enumerate(lengths) if length > room]
        for place, vector in rows.predict(self, [inputs[index] for index in long], batch_size, limit):
            vectors[long[place]] = vector
        groups = list(rows._groups(lengths, room))
        packed = [pairs.packed([inputs[index] for index in group]) for group in groups]
        for place, found in rows.predict(self, packed, batch_size, limit):
            vectors[groups[place]] = found[: len(groups[place])]
        return vectors[0] if isinstance(texts, str) else vectors

    def make_dataset(
        self,
        anchors: Iterable[str],
        positives: Iterable[str],
        tokenizer: Tokenizer,
        negatives: Iterable[str | Iterable[str] | None] | None = None,
        *,
        anchor_prompt: str | None = None,
        positive_prompt: str | None = None,
        max_length: int | None = None,
        truncate: bool = True,
        **options: Any,
    ) -> BucketedDataset:
        """Returns batches for `fit` and `evaluate`, in which each anchor has to pick out its own positive.

        Examples with a text in common never share a batch, because the positive of one would count as a
        negative of the other. Texts with the same tokens count as the same. A text that occurs in many
        examples therefore forces more and smaller batches.

        Each epoch holds every example once, in new batches of nearly equal size. The texts of a batch are
        packed into a few sequences, and go through the encoder in one call. On several devices, each device
        gets whole examples. Where each computes its own loss, its negatives are those on that device.

        Args:
            anchors: Texts, such as queries.
            positives: For each anchor, a text whose vector should be close to the anchor's.
            tokenizer, max_length, truncate: As in `embed`.
            negatives: For each anchor, a wrong text or a list of them. Every anchor of the batch is compared
                with them. None, blank texts, and repeats of another text of the same example are left out.
            anchor_prompt, positive_prompt: As `prompt` in `embed`. Negatives get the prompt of the positives.
            **options: `batch_size` (the most examples in a batch), `seed`, `shuffle`, `workers`,
                `use_multiprocessing` and `max_queue_size`. For `validation_data`, pass `shuffle=False` to get
                the same batches in each epoch.
        """
        limit = rows.row_limit(self.encoder, tokenizer, self.max_length if max_length is None else max_length)
        queries, answers = (
            strings(name, _entries(name, texts))
            for name, texts in (("anchors", anchors), ("positives", positives))
        )
        rows.same_count(anchors=queries, positives=answers)
        wrong = [()] * len(queries) if negatives is None else _entries("negatives", negatives)
        rows.same_count(anchors=queries, negatives=wrong)
        candidates = [
            [answer, *filter(str.strip, as_list(f"negatives[{index}]", () if others is None else others))]
            for index, (answer, others) in enumerate(zip(answers, wrong, strict=True))
        ]
        query_rows = self._rows(queries, tokenizer, anchor_prompt, limit, truncate)
        flat = [text for texts in candidates for text in texts]
        candidate_rows = iter(self._rows(flat, tokenizer, positive_prompt, limit, truncate))
        examples = [
            pairs.example([(query, row), *((text, next(candidate_rows)) for text in texts)])
            for query, row, texts in zip(queries, query_rows, candidates, strict=True)
        ]
        return pairs.PairDataset(examples, **options)

    def _rows(
        self, texts: list[str], tokenizer: Tokenizer, prompt: str | None, limit: int, truncate: bool
    ) -> list[rows.Row]:
        prefix = self._prompt_text(prompt)
        texts = [prefix, *(prefix + text for text in texts)]
        prefix, *texts = _lowercased(texts, tokenizer) if self.lowercase else texts
        prompt_ids = tokenizer._ids([prefix], None)[0] if prefix else []
        if tokenizer._length([prompt_ids]) >= limit:
            raise ValueError(
                f"The prompt fills all {limit} tokens of a text. Shorten it, or raise `max_length`."
            )
        inputs = rows.whole_texts(tokenizer, texts, None, limit, truncate)
        if self.include_prompt:
            return inputs
        # The first special token counts as part of the prompt, as in sentence-transformers.
        skipped = tokenizer._start() + len(prompt_ids) if prefix else 0
        return [row | {"pooling_mask": np.arange(len(row["token_ids"])) >= skipped} for row in inputs]

    def _prompt_text(self, prompt: str | None) -> str:
        if prompt is None:
            default = _checks.one_of("default_prompt", self.default_prompt, [None, *self.prompts])
            return "" if default is None else self.prompts[default]
        if not isinstance(prompt, str):
            raise TypeError(f"A prompt is one string for all the texts. Received: {brief(prompt)}.")
        if prompt not in self.prompts and re.fullmatch(r"[\w-]+", prompt, re.ASCII):
            raise ValueError(
                f"This model has no prompt named {prompt!r}; its `prompts` are {list(self.prompts)}. To use "
                f"it as a prefix, add its separator, as in '{prompt}: '."
            )
        return self.prompts.get(prompt, prompt)

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, with a default optimizer and a default loss that suit `make_dataset`."""
        metrics = keras.tree.flatten([args[1:3], kwargs.get("metrics"), kwargs.get("weighted_metrics")])
        if (loss is None or isinstance(loss, MultipleNegativesRanking)) and any(map(pairs.is_stock, metrics)):
            raise ValueError(
                "Keras's metrics would treat the vectors as predictions of the labels, which only say which "
                "texts belong together. Leave them out, and score a search with `ksl.metrics.recall_at_k`."
            )
        super().compile(optimizer, loss, *args, **kwargs)

    @property
    def _head_entry(self) -> Head:
        return super()._head_entry._replace(reads_pooler=False)

    def _compile_defaults(self) -> Config:
        return super()._compile_defaults() | {"loss": MultipleNegativesRanking()}

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: PathLike,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> Self:
        """Loads a sentence-transformers checkpoint with its modules and settings.

        It reads both the Hub's older layout and the one that sentence-transformers 6 saves. A checkpoint
        without modules.json gets the constructor's defaults, such as mean pooling, and its tokenizer's length
        limit if it has one.

        An unsupported module or setting, such as a `LayerNorm`, a `Router` or a residual projection, raises
        an error. So does a projection that is stored only as pytorch_model.bin, because a pickle can run
        code.

        Args:
            name_or_folder, revision, subfolder, token, cache_dir, local_files_only: As for `BertEncoder`.
            **options: This class's own arguments, and the encoder's `dropout`, `attention_dropout` and
                `dtype`. They override the checkpoint's. If you pass `projections`, they are randomly
                initialized.

        Example:
            >>> ksl.models.BertEncoder(20, 1, 2, 8, 16).save_pretrained("bert")
            >>> ksl.models.BertEmbedder.from_pretrained("bert", normalize=True).pooling
            ('mean',)
        """
        source = Source(name_or_folder, revision, subfolder, token, cache_dir, local_files_only)
        modules = sentence_transformers.read(source)
        stored = {} if modules is None else dict(modules.arguments)
        length = (
            sentence_transformers.tokenizer_limit(source) if modules is None else stored.pop("max_length")
        )
        # The projections' files come first, since a pickle should be refused before a large download.
        paths = [] if modules is None or "projections" in options else modules.projection_files()
        place = vars(source if modules is None else modules.encoder).copy()
        model = pretrained.from_pretrained(cls, place.pop("name"), **place, **stored | options)
        for path, layer in zip(paths, model.projection_layers, strict=False):
            sentence_transformers.load_projection(path, layer)
        if length is not None and options.get("max_length") is None:
            model.max_length = min(model.max_length, _checks.count("max_seq_length", length))
        model.encoder._checkpoint_modules = modules
        return model

    def save_pretrained(self, folder: PathLike, *, tokenizer: Tokenizer | None = None) -> None:
        """Writes a checkpoint that `from_pretrained` and sentence-transformers open, with LoRA merged.

        If it fails, `folder` stays as it was. To keep the optimizer too, use `save`.

        Args:
            folder: Where to write. Other files in it are kept.
            tokenizer: Saved beside the model. sentence-transformers needs it.
        """
        with sentence_transformers.writing(folder, self) as stage:
            self.encoder.save_pretrained(stage, tokenizer=tokenizer)
        if not any(Path(folder, name).expanduser().exists() for name in ("tokenizer.json", "vocab.txt")):
            warnings.warn(
                f"'{folder}' holds no tokenizer, without which sentence-transformers cannot read a text. "
                "Pass `tokenizer=`.",
                stacklevel=2,
            )

    def get_config(self) -> Config:
        return super().get_config() | self._settings_config()

    def _settings_config(self) -> Config:
        own = config_of(self, "normalize", "truncate_dim", "max_length", "lowercase", "similarity")
        own |= config_of(self, "default_prompt", "include_prompt") | {"prompts": dict(self.prompts)}
        lists = {"pooling": list(self.pooling), "projections": [dict(entry) for entry in self.projections]}
        return own | lists


def _tokens_of_each_text(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """Flags of shape (batch, texts, time), and for packed sequences which `cls_positions` are outside."""
    layout = Layout(inputs, at_mask_positions=False, pooled_only=False)
    real = ops.ones_like(inputs["token_ids"], "bool") if layout.mask is None else layout.mask
    if ("example_ids" in inputs) != ("cls_positions" in inputs):
        raise ValueError(
            "Packed sequences need both 'example_ids' and 'cls_positions', the first token of each text. "
            f"Received the keys {list(inputs)}."
        )
    if "example_ids" not in inputs:
        return real[:, None], None
    firsts, outside = _masks.check_steps(inputs["token_ids"], inputs["cls_positions"], "cls_positions")
    return ops.logical_and(layout.attention_mask(firsts), real[:, None]), outside


def _entries(name: str, given: Any) -> list:
    if isinstance(given, str):
        raise TypeError(f"`{name}` must be a list with an entry for each example. Received: {brief(given)}.")
    return rows.in_order(name, given)


def _projection(entry: Any) -> Config:
    settings = {"units": entry} if isinstance(entry, numbers.Number) else entry
    if not isinstance(settings, Mapping) or settings.keys() - {"units", "activation", "use_bias"}:
        raise ValueError(
            "Each of `projections` is a number of units, or a dictionary of `units`, `activation` and "
            f"`use_bias`. Received: {brief(entry)}."
        )
    activation = settings.get("activation") or "linear"
    return {
        "units": _checks.count("units", settings.get("units")),
        "activation": _checks.one_of("activation", activation, sentence_transformers.ACTIVATIONS),
        "use_bias": bool(settings.get("use_bias", True)),
    }


def _checked_prompts(prompts: Any) -> dict[str, str]:
    if not isinstance(prompts, Mapping) or not all(
        isinstance(x, str) for item in prompts.items() for x in item
    ):
        raise TypeError(
            f"`prompts` must map names to texts, as in {{'query': 'query: '}}. Received: {brief(prompts)}."
        )
    return dict(prompts)


def _lowercased(texts: list[str], tokenizer: Tokenizer) -> list[str]:
    """As a tokenizer's own normalizer would: letter by letter, and not within a special token."""
    tokens = "|".join(re.escape(tokenizer.id_to_token(index)) for index in tokenizer.special_token_ids)
    special = re.compile(f"({tokens or '(?!)'})")  # an empty pattern would match everywhere
    return [
        "".join(
            part if k % 2 else part.replace("Σ", "σ").lower() for k, part in enumerate(special.split(text))
        )
        for text in texts
    ]
