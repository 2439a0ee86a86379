"""A tiny instance of everything that users store. A name here is a file's name, so entries are only added."""

import keras
import numpy as np

import keras_seqlab as ksl
from keras_seqlab import layers, models, optimizers
from keras_seqlab.models.bert.activation import gelu_tanh
from tests.helpers import randomize

TEXT = "The cat sat down. Then it slept, unbelievably.\n\nRain fell on the Café. 图书馆 was cold.\n\n" * 3
MARKED_TEXT = "Мой кот, мои коты. कल कुल केल. ปา ป่า Café."
PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat . un ##believ ##ably"
TAGS = ["O", "B-x", "I-x"]

IDS = np.array([[2, 5, 6, 7, 3], [2, 8, 3, 0, 0]], "int32")
STEPS = np.sin(np.arange(40, dtype="float32")).reshape(2, 5, 4) * (IDS > 0)[..., None]
BATCH = {"token_ids": IDS, "segment_ids": (IDS == 3).astype("int32"), "padding_mask": IDS > 0}
PAIR = {"encoder_token_ids": IDS, "decoder_token_ids": np.array([[1, 4, 5], [1, 6, 0]], "int32")}


def side_by_side(optimizer, **parts):
    """A model with one output for each of the layers, which all read the same masked steps."""
    inputs = keras.Input((None, 4))
    x = keras.layers.Masking()(inputs)
    model = keras.Model(inputs, {name: part(x) for name, part in parts.items()})
    model.compile(optimizer)
    return model, STEPS


def recurrent_layers():
    every_option = {
        "peepholes": ["input", "output"],
        "peephole_mode": "full",
        "layer_norm": True,
        "projection_dim": 2,
        "cell_clip": 0.5,
        "cell_zoneout": 0.25,
        "hidden_zoneout": 0.5,
        "learn_initial_state": True,
    }
    return side_by_side(
        optimizers.Rprop(variant="rprop+"),
        simple=layers.SimpleRNN(2, activation="relu", use_bias=False),
        lstm=layers.LSTM(3, **every_option),
        peephole=layers.PeepholeLSTM(2, go_backwards=True, return_sequences=True),
        coupled=layers.CoupledLSTM(2, peepholes=True),
        gru=layers.GRU(2),
        clockwork=layers.ClockworkRNN(4, periods=(1, 3)),
        depth_gated=layers.DepthGatedLSTM(2, depth=2, gate_inputs=True),
        grid=layers.GridLSTM(2, depth=2),
        brnn=layers.BRNN(layers.WeightNoise(layers.GRU(2, reset_after=False)), merge_mode="mul"),
    )


def transformer_layers():
    attention, decoder = layers.MultiHeadAttention(2, 3, value_dim=2), layers.TransformerDecoder(3, 2)
    sinusoids = ksl.initializers.Sinusoids(0.5)
    return side_by_side(
        optimizers.Quickprop(),
        sinusoids=layers.PositionalEncoding(),
        positions=layers.LearnedPositionalEncoding(5, initializer=sinusoids),
        attention=lambda x: attention(x, x),
        encoder=layers.TransformerEncoder(3, 2, normalize_first=True, activation="gelu"),
        decoder=lambda x: decoder(x, x),
        mlm=layers.MaskedLMHead(keras.layers.ReversibleEmbedding(3, 2)),
        nsp=lambda x: layers.NextSentenceHead()(keras.layers.GlobalAveragePooling1D()(x)),
    )


def rotary_layers():
    attention = layers.MultiHeadAttention(2, 4, rotary=True, rotary_base=50.0)
    options = {"gated": True, "rotary": True, "normalize_first": True, "use_bias": False}
    decoder = layers.TransformerDecoder(3, 2, **options)
    return side_by_side(
        optimizers.BertMuon(momentum=0.9),
        attention=lambda x: attention(x, x),
        encoder=layers.TransformerEncoder(3, 2, sliding_window=2, use_attention_norm=False, **options),
        decoder=lambda x: decoder(x, x),
    )


