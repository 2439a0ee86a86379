"""Greedy search, sampling and beam search over any decoder that runs one step at a time."""

import dataclasses
import math
import numbers
import random
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_seqlab import _backend, _checks, _internals, _limits, _probabilities
from keras_seqlab._types import Named, Nested, Tensor
from keras_seqlab.decoding import _constraints, _ids, _loops
from keras_seqlab.decoding._runner import Runner, as_inputs, rounded

_TOKEN_OPTIONS = ("prefix", "suppress_tokens", "bad_words_ids")


@dataclasses.dataclass(frozen=True, eq=False)
class Generated:
    """Generated outputs with their scores.

    Each array starts with the axis (batch,), or with (batch, n_best), where the best output comes first. If
    fewer than `n_best` outputs are possible, the rest are empty and score minus infinity.

    Attributes:
        token_ids: The ids, (..., max_length), without the start token and with zeros after the end token.
        lengths: The number of ids in each output, including the end token.
        finished: False where an output reached `max_length` without an end token.
        log_probabilities: The model's log-probability of the whole output, including any prefix. Neither the
            temperature nor a ban changes it.
        scores: The values that rank the outputs. In a search, `log p / ((5 + length) / 6)^length_penalty`.
    """

    token_ids: np.ndarray
    lengths: np.ndarray
    finished: np.ndarray
    log_probabilities: np.ndarray
    scores: np.ndarray


def summarize(
    token_ids: np.ndarray, log_probabilities: np.ndarray, end_id: int, divisor: Callable[[np.ndarray], Any]
) -> Generated:
    """`divisor(lengths)` turns log-probabilities into scores."""
    if np.isnan(log_probabilities).any():
        row = np.argwhere(np.isnan(log_probabilities))[0, 0]
        raise ValueError(
            f"The model gives NaN for input {row}. Either its training diverged, or that input is invalid."
        )
    lengths = (token_ids != 0).sum(axis=-1, dtype="int32")
    scores = (log_probabilities / divisor(lengths)).astype("float32")
    return Generated(token_ids, lengths, (token_ids == end_id).any(axis=-1), log_probabilities, scores)


