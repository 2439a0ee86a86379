import functools

import keras
import numpy as np
import pytest
from keras import ops

from keras_seqlab import decoding, layers, losses, metrics
from keras_seqlab.data import read_conll
from tests.helpers import MASK, AttachMask, assert_close, masked, normal, randomize, with_filler
from tests.reference import crf as reference


@functools.cache
def distance(first, second):
    if not first or not second:
        return len(first) + len(second)
    substituted = distance(first[1:], second[1:]) + (first[0] != second[0])
    return min(substituted, distance(first[1:], second) + 1, distance(first, second[1:]) + 1)


def test_the_label_error_rate_is_all_edits_over_all_labels():
    rng = np.random.default_rng(0)
    references, predictions = ([rng.integers(-2, 2, rng.integers(7)) for _ in range(50)] for _ in range(2))
    edits = sum(distance(tuple(a), tuple(b)) for a, b in zip(references, predictions, strict=True))
    assert metrics.label_error_rate(references, predictions) == edits / sum(map(len, references))


def test_strings_count_characters_and_lists_count_words():
    assert metrics.label_error_rate(["kitten"], ["sitting"]) == 0.5
    assert metrics.label_error_rate([["kitten"]], [["sitting", "on"]]) == 2


def test_accuracies_take_tensors_arrays_and_lists():
    references, predictions = ops.array([[1, 2], [3, 4]]), [np.array([1, 2]), [3, 0]]
    assert metrics.label_accuracy(references, predictions) == 0.75
    assert metrics.sequence_accuracy(references, predictions) == 0.5


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("B-a I-a B-a O", [("a", 0, 2), ("a", 2, 3)]),
        ("I-a I-a O I-a B-a", [("a", 0, 2), ("a", 3, 4), ("a", 4, 5)]),
        ("B-a I-b I-b", [("a", 0, 1), ("b", 1, 3)]),
        ("B-a E-a I-a S-a E-a", [("a", 0, 2), ("a", 2, 3), ("a", 3, 4), ("a", 4, 5)]),
        ("U-a B-creative-work L-creative-work", [("a", 0, 1), ("creative-work", 1, 3)]),
        ("O B I", [("", 1, 3)]),
        ("", []),
    ],
)
def test_entities(tags, wanted):
    assert metrics.entities(tags.split()) == wanted


def test_entity_scores_by_type():
    scores = metrics.entity_scores(
        [["B-a", "I-a", "O", "B-b"], ["I-b", "B-a"]], [["B-a", "O", "B-c", "B-b"], ["B-b", "B-a"]]
    )
    assert (scores.precision, scores.recall, scores.f1) == (3 / 5, 3 / 4, 2 / 3)
    assert {kind: part.f1 for kind, part in scores.by_type.items()} == {"a": 0.5, "b": 1, "c": 0}
    assert str(scores).splitlines()[-1].split() == ["all", "60.00%", "75.00%", "66.67%", "4"]
    assert metrics.entity_f1([["O"]], [["O"]]) == 0


@pytest.mark.parametrize(("name", "published"), [("uh_ritual", 41.86), ("spinningbytes.txt", 40.78)])
def test_published_scores_of_wnut_submissions(data_dir, name, published):
    truth = read_conll(data_dir / "wnut17" / "emerging.test.annotated")
    submission = read_conll(data_dir / "wnut17" / "submissions" / name)
    assert round(100 * metrics.entity_f1(truth.tags, submission.tags), 2) == published


