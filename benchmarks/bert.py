"""BERT's pretraining step beside KerasHub's and that of `transformers`.

A shape is (batch, tokens, layers, width). Every model scores the same masked positions, and no others.
"""

import csv
import functools

import keras
import keras_hub
import numpy as np
import torch
import transformers

import keras_seqlab as ksl
from benchmarks.jobs import banking77
from benchmarks.race import (
    DEVICE,
    JIT_SETTINGS,
    OWN_JIT_SETTINGS,
    Contender,
    Race,
    keras_contender,
    torch_contender,
)
from keras_seqlab._types import Nested

VOCABULARY, CHOSEN, DROPOUT, RATE = 30522, 20, 0.1, 1e-4


def sizes(layers: int, width: int) -> tuple[int, ...]:
    return VOCABULARY, layers, width // 64, width, 4 * width


def flops(batch: int, tokens: int, layers: int, width: int) -> float:
    queries = (layers - 1) * tokens + 1 + CHOSEN  # the last block has keys and values alone for the others
    blocks = (layers * tokens * 2 * width + queries * (10 * width + 2 * tokens)) * width
    return 6 * batch * (blocks + CHOSEN * width * (width + VOCABULARY))


def ours(layers: int, width: int, x: Nested, *targets: Nested, alone: bool = False) -> Contender:
    """With `alone`, the model is compared with itself on short texts, and has no next-sentence head."""

    def make() -> keras.Model:
        encoder = ksl.models.BertEncoder(*sizes(layers, width), dropout=DROPOUT)
        return ksl.models.BertPretrainer(encoder, next_sentence=not alone)

    settings = OWN_JIT_SETTINGS if alone else JIT_SETTINGS
    return keras_contender(make, x, *targets, jit_settings=settings, optimizer=keras.optimizers.AdamW(RATE))


def keras_hub_peer(layers: int, width: int, x: Nested, *targets: Nested) -> Contender:
    def make() -> keras.Model:
        backbone = keras_hub.models.BertBackbone(*sizes(layers, width), dropout=DROPOUT)
        return keras_hub.models.BertMaskedLM(backbone, preprocessor=None)

    return keras_contender(
        make, x, *(part["mlm"] for part in targets), optimizer=keras.optimizers.AdamW(RATE)
    )


def transformers_peer(layers: int, width: int, x: Nested, y: Nested) -> Contender:
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        hidden_size=width,
        intermediate_size=4 * width,
        hidden_dropout_prob=DROPOUT,
        attention_probs_dropout_prob=DROPOUT,
    )
    model = transformers.BertForPreTraining(config).to(DEVICE).train()
    inputs = x["token_ids"], x["padding_mask"], x["segment_ids"]

    def loss() -> torch.Tensor:
        *ids, chosen, tokens, is_random = (
            torch.as_tensor(part, device=DEVICE).long()
            for part in (*inputs, x["mask_positions"], y["mlm"], y["nsp"])
        )
        encoded = model.bert(*ids)  # the model's own `forward` would score every position
        hidden = torch.take_along_dim(encoded.last_hidden_state, chosen[..., None], dim=1)
        token_logits, pair_logits = model.cls(hidden, encoded.pooler_output)
        crossentropy = torch.nn.functional.cross_entropy
        return crossentropy(token_logits.flatten(0, 1), tokens.flatten()) + crossentropy(
            pair_logits, is_random
        )

    return torch_contender(loss, torch.optim.AdamW(model.parameters(), RATE, fused=True))


def random_batch(batch: int, tokens: int) -> tuple[Nested, Nested, Nested]:
    rng = np.random.default_rng(0)
    x = {
        "token_ids": rng.integers(5, VOCABULARY, (batch, tokens), "int32"),
        "segment_ids": np.tile(np.arange(tokens) >= tokens // 2, (batch, 1)).astype("int32"),
        "padding_mask": np.ones((batch, tokens), bool),
        "mask_positions": np.sort(rng.random((batch, tokens)).argsort()[:, :CHOSEN]).astype("int32"),
    }
    y = {
        "mlm": rng.integers(5, VOCABULARY, (batch, CHOSEN), "int32"),
        "nsp": rng.integers(0, 2, batch, "int32"),
    }
    return x, y, {task: np.ones(labels.shape, "float32") for task, labels in y.items()}


def pretraining(batch: int, tokens: int, *size: int) -> Race:
    x, y, weights = random_batch(batch, tokens)
    return Race(
        {"`BertPretrainer`": ours(*size, x, y, weights)},
        {
            "KerasHub": keras_hub_peer(*size, x, y, weights),
            "`transformers`": transformers_peer(*size, x, y),
        },
        flops(batch, tokens, *size),
    )


def inference(batch: int, tokens: int, *size: int) -> Race:
    x, _, _ = random_batch(batch, tokens)
    return Race(
        {"`BertPretrainer`": ours(*size, x)},
        {"KerasHub": keras_hub_peer(*size, x)},
        flops(batch, tokens, *size) / 3,
    )


@functools.cache
def short_texts(batch: int, tokens: int, packed: bool) -> ksl.data.PretrainingDataset:
    with banking77("train.csv").open(encoding="utf-8", newline="") as file:
        corpus = ksl.data.Corpus.from_texts([" ".join(row["text"].split()) for row in csv.DictReader(file)])
    tokenizer = ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=VOCABULARY, verbose=False)
    options = {"sequence_length": tokens, "batch_size": batch, "next_sentence": False, "verbose": False}
    return ksl.data.PretrainingDataset(corpus, tokenizer, packed=packed, **options)


def packing(batch: int, tokens: int, *size: int) -> Race:
    """What packing gains in our own model. Every batch has one shape, so the first stands for all."""
    packed, padded = short_texts(batch, tokens, packed=True), short_texts(batch, tokens, packed=False)
    contenders = [ours(*size, *data[0], alone=True) for data in (packed, padded)]
    for contender, data in zip(contenders, (packed, padded), strict=True):
        contender.work = np.mean([data[index][0]["padding_mask"].sum() for index in range(len(data))])
    return Race(
        {"packed": contenders[0]},
        {"padded": contenders[1]},
        flops(batch, tokens, *size),
    )


def pipeline(batch: int, tokens: int, *size: int) -> Race:
    """Packed short texts put the most examples in a batch."""
    data = short_texts(batch, tokens, packed=True)
    indices = iter(range(10**9))
    making = Contender({False: lambda: data.batch(*divmod(next(indices), len(data)))})
    return Race({"making a batch": making}, {"training on it": ours(*size, *data[0], alone=True)}, 0)
