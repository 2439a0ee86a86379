import keras
import numpy as np
import pytest
import torch
from keras import ops

import keras_seqlab as ksl
from keras_seqlab import _backend
from tests.helpers import (
    BACKEND,
    AttachMask,
    assert_close,
    derivative,
    gradients,
    masked,
    normal,
    quick_on_torch_only,
    randomize,
    with_filler,
)
from tests.reference import ctc as reference

# Whole, right, left, holes, two frames for a repeated label (impossible), no frames, no labels, neither
MASK = np.array(
    [
        [1] * 6,
        [1, 1, 1, 1, 0, 0],
        [0, 0, 0, 1, 1, 1],
        [0, 1, 0, 1, 1, 0],
        [1, 1, 0, 0, 0, 0],
        [0] * 6,
        [1] * 6,
        [0] * 6,
    ],
    bool,
)
LABELS = np.array([[1, 2, 2], [3, 1, 0], [0, 2, 2], [1, 0, 3], [1, 1, 0], [2, 0, 0], [0, 0, 0], [0, 0, 0]])
LOGITS = normal(*MASK.shape, 4)


def pytorch(logits, labels, mask):
    """Each row's loss and its gradient, from `torch.nn.functional.ctc_loss` in float64."""
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    rows = [row[real].log_softmax(-1) for row, real in zip(logits, torch.tensor(mask), strict=True)]
    losses = torch.nn.functional.ctc_loss(
        torch.nn.utils.rnn.pad_sequence(rows),
        torch.tensor(labels[labels != 0]),
        mask.sum(axis=1).tolist(),
        (labels != 0).sum(axis=1).tolist(),
        reduction="none",
        zero_infinity=True,
    )
    return losses.detach().numpy(), torch.autograd.grad(losses.sum(), logits)[0].numpy()


def ours(logits, labels, mask):
    def total(x):
        return ksl.losses.CTC(reduction="sum")(labels, masked(x, ops.array(mask)))

    return ksl.losses.CTC(reduction=None)(labels, masked(logits, mask)), gradients(
        total, AttachMask(), logits
    )[0]


@pytest.mark.parametrize("scale", [1, 0], ids=["random", "ties"])
def test_values_and_gradients_equal_pytorch_with_nan_as_filler(scale):
    assert_close(ours(with_filler(scale * LOGITS, MASK), LABELS, MASK), pytorch(scale * LOGITS, LABELS, MASK))


def test_values_equal_enumeration_and_impossible_rows_cost_nothing():
    wanted = [
        -np.log(reference.probabilities(logits[real]).get(tuple(labels[labels != 0]), 1))
        for logits, labels, real in zip(LOGITS, LABELS, MASK, strict=True)
    ]
    assert wanted[4] == wanted[5] == 0
    assert ksl.metrics.impossible_rows(LABELS, masked(LOGITS, MASK)) == [4, 5]
    assert_close(ksl.losses.CTC(reduction=None)(LABELS, masked(LOGITS, MASK)), np.array(wanted))


def test_known_answers():
    labels = np.zeros_like(LABELS)
    labels[0, 0] = labels[1, 2] = 1
    mask = np.tile([True, False, False, True, False, False], (len(labels), 1))
    losses = ksl.losses.CTC(reduction=None)(labels, masked(np.zeros((*mask.shape, 3), "float32"), mask))
    assert_close(losses[:3], [1.098612, 1.098612, 2.197225])


@pytest.mark.slow
def test_long_confident_rows_stay_precise():
    labels = np.random.default_rng(0).integers(1, 5, (2, 20))
    logits, mask = 5 * normal(2, 200, 5), np.arange(200) < np.array([[200], [90]])
    assert_close(ours(logits, labels, mask), pytorch(logits, labels, mask))


def test_a_class_of_probability_zero_is_only_an_alignment_less():
    logits = LOGITS.copy()
    logits[:, 0, 1] = -np.inf
    assert_close(ours(logits, LABELS, MASK), pytorch(np.maximum(logits, -1e4), LABELS, MASK))


@quick_on_torch_only
@pytest.mark.parametrize(("frames", "width"), [(1, 1), (3, 0), (2, 5), (9, 4)])
def test_rows_without_a_mask(frames, width):
    labels, logits = np.random.default_rng(0).integers(3, size=(6, width)), normal(6, frames, 3)
    loss = ksl.losses.CTC(reduction=None)
    found = loss(labels, logits), *gradients(lambda x: ops.sum(loss(labels, x)), AttachMask(), logits)
    assert_close(found, pytorch(logits, labels, np.ones((6, frames), bool)))


def total(logits):
    return ksl.losses.CTC(reduction="sum")(LABELS, logits, mask=MASK)


