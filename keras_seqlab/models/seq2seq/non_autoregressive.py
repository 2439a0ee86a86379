"""A Transformer that writes all of its output at once."""

import functools
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_seqlab import _checks, _limits, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Named, Nested, Tensor
from keras_seqlab.decoding import _ids
from keras_seqlab.decoding._runner import Runner
from keras_seqlab.decoding.search import summarize
from keras_seqlab.layers.transformer._parts import at_once
from keras_seqlab.losses import CTC, TokenCrossentropy
from keras_seqlab.metrics import TokenAccuracy
from keras_seqlab.models.seq2seq._best_path import best_path, collapse
from keras_seqlab.models.seq2seq._mask_predict import first_steps, lowest, mask_predict
from keras_seqlab.models.seq2seq.base import EncoderDecoder
from keras_seqlab.models.seq2seq.common import TARGET, token_weights

_LENGTH_LOSS_WEIGHT = 0.1
_TOO_LONG = "Raise `max_target_length`, which counts the end token too."


@register
class NonAutoregressiveTransformer(EncoderDecoder):
    """A Transformer whose decoder predicts all target tokens in one pass, and can refine them in more.

    In training, between one and all of a target's tokens are hidden at random, by replacing them with the
    start token. The decoder has no causal mask, and learns to predict them:

        loss = mean cross-entropy of the hidden tokens + 0.1 * mean cross-entropy of a learned length

    If you pass your own `loss` to `compile`, pass `loss_weights` too, or both terms have the weight 1.
    Outside training all tokens are hidden, so `evaluate` scores the first pass. The sizes, the other
    options, `make_dataset` and the defaults of `compile` are those of `Transformer`.

    With `length_mode="ctc"`, the decoder does not see the target (Libovický and Helcl 2018). A dense layer
    splits each encoder output into `steps_per_token` inputs of the decoder, which predicts a token or a
    blank, id 0, for each. Merging repeats and dropping blanks gives the output, and

        loss = mean `ksl.losses.CTC` of the targets, with no label smoothing

    Args:
        length_mode: "learned" predicts the length from the encoder's mean output, so the cost follows the
            longest output in the batch. "fixed" always decodes `max_target_length` steps and cuts at the
            first end token, so a later pass can still change the length. "ctc" needs neither a length nor an
            alignment, and makes the fewest errors where the target follows the order of the source.
        max_target_length: The most tokens in a target, including its end token. A longer target raises an
            error, or gives a NaN loss if it first appears inside compiled code.
        steps_per_token: For "ctc", the number of decoder steps for each source token, by default 2. A target
            needs a step for each token, and one more between equal neighbours. `make_dataset` warns of
            targets that need more steps than their source provides.
        seed: The seed for choosing the hidden tokens.

    Call arguments:
        inputs: A dictionary of `encoder_token_ids` and `decoder_token_ids`. The latter is the target itself,
            not shifted, with or without its start and end tokens. The labels for `fit` are the target too.

    Returns:
        A dictionary of logits. `tokens`, (batch, steps, target vocabulary), starts at the target's first
        token, and its mask is true at the hidden tokens. A learned `length` is (batch, max_target_length),
        and its class is the number of tokens before the end token. For "ctc", `tokens` has `steps_per_token`
        steps for each step of the source, and the source's mask.

    Example:
        >>> model = ksl.models.NonAutoregressiveTransformer(9, 7, 1, 2, 8, 16, max_target_length=4)
        >>> model.generate([[3, 4, 5], [6]], num_passes=2).shape
        (2, 4)
    """

    def __init__(
        self,
        source_vocabulary_size: int,
        target_vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        *,
        length_mode: str = "learned",
        max_target_length: int = 128,
        steps_per_token: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        sizes = (num_layers, num_heads, hidden_dim, intermediate_dim)
        super().__init__(source_vocabulary_size, target_vocabulary_size, *sizes, **kwargs)
        self.length_mode = _checks.one_of("length_mode", length_mode, ("learned", "fixed", "ctc"))
        self.max_target_length = _checks.count("max_target_length", max_target_length)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        if length_mode == "learned":
            # A score for each length, then one for each difference from the source's length.
            units = 3 * self.max_target_length
            self.length_dense = keras.layers.Dense(units, dtype=self.dtype_policy, name="length_dense")
            self.length_dense.build((None, self.hidden_dim))
        if length_mode == "ctc":
            self._steps_per_token = _checks.count(
                "steps_per_token", 2 if steps_per_token is None else steps_per_token
            )
            units = self._steps_per_token * self.hidden_dim
            _limits.check_weights(self, units * self.hidden_dim)
            self.split_dense = keras.layers.Dense(units, dtype=self.dtype_policy, name="split_dense")
            self.split_dense.build((None, self.hidden_dim))
        elif steps_per_token is not None:
            raise ValueError(f"`steps_per_token` needs length_mode='ctc'. Received: {length_mode!r}")
        self._run = Runner(self._generate, self, pads_freely=True)
        self.build()

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Named:
        source, target = self._read(inputs)
        if self.length_mode == "ctc":
            return {"tokens": self._logits(*self._decode_source(source, training))}
        labels, _, too_long = self._layout(target)
        hidden = real = ops.not_equal(labels, 0)
        ids = ops.full(ops.shape(labels), self.start_token_id, "int32")
        if training:
            hidden = self._draw_hidden(real)
            ids = ops.where(ops.logical_xor(real, hidden), labels, ids)
        memory = self._encode(source, training)
        # With a fixed length, a padding mask would tell the decoder where the end is.
        x = self._decode(
            ids, real if self.length_mode == "learned" else None, self._memory_caches(*memory), training
        )
        outputs = {"tokens": self._logits(_checks.nan_where(too_long, x), hidden)}
        return (
            outputs | {"length": self._length_logits(*memory)} if self.length_mode == "learned" else outputs
        )

    def generate(
        self,
        sources: Any,
        *,
        max_length: int | None = None,
        num_passes: int = 4,
        num_lengths: int = 1,
        n_best: int | None = None,
        suppress_tokens: Any = None,
        batch_size: int | None = None,
        return_details: bool = False,
        **others: Any,
    ) -> Any:
        """Generates an output for each source by mask-predict (Ghazvininejad et al. 2019).

        The first pass predicts all `N` tokens. After `k` of `K` passes, the next one predicts the
        `max(1, ⌊N (1 - k/K)⌋)` least probable tokens again, given the others. With "ctc", a single pass finds
        the most probable alignment, whose log-probability counts as that of the output.

        Args:
            sources: Ids, (batch, time), or a list of ids for each sequence.
            max_length: Outputs are cut or padded to this length. By default, `max_target_length`.
            num_passes: `K`. With 1, each token is chosen independently of the others. "ctc" always makes 1.
            num_lengths: How many of the most probable learned lengths to decode. The output with the best
                mean log-probability wins, where that of the length counts as that of the end token.
            n_best: Return this many outputs for each source, on a second axis. At most `num_lengths`.
            suppress_tokens: Ids that are never generated. The end token cannot be among them.
            batch_size: The number of sources in a batch. By default, all of them.
            return_details: Return a `ksl.decoding.Generated`. Its scores are those means, before any cut.
            **others: These raise an error, because a prefix, bans on sequences, beam search and sampling all
                need tokens that are generated in order.

        Returns:
            Ids, (batch, max_length), with zeros after the end token. An output without an end token was cut.
        """
        if others := {name: value for name, value in others.items() if value is not None}:
            raise TypeError(
                f"{type(self).__name__}.generate has no option `{next(iter(others))}`. It generates all "
                "tokens at once, so it takes `num_passes`, `num_lengths` and `suppress_tokens`. For a "
                "prefix, a ban on sequences or repeats, beam search or sampling, use a `Transformer`."
            )
        width = self.max_target_length
        max_length = width if max_length is None else _checks.count("max_length", max_length)
        numbers = {
            "num_passes": np.array(_checks.count("num_passes", num_passes), "int32"),
            "banned": self._banned(suppress_tokens),
        }
        most = width if self.length_mode == "learned" else 1
        if _checks.count("num_lengths", num_lengths) > most:
            raise ValueError(
                f"With length_mode={self.length_mode!r} and max_target_length={width}, `num_lengths` is "
                f"at most {most}. Received: num_lengths={num_lengths}"
            )
        if n_best is not None and _checks.count("n_best", n_best) > num_lengths:
            raise ValueError(
                f"`n_best` cannot exceed `num_lengths`, {num_lengths}. Received: n_best={n_best}"
            )
        sources = self._sources(sources)
        together = min(
            len(sources), _checks.count("batch_size", len(sources) if batch_size is None else batch_size)
        )
        _limits.check_batch(batch_size=together, num_lengths=num_lengths, max_length=max(width, max_length))
        found = self._run(sources, batch_size, lambda rows: numbers, num_lengths)

        ids, sums = found["token_ids"], found["log_probabilities"]
        lengths = (ids != 0).sum(axis=-1)
        ranks = np.argsort(-sums / lengths, axis=1, kind="stable")
        rows = np.arange(len(ids))
        best = (rows, ranks[:, 0]) if n_best is None else (rows[:, None], ranks[:, :n_best])
        ids = np.pad(ids, [(0, 0), (0, 0), (0, max(max_length - width, 0))])[..., :max_length]
        result = summarize(ids[best], sums[best], self.end_token_id, lambda _: lengths[best])
        return result if return_details else result.token_ids

    def _room_for(self, source_length: int, prefix_length: int) -> int:
        return self.max_target_length

    def _banned(self, suppress_tokens: Any) -> np.ndarray:
        """Flags the ids that the decoder's steps may not hold."""
        size, banned = self.target_vocabulary_size, np.zeros(self.target_vocabulary_size, bool)
        if suppress_tokens is not None:
            banned[_ids.flat("suppress_tokens", suppress_tokens, size)] = True
            if (
                banned[self.end_token_id]
                or np.delete(banned, [0, self.start_token_id, self.end_token_id]).all()
            ):
                raise ValueError(
                    f"`suppress_tokens` must allow the end token, {self.end_token_id}, and at least one "
                    "ordinary token, because this model does not choose its length token by token."
                )
        banned[[0, self.start_token_id]] = self.length_mode != "ctc", True
        banned[self.end_token_id] = self.length_mode != "fixed"
        return banned

    def _generate(self, source: Tensor, numbers: Named, num_lengths: int) -> Named:
        """Every candidate's ids, (batch, num_lengths, max_target_length), and summed log-probabilities."""
        rows, full, learned = source.shape[0], self.max_target_length, self.length_mode == "learned"
        if self.length_mode == "ctc":
            x, real = self._decode_source(source)
            ids, sums = best_path(self._logits(x), real, numbers["banned"], full)
            ids = self._ended(ids, ops.sum(ops.cast(ids > 0, "int32"), axis=1))
            return {"token_ids": ids[:, None], "log_probabilities": sums[:, None]}
        memory = self._encode(source)
        caches = self._memory_caches(*memory)

        def fill(slots: Tensor) -> tuple[Tensor, Tensor]:
            ids, sums = mask_predict(
                lambda ids: self._logits(self._decode(ids, slots if learned else None, caches)),
                slots,
                numbers["num_passes"],
                numbers["banned"],
                mask_id=self.start_token_id,
                end_id=self.end_token_id,
                may_end=not learned,
            )
            return ops.pad(ids, [(0, 0), (0, full - slots.shape[1])]), sums

        if learned:
            chances = ops.log_softmax(ops.cast(self._length_logits(*memory), "float32"))
            chances, lengths = (ops.reshape(part, (-1,)) for part in ops.top_k(chances, num_lengths))
            lengths = ops.cast(lengths, "int32")
            slots = first_steps(lengths, full)
            # Compiled code needs fixed widths. It takes the narrowest of a few that holds the whole batch.
            widths = [width for width in (-(-full // 8), -(-full // 3)) if width >= 8] + [full]
            choice = ops.sum(ops.cast(ops.max(lengths) > ops.array(widths, "int32"), "int32"))
            ids, sums = ops.switch(choice, [functools.partial(fill, slots[:, :width]) for width in widths])
            ids, sums = self._ended(ids, lengths), sums + chances
        else:
            ids, sums = fill(ops.ones((rows, full), "bool"))
        return {
            "token_ids": ops.reshape(ids, (rows, num_lengths, full)),
            "log_probabilities": ops.reshape(sums, (rows, num_lengths)),
        }

    def _ended(self, ids: Tensor, lengths: Tensor) -> Tensor:
        steps = ops.arange(self.max_target_length, dtype="int32")
        return ops.where(ops.equal(steps, lengths[:, None]), self.end_token_id, ids)

    def _decode_source(self, source: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """For CTC: the decoder's outputs, `steps_per_token` for each step of the source, and their mask."""
        memory, mask = self._encode(source, training)
        real = self._split_mask(mask)
        shape = ops.shape(real)
        split = ops.reshape(at_once(self.split_dense, memory), (*shape, self.hidden_dim))
        x = split + self._embed(TARGET, ops.full(shape, self.start_token_id, "int32"), real, training)
        return self._run_decoder(x, real, self._memory_caches(memory, mask), training), real

    def _split_mask(self, mask: Tensor) -> Tensor:
        rows, time = ops.shape(mask)
        steps = ops.stack([mask] * self._steps_per_token, axis=-1)
        return ops.reshape(steps, (rows, time * self._steps_per_token))

    def _decode(
        self, ids: Tensor, mask: Tensor | None, memories: list[Named], training: bool = False
    ) -> Tensor:
        return self._run_decoder(self._embed(TARGET, ids, mask, training), mask, memories, training)

    def _run_decoder(self, x: Tensor, mask: Tensor | None, memories: list[Named], training: bool) -> Tensor:
        for block, memory in zip(self.decoder_blocks, memories, strict=True):
            x = block(x, mask=mask, memory_cache=memory, use_causal_mask=False, training=training)
        return x

    def _length_logits(self, memory: Tensor, mask: Tensor) -> Tensor:
        """A length's own score plus that of its offset, so that either pattern is quick to learn."""
        size, count = self.max_target_length, ops.sum(ops.cast(mask, "int32"), axis=1, keepdims=True)
        total = ops.sum(_masks.zero_padding(ops.cast(memory, "float32"), mask), axis=1)
        scores = self.length_dense(total / ops.cast(ops.maximum(count, 1), "float32"))
        offsets = ops.maximum(ops.arange(size, dtype="int32") - count + size, 0)
        return scores[:, :size] + _masks.gather_steps(scores[:, size:], offsets)

    def _layout(self, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the decoder's steps should say, then 0; the tokens before the end; and which are too long."""
        target = ops.cast(target, "int32")
        marks = np.array([0, self.start_token_id, self.end_token_id], "int32")
        real = ops.all(ops.not_equal(target[..., None], marks), axis=-1)
        lengths = ops.sum(ops.cast(real, "int32"), axis=1)
        lengths, too_long = _checks.indices(lengths, self.max_target_length, "target length", _TOO_LONG)
        width = self.max_target_length if self.length_mode == "fixed" else ops.shape(target)[1]
        steps = ops.arange(width, dtype="int32")
        moves = ops.equal(_masks.positions(target, real)[:, None, :], steps[:, None])
        labels = ops.sum(ops.where(moves, _masks.zero_padding(target, real)[:, None, :], 0), axis=-1)
        if self.length_mode == "fixed":
            labels = self._ended(labels, lengths)
        return ops.cast(labels, "int32"), lengths, too_long

    def _draw_hidden(self, real: Tensor) -> Tensor:
        """Chooses between one and all of each sequence's non-padding steps, uniformly at random."""
        rows, width = ops.shape(real)
        draws = keras.random.uniform((rows, width + 1), dtype="float32", seed=self.seed_generator)
        counts = ops.cast(draws[:, 0] * ops.sum(ops.cast(real, "float32"), axis=1), "int32") + 1
        return lowest(draws[:, 1:], real, counts)

    def _decoder_rows(self, labels: list[list[int]]) -> list[list[int]]:
        for index, row in enumerate(labels):
            if len(row) > self.max_target_length:
                raise ValueError(
                    f"`targets[{index}]` takes {len(row)} tokens, but the limit is {self.max_target_length}. "
                    + _TOO_LONG
                )
        return labels

    def _check_pairs(self, sources: list[np.ndarray], labels: list[list[int]]) -> None:
        if self.length_mode != "ctc":
            return
        needed = np.array([len(row) - 1 + sum(map(operator.eq, row, row[1:])) for row in labels])
        short = np.flatnonzero(needed > self._steps_per_token * np.array([len(row) for row in sources]))
        if short.size:
            warnings.warn(
                f"{short.size} of the {len(labels)} targets, the first being `targets[{short[0]}]`, need "
                f"more than {self._steps_per_token} steps for each token of their source. The model cannot "
                "generate them, and their loss is 0. If they matter, raise `steps_per_token`.",
                stacklevel=3,
            )

    def _targets(self, y: Tensor, y_pred: Named, sample_weight: Tensor | None) -> tuple[Named, Named]:
        """Each output's labels and weights."""
        if isinstance(y, Mapping) or y is None or len(y.shape) != 2:
            received = getattr(y, "shape", type(y).__name__)
            raise ValueError(f"The labels must be the target's ids, (batch, time). Received: {received}.")
        if sample_weight is not None and len(sample_weight.shape) != 1:
            raise ValueError(
                f"Give one sample weight for each sequence. Received shape {tuple(sample_weight.shape)}."
            )
        tokens, lengths, _ = self._layout(y)
        labels = {"tokens": tokens, "length": lengths}
        weights = {
            "tokens": token_weights(ops.not_equal(tokens, 0), sample_weight),
            "length": ops.ones_like(lengths, "float32") if sample_weight is None else sample_weight,
        }
        return {name: labels[name] for name in y_pred}, {name: weights[name] for name in y_pred}

    def compute_loss(
        self,
        x: Nested = None,
        y: Nested = None,
        y_pred: Nested = None,
        sample_weight: Nested = None,
        training: bool = True,
    ) -> Tensor:
        labels, weights = self._targets(y, y_pred, sample_weight)
        if self.length_mode == "ctc":
            weights = {"tokens": sample_weight}  # CTC scores whole sequences
        return super().compute_loss(x, labels, y_pred, weights, training)

    def compute_metrics(self, x: Nested, y: Tensor, y_pred: Named, sample_weight: Nested = None) -> Named:
        labels, weights = self._targets(y, y_pred, sample_weight)
        if self.length_mode == "ctc":  # metrics compare token with token, so they get those that are written
            logits, width = y_pred["tokens"], ops.shape(labels["tokens"])[1]
            real = self._split_mask(ops.not_equal(self._read(x)[0], 0))
            written = collapse(logits, ops.cast(ops.argmax(logits, axis=-1), "int32"), real, width)
            y_pred = {"tokens": _masks.attach(written, ops.not_equal(labels["tokens"], 0))}
        return super().compute_metrics(x, labels, y_pred, weights)

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The optimizer, loss and metrics that you leave out suit this model."""
        super().compile(optimizer, loss, *args, **kwargs)
        if self.length_mode == "ctc" and any(map(_cannot_score_ctc, keras.tree.flatten(self.loss))):
            raise ValueError(
                "With length_mode='ctc' the decoder's steps are padded, and are not aligned with the target, "
                "so neither a cross-entropy nor Keras's own CTC applies. Leave `loss` out, which gives "
                "`ksl.losses.CTC`."
            )

    def _compile_defaults(self) -> Config:
        defaults = super()._compile_defaults()
        if self.length_mode != "learned":
            loss = CTC(from_logits=True) if self.length_mode == "ctc" else defaults["loss"]
            # Keras puts the output's name before a metric's only if there are several.
            metrics = {"tokens": [TokenAccuracy("tokens_accuracy")]}
            return defaults | {"loss": {"tokens": loss}, "weighted_metrics": metrics}
        return defaults | {
            "loss": {"tokens": defaults["loss"], "length": TokenCrossentropy(from_logits=True)},
            "loss_weights": {"tokens": 1.0, "length": _LENGTH_LOSS_WEIGHT},
            "weighted_metrics": {
                "tokens": [TokenAccuracy("accuracy")],
                "length": [keras.metrics.SparseCategoricalAccuracy("accuracy")],
            },
        }

    def get_config(self) -> Config:
        config = super().get_config() | config_of(self, "length_mode", "max_target_length", "seed")
        return config | {"steps_per_token": self._steps_per_token} if self.length_mode == "ctc" else config


def _cannot_score_ctc(given: Any) -> bool:
    loss = keras.losses.get(given)
    return "crossentropy" in repr(loss).lower() or loss is keras.losses.ctc or type(loss) is keras.losses.CTC
