"""What a Keras user does out of habit, on our models."""

import warnings

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from keras_seqlab import _internals, models
from tests.helpers import BACKEND, SLOW_WHERE_COMPILED, assert_close, quick_on_torch_only, randomize

TOKENIZER = ksl.data.WordPieceTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", ".", "##b"])
TEXTS = ["a b a", "b", "a a"]
WORDS, TAGS = [["a", "bb", "a"], ["b"], ["a", "a"]], [["O", "X", "X"], ["X"], ["O", "O"]]
SOURCES, TARGETS = [[3, 4, 5], [6], [4, 4]], [[3], [4, 5, 6], [5, 5]]


def encoder(layers=1):
    return models.BertEncoder(9, layers, 2, 4, 6, max_sequence_length=12, dropout=0.0)


MAKERS = {
    "encoder": encoder,
    "classifier": lambda: models.BertClassifier(encoder(), labels=["no", "yes"]),
    "multi_label": lambda: models.BertClassifier(encoder(), labels=["no", "yes"], task="multi_label"),
    "regression": lambda: models.BertClassifier(encoder(), 1),
    "tagger": lambda: models.BertTagger(encoder(), labels=["O", "X"]),
    "span": lambda: models.BertSpanExtractor(encoder()),
    "pretrainer": lambda: models.BertPretrainer(encoder()),
    "transformer": lambda: models.Transformer(7, 7, 1, 2, 4, 6, dropout=0.0),
    "parallel": lambda: models.NonAutoregressiveTransformer(7, 7, 1, 2, 4, 6, max_target_length=5),
}


def make(kind):
    model = MAKERS[kind]()
    randomize(model)
    return model


def dataset(kind, model, **options):
    if kind in ("encoder", "pretrainer"):
        corpus = ksl.data.Corpus.from_texts(["A b a b a.\nB b.", "B a. A b.", "A a. B a."])
        return ksl.data.PretrainingDataset(corpus, TOKENIZER, sequence_length=12, verbose=False, **options)
    examples = {
        "classifier": (TEXTS, ["yes", "no", "no"], TOKENIZER),
        "multi_label": (TEXTS, [["yes"], [], ["no", "yes"]], TOKENIZER),
        "tagger": (WORDS, TAGS, TOKENIZER),
        "span": (["a"] * 3, TEXTS, [(0, 1)] * 3, TOKENIZER),
    }
    return model.make_dataset(*examples.get(kind, (SOURCES, TARGETS)), **{"shuffle": False} | options)


def cross_entropies(logits, ids):
    return np.log(np.exp(logits).sum(axis=-1)) - np.take_along_axis(logits, ids[..., None], axis=-1)[..., 0]


def reloaded(model, folder):
    model.save(folder / "model.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        return keras.saving.load_model(folder / "model.keras")


def slow_where_compiled(*kinds):
    return [pytest.param(kind, marks=SLOW_WHERE_COMPILED) for kind in kinds]


@pytest.mark.filterwarnings("ignore:`predict` returns")
@pytest.mark.parametrize(
    "kind", ["tagger", *slow_where_compiled("classifier", "span", "transformer", "parallel")]
)
def test_predict_keeps_the_order_given(kind):
    model = make(kind)
    found = model.predict(dataset(kind, model, batch_size=2, shuffle=True), verbose=0)
    assert_close(found, model(dataset(kind, model)[0][0]))


@pytest.mark.parametrize("kind", ["pretrainer", *slow_where_compiled("encoder")])
def test_predict_gives_a_pretraining_datasets_present_epoch(kind):
    model = make(kind)
    data = dataset(kind, model, batch_size=2)
    found = model.predict(data, verbose=0)
    assert data.epoch == 0
    batches = [model.predict_on_batch(x) for x, _, _ in data]
    assert_close(found, keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches))


