"""What `fit` and `train_on_batch` say before they train a model that holds something of ours."""

import warnings

import keras
import numpy as np
import pytest

import keras_seqlab as ksl
from tests.helpers import quick_on_torch_only

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("layout", ["functional", "nested", "nested head", "without an input"])
@quick_on_torch_only
def test_a_mask_that_time_distributed_drops_is_told_once(layout):
    ids = np.array([[1, 2, 0]])

    def told(mask_zero=True, kind=ksl.layers.GRU, passes_it_on=None):
        top = keras.layers.TimeDistributed(keras.layers.Dense(1), name="top")
        top.supports_masking = top.supports_masking if passes_it_on is None else passes_it_on
        middle = kind(2, return_sequences=True)
        middle.supports_masking = True
        model = keras.Sequential([keras.layers.Embedding(3, 2, mask_zero=mask_zero), middle, top])
        if layout == "nested head":
            model = keras.Sequential([model.layers[0], keras.Sequential([middle, top])])
        if layout in ("functional", "nested"):
            inputs = keras.Input((3,), dtype="int32")
            outputs = model(inputs) if layout == "nested" else top(middle(model.layers[0](inputs)))
            model = keras.Model(inputs, outputs)
        model.compile("sgd", "mse", run_eagerly=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                model.train_on_batch(ids, np.ones((1, 3, 1)))
        counts_padding = not np.isclose(
            *(model.test_on_batch(ids, y[..., None]) for y in (ids, ids + ~(ids > 0)))
        )
        return sum("TimeDistributed 'top' drops" in str(each.message) for each in caught), counts_padding

    times, counts_padding = told()
    assert times == counts_padding  # which depends on the version of Keras
    assert told(passes_it_on=False) == (1, True)
    assert told(passes_it_on=True) == (0, False)
    assert told(mask_zero=False)[0] == told(kind=keras.layers.GRU)[0] == 0


@pytest.mark.filterwarnings("error:The TimeDistributed 'early'", "error:The TimeDistributed 'second'")
def test_a_later_wrapper_is_named_too():
    wrappers = [
        keras.layers.TimeDistributed(keras.layers.Dense(2), name=name) for name in ("first", "second")
    ]
    for wrapper in wrappers:
        wrapper.supports_masking = False
    early = keras.layers.TimeDistributed(keras.layers.Dense(2), name="early")  # it gets no mask
    model = keras.Sequential(
        [early, keras.layers.Masking(), ksl.layers.GRU(2, return_sequences=True), *wrappers]
    )
    model.compile("sgd", "mse")
    with pytest.raises(UserWarning, match="'second' drops the mask"):
        model.fit(np.ones((1, 3, 2)), np.ones((1, 3, 2)))


@pytest.mark.parametrize("metric", ["accuracy", "acc", keras.metrics.SparseCategoricalAccuracy], ids=str)
@pytest.mark.filterwarnings("error::UserWarning")
def test_accuracy_on_a_crf_is_told(metric):
    model = keras.Sequential([keras.layers.Dense(3), ksl.layers.CRF(3, compact=True)])
    model.compile("sgd", ksl.losses.CRF(), metrics=[metric if isinstance(metric, str) else metric()])
    with pytest.raises(UserWarning, match="TokenAccuracy"):
        model.fit(np.ones((1, 4, 2)), np.ones((1, 4)))


ONES = np.ones((40, 1), "float32")
FOUR_BATCHES = {"x": ONES, "y": ONES, "batch_size": 10}


def scheduled(total_steps):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(ksl.optimizers.bert_optimizer(0.1, total_steps=total_steps), "mse")
    return model


@pytest.mark.parametrize(
    ("arguments", "batches"),
    [
        (FOUR_BATCHES | {"epochs": 2}, 8),
        (FOUR_BATCHES | {"epochs": 3, "initial_epoch": 1}, 8),
        (FOUR_BATCHES | {"epochs": 2, "validation_split": 0.5}, 4),
        (FOUR_BATCHES | {"epochs": 2, "steps_per_epoch": 2}, 4),
        ({"x": ksl.data.BucketedDataset(ONES, ONES[:, 0], batch_size=10), "epochs": 2}, 8),
    ],
)
@pytest.mark.filterwarnings("error:The learning rate is 0")
@quick_on_torch_only
def test_training_past_the_end_of_the_schedule_is_told(arguments, batches):
    with pytest.raises(UserWarning, match=f"total_steps={batches // 2}"):
        scheduled(batches // 2).fit(**arguments, verbose=0)
    model = scheduled(batches)
    model.fit(**arguments, verbose=0)
    with pytest.raises(UserWarning, match=f"total_steps={batches}"):
        model.train_on_batch(ONES, ONES)


@pytest.mark.filterwarnings("error:The learning rate is 0")
@quick_on_torch_only
def test_the_batches_of_an_earlier_fit_count_unless_the_run_resumes(tmp_path):
    data, model = ksl.data.BucketedDataset(ONES, ONES[:, 0], batch_size=10), scheduled(6)
    for _ in range(2):
        model.fit(data, callbacks=[ksl.callbacks.Resume(tmp_path, data)], verbose=0)
    with pytest.raises(UserWarning, match="total_steps=6"):
        model.fit(data, verbose=0)
    assert model.fit(((ONES, ONES) for _ in range(1)), verbose=0).epoch == [0]  # of unknown length


@pytest.mark.filterwarnings("error::UserWarning")
@quick_on_torch_only
def test_a_large_batch_and_an_endless_schedule_are_left_alone():
    model = scheduled(2)
    model.train_on_batch(np.ones((200, 1)), np.ones((200, 1)))
    model.compile(keras.optimizers.SGD(ksl.optimizers.TransformerSchedule(4, warmup_steps=1)), "mse")
    assert len(model.fit(**FOUR_BATCHES, epochs=2, verbose=0).epoch) == 2