@quick_on_torch_only
@pytest.mark.parametrize("scale", [1, 0], ids=["random", "ties"])
def test_second_derivatives(scale):
    logits, direction = scale * LOGITS, normal(*LOGITS.shape, seed=1)
    filled = with_filler(logits, MASK)
    (found,) = gradients(lambda x: ops.sum(derivative(total)(x) * ops.array(direction)), AttachMask(), filled)
    above, below = (
        pytorch(logits + step * direction.astype(float), LABELS, MASK)[1] for step in (1e-5, -1e-5)
    )
    assert_close(found, (above - below) / 2e-5)


@quick_on_torch_only
def test_vmap_over_logits_and_over_the_rows_of_a_jacobian():
    def losses(logits):
        return ksl.losses.CTC(reduction=None)(LABELS, logits, mask=MASK)

    @_backend.without_gradients
    def jacobian(logits):
        pullback = _backend.vjp(lambda x: (losses(x), ()), logits)[1]
        return _backend.vmap(pullback, ops.eye(len(LABELS)))

    batches = np.stack([LOGITS, -LOGITS])
    wanted, slopes = zip(*(pytorch(logits, LABELS, MASK) for logits in batches), strict=True)
    assert_close(_backend.vmap(losses, ops.array(batches)), np.stack(wanted))
    assert_close(jacobian(ops.array(LOGITS)), np.eye(len(LABELS))[..., None, None] * slopes[0])


@quick_on_torch_only
def test_derivatives_in_forward_mode():
    direction = normal(*LOGITS.shape, seed=1)
    logits, tangent = ops.array(LOGITS), ops.array(direction)
    if BACKEND == "jax":
        import jax

        found = jax.jit(lambda x: jax.jvp(total, (x,), (tangent,))[1])(logits)
    elif BACKEND == "torch":
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(logits.requires_grad_(), tangent)
            found = torch.autograd.forward_ad.unpack_dual(total(dual)).tangent
    else:
        import tensorflow as tf

        with tf.autodiff.ForwardAccumulator(logits, tangent) as accumulator:
            value = total(logits)
        found = accumulator.jvp(value)
    assert_close(found, (pytorch(LOGITS, LABELS, MASK)[1] * direction).sum())