def test_a_classifier_takes_class_weights_by_name():
    model = make("classifier")
    model.compile(keras.optimizers.SGD(0.0))
    x, y = dataset("classifier", model)[0]
    expected = np.average(cross_entropies(model.predict_on_batch(x), y), weights=[5, 1, 1])
    assert_close(model.fit(x, y, class_weight={"yes": 5}, verbose=0).history["loss"][0], expected)
    assert dataset("classifier", model, class_weight={"yes": 5})[0][2].tolist() == [5, 1, 1]
    assert model.make_dataset(["a"], ["no"], TOKENIZER, class_weight={"yes": 5})[0][2].tolist() == [1]


@pytest.mark.parametrize("options", [{}, {"task": "multi_label"}], ids=["regression", "multi_label"])
@quick_on_torch_only
def test_a_classifier_with_one_logit_takes_class_weights(options):
    model = models.BertClassifier(encoder(), 1, **options)
    randomize(model)
    data, weights = model.make_dataset(TEXTS, [1, 0, 0], TOKENIZER, shuffle=False), {0: 2, 1: 5}
    weighted = model.make_dataset(TEXTS, [1, 0, 0], TOKENIZER, class_weight=weights)
    x, y = data[0]
    expected = np.mean([5, 2, 2] * np.logaddexp(0, (1 - 2 * y) * model.predict_on_batch(x))[:, 0])
    for given, class_weight in (
        ((x, y), weights),
        ((x, y[:, 0]), weights),
        ((data,), weights),
        ((weighted,), None),
    ):
        model.compile(keras.optimizers.SGD(0.0), keras.losses.BinaryCrossentropy(from_logits=True))
        assert_close(model.fit(*given, class_weight=class_weight, verbose=0).history["loss"][0], expected)


def test_a_tagger_weighs_each_word_by_its_tag(tmp_path):
    model = make("tagger")
    model.compile(keras.optimizers.SGD(0.0))
    data = dataset("tagger", model)
    (x, y), options = data[0], {"class_weight": {0: 1, "X": 5}, "verbose": 0}
    losses = cross_entropies(model.predict_on_batch(x), y)[x["word_mask"]]
    expected = np.average(losses, weights=[1, 5, 5, 5, 1, 1])
    assert_close(model.fit(x, y, **options).history["loss"][0], expected)
    resume = ksl.callbacks.Resume(tmp_path, data)
    history = model.fit(data, validation_data=data, callbacks=[resume], **options).history
    assert_close([history["loss"][0], history["val_loss"][0]], [expected, losses.mean()])
    assert len(data[0]) == 2
    model.reset_metrics()
    assert_close(model.train_on_batch(x, y, class_weight={1: 5})[0], expected)
    assert dataset("tagger", model, class_weight={"X": 5})[0][2][x["word_mask"]].tolist() == [
        1,
        5,
        5,
        5,
        1,
        1,
    ]
    with pytest.raises(ValueError, match=r"yield `\(x, y, sample_weight\)`"):
        model.fit(iter([(x, y)]), **options)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        *((kind, "the key 'maybe'") for kind in ("classifier", "tagger")),
        *((kind, "`sample_weight` instead") for kind in ("multi_label", "span", "pretrainer", "transformer")),
    ],
)
def test_class_weights_without_a_meaning_are_refused(kind, message):
    model = MAKERS[kind]()
    model.compile()
    with pytest.raises(ValueError, match=message):
        model.fit(dataset(kind, model), class_weight={"maybe": 2}, verbose=0)


def test_a_loss_and_metrics_by_name_read_logits_and_count_words(tmp_path):
    model = make("tagger")
    name = "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.SGD(0.0), name, None, ["accuracy", name])
    x, y = dataset("tagger", model)[0]
    logits, words = model.predict_on_batch(x), x["word_mask"]
    loss = cross_entropies(logits, y)[words].mean()
    expected = {"accuracy": (logits.argmax(-1) == y)[words].mean(), "loss": loss, name: loss}
    assert_close(reloaded(model, tmp_path).train_on_batch(x, y, return_dict=True), expected)