class Search:
    """Greedy search, beam search and sampling for your own decoder, given as two functions of `keras.ops`:

        state, context = start(inputs, max_length)
        logits, state = step(token_ids, index, state, context)

    Let `n` be the batch size times the number of beams. `token_ids`, (n,), are the latest tokens, which are
    start tokens when the scalar `index` is 0. `logits` are (n, vocabulary). `state` and `context` are nested
    tensors whose first axis is the batch, or `()`, and the search copies them for each beam. The state keeps
    its shapes and follows its beam from step to step. The context is constant, and is never reordered.
    Padding, which is id 0, and the start token are never generated.

    On JAX and TensorFlow the whole search is compiled, with XLA on TensorFlow if the model's `jit_compile`
    is on. The eight compiled searches that ran last are kept. A search compiles again for:

    - a new shape or `max_length`. Your functions get the shapes that you pass, except that lists of ids are
      padded to a multiple of 8. Pass a `batch_size` to keep the number of shapes small.
    - a new `num_beams`, `n_best` or `top_k`.
    - turning on sampling, `top_p`, a prefix or a ban.
    - a list of bans whose size, rounded up to a power of 2, is new.

    New weights and new values of the other options need no compiling.

    Args:
        start, step: The two functions. They must not draw random numbers or change variables.
        model: The built layer or model that owns every weight they use. Each call reads its current weights.
        start_token_id, end_token_id: The ids that begin and end an output.
        from_logits: True if `step` returns logits, and False if it returns probabilities. By default, they
            count as probabilities if none is negative and they sum to 1 for every sequence.
        repeat_context: Whether `step` gets a copy of the context for each beam. Otherwise it gets one for
            each input, and the beams of an input are adjacent along the first axis of the state.

    Example:
        >>> table = np.log([[1, 1, 1, 1], [1, 1, 2, 6], [1, 1, 1, 1], [1, 1, 9, 1]], dtype="float32")
        >>> def step(token_ids, index, state, context):
        ...     return keras.ops.take(table, token_ids, axis=0), state
        >>> search = ksl.decoding.Search(lambda inputs, max_length: ((), ()), step)
        >>> search(np.zeros(1), max_length=3).tolist()
        [[3, 2, 0]]
    """

    _pads_freely = False

    def __init__(
        self,
        start: Callable[[Nested, int], tuple[Nested, Nested]],
        step: Callable[[Tensor, Tensor, Nested, Nested], tuple[Tensor, Nested]],
        *,
        model: keras.Layer | None = None,
        start_token_id: int = 1,
        end_token_id: int = 2,
        from_logits: bool | None = None,
        repeat_context: bool = True,
    ) -> None:
        self._start, self._step, self._repeat_context = start, step, repeat_context
        self._model = model
        self._start_id, self._end_id = _ids.special(start_token_id, end_token_id)
        self._from_logits = _probabilities.option(from_logits)
        self._run = Runner(self._search, model, pads_freely=self._pads_freely)

    def __call__(
        self,
        inputs: Any,
        *,
        max_length: int,
        num_beams: int = 1,
        n_best: int | None = None,
        length_penalty: float = 0.6,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        prefix: Any = None,
        suppress_tokens: Any = None,
        bad_words_ids: Any = None,
        no_repeat_ngram_size: int | None = None,
        batch_size: int | None = None,
        return_details: bool = False,
    ) -> Any:
        """Generates an output for each input.

        The search is greedy by default. `num_beams` selects beam search, and `temperature`, `top_k` or
        `top_p` selects sampling, which applies the three in that order.

        Beam search stops only when no unfinished beam can still enter the `n_best`. One beam is therefore
        greedy search, and enough beams are an exhaustive search. An output that reaches `max_length` competes
        with the finished ones on its score so far.

        A prefix and bans work with all three methods, and the bans mean what they do in `transformers`. They
        remove tokens before sampling, so `top_k` counts only allowed tokens, and they change no score. An
        output with no allowed next token is dropped. If that leaves an input without outputs, it gets an
        empty one that scores minus infinity, with a warning.

        Args:
            inputs: What `start` takes, as an array or a tuple or dictionary of arrays. A list or a ragged
                tensor holds sequences of ids of any lengths. They are batched by length and padded with 0,
                and the outputs come back in your order.
            max_length: The most tokens in an output, including the end token.
            num_beams: The number of outputs that are kept at each step.
            n_best: Return this many outputs for each input, on a second axis. At most `num_beams`.
            length_penalty: Beams are ranked by `log p / ((5 + length) / 6)^length_penalty`, where the length
                includes the end token.
            temperature: Divides the logits before sampling.
            top_k: Sample among this many of the most probable tokens.
            top_p: Sample among the smallest set of most probable tokens whose probabilities sum to this.
            seed: Makes the samples repeatable. A seed draws the same numbers on every backend.
            prefix: The ids that outputs begin with, as one list for all inputs or a list for each, of any
                lengths. It counts in the scores and must fit in `max_length`. It is kept even if it breaks a
                ban, and bans count its tokens as generated. A prefix that ends with the end token is the
                whole output, so you can use it with `return_details` to score a given output.
            suppress_tokens: Ids that are never generated. If the end token is among them, every output runs
                to `max_length`.
            bad_words_ids: Lists of ids that are never generated as a sequence, such as a word of several
                tokens.
            no_repeat_ngram_size: No sequence of this many tokens is generated twice. 0 turns it off.
            batch_size: The number of inputs in a batch. By default, all of them.
            return_details: Return a `Generated`, with lengths and scores.

        Returns:
            Ids, (batch, max_length), without the start token and with zeros after the end token. An output
            without an end token was cut at `max_length`.
        """
        max_length, num_beams = _checks.count("max_length", max_length), _checks.count("num_beams", num_beams)
        if n_best is not None and _checks.count("n_best", n_best) > num_beams:
            raise ValueError(f"`n_best` cannot exceed `num_beams`, {num_beams}. Received: n_best={n_best}")
        if not isinstance(length_penalty, numbers.Real) or not math.isfinite(length_penalty):
            raise ValueError(
                f"`length_penalty` must be a number. Received: length_penalty={length_penalty!r}"
            )
        inputs, count = as_inputs(inputs)
        together = count if batch_size is None else min(count, _checks.count("batch_size", batch_size))
        _limits.check_batch(batch_size=together, num_beams=num_beams, max_length=max_length)
        scalars = {"length_penalty": length_penalty} | _sampling(num_beams, temperature, top_k, top_p, seed)
        width = rounded(max_length) if self._pads_freely else max_length
        tables = _constraints.prefixes(prefix, count, max_length, self._start_id, self._end_id)
        if "temperature" in scalars:
            # `keras.utils.set_random_seed` seeds Python's generator.
            generator = np.random.default_rng(random.getrandbits(63) if seed is None else seed)
            tables["draws"] = generator.random((count, max_length), "float32")
        shared = {name: np.array(value, "float32") for name, value in scalars.items()}
        shared["max_length"] = np.array(max_length, "int32")
        words = _constraints.words(bad_words_ids, max_length, self._start_id)
        _limits.check_batch(batch_size=together, num_beams=num_beams, bad_words_ids=len(words))
        shared |= _constraints.bans(suppress_tokens, words, no_repeat_ngram_size, width)

        def numbers_for(rows: np.ndarray) -> dict[str, np.ndarray]:
            return shared | {
                name: np.pad(table[rows], ((0, 0), (0, width - table.shape[1])))
                for name, table in tables.items()
            }

        def check_ids(results: dict[str, np.ndarray]) -> None:
            for name, ids in largest.items():
                _ids.within(name, ids, results["vocabulary_size"][0])

        given = shared | tables
        largest = {name: given[name].max(keepdims=True) for name in _TOKEN_OPTIONS if name in given}
        settings = width, num_beams, n_best or 1, top_k
        found = self._run(inputs, batch_size, numbers_for, *settings, check=check_ids)
        del found["vocabulary_size"]
        found["token_ids"] = found["token_ids"][..., :max_length].copy()
        if self._from_logits is False and np.isnan(found["log_probabilities"]).any():
            raise ValueError(_probabilities.NOT_PROBABILITIES)  # compiled code could not say so
        if num_beams == 1:
            found = {name: part[:, None] for name, part in found.items()}
        if (empty := np.flatnonzero(found["log_probabilities"][:, 0] == -np.inf)).size:
            warnings.warn(
                f"The search found no output for {empty.size} of the {count} inputs, the first being input "
                f"{empty[0]}, because every next token was banned or had probability 0. Their outputs are "
                "empty. Ban fewer tokens, and allow the end token.",
                stacklevel=2,
            )
        if n_best is None:
            found = {name: part[:, 0] for name, part in found.items()}
        result = summarize(
            found["token_ids"],
            found["log_probabilities"],
            self._end_id,
            lambda lengths: _loops.length_divisor(lengths, length_penalty),
        )
        return result if return_details else result.token_ids

    def _search(
        self, inputs: Nested, numbers: Named, width: int, beams: int, n_best: int, top_k: int | None
    ) -> Named:
        rows, ids = tree.flatten(inputs)[0].shape[0], (self._start_id, self._end_id)
        state, context = self._start(inputs, width)
        state = _repeat("state", state, rows, beams)
        context = _repeat("context", context, rows, beams) if self._repeat_context else context

        size = 0  # of the vocabulary, which is known only after a step

        def advance(token_ids: Tensor, index: Tensor, state: Nested) -> tuple[Tensor, Nested]:
            nonlocal size
            logits, new = self._step(token_ids, index, state, context)
            if len(logits.shape) != 2 or logits.shape[0] != rows * beams or logits.shape[1] <= max(ids):
                raise ValueError(
                    f"`step` must return logits of shape ({rows * beams}, vocabulary), where the vocabulary "
                    f"holds the ids {ids}. Received shape {tuple(logits.shape)}."
                )
            size = logits.shape[1]
            every_id = ops.arange(size, dtype="int32")
            banned = ops.logical_or(every_id < 1, ops.equal(every_id, self._start_id))
            logits = _probabilities.as_logits(ops.cast(logits, "float32"), None, self._from_logits, -np.inf)
            return ops.where(banned, -np.inf, ops.log_softmax(logits)), _like(state, new)

        loop, max_length = self._loop(), numbers["max_length"]
        shape, penalty = (rows, beams, width), numbers["length_penalty"]
        constrained, state = _constraints.constrain(advance, state, numbers, shape)
        if beams > 1:
            found = _loops.beam_search(loop, constrained, state, shape, max_length, n_best, penalty, *ids)
        else:
            choose: _loops.Choose = _loops.likeliest
            if "draws" in numbers:
                choose = _loops.sampler(numbers["draws"], numbers["temperature"], top_k, numbers.get("top_p"))
            found = _loops.follow(loop, constrained, state, choose, (rows, width), max_length, *ids)
        return found | {"vocabulary_size": ops.full((rows,), size, "int32")}

    def _loop(self) -> _loops.Loop:
        return ops.while_loop  # on PyTorch, a user's `step` may rely on being called for each token