def labeller(loss, *parts):
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), *parts])
    model.compile(optimizers.BertAdam(), loss)
    return model, STEPS


def crf_tagger():
    crf = layers.CRF(3, allowed_transitions=ksl.decoding.allowed_transitions(TAGS))
    return labeller(ksl.losses.CRF(), layers.Standardize(), keras.layers.Dense(3), crf)


def compact_crf_tagger():
    crf = layers.CRF(3, allowed_transitions=ksl.decoding.allowed_transitions(TAGS), compact=True)
    return labeller(ksl.losses.CRF(), keras.layers.Dense(3), crf)


def masked_recogniser():
    convolution = layers.Masked(keras.layers.Conv1D(3, 3, strides=2, padding="same", activation="softmax"))
    return labeller(ksl.losses.CTC(from_logits=False, blank_index=-1), convolution)


def stock_options():
    attention = layers.MultiHeadAttention(2, 3, output_shape=(2, 2), sliding_window=2, use_gate=True)
    model, x = side_by_side(
        optimizers.BertAdam(),
        attention=lambda x: attention(x, x),
        repeating=layers.GRU(2, return_sequences=True, zero_output_for_mask=False),
    )
    attention.key_dense.trainable = False
    return model, x


def bert(kind, inputs=None, activation="gelu", optimizer=None, **options):
    model = kind(models.BertEncoder(12, 2, 2, 4, 3, max_sequence_length=5, activation=activation), **options)
    model.compile(optimizer)
    return model, BATCH | (inputs or {})


def bert_pretrainer(**options):
    optimizer = optimizers.bert_optimizer(0.01, total_steps=10, warmup_steps=0)
    return bert(
        models.BertPretrainer, {"mask_positions": np.array([[1], [1]])}, optimizer=optimizer, **options
    )


def relative(architecture, kind, inputs=None, optimizer=None, encoder_options=None, **options):
    sizes = {"max_sequence_length": 5, "architecture": architecture} | (encoder_options or {})
    model = kind(models.BertEncoder(12, 2, 2, 4, 3, **sizes), **options)
    model.compile(optimizer)
    return model, BATCH | (inputs or {})


def blstm_crf_tagger():
    optimizer = optimizers.BertAdam(0.01, layer_decay=0.5, head_rate_factor=3)
    recurrent = layers.BRNN(layers.LSTM(2, return_sequences=True))
    options = {"labels": TAGS, "recurrent": recurrent, "crf": True, "allowed_transitions": None}
    return bert(models.BertTagger, {"word_mask": IDS > 4}, optimizer=optimizer, **options)


def adjusted_classifier():
    """Its config records settings that were changed after it was made."""
    model, x = bert(models.BertClassifier, num_classes=2)
    model.encoder.blocks[1].output_dense.bias.trainable = False
    model._dropout.rate = 0.25
    return model, x


def seq2seq(kind, source_size=9, **options):
    model = kind(source_size, 7, 1, 2, 4, 3, **options)
    model.compile()
    return model, PAIR | {"encoder_token_ids": IDS % source_size}


def recurrent_seq2seq():
    model = models.RecurrentSeq2Seq(9, 7, 2, 2)
    model.compile()
    return model, PAIR | {"encoder_token_ids": IDS % 9}