@pytest.mark.parametrize(
    ("metric", "references", "predictions", "message"),
    [
        (metrics.sequence_accuracy, [[1]], [[1], [2]], "1 references and 2 predictions"),
        (metrics.sequence_accuracy, [], [], "at least one"),
        (metrics.label_accuracy, [[1]], [[1, 0]], "Sequence 0 has 1 reference labels and 2"),
        (metrics.label_accuracy, [["O"]], [[0]], "names on both sides"),
        (metrics.label_accuracy, [[0, 1]], np.zeros((1, 2, 3)), "Decode a model's scores"),
        (metrics.sequence_accuracy, [[1]], [[[1], []]], "one result for each sequence"),
        (metrics.label_error_rate, "abc", "abd", "Put a single sequence in a list"),
        (metrics.label_error_rate, [1, 2], [1, 2], "Put a single sequence in a list"),
        (metrics.label_error_rate, [[]], [[1]], "hold no labels"),
        (metrics.entity_f1, [[1]], [[1]], "Look up each id first"),
        (metrics.entity_f1, ["B", "O"], ["B", "O"], "Put a single sequence in a list"),
        (metrics.entity_f1, [["PER"]], [["O"]], "'PER' is not an entity tag"),
    ],
)
def test_bad_input_is_named(metric, references, predictions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        metric(references, predictions)


def test_label_scores_equal_those_of_the_confusion_matrix():
    true, predicted = np.random.default_rng(0).integers(3, size=(2, 40))
    predicted[0] = 3  # a label that is only predicted
    confusion = np.zeros((4, 4))
    np.add.at(confusion, (true, predicted), 1)
    right, support, found = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    wanted = np.array([right / found, right / np.maximum(support, 1), 2 * right / (found + support)])
    scores = metrics.label_scores(true, predicted)
    assert_close([[row.precision, row.recall, row.f1] for row in scores.by_label.values()], wanted.T)
    assert_close([scores.precision, scores.recall, scores.f1], wanted.mean(axis=1))
    assert [row.support for row in scores.by_label.values()] == support.tolist()
    assert (scores.accuracy, scores.support) == (right.sum() / 40, 40)
    assert metrics.label_scores(np.split(true, [7, 7]), np.split(predicted, [7, 7])) == scores
    assert metrics.label_scores(true[:, None], ops.array(predicted)) == scores


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([0.2, 0.9], "best class first"),
        (np.eye(2), "one of each for every step"),
        (["0", "1"], "names on both"),
    ],
)
def test_label_scores_name_what_is_no_label(predictions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrics.label_scores([0, 1], predictions)


def test_impossible_rows_under_another_blank():
    labels = [[0, 0, -1], [0, 1, 2], [0, 1, -1]]
    assert metrics.impossible_rows(labels, np.zeros((3, 2, 3)), blank_index=-1) == [0]
    with pytest.raises(ValueError, match="blank_index=-1"):
        metrics.impossible_rows(labels, np.zeros((3, 2, 3)))


SCORES, IDS = normal(5, 5, 3), np.random.default_rng(1).integers(3, size=(5, 5))
HITS = SCORES.argmax(axis=-1) == IDS


@pytest.mark.parametrize("labels", [IDS, IDS[..., None], np.eye(3)[IDS], np.where(MASK, IDS, np.nan)])
def test_token_accuracy_counts_every_real_step_alike(labels):
    accuracy = metrics.TokenAccuracy()
    accuracy.update_state(labels, masked(with_filler(SCORES, MASK), MASK))
    accuracy.update_state(labels[:1, :2], SCORES[:1, :2])
    assert_close(accuracy.result(), np.mean([*HITS[MASK], *HITS[0, :2]]))


def test_token_accuracy_weighs_ignores_and_takes_single_labels():
    weights = np.arange(5.0)
    accuracy = metrics.TokenAccuracy.from_config(metrics.TokenAccuracy(ignore_class=0).get_config())
    assert_close(accuracy(IDS, SCORES, weights), np.average(HITS, weights=weights[:, None] * (IDS != 0)))
    for labels in (np.where(MASK, IDS, -100), np.eye(3)[IDS] * MASK[..., None]):
        assert_close(metrics.TokenAccuracy()(labels, SCORES), HITS[MASK].mean())
    assert_close(metrics.TokenAccuracy()(IDS[0], SCORES[0]), HITS[0].mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IDS[:, :1], SCORES), r"ids of shape \(5, 5\)"),
        ((IDS[0], SCORES), r"ids of shape \(5, 5\)"),
        ((IDS, SCORES[..., :1]), "BinaryAccuracy"),
        ((IDS + 1, SCORES), "holds 3.*ignore_class"),
        ((IDS, SCORES, np.ones((2, 5))), "`sample_weight` must match"),
    ],
)
def test_token_accuracy_names_what_does_not_fit(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.TokenAccuracy()(*arguments)


def test_token_accuracy_follows_a_crfs_path_across_padding_that_holds_anything():
    weights, potentials, tags = [normal(3, 3), *normal(2, 3)], 9 * normal(4, 5, 3, 3), np.zeros((4, 5))
    for row, real in enumerate(MASK[:4]):
        potentials[row, real] = reference.potentials(weights, SCORES[row, real])
        paths = reference.log_probabilities(weights, SCORES[row, real])
        tags[row, real] = max(paths, key=paths.get)
    assert_close(metrics.TokenAccuracy()(tags, potentials, mask=MASK[:4]), 1.0)


def test_token_accuracy_scores_the_best_path_of_a_crf_in_fit():
    x, mask = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    crf = layers.CRF(3, allowed_transitions=decoding.allowed_transitions(["O", "B", "I"]))
    model = keras.Model([x, mask], crf(AttachMask()([x, mask])))
    randomize(model, scale=2)
    inputs = [with_filler(SCORES, MASK), MASK]
    best = decoding.viterbi(model(inputs))
    assert (best != SCORES.argmax(axis=-1))[MASK].any()
    best[0] = 1
    model.compile(keras.optimizers.SGD(0.0), losses.CRF(), metrics=[metrics.TokenAccuracy()])
    wanted = (best == decoding.viterbi(model(inputs)))[MASK].mean()
    assert 0.6 < wanted < 1
    assert_close(model.fit(inputs, best, verbose=0).history["token_accuracy"], [wanted])