def test_thresholds_of_a_multi_label_model_are_those_of_probabilities(tmp_path):
    model = make("multi_label")
    model.head.set_weights(
        [np.zeros((4, 2)), np.array([-0.2, 0.2])]
    )  # a threshold of 0.5 would give no label
    metrics = ["accuracy", "precision", keras.metrics.Recall(name="recall"), "binary_accuracy"]
    with pytest.warns(UserWarning, match="copy of your `Recall` with `thresholds=0.0`"):
        model.compile("sgd", keras.losses.binary_crossentropy, metrics=metrics)
    x, y = dataset("multi_label", model)[0]
    loss = np.logaddexp(0, (1 - 2 * y) * [-0.2, 0.2]).mean()
    expected = {
        "accuracy": 4 / 6,
        "binary_accuracy": 4 / 6,
        "loss": loss,
        "precision": 2 / 3,
        "recall": 2 / 3,
    }
    assert_close(reloaded(model, tmp_path).test_on_batch(x, y, return_dict=True), expected)


def test_nested_losses_read_logits_and_plain_metrics_skip_unused_slots():
    model = make("pretrainer")
    given = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    with pytest.warns(UserWarning, match="copy of your `SparseCategoricalCrossentropy`"):
        model.compile("sgd", {"mlm": given, "nsp": given}, metrics={"mlm": ["accuracy"]})
    assert not given.get_config()["from_logits"]
    x, y, weights = dataset("pretrainer", model, batch_size=4)[0]
    model.mlm_head.bias.assign(9 * np.eye(9)[y["mlm"][0, 0]])
    logits, found = model.predict_on_batch(x), model.test_on_batch(x, y, weights, return_dict=True)
    losses = [np.average(cross_entropies(logits[key], y[key]), weights=weights[key]) for key in y]
    assert_close(found["loss"], sum(losses))
    assert_close(
        found["mlm_accuracy"], np.average(logits["mlm"].argmax(-1) == y["mlm"], weights=weights["mlm"])
    )


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("classifier", lambda: {"loss": "kl_divergence"}),
        ("classifier", lambda: {"metrics": ["precision"]}),
        ("classifier", lambda: {"metrics": ["auc"]}),
        ("multi_label", lambda: {"metrics": [keras.metrics.F1Score(threshold=0.5)]}),
        ("multi_label", lambda: {"weighted_metrics": [keras.metrics.Precision([0.3, 0.7])]}),
        ("multi_label", lambda: {"metrics": [keras.metrics.PrecisionAtRecall(0.5)]}),
    ],
)
def test_what_needs_probabilities_is_told(kind, arguments):
    with pytest.warns(UserWarning, match="probabilities, but this model returns logits"):
        MAKERS[kind]().compile(**arguments())


@pytest.mark.filterwarnings("error::UserWarning")
@quick_on_torch_only
def test_outputs_that_may_be_no_logits_are_left_alone():
    class WithSoftmax(models.BertClassifier):
        def call(self, inputs, training=False):
            return keras.ops.softmax(super().call(inputs, training))

    model = WithSoftmax(encoder(), labels=["no", "yes"])
    randomize(model)
    x, y = dataset("classifier", model)[0]
    expected = -np.log(model.predict_on_batch(x)[range(3), y]).mean()
    for loss in ("sparse_categorical_crossentropy", None):
        model.compile("sgd", loss)
        assert_close(model.test_on_batch(x, y)[0], expected)
    MAKERS["regression"]().compile("sgd", "mse", metrics=[keras.metrics.BinaryAccuracy()])


def flags(model):
    layers = _internals.layers_in(model)
    return [part.trainable for part in (*layers, *model.weights)]


