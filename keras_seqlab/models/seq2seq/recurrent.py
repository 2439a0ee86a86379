"""A recurrent encoder and decoder, joined by attention (Bahdanau et al. 2015, Luong et al. 2015)."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_seqlab import _backend, _checks, _limits, _masks
from keras_seqlab._config import config_of, register
from keras_seqlab._types import Config, Named, Tensor
from keras_seqlab.data import Tokenizer
from keras_seqlab.decoding._runner import Runner
from keras_seqlab.decoding.search import PaddedSearch
from keras_seqlab.layers import BRNN, LSTM
from keras_seqlab.layers.transformer._dropout import Dropout
from keras_seqlab.layers.transformer._parts import at_once
from keras_seqlab.models.seq2seq import _text
from keras_seqlab.models.seq2seq._attention_lstm import AttentionLSTM
from keras_seqlab.models.seq2seq.common import SOURCE, TARGET, Seq2Seq
from keras_seqlab.optimizers import TransformerSchedule

States = list[list[Tensor]]  # those of each decoder layer


class Alignment(NamedTuple):
    """The attention weights with which a decoder generated one target. `ksl.plots.alignment` draws them.

    Attributes:
        weights: (target length, source length). The weights for each target token sum to 1.
        source, target: The tokens, as text if a tokenizer was given, and otherwise as ids. The target ends
            with the end token. If several tokens share the bytes of one character, each shows the character.
    """

    weights: np.ndarray
    source: list
    target: list


@register
class RecurrentSeq2Seq(Seq2Seq):
    """A bidirectional LSTM encodes the source, and an LSTM with attention generates the target:

        memory = norm(x + BRNN(x)), for x = embed(source)          embed(ids) = dropout(√hidden_dim E[ids])
        h[t] = LSTM(embed(target)[t], r[t-1], h[t-1])              r[t] = Σ softmax(score[t])[j] memory[j]
        logits[t] = dense(norm(tanh([h[t], r[t], embed(target)[t]] W + b)))

        score[t, j] = v · tanh(h[t] W_q + memory[j] W_k + b_k)     "additive" (Bahdanau et al. 2015)
        score[t, j] = h[t] · memory[j] W_k / √hidden_dim           "dot" (Luong et al. 2015)

    The second is Luong's "general" score, with a scale.

    Each decoder layer starts from the final states of the encoder layer at its level. Further layers have
    residual connections, `x + BRNN(x)` in the encoder and `h + LSTM([h, r])` in the decoder.

    It takes the inputs of `Transformer`, and has the same methods. Id 0 is padding in sources and targets.
    For any argument that you leave out, `compile()` supplies cross-entropy with label smoothing, accuracy,
    and Adam with clipped gradients on a `TransformerSchedule` that warms up for 400 steps. Padding counts in
    neither loss nor accuracy.

    Args:
        source_vocabulary_size, target_vocabulary_size: The number of ids in each vocabulary.
        num_layers: The number of layers in the encoder, and in the decoder.
        hidden_dim: The width of the embeddings and of the decoder. Each direction of the encoder has half.
        attention: "additive", "dot" or None. With None, the decoder gets only the encoder's final states,
            which suits short sources at best.
        start_token_id, end_token_id: The target ids that begin and end an output.
        tie_embeddings: With "target", the decoder's embedding table also computes the logits. With "all",
            the encoder shares it too, which needs one vocabulary. None keeps three matrices.
        dropout: The fraction to drop from the embeddings and from each layer's outputs.
        label_smoothing: The label smoothing of the default loss.

    Call arguments:
        inputs: A dictionary of `encoder_token_ids`, (batch, source time), and `decoder_token_ids`,
            (batch, time), which holds the start token followed by the target. The labels for `fit` are the
            target followed by the end token.

    Returns:
        The next token's logits, (batch, time, target vocabulary). They are zero and masked at padding.

    Example:
        >>> model = ksl.models.RecurrentSeq2Seq(9, 7, num_layers=1, hidden_dim=8)
        >>> model.generate([[3, 4, 5], [6]], max_length=4).shape
        (2, 4)
    """

    def __init__(
        self,
        source_vocabulary_size: int,
        target_vocabulary_size: int,
        num_layers: int = 1,
        hidden_dim: int = 256,
        *,
        attention: str | None = "additive",
        start_token_id: int = 1,
        end_token_id: int = 2,
        tie_embeddings: str | None = None,
        dropout: float = 0.1,
        label_smoothing: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            source_vocabulary_size,
            target_vocabulary_size,
            start_token_id=start_token_id,
            end_token_id=end_token_id,
            hidden_dim=_checks.count("hidden_dim", hidden_dim, minimum=2),
            tie_embeddings=tie_embeddings,
            label_smoothing=label_smoothing,
            **kwargs,
        )
        self.num_layers = _checks.count("num_layers", num_layers)
        self.attention = _checks.one_of("attention", attention, ("additive", "dot", None))
        self.dropout = _checks.rate("dropout", dropout)
        tables = self.source_vocabulary_size + self.target_vocabulary_size
        _limits.check_weights(self, self.hidden_dim * (tables + 14 * self.num_layers * self.hidden_dim))
        self._make_layers()
        ids: Config = {"start_token_id": self.start_token_id, "end_token_id": self.end_token_id}
        self._search = PaddedSearch(self._start, self._step, model=self, from_logits=True, **ids)
        self._align = Runner(self._attention_weights, self, pads_freely=False)
        self.build()

    def _make_layers(self) -> None:
        width, dtype = self.hidden_dim, self.dtype_policy
        passed = 2 * width if self.attention else width  # from one decoder layer to the next
        recurrent: Config = {"return_sequences": True, "return_state": True, "dtype": dtype}

        def built(layer: keras.Layer, features: int) -> keras.Layer:
            layer.build((None, None, features))
            return layer

        def dense(name: str, features: int, units: int, **options: Any) -> keras.Layer:
            return built(keras.layers.Dense(units, dtype=dtype, name=name, **options), features)

        def norm(name: str) -> keras.Layer:
            return built(keras.layers.LayerNormalization(epsilon=1e-5, dtype=dtype, name=name), width)

        def encoder(name: str) -> keras.Layer:
            forward = LSTM(width // 2, name=f"{name}_forward", **recurrent)
            backward = LSTM(width - width // 2, go_backwards=True, name=f"{name}_backward", **recurrent)
            return built(BRNN(forward, backward_layer=backward, name=name), width)

        def decoder(name: str, is_first: bool) -> keras.Layer:
            if is_first and self.attention:
                return built(AttentionLSTM(width, attention=self.attention, name=name, **recurrent), width)
            return built(LSTM(width, name=name, **recurrent), passed)

        self._make_tables()
        self._dropout = Dropout(self.dropout, dtype=dtype, name="dropout")
        self.encoder_layers = [encoder(f"encoder_{index}") for index in range(self.num_layers)]
        if self.attention:
            self.memory_norm = norm("memory_norm")
            self.key_dense = dense("key_dense", width, width, use_bias=self.attention == "additive")
        self.decoder_layers = [decoder(f"decoder_{index}", index == 0) for index in range(self.num_layers)]
        for layer in (*self.encoder_layers, *self.decoder_layers):
            _backend.track(self, layer.name, layer)
        self.readout_dense = dense("readout_dense", passed + width, width, activation="tanh")
        self.readout_norm = norm("readout_norm")
        self._make_output_dense()

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        source, target = self._read(inputs)
        mask = ops.not_equal(target, 0)
        logits, _ = self._decode(target, mask, *self._encode(source, training), training)
        return _masks.attach(_masks.zero_padding(logits, mask), mask)

    def generate(self, sources: Any, *, max_length: int, **options: Any) -> Any:
        """Generates an output for each source, by greedy search, beam search or sampling.

        Args:
            sources: Ids, (batch, time), or a list of ids for each sequence. An empty source gives what the
                decoder generates with nothing to attend to.
            max_length: The most tokens in an output, including the end token.
            **options: The options of calling a `ksl.decoding.Search`, as for `Transformer.generate`.

        Returns:
            Ids, (batch, max_length), without the start token and with zeros after the end token. An output
            without an end token was cut at `max_length`.
        """
        return self._search(self._sources(sources), max_length=max_length, **options)

    def align(
        self, sources: Iterable[Any], targets: Iterable[Any], tokenizer: Tokenizer | None = None
    ) -> Any:
        """Returns the attention weights with which the model would generate each of the given targets.

        Args:
            sources, targets, tokenizer: As for `make_dataset`. Two single strings give a single result.

        Returns:
            An `Alignment` for each pair, in order and without padding.

        Example:
            >>> model = ksl.models.RecurrentSeq2Seq(9, 7, num_layers=1, hidden_dim=8)
            >>> (alignment,) = model.align([[3, 4, 5, 8]], [[6, 5]])
            >>> alignment.weights.shape, alignment.target
            ((3, 4), [6, 5, 2])
        """
        if not self.attention:
            raise ValueError(
                "This model has `attention=None`, so it has no alignment. Train one with 'additive' or 'dot'."
            )
        if isinstance(sources, str) and isinstance(targets, str):
            return self.align([sources], [targets], tokenizer)[0]
        data = self.make_dataset(sources, targets, tokenizer, batch_size=64, shuffle=False)

        def tokens(ids: np.ndarray) -> list:
            real = ids[ids != 0].tolist()
            return real if tokenizer is None else _text.labels(tokenizer, real)

        alignments = []
        for index in range(len(data)):
            inputs, labels = data[index]
            found = self._align(inputs, None, lambda _: {})["weights"]
            for weights, source, target in zip(found, inputs[SOURCE], labels, strict=True):
                real = np.ix_(target != 0, source != 0)
                alignments.append(Alignment(weights[real], tokens(source), tokens(target)))
        return alignments

    def _attention_weights(self, inputs: Named, _: Named) -> Named:
        states, source = self._encode(inputs[SOURCE])
        trace = self.decoder_layers[0].trace(self._embed(TARGET, inputs[TARGET], False), states[0], **source)
        return {"weights": ops.cast(trace["alignment"], "float32")}

    def _embed(self, name: str, ids: Tensor, training: bool) -> Tensor:
        return self._dropout(self._vectors_of(name, ids), training=training)

    def _encode(self, source: Tensor, training: bool = False) -> tuple[States, Named]:
        """The decoder's first states, and the further arguments of its first layer."""
        mask, x, states = ops.not_equal(source, 0), self._embed(SOURCE, source, training), []
        for layer in self.encoder_layers:
            y, h, c, backward_h, backward_c = layer(x, mask=mask, training=training)
            states.append([ops.concatenate(pair, axis=-1) for pair in ([h, backward_h], [c, backward_c])])
            x = x + self._dropout(y, training=training)
        if not self.attention:
            return states, {}
        states[0].append(ops.zeros_like(states[0][0]))  # nothing is read yet
        memory = self.memory_norm(x)
        return states, {
            "context": {"keys": at_once(self.key_dense, memory), "values": memory},
            "context_mask": mask,
        }

    def _decode(
        self, target: Tensor, mask: Tensor | None, states: States, source: Named, training: bool = False
    ) -> tuple[Tensor, States]:
        """The logits at each of the target's steps, and the states after the last."""
        embedded = self._embed(TARGET, target, training)
        options = {"mask": mask, "training": training}
        x, *state = self.decoder_layers[0](embedded, initial_state=states[0], **options, **source)
        x, new_states = self._dropout(x, training=training), [state]
        for layer, start in zip(self.decoder_layers[1:], states[1:], strict=True):
            y, *state = layer(x, initial_state=start, **options)
            h, read = x[..., : self.hidden_dim], x[..., self.hidden_dim :]
            x = ops.concatenate([h + self._dropout(y, training=training), read], axis=-1)
            new_states.append(state)
        x = self.readout_norm(at_once(self.readout_dense, ops.concatenate([x, embedded], axis=-1)))
        return self._token_scores(x), new_states

    def _start(self, source: Tensor, max_length: int) -> tuple[States, Named]:
        return self._encode(source)

    def _step(self, token_ids: Tensor, index: Tensor, states: States, source: Named) -> tuple[Tensor, States]:
        logits, states = self._decode(token_ids[:, None], None, states, source)
        return logits[:, 0], states

    def _compile_defaults(self) -> Config:
        rate = TransformerSchedule(self.hidden_dim, warmup_steps=400)
        optimizer = keras.optimizers.Adam(rate, beta_2=0.98, epsilon=1e-9, global_clipnorm=1.0)
        return super()._compile_defaults() | {"optimizer": optimizer}

    def get_config(self) -> Config:
        return super().get_config() | config_of(self, "num_layers", "attention", "dropout")
