import functools

import numpy as np
import pytest
from keras import ops

from keras_seqlab import metrics
from keras_seqlab.data import read_conll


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
        (metrics.sequence_accuracy, [[1]], [[[1], []]], "one result a row"),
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