# Each returns a compiled model and its inputs.
MODELS = {
    "recurrent_layers": recurrent_layers,
    "transformer_layers": transformer_layers,
    "rotary_layers": rotary_layers,
    "crf_tagger": crf_tagger,
    "compact_crf_tagger": compact_crf_tagger,
    "ctc_labeller": lambda: labeller(ksl.losses.CTC(), layers.Subsample(2), keras.layers.Dense(4)),
    "masked_recogniser": masked_recogniser,
    "stock_options": stock_options,
    "bert_encoder": lambda: bert(lambda encoder: encoder, activation=gelu_tanh),
    "bert_pretrainer": bert_pretrainer,
    "bert_classifier": lambda: bert(models.BertClassifier, labels=["pets", "天气"]),
    "bert_masked_lm": lambda: bert_pretrainer(next_sentence=False),
    "bert_multi_label": lambda: bert(models.BertClassifier, num_classes=3, task="multi_label"),
    "bert_regressor": lambda: bert(models.BertClassifier, num_classes=1, task="regression"),
    "bert_tagger": lambda: bert(models.BertTagger, {"word_mask": IDS > 4}, labels=TAGS),
    "bert_span_extractor": lambda: bert(models.BertSpanExtractor),
    "bert_distilbert": lambda: relative("distilbert", models.BertClassifier, num_classes=2),
    "bert_roberta": lambda: relative("roberta", models.BertClassifier, num_classes=2),
    "bert_electra": lambda: relative(
        "electra", models.BertPretrainer, encoder_options={"embedding_dim": 6}, next_sentence=False
    ),
    "bert_mpnet": lambda: relative("mpnet", models.BertSpanExtractor),
    "bert_modernbert": lambda: relative(
        "modernbert",
        models.BertClassifier,
        encoder_options={"local_attention": 2},
        num_classes=2,
        pooling="mean",
    ),
    "bert_embedder": lambda: bert(
        models.BertEmbedder, pooling=["cls", "mean"], projections=[3], normalize=True
    ),
    "muon_pretrainer": lambda: relative(
        "modernbert",
        models.BertPretrainer,
        optimizer=optimizers.bert_optimizer(0.01, total_steps=9, muon=True),
    ),
    "blstm_crf_tagger": blstm_crf_tagger,
    "transformer": lambda: seq2seq(models.Transformer, normalize_first=True),
    "transformer_tied": lambda: seq2seq(models.Transformer, tie_embeddings="target", num_decoder_layers=2),
    "transformer_all_tied": lambda: seq2seq(models.Transformer, 7, tie_embeddings="all"),
    "non_autoregressive": lambda: seq2seq(models.NonAutoregressiveTransformer, max_target_length=4),
    "fixed_length": lambda: seq2seq(
        models.NonAutoregressiveTransformer, length_mode="fixed", max_target_length=4
    ),
    "recurrent_seq2seq": recurrent_seq2seq,
    "adjusted_classifier": adjusted_classifier,
    "written_by_ctc": lambda: seq2seq(models.NonAutoregressiveTransformer, length_mode="ctc"),
}


def results(model, x):
    """What must come out the same: the outputs, and all that the optimizer remembers.

    That and a `Resume` checkpoint go by rank, so the order of the weights and the number of seeds count too.
    """
    outputs = keras.tree.flatten(model.predict_on_batch(x))
    ranks = [np.array([weight.flat[0] for weight in model.get_weights()]), np.array(len(model.variables))]
    return [*outputs, *ranks, *(variable.numpy() for variable in model.optimizer.variables)]


def resumable_run(*, folder=None, callbacks=()):
    """Four steps without dropout, so that every backend takes the same ones. Returns the weights."""
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(optimizers.BertAdam(0.1), "mse")
    data = ksl.data.BucketedDataset(
        STEPS.reshape(10, 1, 4), np.zeros((10, 1, 1)), batch_size=5, shuffle=False
    )
    resume = [ksl.callbacks.Resume(folder, data, every=1)] if folder else []
    model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[*callbacks, *resume])
    return model.get_weights()


def resumable_in_order(*, folder=None, callbacks=()):
    """Sequences of several lengths, which the first release would have sorted. Returns the weights."""
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(optimizers.BertAdam(0.1), "mse")
    x = [STEPS[0, :length] for length in (5, 1, 4, 2)]
    data = ksl.data.BucketedDataset(x, [steps[:, :1] for steps in x], batch_size=2, shuffle=False)
    resume = [ksl.callbacks.Resume(folder, data, every=1)] if folder else []
    model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[*callbacks, *resume])
    return model.get_weights()