@pytest.mark.parametrize("kind", MAKERS)
def test_a_model_as_it_was_made_records_no_settings(kind):
    model = MAKERS[kind]()
    assert "'settings'" not in str(model.get_config())
    model.trainable = False
    assert "'settings'" not in str(model.get_config())


def test_settings_and_the_optimizer_survive_a_file(tmp_path):
    model = models.BertClassifier(encoder(2), labels=["no", "yes"])
    model.encoder.blocks[0].trainable = False
    model.encoder.blocks[0].feedforward_norm.trainable = True
    model.encoder.blocks[1].output_dense.bias.trainable = False
    model.encoder.pooler.dtype_policy = "mixed_bfloat16"
    model._dropout.rate = 0.25
    model.compile("adam")
    model.optimizer.build(model.trainable_variables)
    for index, variable in enumerate(model.optimizer.variables):
        variable.assign(np.full(variable.shape, index + 1))
    assert model.encoder.get_config()["settings"] == {
        "block_0": {"trainable": False},
        "block_0/feedforward_norm": {"trainable": True},
        "block_1/output_dense": {"trainable_weights": {"bias": False}},
        "pooler": {"dtype": "mixed_bfloat16"},
    }
    loaded = reloaded(reloaded(model, tmp_path), tmp_path)
    assert flags(loaded) == flags(model)
    assert (loaded._dropout.rate, loaded.encoder.pooler.compute_dtype) == (0.25, "bfloat16")
    assert_close(*([variable.numpy() for variable in m.optimizer.variables] for m in (loaded, model)))


@pytest.mark.parametrize("kind", ["pretrainer", "transformer"])
def test_one_unfrozen_layer_of_a_frozen_model_survives_a_file(kind, tmp_path):
    model = MAKERS[kind]()
    model.trainable = False
    (model.encoder.token_embedding if kind == "pretrainer" else model.decoder_blocks[0]).trainable = True
    assert flags(reloaded(model, tmp_path)) == flags(model)


@pytest.mark.filterwarnings("ignore:.*[qQ]uantiz")
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("classifier", "int8"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((kind, "int8") for kind in ("encoder", "pretrainer", "transformer", "parallel")),
                *(("tagger", mode) for mode in ("int4", "float8", "weights only")),
            ]
        ),
    ],
)
@quick_on_torch_only
def test_a_quantized_model_survives_a_file(kind, mode, tmp_path):
    model = make(kind)
    if mode == "weights only":
        model.quantize(config=keras.quantizers.Int8QuantizationConfig(activation_quantizer=None))
    else:
        model.quantize(mode)
    x = dataset(kind, model)[0][0]
    loaded = reloaded(model, tmp_path)
    assert flags(loaded) == flags(model)
    assert_close(loaded.predict_on_batch(x), model.predict_on_batch(x))


def test_saving_lora_says_that_it_loads_merged(tmp_path):
    model = MAKERS["classifier"]()
    model.encoder.enable_lora(2)
    with pytest.warns(UserWarning, match="LoRA is saved merged"):
        loaded = reloaded(model, tmp_path)
    assert all(flags(loaded))


def test_settings_pass_through_a_layer_that_is_not_built():
    layer = ksl.layers.NextSentenceHead(trainable=False)
    layer.build((None, 3))
    layer.dense.bias.trainable = True
    again = layer.from_config(layer.from_config(layer.get_config()).get_config())
    again.build((None, 3))
    assert [weight.trainable for weight in again.weights] == [False, True]


if BACKEND == "tensorflow":

    @pytest.mark.parametrize("kind", ["tagger", "span", "pretrainer", "transformer", "parallel"])
    def test_tensorflows_checkpoint_restores_every_weight(kind, tmp_path):
        import tensorflow as tf

        model, fresh = make(kind), MAKERS[kind]()
        path = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
        tf.train.Checkpoint(model=fresh).restore(path).assert_consumed()
        assert_close(fresh.get_weights(), model.get_weights())
