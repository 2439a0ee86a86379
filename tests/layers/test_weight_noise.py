import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab.layers import BRNN, GRU, LSTM, WeightNoise
from tests.helpers import (
    MASK,
    ReadMask,
    array,
    assert_close,
    gradients,
    masked,
    normal,
    randomize,
    with_filler,
)

X = normal(5, 5, 4)


def test_one_draw_serves_every_row_and_step():
    layer = WeightNoise(keras.layers.Dense(1000, use_bias=False, kernel_initializer="ones"), stddev=0.1)
    ones = np.ones((2, 3, 1))
    first, second = (array(layer(ones, training=True)) - 1 for _ in range(2))
    assert (first == first[0, 0]).all()
    assert_close([first.mean(), first.std()], [0, 0.1], 0.01)
    assert abs(np.corrcoef(first[0, 0], second[0, 0])[0, 1]) < 0.15
    assert (array(layer(ones)) == 1).all()


def test_the_gradient_is_taken_at_the_noisy_weights():
    def noisy_ones():
        return WeightNoise(keras.layers.Dense(3, use_bias=False, kernel_initializer="ones"), seed=1)

    one, layer = np.ones((1, 1), "float32"), noisy_ones()
    noisy_kernel = array(noisy_ones()(one, training=True))
    layer.build(one.shape)
    assert_close(gradients(lambda x: ops.sum(layer(x, training=True) ** 2), layer, one)[1], 2 * noisy_kernel)


def test_fit_leaves_no_noise_in_the_weights():
    layer = WeightNoise(BRNN(LSTM(2)), stddev=0.1)
    model = keras.Sequential([keras.Input((None, 4)), layer])
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    losses = model.fit(X, np.zeros((5, 4)), epochs=3, shuffle=False, verbose=0).history["loss"]
    assert len(set(losses)) == 3
    assert [weight.tobytes() for weight in model.get_weights()] == [weight.tobytes() for weight in before]
    assert (array(model(X)) == array(layer.layer(X))).all()


def test_fit_keeps_the_seeds_states_averages_and_losses_of_what_is_inside():
    def after_fit(wrap):
        inside = keras.Sequential(
            [
                keras.Input(batch_shape=X.shape),
                GRU(3, stateful=True, dropout=0.5, seed=1, kernel_regularizer="l2"),
                keras.layers.BatchNormalization(momentum=0.5, activity_regularizer="l2"),
            ]
        )
        inside.set_weights([np.abs(weight) for weight in randomize(inside)])
        model = keras.Sequential([keras.Input(batch_shape=X.shape), wrap(inside)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        losses = model.fit(X, normal(5, 3), epochs=3, shuffle=False, verbose=0).history["loss"]
        return [np.array(losses), *inside.variables]

    assert_close(after_fit(lambda layer: WeightNoise(layer, stddev=1e-9)), after_fit(lambda layer: layer))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("place", ["around", "inside"])
def test_masks_and_states_pass_through_a_noisy_brnn(place):
    def cell():
        return LSTM(2, return_sequences=True, return_state=True)

    plain, state = BRNN(cell()), [normal(5, 2, seed=seed) for seed in range(4)]
    noisy = WeightNoise(BRNN(cell())) if place == "around" else BRNN(WeightNoise(cell()))
    plain.build(X.shape), noisy.build(X.shape)
    noisy.set_weights(randomize(plain))
    x = masked(with_filler(X, MASK), MASK)
    wanted = plain(x, initial_state=state)
    assert_close(noisy(x, initial_state=state), wanted)
    assert_close(noisy.trace(x), plain.trace(x))

    output, *final = noisy(x, initial_state=state, training=True)
    assert_close(ReadMask()(output), MASK)
    assert_close(np.abs(array(output) - array(wanted[0])) > 0, np.repeat(MASK[..., None], 4, axis=-1))
    assert_close([part[4] for part in final], [part[4] for part in state])


def test_a_layer_with_several_inputs_and_options_survives_saving(tmp_path):
    attention, x = keras.layers.MultiHeadAttention(1, 2), keras.Input((None, 4))
    model = keras.Model(x, WeightNoise(attention, stddev=1e-9)(x, value=2 * x, use_causal_mask=True))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(X, training=True), attention(X, 2 * X, use_causal_mask=True))


def test_an_embedding_keeps_its_ids_and_makes_its_mask():
    layer = WeightNoise(keras.layers.Embedding(3, 2, mask_zero=True))
    assert_close(ReadMask()(layer(MASK.astype("int32"), training=True)), MASK)


def test_frozen_weights_get_no_noise():
    layer = WeightNoise(keras.layers.Dense(2, trainable=False))
    assert (array(layer(X, training=True)) == array(layer(X))).all()


def test_a_frozen_wrapper_freezes_its_layer():
    assert not keras.Sequential(
        [keras.Input((None, 4)), WeightNoise(GRU(2), trainable=False)]
    ).trainable_weights


def test_under_mixed_precision_a_float32_layer_inside_keeps_its_precision():
    inside = keras.Sequential([keras.layers.Dense(2, dtype="float32")])
    layer = WeightNoise(inside, stddev=1e-9, dtype="mixed_bfloat16")
    assert_close(layer(X, training=True), inside(X))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: WeightNoise(0.1), "must be a layer.*0.1"),
        (lambda: WeightNoise(LSTM(2), stddev=-1), "stddev=-1"),
        (lambda: BRNN(WeightNoise(keras.layers.Dense(2))), "recurrent layer.*WeightNoise"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