class PaddedSearch(Search):
    """For a decoder of ids whose answer depends neither on their padding nor on unused space in its state."""

    _pads_freely = True

    def _loop(self) -> _loops.Loop:
        layers = _internals.layers_in(self._model)
        return _backend.replayed_loop if all(map(_runs_no_code_of_the_users, layers)) else ops.while_loop


def _runs_no_code_of_the_users(layer: keras.Layer) -> bool:
    parts = type(layer), layer.call, getattr(layer, "activation", None) or keras.activations.linear
    packages = {str(getattr(part, "__module__", None)).partition(".")[0] for part in parts}
    return packages <= {"keras", "keras_seqlab"} and not _backend.is_hooked(layer)


def _sampling(num_beams: int, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> dict[str, float]:
    """The checked numbers that sampling needs, or none if it is not asked for."""
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        if seed is not None:
            raise ValueError(
                f"Only sampling has a seed. Add `temperature=1.0` for it. Received: seed={seed!r}"
            )
        return {}
    if num_beams > 1:
        raise ValueError(f"Choose beam search or sampling. Received: num_beams={num_beams} and {given}")
    if seed is not None:
        _checks.count("seed", seed, minimum=0)
    if top_k is not None:
        _checks.count("top_k", top_k)
    if top_p is not None and _checks.positive("top_p", top_p) > 1:
        raise ValueError(f"`top_p` must be above 0 and at most 1. Received: top_p={top_p!r}")
    found = {"temperature": 1.0 if temperature is None else _checks.positive("temperature", temperature)}
    found = found if top_p in (None, 1) else found | {"top_p": top_p}
    # Outside this range, float32 would round them to 0 or infinity.
    return {name: min(max(value, 1e-30), 1e30) for name, value in found.items()}


def _repeat(name: str, parts: Nested, rows: int, times: int) -> Nested:
    def repeat(part: Tensor) -> Tensor:
        part = None if part is None else ops.convert_to_tensor(part)
        if part is None or tuple(part.shape[:1]) != (rows,):
            raise ValueError(
                f"Each tensor of the {name} needs a first axis of size {rows}, and () stands for no {name}. "
                f"Received: {part if part is None else tuple(part.shape)}."
            )
        return part if times == 1 else ops.take(part, np.arange(rows * times) // times, axis=0)

    return tree.map_structure(repeat, parts)


def _like(state: Nested, new: Nested) -> Nested:
    """`new` in the containers and dtypes of `state`. A compiled loop would tell a list from a tuple."""
    state, new = _internals.with_sorted_keys(state), _internals.with_sorted_keys(new)
    before, after = tree.flatten(state), tree.flatten(new)
    shapes = [[tuple(part.shape) for part in parts] for parts in (before, after)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"`step` must keep the state's shapes, {shapes[0]}. It returned {shapes[1]}. In `start`, "
            "allocate the state for all `max_length` steps."
        )
    return tree.pack_sequence_as(state, [ops.cast(b, a.dtype) for a, b in zip(before, after, strict=True)])
