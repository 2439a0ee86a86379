"""BERT with its two pretraining heads."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Nested, Tensor
from keras_seqlab.data.tokenizers.base import Tokenizer
from keras_seqlab.layers import MaskedLMHead, NextSentenceHead
from keras_seqlab.losses import TokenCrossentropy
from keras_seqlab.models.bert import rows
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.encoder import BertEncoder
from keras_seqlab.models.bert.task import BertTask
from keras_seqlab.optimizers import BertAdam


@dataclasses.dataclass(frozen=True)
class Guess:
    """A candidate token for a `[MASK]`, and its probability. `token` has no marker for a leading space."""

    token: str
    token_id: int
    probability: float


@register
class BertPretrainer(BertTask):
    """Pretrains an encoder by masked language modelling (MLM) and next-sentence prediction (NSP).

        loss = mean over the chosen tokens of the MLM cross-entropy + mean over pairs of the NSP one

    `compile()` supplies that loss, both accuracies and `BertAdam`, unless you pass your own. With
    `next_sentence=False`, it also trains on the output of KerasHub's `BertMaskedLMPreprocessor`.

    `from_pretrained` raises an error for a checkpoint whose output matrix is not tied to its embedding, or
    differs from it. Every architecture can train NSP, but only BERT's checkpoints can store that head, so for
    the others `save_pretrained` leaves it out with a warning.

    Args:
        encoder: A `BertEncoder`. Its token embedding is also the MLM head's output matrix.
        next_sentence: Whether to train NSP. Give the dataset the same value. In `from_pretrained`, it
            defaults to False for a checkpoint that has only the MLM head.
        token_counts: How often each token occurs, as in `PretrainingDataset.token_counts`. The output bias
            then starts at the log frequencies rather than at BERT's zeros, which helps short runs.

    Call arguments:
        inputs: The encoder's dictionary, and `mask_positions`, (batch, positions), the indices to predict.
            Without them every position is predicted.

    Returns:
        Logits: `mlm`, (batch, positions, vocabulary), and `nsp`, (batch, 2), where class 0 is "is next".
        For packed sequences, `nsp` is (batch, examples, 2).

    Example:
        >>> model = ksl.models.BertPretrainer(ksl.models.BertEncoder.from_size("tiny", vocabulary_size=100))
        >>> logits = model({"token_ids": np.array([[2, 4, 17, 3]]), "mask_positions": np.array([[1]])})
        >>> tuple(logits["mlm"].shape), tuple(logits["nsp"].shape)
        ((1, 1, 100), (1, 2))
    """

    _kind = "masked_lm"

    def __init__(
        self,
        encoder: BertEncoder,
        *,
        next_sentence: bool = True,
        token_counts: np.ndarray | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.next_sentence = next_sentence
        if next_sentence and "pretrainer" in encoder._table.heads:
            self._kind = "pretrainer"
        self.mlm_head = MaskedLMHead(
            encoder.token_embedding,
            activation=self._head_activation(),
            use_bias=encoder._table.use_bias,
            layer_norm_epsilon=encoder.layer_norm_epsilon,
            dtype=self.dtype_policy,
            name="mlm_head",
        )
        self.mlm_head.build((None, None, encoder.hidden_dim))
        if next_sentence:
            self.nsp_head = NextSentenceHead(dtype=self.dtype_policy, name="nsp_head")
            self.nsp_head.build((None, encoder.hidden_dim))
        if token_counts is not None:
            self.mlm_head.bias.assign(_log_frequencies(token_counts, encoder.vocabulary_size))
        self.build()

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        chosen_only = isinstance(inputs, Mapping) and "mask_positions" in inputs
        if not self.next_sentence:
            return {
                "mlm": self.mlm_head(self._encode_tokens(inputs, training, at_mask_positions=chosen_only))
            }
        encoded = self.encoder(inputs, training=training, at_mask_positions=chosen_only)
        return {
            "mlm": self.mlm_head(encoded["sequence_output"]),
            "nsp": self.nsp_head(encoded["pooled_output"]),
        }

    def fill_mask(
        self, texts: rows.Texts, tokenizer: Tokenizer, *, top_k: int = 5, batch_size: int = 32
    ) -> Any:
        """Returns the most probable tokens for each `[MASK]`. Several masks are predicted independently.

        Args:
            texts: A string with at least one mask, or a list of such strings. Write the mask as the tokenizer
                spells it, such as `[MASK]` or RoBERTa's `<mask>`. Other special tokens in a text, such as
                `[SEP]`, are read as those tokens too.
            tokenizer: The model's tokenizer.
            top_k: How many guesses to give for a mask.
            batch_size: How many texts run together.

        Returns:
            For a string, a list of `Guess`es for each mask, the best first. For several, a list of those.

        Example:
            >>> tokenizer = ksl.data.WordPieceTokenizer("[PAD] [UNK] [CLS] [SEP] [MASK] a cat".split())
            >>> encoder = ksl.models.BertEncoder(7, 1, 2, 8, 16)
            >>> model = ksl.models.BertPretrainer(encoder, token_counts=[0, 0, 0, 0, 0, 9, 99])
            >>> (guesses,) = model.fill_mask("A [MASK]", tokenizer, top_k=2)
            >>> [guess.token for guess in guesses]
            ['cat', 'a']
        """
        top_k = _checks.count("top_k", top_k)
        limit = rows.row_limit(self.encoder, tokenizer, None)
        mask_id = tokenizer._required("mask_token", "`fill_mask`")
        inputs = rows.whole_texts(tokenizer, texts, None, limit, truncate=None)
        for index, row in enumerate(inputs):
            is_mask = row["token_ids"] == mask_id
            row["mask_positions"] = np.flatnonzero(is_mask).astype("int32")
            if not row["mask_positions"].size:
                mask = tokenizer.id_to_token(mask_id)
                raise ValueError(f"Text {index} has no {mask}. Write exactly that where a token is missing.")
        results: list[list[list[Guess]]] = [[] for _ in inputs]
        for index, logits in rows.predict(self, inputs, batch_size, limit):
            for chances in rows.softmax(logits["mlm"][: len(inputs[index]["mask_positions"])]):
                # Some models have spare rows past the tokenizer's vocabulary.
                best = np.argsort(-chances[: tokenizer.vocabulary_size], kind="stable")[:top_k].tolist()
                results[index].append([Guess(_spelling(tokenizer, i), i, float(chances[i])) for i in best])
        return results[0] if isinstance(texts, str) else results

    def _compile_defaults(self) -> Config:
        tasks = ("mlm", "nsp") if self.next_sentence else ("mlm",)
        # Keras puts the output's name before a metric's only where there are several outputs.
        name = "accuracy" if self.next_sentence else "mlm_accuracy"
        return {
            "optimizer": BertAdam(),
            "loss": {task: TokenCrossentropy(from_logits=True) for task in tasks},
            "weighted_metrics": {
                task: [keras.metrics.SparseCategoricalAccuracy(name=name)] for task in tasks
            },
        }

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Nested = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        if isinstance(y, Mapping) and set(y) != set(y_pred):
            raise ValueError(
                f"The data has the targets {sorted(y)}, but the model predicts {sorted(y_pred)}. Give the "
                "dataset and the model the same `next_sentence`."
            )
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Nested, y: Nested, y_pred: Nested, sample_weight: Nested = None) -> Config:
        # Only the weights tell which slots are unused, and Keras keeps them from plain `metrics`.
        if isinstance(sample_weight, Mapping):
            y_pred = dict(y_pred)
            for task, weights in sample_weight.items():
                if task in y_pred and len(weights.shape) == len(y_pred[task].shape) - 1:
                    y_pred[task] = _masks.attach(ops.copy(y_pred[task]), ops.not_equal(weights, 0))
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def get_config(self) -> Config:
        return {**super().get_config(), "next_sentence": self.next_sentence}

    @property
    def _beyond_checkpoints(self) -> tuple[str, ...]:
        return ("nsp_head",) * (self.next_sentence and self._kind == "masked_lm")

    def _head_config(self) -> Config:
        if self._beyond_checkpoints:
            warnings.warn(
                f"A {self.encoder.architecture!r} checkpoint has no next-sentence head, so this one holds "
                "the encoder and the MLM head alone. `model.save` keeps both heads.",
                stacklevel=3,
            )
        return {}

    @classmethod
    def _head_arguments(cls, checkpoint: Checkpoint, options: Config) -> Config:
        table, stored = checkpoint.table, checkpoint.shapes
        if any(name.endswith("weight") and name in stored for name in table.tied):
            raise ValueError(
                f"'{checkpoint.source}' has an output matrix of its own, as with tie_word_embeddings=False, "
                "and `BertPretrainer` always scores tokens with the embedding table. The other BERT classes "
                "can load it."
            )
        if "pretrainer" not in table.heads:
            return {"next_sentence": False} | options
        names = table.heads["pretrainer"].layers
        has_mlm, has_nsp = names["mlm_head.bias"] in stored, f"{names['nsp_head.dense']}.bias" in stored
        return {"next_sentence": has_nsp or not has_mlm} | options


def _spelling(tokenizer: Tokenizer, token_id: int) -> str:
    """A token that is white space, or only a part of a character, is spelled as in the vocabulary."""
    text = tokenizer.decode([token_id]).strip()
    return text if text and "\ufffd" not in text else tokenizer.vocabulary[token_id]


def _log_frequencies(token_counts: np.ndarray, vocabulary_size: int) -> np.ndarray:
    counts = np.asarray(token_counts, "float64")
    if counts.shape != (vocabulary_size,) or not (counts >= 0).all():
        raise ValueError(
            f"`token_counts` needs a count of 0 or more for each of the {vocabulary_size} tokens. "
            f"Received shape {counts.shape}, with the least value {counts.min(initial=np.inf):g}."
        )
    return np.log((counts + 1) / (counts + 1).sum())  # one more of each keeps unseen tokens possible