def resumable_muon(*, folder=None, callbacks=(), weights=None):
    """The faster recipe, whose short sequences end after the interruption. Returns the outputs after it."""
    corpus = ksl.data.Corpus.from_texts(["The cat sat. Unbelievably, the cat sat. " * 3] * 8)
    tokenizer = ksl.data.WordPieceTokenizer([*PIECES.split(), ","])
    options = {"sequence_length": 32, "batch_size": 2, "short_first": 3, "verbose": False}
    data = ksl.data.PretrainingDataset(corpus, tokenizer, **options)
    encoder = models.BertEncoder(13, 1, 2, 4, 3, max_sequence_length=32, architecture="modernbert", dropout=0)
    optimizer = optimizers.bert_optimizer(0.01, total_steps=10, muon=True)
    return _pretrain(encoder, optimizer, data, folder, callbacks, weights)


def resumable_bert(*, folder=None, callbacks=(), weights=None):
    """Its dropout has seeds, and is too rare to happen. Returns the outputs after an epoch."""
    corpus = ksl.data.Corpus.from_texts(["The cat sat. Unbelievably, the cat sat.", "The cat. Sat."] * 3)
    tokenizer = ksl.data.WordPieceTokenizer([*PIECES.split(), ","])
    data = ksl.data.PretrainingDataset(corpus, tokenizer, sequence_length=12, batch_size=2, verbose=False)
    encoder = models.BertEncoder(13, 1, 2, 4, 3, max_sequence_length=12, dropout=1e-9)
    optimizer = optimizers.bert_optimizer(0.01, total_steps=10)
    return _pretrain(encoder, optimizer, data, folder, callbacks, weights)


def _pretrain(encoder, optimizer, data, folder, callbacks, weights):
    model = models.BertPretrainer(encoder)
    model.compile(optimizer)
    if weights:
        weights(model)
    resume = [ksl.callbacks.Resume(folder, data, every=1)] if folder else []
    model.fit(data, shuffle=False, verbose=0, callbacks=[*callbacks, *resume])
    return keras.tree.flatten(model.predict_on_batch(BATCH))


RUNS = {
    "run": resumable_run,
    "ordered_run": resumable_in_order,
    "bert_run": resumable_bert,
    "muon_run": resumable_muon,
}


def vocabulary_ids(vocabulary):
    words = [["The", "the", "Café.", "图书馆", "Rex"]]
    return [*vocabulary.encode_words(words), *vocabulary.encode_characters(words, width=5)]


def translations(model, tokenizer):
    """Both calls check that this is the tokenizer which the model was made for."""
    x, *_ = model.make_dataset(["The cat sat."], ["Rain fell."], tokenizer=tokenizer)[0]
    text = model.translate("The cat sat.", tokenizer, max_length=4)
    return [model.predict_on_batch(x)[0, :2, :8], np.array([*text.encode()])]


def table_batches(folder):
    """Makes or opens the cache of a table, with byte-level tokens. Returns a batch."""
    corpus = ksl.data.Corpus(folder / "texts.csv", language="de")
    options = {"cache": folder / "cache", "verbose": False}
    tokenizer = ksl.data.Tokenizer.train(corpus, vocabulary_size=280, **options)
    data = ksl.data.PretrainingDataset(corpus, tokenizer, sequence_length=24, whole_words=True, **options)
    return [data.token_counts, data[0][0]["token_ids"]]


def any_script_tokenizer(cache):
    """Trains it, or opens it from the cache."""
    corpus = ksl.data.Corpus.from_texts([MARKED_TEXT])
    return ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=60, cache=cache, verbose=False)


def quantized_classifier():
    model, x = bert(models.BertClassifier, num_classes=2)
    randomize(model)
    model.quantize(config=keras.quantizers.Int8QuantizationConfig(activation_quantizer=None))
    return model, x
