"""BERT for labelling words."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _compact, _host, _internals, _masks, _tags, decoding, losses
from keras_seqlab._config import register
from keras_seqlab._files import PathLike
from keras_seqlab._types import Config, Tensor
from keras_seqlab.data import BucketedDataset, Pieces
from keras_seqlab.data._checks import brief, strings
from keras_seqlab.data.batching import _class_weights
from keras_seqlab.data.tokenizers.base import Tokenizer, as_list
from keras_seqlab.initializers import BertNormal
from keras_seqlab.metrics import TokenAccuracy
from keras_seqlab.models.bert import labelled, rows, tagger_layers, tagger_rows
from keras_seqlab.models.bert import words as raw_words
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.task import BertTask

_HEAD_RATE_FACTOR = 30  # about 1e-3, Adam's usual learning rate for randomly initialized layers
_NO_CLASS_WEIGHT = (
    "`class_weight` weighs each word, but a CRF scores the tags of a sentence together. Give the sentences a "
    "`sample_weight`, or make the tagger without `crf`."
)


@dataclasses.dataclass(frozen=True)
class Entity:
    """A named entity of the type `label`, found at the characters `start:stop` of a text.

    `text` is exactly that slice. `probability` is the mean probability of the tags of the entity's words.
    """

    text: str
    label: str
    start: int
    stop: int
    probability: float


class _Tagged(NamedTuple):
    """For each word of a sentence, its tag's id and that tag's probability."""

    ids: np.ndarray
    probabilities: np.ndarray


@register
class BertTagger(BertTask):
    """Gives each word a tag: `logits = dense(dropout(sequence_output))` at its first subword token.

    The logits carry the mask of those tokens, so a loss or a metric sees one time step for each word. With
    `recurrent` and `crf`, this is the tagger of Lample et al. (2016) on BERT's vectors. Both layers step from
    word to word, and skip special tokens and the later subword tokens of a word:

        potentials = crf(dense(dropout(recurrent(dropout(sequence_output)))))

    `compile()` supplies `BertAdam` at a learning rate of 3e-5, the cross-entropy or the CRF's loss, and the
    accuracy over words. With `recurrent` or `crf`, the layers above the encoder get 30 times that learning
    rate. Those two layers train in full under LoRA, and `quantize` leaves them as they are.

    If a checkpoint is already a tagger, `from_pretrained` keeps its head with `crf=True`. With `recurrent` it
    keeps only the labels, and warns that the head is randomly initialized.

    Args:
        encoder: A `BertEncoder`.
        num_tags: The number of tags. It can be left out if `labels` is given.
        labels: The tags' names in order of id.
        head_dropout: The dropout rate before the head. By default, the encoder's.
        word_habits: A record of how the training text was split into words, which `find_entities` follows on
            raw text. `make_dataset` fills it in, and both `save` and `save_pretrained` keep it.
        recurrent: A recurrent layer of this library, or Keras's `LSTM`, `GRU`, `SimpleRNN` or
            `Bidirectional`, with `return_sequences=True`. It may also be a `keras.Sequential` of these and of
            `Dropout`, `Dense` and `LayerNormalization` layers.
        crf: Whether a `ksl.layers.CRF` scores the tags of a sentence together.
        allowed_transitions: The CRF's rules, as booleans in the form that `ksl.layers.CRF` takes. By default,
            the rules of the labels' scheme if they are entity tags, as in BIO or BIOES. None allows every
            sequence of tags, which data in IOB1 needs.

    Call arguments:
        inputs: The encoder's dictionary, and `word_mask`, (batch, time), which is true at each word's first
            subword token. Without it, every non-padding token is tagged. `recurrent` and `crf` require it.

    Returns:
        Logits, (batch, time, tags), which are zero outside their mask. With `crf`, the compact potentials of
        `ksl.layers.CRF`, which `ksl.decoding.viterbi` and `tag_probabilities` read without a mask.

    Example:
        >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] cat ##s purr".split())
        >>> model = ksl.models.BertTagger(ksl.models.BertEncoder(8, 1, 2, 8, 16), labels=["VERB", "NOUN"])
        >>> x, y = model.make_dataset([["Cats", "purr"]], [["NOUN", "VERB"]], tokenizer)[0]
        >>> x["word_mask"].astype(int).tolist(), y[x["word_mask"]].tolist()
        ([[0, 1, 0, 1, 0]], [1, 0])
        >>> blstm = ksl.layers.BRNN(ksl.layers.LSTM(4, return_sequences=True))
        >>> model = ksl.models.BertTagger(model.encoder, labels=["O", "B", "I"], recurrent=blstm, crf=True)
        >>> model.tag([["Cats", "purr"]], tokenizer)[0][0] != "I"
        True
    """

    _kind = "tagger"

    def __init__(
        self,
        encoder: BertEncoder,
        num_tags: int | None = None,
        *,
        labels: Iterable[str] | None = None,
        head_dropout: float | None = None,
        word_habits: Iterable[str] = (),
        recurrent: keras.Layer | None = None,
        crf: bool = False,
        allowed_transitions: Any = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.labels = labelled.names("num_tags", num_tags, labels, self)
        self.num_tags = len(self.labels)
        self.head_dropout = _checks.rate(
            "head_dropout", encoder.dropout if head_dropout is None else head_dropout
        )
        self._dropout = keras.layers.Dropout(self.head_dropout, dtype=self.dtype_policy, name="dropout")
        width = encoder.hidden_dim
        if recurrent is not None:
            width = tagger_layers.build_recurrent(recurrent, width)
        self.recurrent: Any = recurrent
        self.head = keras.layers.Dense(
            self.num_tags, kernel_initializer=BertNormal(), dtype=self.dtype_policy, name="head"
        )
        self.head.build((None, width))
        self.crf: Any = tagger_layers.make_crf(crf, self.labels, allowed_transitions, self.dtype_policy)
        # Noted apart, since a subclass may keep layers of its own under those two names.
        self._has_recurrent, self._has_crf = recurrent is not None, bool(crf)
        self.build()
        self.word_habits = frozenset(strings("word_habits", word_habits))

    @property
    def _links_words(self) -> bool:
        """Whether a layer above the encoder goes from word to word."""
        return self._has_recurrent or self._has_crf

    @property
    def _beyond_checkpoints(self) -> tuple[str, ...]:
        """The layers that no checkpoint holds."""
        return ("recurrent",) * self._has_recurrent + ("crf",) * self._has_crf

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        own = ("word_mask", *tagger_rows.NEIGHBOUR_KEYS)
        tokens = {k: v for k, v in inputs.items() if k not in own} if isinstance(inputs, Mapping) else inputs
        x = self._dropout(self._encode_tokens(tokens, training), training=training)
        if self._links_words and ("word_mask" not in inputs or "example_ids" in inputs):
            raise ValueError(
                "A tagger with `recurrent` or `crf` steps through the words of one sentence at a time, so it "
                "needs 'word_mask', true at each word's first subword token, and takes no 'example_ids'. "
                f"Received the keys {list(inputs)}. Make the inputs with `make_dataset`, or call `tag`."
            )
        words = _real(inputs, "word_mask")
        if self._has_recurrent:
            read = ops.logical_or(words, _real(inputs, "context_mask")) if "context_mask" in inputs else words
            x = tagger_layers.run_recurrent(self.recurrent, x, read, training)
            x = self._dropout(x, training=training)
        logits = _masks.zero_padding(self.head(x), words)
        if not self._has_crf:
            return _masks.attach(logits, words)
        cuts = {key: _real(inputs, key) for key in ("cut_before", "cut_after") if key in inputs}
        return self.crf(logits, mask=words, **cuts)

    def compute_mask(self, inputs: Mapping[str, Tensor], previous_mask: Any) -> Tensor | None:
        words = _real(inputs, "word_mask")
        return self.crf.compute_mask(None, words) if self._has_crf else words

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Config:
        """As in Keras. Only words count, even if `y_pred` comes without its mask, as from `predict`."""
        if not keras.tree.is_nested(y_pred) and _masks.attached_to(y_pred) is None:
            x, y_pred = keras.tree.map_structure(ops.convert_to_tensor, (x, y_pred))
            y_pred = _masks.attach(ops.copy(y_pred), self.compute_mask(x, None))
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def make_dataset(
        self,
        sentences: Iterable[Iterable[str]],
        tags: Iterable[Iterable[str | int]] | None,
        tokenizer: Tokenizer,
        *,
        max_length: int | None = None,
        overlap: int | None = None,
        sample_weight: Iterable[float | Iterable[float]] | None = None,
        **options: Any,
    ) -> BucketedDataset:
        """Returns a `BucketedDataset` for `fit`, `evaluate` and `ksl.callbacks.LabellingMetrics`.

        A batch holds the tokenizer's three arrays and `word_mask`. Its targets are (batch, time), and only
        those under that mask count. With a CRF, tags that break its rules raise an error that names the
        sentence.

        A sentence of over `max_length` tokens becomes several overlapping windows, and each word counts in
        one of them. A CRF's loss scores each window separately, and lets it begin or end inside an entity.
        `LabellingMetrics` and the dataset's `predict` join the windows again, so
        `decode=ksl.decoding.viterbi` covers the whole sentence.

        If there are such windows, a tagger with `recurrent` or `crf` gets three more inputs. `context_mask`
        lets the recurrent layer read all the words of a window, and `cut_before` and `cut_after` tell the CRF
        where the sentence continues.

        Args:
            sentences, tokenizer, max_length, overlap: As in `tag`.
            tags: A name or id for each word, or None for a dataset to `predict` on.
            sample_weight: For each sentence, one number or a number for each of its words. A CRF takes only
                the first form.
            **options: Passed to `BucketedDataset`, such as `batch_size`. Without a CRF, you can weight each
                word by its tag's name or id, as in `class_weight={"O": 0.2}`. `fit` takes `class_weight`
                too, with this dataset or with arrays. With arrays, the part that `validation_split` holds
                out is weighted as well.
        """
        limit = rows.row_limit(self.encoder, tokenizer, max_length)
        listed = [strings(f"sentences[{index}]", words) for index, words in enumerate(sentences)]
        texts = tokenizer.tokenize_words(listed)
        windows = tagger_rows.windows(texts, tokenizer, limit, overlap, self._links_words)
        if self._has_crf and options.get("class_weight") is not None:
            raise ValueError(_NO_CLASS_WEIGHT)
        if sample_weight is not None:
            weights = tagger_rows.word_weights(sample_weight, texts)
            options["sample_weight"] = (
                windows.one_a_row(weights) if self._has_crf else windows.spread(weights, "float32")
            )
        targets = None
        if tags is not None:
            ids = self._tag_ids(tags, texts)
            self.word_habits |= raw_words.habits_of(
                (word, self.labels[tag])
                for pair in zip(listed, ids, strict=True)
                for word, tag in zip(*pair, strict=True)
            )
            targets = [[self.labels[tag] for tag in row] for row in windows.spread(ids, "int64")]
        data = rows.dataset(windows.inputs, targets, labels=self.labels, **options)
        if len(windows.inputs) > len(texts):
            data._windows = windows.rows_of_sentences()
        return data

    def _tag_ids(self, tags: Iterable[Iterable[str | int]], texts: list[Pieces]) -> list[list[int]]:
        ids = [labelled.ids(self.labels, sentence, f"tags[{index}]") for index, sentence in enumerate(tags)]
        rows.same_count(sentences=texts, tags=ids)
        for index, pieces in enumerate(texts):
            if len(ids[index]) != len(pieces.first_pieces):
                raise ValueError(
                    f"Sentence {index} has {len(pieces.first_pieces)} words and {len(ids[index])} tags. Give "
                    "one tag for each word."
                )
        if self._has_crf:
            tagger_layers.check_legal(self.crf, self.labels, ids)
        return ids

    def tag(
        self,
        sentences: Iterable[Iterable[str]],
        tokenizer: Tokenizer,
        *,
        max_length: int | None = None,
        overlap: int | None = None,
        batch_size: int = 32,
    ) -> list[list[str]]:
        """Returns one tag for each word of each sentence, even for an empty or invisible word.

        A sentence of over `max_length` tokens is read in overlapping windows, and each word takes its tag
        from the window in which it has the most context. A CRF then finds the best tags for the whole
        sentence.

        Args:
            sentences: A list of sentences, each a list of words.
            tokenizer: The model's tokenizer.
            max_length: The most tokens in a window. By default, the encoder's `max_sequence_length`.
            overlap: How many tokens neighbouring windows share. By default half a window, and at most 128.
            batch_size: How many windows run together.
        """
        limit = rows.row_limit(self.encoder, tokenizer, max_length)
        found = self._tagged(tokenizer.tokenize_words(sentences), tokenizer, limit, overlap, batch_size)
        return [[self.labels[tag] for tag in sentence.ids] for sentence in found]

    def find_entities(
        self,
        texts: rows.Texts,
        tokenizer: Tokenizer,
        *,
        split: raw_words.Splitter | None = None,
        max_length: int | None = None,
        overlap: int | None = None,
        batch_size: int = 32,
    ) -> Any:
        """Returns a list of each `Entity` in a string, in order. For several strings, a list of such lists.

        The labels must be entity tags, such as "O" and "B-person". They are joined into entities as in
        `ksl.metrics.entities`, and a bare type such as "PER" counts as "I-PER". An entity may span windows.
        With a CRF, a tag's probability is its marginal probability. A typed `[SEP]` or `[MASK]` is read as
        ordinary text.

        Words end at white space and punctuation, and between the tokens of Korean and of scripts without
        spaces. Where the training words differed from that, as `word_habits` records, the text is split as
        they were:

        - After training on "Rolls-Royce", "O'Brien", "@user" or a URL, a word of that entity type continues
          through the same marks. A final comma or full stop stays outside it, except in initials such as
          "U.S.".
        - After training on "C++", "Yahoo!" or "Inc.", exactly those words keep their final marks. The model's
          configuration lists them.
        - If no place in the training data had a hyphen or a slash, "Paris-London" and "Paris/London" are two
          places.
        - After training on single characters, the text is read one character at a time. That includes spaces
          if they were training words.
        - After training on whole Korean words, a word keeps its particle.
        - After training on Korean morphemes, or on whole words of Chinese, Japanese or Thai, pass the same
          segmenter as `split`. Without it there is a warning.

        Args:
            texts: A string, or a list of strings.
            split: A function from a text to its words, which replaces all the rules above. Use it also for a
                model that was trained elsewhere or on plain arrays, which has no `word_habits`, and where a
                hyphen both joins and separates names of one type.
            tokenizer, max_length, overlap, batch_size: As in `tag`.
        """
        tags = _tags.parse(self.labels, bare_types=True)
        if ("O", "") not in tags:
            raise ValueError(
                f"Entities need tags such as 'O' and 'B-person', but the model's `labels` are "
                f"{brief(self.labels)}. Name them with `labels=`, or call `tag` for other kinds of tag."
            )
        limit = rows.row_limit(self.encoder, tokenizer, max_length)
        listed = as_list("texts", texts)
        cut = raw_words.for_tagging(listed, tokenizer, self.word_habits, split)
        reading = (tokenizer, limit, overlap, batch_size)
        found = self._tagged([words.pieces for words in cut], *reading)
        types = [None if role == "O" else kind for role, kind in tags]
        links = raw_words.links_by_type(self.word_habits, dict(zip(self.labels, types, strict=True)))
        spans, rejoined = [], {}
        for index, (text, words, tagged) in enumerate(zip(listed, cut, found, strict=True)):
            best = [types[tag] for tag in tagged.ids]
            whole = dict(
                enumerate(words.spans) if split else raw_words.rejoin(text, words.spans, best, links)
            )
            spans.append(list(whole.values()))
            found[index] = _Tagged(*(values[list(whole)] for values in tagged))
            if self._links_words and len(whole) < len(best):
                rejoined[index] = tagger_rows.with_words(words.pieces, list(whole))
        # The later parts of such words were steps that training never had, so these texts are read again.
        for index, tagged in zip(rejoined, self._tagged(list(rejoined.values()), *reading), strict=True):
            found[index] = tagged
        results = [_entities(*parts, tags) for parts in zip(listed, spans, found, strict=True)]
        return results[0] if isinstance(texts, str) else results

    def _tagged(
        self, texts: list[Pieces], tokenizer: Tokenizer, limit: int, overlap: int | None, batch_size: int
    ) -> list[_Tagged]:
        windows = tagger_rows.windows(texts, tokenizer, limit, overlap, self._links_words)
        outputs = rows.predict(self, windows.inputs, batch_size, limit)
        if not self._has_crf:
            outputs = ((row, y[np.flatnonzero(windows.inputs[row]["word_mask"])]) for row, y in outputs)
        found = {index: self._decoded(parts) for index, parts in windows.by_sentence(outputs)}
        return [found[index] for index in range(len(texts))]

    def _decoded(self, outputs: list[np.ndarray]) -> _Tagged:
        """From the outputs of a sentence's windows."""
        if not self._has_crf:
            probabilities = rows.softmax(np.concatenate(outputs))
            ids = probabilities.argmax(axis=1)
        else:
            chain = [_compact.join_rows(outputs)]
            (ids,), (probabilities,) = decoding.viterbi(chain), decoding.tag_probabilities(chain)
        return _Tagged(ids, probabilities[np.arange(len(ids)), ids])

    @contextlib.contextmanager
    def _class_weighted(self, class_weight: Any, arguments: Config) -> Iterator[Config]:
        """Keras would give a whole sequence the weight of the position of its largest tag."""
        if self._has_crf:
            raise ValueError(_NO_CLASS_WEIGHT)
        weights = _class_weights.by_id(class_weight, self.labels, self.num_tags)
        data, tags = arguments.get("x"), arguments.get("y")
        if isinstance(data, BucketedDataset) and len(data._parts) > 1:
            if arguments.get("validation_data") is data:  # class weights are for training alone
                arguments["validation_data"] = copy.copy(data)
                arguments["validation_data"].epoch = 0  # which gives the copy a count of its own
            with data._weighted(weights, self.num_tags):
                yield arguments
        elif tags is not None and (ids := _host.array("y", tags)).ndim in (2, 3):
            if ids.ndim == 3:
                ids = ids[..., 0] if ids.shape[-1] == 1 else ids.argmax(axis=-1)
            given = _host.fetch(arguments.get("sample_weight"))
            yield arguments | {"sample_weight": _class_weights.of_targets(weights, ids, given)}
        else:
            raise ValueError(
                "A tagger takes `class_weight` with arrays of tags, or with the result of `make_dataset`. "
                "Let other data yield `(x, y, sample_weight)`, with the weight of each word's tag."
            )

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, with defaults for the optimizer, the loss and the metrics.

        Losses and metrics that you pass are adapted to logits, as in `BertClassifier.compile`. With a CRF the
        model returns potentials, so one that expects logits raises an error.
        """
        super().compile(optimizer, loss, *args, **kwargs)
        if type(self).call is BertTagger.call:  # a user's own may return anything
            tagger_layers.check_scoring(_internals.compile_arguments(self), self._has_crf)

    def _compile_defaults(self) -> Config:
        defaults = super()._compile_defaults()
        if self._links_words and len(self.trainable_weights) > len(self.encoder.trainable_weights):
            defaults["optimizer"]._head_rate_factor = _HEAD_RATE_FACTOR
        loss = losses.CRF() if self._has_crf else losses.TokenCrossentropy(from_logits=True)
        return defaults | {"loss": loss, "weighted_metrics": [TokenAccuracy("accuracy")]}

    def get_config(self) -> Config:
        own: Config = {"labels": list(self.labels), "head_dropout": self.head_dropout}
        if self._has_recurrent:
            own["recurrent"] = keras.saving.serialize_keras_object(self.recurrent)
        if self._has_crf:
            own |= {"crf": True, "allowed_transitions": self.crf.get_config()["allowed_transitions"]}
        return super().get_config() | own | self._habits_config()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if "recurrent" in config:
            config = config | {"recurrent": keras.saving.deserialize_keras_object(config["recurrent"])}
        return super().from_config(config)

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        inputs: Iterable[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """As `BertEncoder.export`. With `recurrent` or `crf`, the default `inputs` include "word_mask"."""
        if self._links_words and inputs is None and input_signature is None:
            inputs = ("token_ids", "segment_ids", "padding_mask", "word_mask")
        super().export(filepath, format, verbose, input_signature, inputs=inputs, **kwargs)

    def _head_config(self) -> Config:
        if self._links_words:
            raise ValueError(
                f"A `transformers` checkpoint has no place for {' and '.join(self._beyond_checkpoints)}. "
                'Keep this tagger with `model.save("tagger.keras")`, or write its encoder alone with '
                "`model.encoder.save_pretrained`."
            )
        return labelled.head_config(self) | self._habits_config()

    def _habits_config(self) -> Config:
        return {"word_habits": sorted(self.word_habits)} if self.word_habits else {}

    @classmethod
    def _head_arguments(cls, checkpoint: Checkpoint, options: Config) -> Config:
        habits = checkpoint.config.get("word_habits") or ()
        if options.get("recurrent") is not None and labelled._stored(cls._kind, checkpoint):
            warnings.warn(
                f"The head of '{checkpoint.source}' reads the encoder, and this tagger's reads `recurrent`, "
                "so it is randomly initialized. Train the tagger, or omit `recurrent` to keep that head.",
                stacklevel=4,
            )
            habits = ()
        return labelled.head_arguments(cls._kind, checkpoint, options, word_habits=habits)


def _real(inputs: Mapping[str, Tensor], key: str) -> Tensor | None:
    """The mask under this key, without padding. Either may be missing."""
    real, chosen = (
        _masks.resolve(inputs["token_ids"], inputs.get(name), name=name) for name in ("padding_mask", key)
    )
    if real is None or chosen is None:
        return real if chosen is None else chosen
    return ops.logical_and(real, chosen)


def _entities(text: str, spans: list[raw_words.Span], tagged: _Tagged, tags: list[_tags.Tag]) -> list[Entity]:
    found = []
    for kind, first, after in _tags.spans(tags[tag] for tag in tagged.ids):
        start, stop = spans[first][0], spans[after - 1][1]
        probability = float(tagged.probabilities[first:after].mean())
        found.append(Entity(text[start:stop], kind, start, stop, probability))
    return found