@pytest.mark.skipif(BACKEND != "torch", reason="only PyTorch has a second path")
@pytest.mark.parametrize("seed", range(12))
def test_the_fused_path_runs_and_equals_the_plain_one(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    (frames, width, classes), dtype = rng.integers([1, 0, 2], [20, 7, 6]), ("float32", "float64")[seed % 2]
    logits = rng.normal(0, rng.choice([1, 10]), (8, frames, classes))
    logits[..., 1:][rng.random((8, frames, classes - 1)) < 0.2] = -np.inf
    mask = rng.random((8, frames)) < np.linspace(0, 1, 8)[:, None] if seed % 3 else None
    labels, weights = rng.integers(classes, size=(8, width)), rng.normal(size=(2, 8))
    loss = ksl.losses.CTC(blank_index=rng.integers(classes), reduction=None, dtype=dtype)

    def results():
        x = torch.tensor(logits if mask is None else with_filler(logits, mask), requires_grad=True)
        losses = loss(labels, x, mask=mask)
        (slopes,) = torch.autograd.grad(losses, x, ops.array(weights, dtype), is_grads_batched=True)
        return losses, loss(labels, x.detach(), mask=mask), slopes

    with monkeypatch.context() as patch:
        patch.setattr(_backend, "scan", None)  # which the plain path would call
        found = results()
    monkeypatch.setattr(_backend, "fused_ctc", _backend._default.fused_ctc)
    assert_close(found, results())


def test_nan_at_a_real_frame_spoils_only_its_row():
    logits = LOGITS.copy()
    logits[1, 2, 0] = np.nan
    losses = ops.convert_to_numpy(ksl.losses.CTC(reduction=None)(LABELS, logits, mask=MASK))
    assert np.flatnonzero(np.isnan(losses)).tolist() == [1]


def test_fit_equals_pytorch(jit_compile):
    x, mask = keras.Input((None, 4)), keras.Input((None,), dtype="bool")
    model = keras.Model([x, mask], keras.layers.Dense(4)(AttachMask()([x, mask])))
    kernel, bias = randomize(model)
    losses, gradient = pytorch(LOGITS @ kernel + bias, LABELS, MASK)
    model.compile(
        keras.optimizers.SGD(1.0),
        ksl.losses.CTC(),
        jit_compile=jit_compile,
    )
    assert model.jit_compile == jit_compile

    logs = model.fit([with_filler(LOGITS, MASK, 9), MASK], LABELS, shuffle=False, verbose=0).history
    assert_close(logs["loss"], [losses.mean()])
    gradient /= len(LABELS)
    wanted = [kernel - np.einsum("bti,btj->ij", LOGITS, gradient), bias - gradient.sum(axis=(0, 1))]
    assert_close(model.get_weights(), wanted)

    # An id that is no class raises where its value can be seen, and is NaN elsewhere.
    try:
        loss = model.fit([LOGITS, MASK], LABELS + 1, verbose=0).history["loss"][0]
    except ValueError as error:
        loss = np.nan if "holds 4" in str(error) else 0
    assert np.isnan(loss)


def test_sample_weights_weigh_rows():
    weights = np.arange(len(LABELS), dtype="float32") % 4
    logits = masked(LOGITS, MASK)
    assert_close(
        ksl.losses.CTC()(LABELS, logits, weights), (pytorch(LOGITS, LABELS, MASK)[0] * weights).mean()
    )


def test_half_precision_logits_are_scored_in_float32():
    logits = LOGITS.astype("float16")
    wanted, _ = pytorch(logits.astype("float32"), LABELS, np.ones_like(MASK))
    assert_close(ksl.losses.CTC(reduction=None)(LABELS, logits), wanted)


def test_a_compiled_model_reloads(tmp_path):
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), keras.layers.Dense(4)])
    model.compile(
        "sgd",
        ksl.losses.CTC(reduction="sum"),
    )
    model.save(tmp_path / "model.keras")
    kernel, bias = model.get_weights()
    found = keras.saving.load_model(tmp_path / "model.keras").test_on_batch(
        with_filler(LOGITS, MASK, 0), LABELS
    )
    assert_close(found, pytorch(LOGITS @ kernel + bias, LABELS, MASK)[0].sum())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LABELS + 1, LOGITS), "holds 4, outside the range 0 to 3"),
        ((LABELS - 1, LOGITS), "holds -1.*blank_index=-1"),
        ((LABELS[:, 0], LOGITS), r"shape \(batch, labels\)"),
        ((LABELS[:2], LOGITS), r"Received \(2, 3\) and \(8, 6, 4\)"),
        ((LABELS, LOGITS, MASK), "one sample weight for each sequence"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ksl.losses.CTC()(*arguments)


def test_a_coarse_dtype_is_refused():
    with pytest.raises(ValueError, match="float16 is too coarse"):
        ksl.losses.CTC(dtype="float16")


@pytest.mark.parametrize(("blank_index", "padding"), [(-1, -1), (3, 3), (1, -100)])
def test_any_class_can_be_the_blank(blank_index, padding):
    blank, logits = blank_index % 4, normal(3, 6, 4)
    rows = [[0, 0, 2], [2, 0], []]
    labels = np.array([row + [padding] * (3 - len(row)) for row in rows])
    x = torch.tensor(logits, requires_grad=True)
    wanted = torch.nn.functional.ctc_loss(
        x.log_softmax(-1).transpose(0, 1), torch.tensor([0, 0, 2, 2, 0]), [6] * 3, [3, 2, 0], blank, "none"
    )
    loss = ksl.losses.CTC.from_config(ksl.losses.CTC(blank_index=blank_index, reduction=None).get_config())
    assert loss.blank_index == blank_index
    assert_close(loss(labels, logits), wanted.detach().numpy())
    (found,) = gradients(lambda x: ops.sum(loss(labels, x)), AttachMask(), logits)
    assert_close(found, torch.autograd.grad(wanted.sum(), x)[0].numpy())


def test_a_blank_that_is_no_class_is_named():
    with pytest.raises(ValueError, match="`blank_index` is 4, but there are 4 classes"):
        ksl.losses.CTC(blank_index=4)(LABELS, LOGITS)


def test_ragged_labels_under_another_blank_are_right_or_refused():
    import tensorflow as tf

    model, x = keras.Sequential([keras.Input((None, 3)), keras.layers.Identity()]), normal(2, 4, 3)
    model.compile(loss=ksl.losses.CTC(blank_index=-1))
    labels = tf.ragged.constant([[0, 1], [1]])
    if BACKEND == "tensorflow":
        assert_close(model.evaluate(x, labels, verbose=0), model.loss(np.array([[0, 1], [1, -1]]), x))
    else:
        with pytest.raises(ValueError, match=r"to_tensor\(-1\)"):
            model.evaluate(x, labels, verbose=0)


def test_a_dataset_decodes_with_the_blank_of_the_loss():
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Masking()])
    model.compile(loss=ksl.losses.CTC(blank_index=-1))
    data = ksl.data.BucketedDataset([9 * np.eye(3)[[0, 2, 0, 1]]], labels=["0", "1", "<blank>"])
    assert data.predict(model, decode=ksl.decoding.ctc_greedy) == [["0", "0", "1"]]
