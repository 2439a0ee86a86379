"""What the pretrainer offers beside training: checkpoints, and filling masks in strings."""

import dataclasses
from typing import Any

import numpy as np

from keras_seqlab import _checks
from keras_seqlab._types import Config
from keras_seqlab.data import WordPieceTokenizer
from keras_seqlab.models.bert import rows
from keras_seqlab.models.bert.checkpoints import weights
from keras_seqlab.models.bert.checkpoints.files import Checkpoint
from keras_seqlab.models.bert.task import BertTask


@dataclasses.dataclass(frozen=True)
class Guess:
    """A token that may stand at a `[MASK]`, spelled as in the vocabulary, and its probability there."""

    token: str
    token_id: int
    probability: float


class PretrainerBase(BertTask):
    """The methods of `BertPretrainer` that leave its mathematics alone."""

    def fill_mask(
        self, texts: rows.Texts, tokenizer: WordPieceTokenizer, *, top_k: int = 5, batch_size: int = 32
    ) -> Any:
        """The likeliest tokens for each `[MASK]`. Several masks in a text are predicted independently.

        Args:
            texts: A string with one `[MASK]` or more, or several such strings.
            tokenizer: The model's tokenizer.
            top_k: How many guesses to give for a mask.
            batch_size: Texts that run together.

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
        inputs = rows.whole_texts(tokenizer, texts, None, limit, truncate=None)
        for index, row in enumerate(inputs):
            row["mask_positions"] = np.flatnonzero(row["token_ids"] == tokenizer.mask_token_id).astype(
                "int32"
            )
            if not row["mask_positions"].size:
                mask = tokenizer.id_to_token(tokenizer.mask_token_id)
                raise ValueError(f"Text {index} has no {mask}. Write it, just so, where a token is missing.")
        results: list[list[list[Guess]]] = [[] for _ in inputs]
        for index, logits in rows.predict(self, inputs, batch_size, limit):
            for chances in rows.softmax(logits["mlm"][: len(inputs[index]["mask_positions"])]):
                # Some models have spare rows past the tokenizer's vocabulary.
                best = np.argsort(-chances[: tokenizer.vocabulary_size], kind="stable")[:top_k].tolist()
                results[index].append([Guess(tokenizer.vocabulary[i], i, float(chances[i])) for i in best])
        return results[0] if isinstance(texts, str) else results

    @classmethod
    def _head_arguments(cls, checkpoint: Checkpoint, options: Config) -> Config:
        if "cls.predictions.decoder.weight" in checkpoint.shapes:
            raise ValueError(
                f"'{checkpoint.source}' has an output matrix of its own, as with tie_word_embeddings=False, "
                "and `BertPretrainer` always scores tokens with the embedding table. The other BERT classes "
                "can load it."
            )
        has_mlm, has_nsp = (
            f"cls.{head}.bias" in checkpoint.shapes for head in ("predictions", "seq_relationship")
        )
        return {"next_sentence": has_nsp or not has_mlm} | options

    def _reads_pooler(self) -> bool:
        return self.next_sentence

    def _head_slots(self) -> dict[str, weights.Slot]:
        head = self.mlm_head
        layers = {
            "cls.predictions.transform.dense": head.dense,
            "cls.predictions.transform.LayerNorm": head.norm,
        }
        if self.next_sentence:
            layers["cls.seq_relationship"] = self.nsp_head.dense
        bias = weights.Slot(head, head.bias, tuple(head.bias.shape))
        return {"cls.predictions.bias": bias, **weights.slots(layers)}

    def _head_config(self) -> Config:
        return {"architectures": ["BertForPreTraining" if self.next_sentence else "BertForMaskedLM"]}
