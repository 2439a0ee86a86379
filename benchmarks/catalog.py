"""The benchmarks of `make bench`: what each compares, on which shapes, and which of them make the chart."""

from typing import NamedTuple

BACKENDS = {"jax": "JAX", "tensorflow": "TensorFlow", "torch": "PyTorch"}
RECURRENT = [(16, 400, 40, 64), (32, 200, 64, 128), (32, 50, 128, 128), (64, 100, 256, 256)]
BERT = [(16, 128, 4, 256)]
ATTENTION = [(1, 2048, 4, 256)]
DECODING = [(1, 64, 3, 256)]


class Benchmark(NamedTuple):
    title: str
    about: str  # what is compared
    function: str  # in this package. It takes the numbers of one shape
    shapes: list[tuple[int, ...]]
    backends: tuple[str, ...] = tuple(BACKENDS)  # in a full run. Naming the benchmark runs it on any


class Group(NamedTuple):
    about: str  # what holds for all its benchmarks
    axes: str  # what the numbers of a shape mean
    benchmarks: dict[str, Benchmark]


GROUPS = {
    "Recurrent layers": Group(
        "A training step uses Adam and the mean squared error. Masked sequences have lengths spread from "
        "half to all of the time steps. `torch.nn.LSTM` gets the padded batch without a mask, which is its "
        "fastest form, and it has a fused optimizer and a process of its own.",
        "batch size × time steps × input features × units",
        {
            "brnn": Benchmark(
                "Training a masked BLSTM",
                "A bidirectional LSTM with peepholes is compared with those of Keras and PyTorch, "
                "which have no peepholes.",
                "recurrent.masked_blstm",
                RECURRENT,
            ),
            "gru": Benchmark(
                "Training a masked bidirectional GRU",
                "A bidirectional GRU is compared with Keras's own.",
                "recurrent.masked_bgru",
                RECURRENT,
            ),
            "lstm": Benchmark(
                "Training an unmasked LSTM",
                "Two one-way LSTMs are compared with PyTorch's on batches without padding. `CoupledLSTM` "
                "does less work than the others, because it has one gate fewer.",
                "recurrent.unmasked_lstm",
                RECURRENT,
            ),
            "own-cell": Benchmark(
                "Training a custom cell",
                "The same minimal gated unit runs on masked sequences as a subclass of `Recurrent` and "
                "inside `keras.layers.RNN`.",
                "recurrent.own_cell",
                RECURRENT,
            ),
            "brnn-inference": Benchmark(
                "BLSTM inference on a batch",
                "The masked BLSTM predicts 32 sequences at once, and is compared with Keras's own.",
                "recurrent.masked_blstm_inference",
                [(32, *shape[1:]) for shape in RECURRENT],
            ),
            "brnn-one-row": Benchmark(
                "BLSTM inference on one sequence",
                "The masked BLSTM predicts a single sequence, and is compared with Keras's own.",
                "recurrent.masked_blstm_inference",
                [(1, *shape[1:]) for shape in RECURRENT],
            ),
            "growth": Benchmark(
                "Long sequences",
                "The masked BLSTM and PyTorch's train on short and on long sequences, to show how the time "
                "and the memory of a step grow with the length.",
                "recurrent.growth",
                [(16, 200, 40, 64), (16, 2000, 40, 64)],
            ),
        },
    ),
    "BERT pretraining": Group(
        "The models have a vocabulary of 30,522 tokens, and train with AdamW and a dropout rate of 0.1.",
        "batch size × tokens × layers × width",
        {
            "bert": Benchmark(
                "A pretraining step",
                "`BertPretrainer` is compared with KerasHub's `BertMaskedLM`, which has no next-sentence "
                "head, and with `BertForPreTraining` from `transformers`. Each model scores only the 20 "
                "masked positions of a sequence.",
                "bert.pretraining",
                BERT,
            ),
            "bert-inference": Benchmark(
                "BERT inference",
                "`BertPretrainer` and KerasHub's model predict the tokens at 20 positions of each sequence.",
                "bert.inference",
                BERT,
            ),
            "packing": Benchmark(
                "Packing",
                "One model trains on BANKING77's short texts, with several packed into each sequence and "
                "with each padded to the full length. The speed-up counts non-padding tokens per second.",
                "bert.packing",
                BERT,
            ),
            "pipeline": Benchmark(
                "The input pipeline",
                "Making a packed batch is compared with training on it, so a ratio above 1 means that "
                "batches are made faster than they are used.",
                "bert.pipeline",
                BERT,
            ),
        },
    ),
    "Fine-tuning": Group(
        "`sentence-transformers/all-MiniLM-L6-v2` learns 77 classes with dropout, weight decay and gradient "
        "clipping. Both libraries get the same batches, of which an eighth is padding. `transformers` has "
        "its default attention, fused AdamW and a process of its own. It computes the last block at every "
        "token, while `BertClassifier` does so at `[CLS]` alone, which gives the same logits.",
        "batch size × tokens",
        {
            "step-16": Benchmark(
                "A fine-tuning step on short texts",
                "`BertClassifier` is compared with a plain training loop for `transformers`.",
                "jobs.fine_tuning",
                [(32, 16)],
            ),
            "step-64": Benchmark(
                "A fine-tuning step on longer texts",
                "The same two models train on sequences that are four times as long.",
                "jobs.fine_tuning",
                [(32, 64)],
            ),
        },
    ),
    "Embedding": Group(
        "`sentence-transformers/all-MiniLM-L6-v2` embeds short questions from BANKING77, and the time "
        "includes tokenizing. `sentence-transformers` has its default settings and a process of its own.",
        "the number of texts in a call",
        {
            "texts": Benchmark(
                "Embedding many texts",
                "`embed` is compared with `SentenceTransformer.encode`. The first call is the first in "
                "its process.",
                "jobs.embedding",
                [(500,)],
            ),
            "one-text": Benchmark(
                "Embedding one text",
                "The same two methods get one text at a time, as they would in a search service.",
                "jobs.embedding",
                [(1,)],
            ),
        },
    ),
    "Attention": Group(
        "Each benchmark times a training step of one self-attention layer.",
        "batch size × tokens × heads × width",
        {
            "attention": Benchmark(
                "Attention without a mask",
                "`MultiHeadAttention` is compared with the built-in Keras layer.",
                "attention.whole",
                ATTENTION,
            ),
            "attention-padded": Benchmark(
                "Attention with padding",
                "The same two layers get a sequence whose last quarter is padding.",
                "attention.padded",
                ATTENTION,
            ),
            "attention-causal": Benchmark(
                "Causal attention",
                "The same two layers run with `use_causal_mask=True`.",
                "attention.causal",
                ATTENTION,
            ),
            "attention-long": Benchmark(
                "Memory of attention",
                "The same two layers get a long sequence without a mask, to compare their memory in the "
                "details. A full run does so on PyTorch only, because XLA hides the peak.",
                "attention.whole",
                [(1, 5120, 4, 256)],
                backends=("torch",),
            ),
        },
    ),
    "Generation": Group(
        "A Transformer with a vocabulary of 1,000 tokens generates an output as long as its source. These "
        "benchmarks compare the library with itself, and use `jit_compile=True` on TensorFlow.",
        "batch size × tokens × layers in each stack × width",
        {
            "generate": Benchmark(
                "Generation on each backend",
                "Greedy `generate` is compared with the same call on JAX.",
                "decoding.against_jax",
                DECODING,
                backends=("tensorflow", "torch"),
            ),
            "cache": Benchmark(
                "The key-value cache",
                "Greedy `generate` runs with its cache and with `use_cache=False`.",
                "decoding.cache",
                DECODING,
            ),
            "one-pass": Benchmark(
                "Non-autoregressive generation",
                "One pass of `NonAutoregressiveTransformer` is compared with greedy, cached generation.",
                "decoding.one_pass",
                DECODING,
            ),
        },
    ),
}
BENCHMARKS = {name: benchmark for group in GROUPS.values() for name, benchmark in group.benchmarks.items()}
# jobs.py runs these, and it starts with "texts" so that the first call meets new processes.
JOBS = ("texts", "one-text", "step-16", "step-64")
NEED_DATA = ("packing", "pipeline", *JOBS)

# The job's name in the chart, the benchmark, and the name under which the baseline is recorded.
HEADLINES = [
    ("Training a masked BLSTM", "brnn", "Keras `Bidirectional(LSTM)`"),
    ("Training a masked BLSTM", "brnn", "`torch.nn.LSTM`"),
    ("Pretraining BERT", "bert", "KerasHub"),
    ("Pretraining BERT", "bert", "`transformers`"),
    ("Fine-tuning on 32 × 16 tokens", "step-16", "`transformers`"),
    ("Embedding 500 texts", "texts", "`sentence-transformers`"),
]
