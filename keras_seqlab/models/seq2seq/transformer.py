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
    """The Transformer of Vaswani et al. (2017), with an encoder and a causal decoder:

        embed(ids) = dropout(√hidden_dim E[ids] + sinusoids)
        memory = encoder_blocks(embed(source))
        logits = dense(decoder_blocks(embed(target), memory))

    `make_dataset` makes batches from lists of ids, and `generate` decodes. Id 0 is padding in sources and
    targets. To work with strings, make the model with `from_tokenizer` and call `translate`.

    The defaults follow the paper, with post-norm blocks and dropout 0.1. For any argument that you leave
    out, `compile()` supplies cross-entropy with label smoothing, accuracy, and Adam (0.9, 0.98, 1e-9) on a
    `TransformerSchedule` that warms up for 4,000 steps. Padding counts in neither loss nor accuracy. For a
    short run, pass `normalize_first=True` and use `ksl.optimizers.bert_optimizer(..., muon=True)`, which
    learned faster than Adam in `examples/pronounce.py`.

    Args:
        source_vocabulary_size, target_vocabulary_size: The number of ids in each vocabulary.
        num_layers: The number of blocks in the encoder, and by default in the decoder.
        num_heads, hidden_dim, intermediate_dim: The heads, width and feed-forward width of each block.
        num_decoder_layers: The number of blocks in the decoder. Fewer make each generated token cheaper.
        start_token_id, end_token_id: The target ids that begin and end an output.
        tie_embeddings: With "target", the decoder's embedding table also computes the logits. With "all",
            the encoder shares it too, as in the paper, which needs one vocabulary. None keeps three matrices.
        dropout, attention_dropout, activation, layer_norm_epsilon, normalize_first: As in
            `TransformerEncoder`. With `normalize_first`, each stack ends in a layer norm.
        label_smoothing: The label smoothing of the default loss.

    Call arguments:
        inputs: A dictionary of `encoder_token_ids`, (batch, source time), and `decoder_token_ids`,
            (batch, time), which holds the start token followed by the target. The labels for `fit` are the
            target followed by the end token.

    Returns:
        The next token's logits, (batch, time, target vocabulary). They are zero and masked at padding.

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
        """Generates an output for each source, by greedy search, beam search or sampling.

        On JAX and TensorFlow the search is compiled, as `ksl.decoding.Search` describes. To keep the number
        of shapes small, the source length and `max_length` are rounded up to a power of 2, from 16. So is the
        batch size, from 8 up to `batch_size`, except that a single sequence runs alone.

        On PyTorch, the operations of the first step are recorded and then replayed without Keras's Python
        code. Only the flag that says whether to continue is read from the device for each token. A model
        with your own hook or activation runs its Python code and checks at every step, which is several
        times slower.

        Args:
            sources: Ids, (batch, time), or a list of ids for each sequence. Padding may be anywhere. An empty
                source gives what the decoder generates with nothing to attend to.
            max_length: The most tokens in an output, including the end token.
            use_cache: Whether to keep each step's keys and values, which gives the same result faster.
            **options: The options of calling a `ksl.decoding.Search`. Beam search takes `num_beams`, `n_best`
                and `length_penalty`. Sampling takes `temperature`, `top_k`, `top_p` and `seed`. The
                constraints are `prefix`, `suppress_tokens`, `bad_words_ids` and `no_repeat_ngram_size`. There
                are also `batch_size` and `return_details`.

        Returns:
            Ids, (batch, max_length), without the start token and with zeros after the end token. An output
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
