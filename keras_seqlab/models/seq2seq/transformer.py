"""The Transformer of Vaswani et al. (2017), which writes its output one token at a time."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_seqlab._config import register
from keras_seqlab._types import Config, Named, Nested, Tensor
from keras_seqlab.decoding.search import PaddedSearch
from keras_seqlab.models.seq2seq.base import EncoderDecoder
from keras_seqlab.models.seq2seq.common import TARGET


@register
class Transformer(EncoderDecoder):
    """An encoder and a causal decoder:

        embed(ids) = dropout(√hidden_dim E[ids] + sinusoids)
        memory = encoder_blocks(embed(source))
        logits = dense(decoder_blocks(embed(target), memory))

    `compile()` supplies whatever you leave out of the paper's recipe: cross-entropy with label smoothing over
    the tokens that are not padding, their accuracy, and Adam (0.9, 0.98, 1e-9) on `TransformerSchedule`.
    `make_dataset` makes batches from lists of ids, and `generate` decodes. Id 0 is padding on both sides.
    For strings, make the model with `from_tokenizer`, and call `translate`.

    Args:
        source_vocabulary_size, target_vocabulary_size: The number of ids on each side.
        num_layers: The blocks in the encoder, and in the decoder unless `num_decoder_layers` is given.
        num_heads, hidden_dim, intermediate_dim: The heads, width and inner width of each block.
        start_token_id, end_token_id: The target ids that begin and end an output.
        tie_embeddings: "target" scores tokens with the decoder's embedding table. "all" gives that table to
            the encoder too, as in the paper, and needs one vocabulary. None keeps three matrices.
        dropout, attention_dropout, activation, layer_norm_epsilon, normalize_first: As in
            `TransformerEncoder`. With `normalize_first`, each stack ends in a layer norm.
        label_smoothing: For the default loss.

    Call arguments:
        inputs: A dictionary of `encoder_token_ids`, (batch, source time), and `decoder_token_ids`,
            (batch, time): the start token, then the target. The labels are the target, then the end token.

    Returns:
        The next token's logits, (batch, time, target vocabulary), with zeros and a mask at padding.

    Example:
        >>> model = ksl.models.Transformer(9, 7, num_layers=1, num_heads=2, hidden_dim=8, intermediate_dim=16)
        >>> model.generate([[3, 4, 5], [6]], max_length=4).shape
        (2, 4)
    """

    def _make_layers(self) -> None:
        super()._make_layers()
        ids = {"start_token_id": self.start_token_id, "end_token_id": self.end_token_id}
        options: Config = {"model": self, "from_logits": True, **ids}
        self._cached = PaddedSearch(self._start, self._step, repeat_context=False, **options)
        self._uncached = PaddedSearch(self._start_uncached, self._step_uncached, **options)
        self.build()

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        source, target = self._read(inputs)
        mask = ops.not_equal(target, 0)
        return self._logits(self._decode(target, mask, *self._encode(source, training), training), mask)

    def generate(self, sources: Any, *, max_length: int, use_cache: bool = True, **options: Any) -> Any:
        """Decodes greedily, or by beam search or sampling if the options ask for it.

        Args:
            sources: Ids, (batch, time), or a list of ids for each row. An empty row gives what the decoder
                writes with nothing to attend to.
            max_length: The most tokens in an output, the end token included.
            use_cache: Keep each step's keys and values. Without them the result is the same, but slower.
            **options: Those of a `ksl.decoding.Search`'s call. For beam search, `num_beams`, `n_best` and
                `length_penalty`; for sampling, `temperature`, `top_k`, `top_p` and `seed`; to constrain the
                output, `prefix`, `suppress_tokens`, `bad_words_ids` and `no_repeat_ngram_size`; and
                `batch_size` and `return_details`.

        Returns:
            Ids, (batch, max_length): those after the start token, through the end token, then 0. A row
            without an end token was cut at `max_length`.
        """
        search = self._cached if use_cache else self._uncached
        return search(self._sources(sources), max_length=max_length, **options)

    def _decode(
        self, target: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor, training: bool = False
    ) -> Tensor:
        x = self._embed(TARGET, target, mask, training)
        for block in self.decoder_blocks:
            x = block(x, memory, mask=mask, memory_mask=memory_mask, training=training)
        return x

    def _start(self, source: Tensor, max_length: int) -> tuple[list[Named], list[Named]]:
        caches = [block.empty_cache(source.shape[0], max_length) for block in self.decoder_blocks]
        return caches, self._memory_caches(*self._encode(source))

    def _step(
        self, token_ids: Tensor, index: Tensor, caches: list[Named], memories: list[Named]
    ) -> tuple[Tensor, list[Named]]:
        x = self._embed(TARGET, token_ids[:, None], None, False, positions=ops.reshape(index, (1, 1)))
        new_caches = []
        for block, cache, memory in zip(self.decoder_blocks, caches, memories, strict=True):
            x, cache = block(x, cache=cache, cache_index=index, memory_cache=memory)
            new_caches.append(cache)
        return self._logits(x)[:, 0], new_caches

    def _start_uncached(self, source: Tensor, max_length: int) -> tuple[Tensor, Nested]:
        return ops.zeros((source.shape[0], max_length), "int32"), self._encode(source)

    def _step_uncached(
        self, token_ids: Tensor, index: Tensor, target: Tensor, memory: Nested
    ) -> tuple[Tensor, Tensor]:
        is_now = ops.equal(ops.arange(target.shape[1], dtype="int32"), index)
        target = ops.where(is_now, token_ids[:, None], target)
        x = self._decode(target, ops.not_equal(target, 0), *memory)
        return self._logits(ops.take(x, index, axis=1)[:, None])[:, 0], target
