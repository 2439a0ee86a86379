"""Choosing a tag for each time step, from independent scores or from a CRF's potentials.

Each decoder takes a padded batch and its mask, and gives zeros at padding. A tensor brings its own mask. For
a ragged tensor or a list of unpadded sequences, as `BucketedDataset.predict` returns, the result is a list.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_seqlab import _tags
from keras_seqlab.decoding import _potentials
from keras_seqlab.decoding._rows import Rows


def argmax(logits: Any, mask: Any = None) -> Any:
    """The best tag of each time step on its own. Logits (batch, time, tags) give ids (batch, time).

    Padding gets the id 0. `mask` and lists of unpadded sequences work as for `viterbi`.

    Example:
        >>> ksl.decoding.argmax(np.array([[[0, 1], [2, 1], [0, 9]]]), [[True, True, False]]).tolist()
        [[1, 0, 0]]
    """
    rows = Rows("logits", logits, mask, ("tags",))
    return rows.like_input([row.argmax(axis=1) for row in rows], "int32")


def viterbi(potentials: Any, mask: Any = None, *, return_log_probabilities: bool = False) -> Any:
    """The most probable tags of each sequence: `argmax over y of Σ_t potentials[t, y[t - 1], y[t]]`.

    It runs in NumPy.

    Args:
        potentials: The output of `ksl.layers.CRF`, (batch, time, tags, tags) or the compact form. A ragged
            tensor or a list of unpadded sequences, as `BucketedDataset.predict` returns, works too and needs
            no mask.
        mask: (batch, time), false at padding. By default, the mask that comes with a tensor. `model.predict`
            drops masks, so pass one with its result, unless that is the compact form, which holds its own.
        return_log_probabilities: Whether to also return each best path's log-probability, (batch,).

    Returns:
        Tag ids, (batch, time), with 0 at padding. For a list or a ragged tensor, a list of unpadded arrays.

    Example:
        >>> potentials = ksl.layers.CRF(2)(np.log([[[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]]]))
        >>> mask = [[True, False, True]]
        >>> tags, scores = ksl.decoding.viterbi(potentials, mask, return_log_probabilities=True)
        >>> tags.tolist(), round(float(np.exp(scores[0])), 2)
        ([[1, 0, 0]], 0.72)
    """
    rows, chains = _potentials.read(potentials, mask)
    paths, scores = [], []
    for chain in chains:
        best = _forward(chain, np.maximum.reduce)
        path = np.zeros(len(best), int)
        into_next = np.zeros(best.shape[-1])
        for step in reversed(range(len(best))):
            path[step] = (best[step] + into_next).argmax()
            into_next = chain.moves[step, :, path[step]]
        paths.append(path)
        if return_log_probabilities:
            log_z = np.logaddexp.reduce(_forward(chain, _log_sum)[-1]) if len(best) else 0.0
            scores.append(best[-1].max() - log_z if len(best) else 0.0)
    tags = rows.like_input(paths, "int32")
    return (tags, np.array(scores, "float32")) if return_log_probabilities else tags


def tag_probabilities(potentials: Any, mask: Any = None) -> Any:
    """`P(y[t] = tag)` over all paths, by the forward-backward algorithm: (batch, time, tags).

    The arguments are those of `viterbi`. Padding gets zeros.

    Example:
        >>> potentials = np.log([[[[1, 1], [1, 1]], [[3, 1], [1, 1]]]])
        >>> [round(float(p), 4) for p in ksl.decoding.tag_probabilities(potentials)[0, :, 0]]
        [0.6667, 0.6667]
    """
    rows, chains = _potentials.read(potentials, mask)
    results = []
    for chain in chains:
        joint = _forward(chain, _log_sum)
        beta = np.zeros(joint.shape[-1])
        for step in reversed(range(1, len(joint))):
            beta = _log_sum(chain.moves[step] + (chain.scores[step] + beta), axis=1)
            joint[step - 1] += beta
        results.append(np.exp(joint - np.logaddexp.reduce(joint, axis=1, keepdims=True)))
    return rows.like_input(results, "float32", per_tag=True)


def _log_sum(values: np.ndarray, axis: int) -> np.ndarray:
    """`np.logaddexp.reduce`, which takes several times as long with many tags."""
    top = np.maximum(values.max(axis, keepdims=True), np.finfo(values.dtype).min)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - top).sum(axis)) + top.squeeze(axis)


def _forward(chain: _potentials.Chain, combine: Callable[..., np.ndarray]) -> np.ndarray:
    """`alpha[t, j]`: the scores of the paths that reach tag `j` at step `t`, combined."""
    alpha = chain.scores.copy()
    for step in range(1, len(alpha)):
        alpha[step] += combine(alpha[step - 1, :, None] + chain.moves[step], axis=0)
    if len(alpha) and alpha[-1].max() == -np.inf:
        raise ValueError(f"Every path of {len(alpha)} tags is forbidden. Allow more transitions.")
    return alpha


def allowed_transitions(labels: Sequence[str]) -> np.ndarray:
    """Which entity tag may follow which, as booleans `[from, to]` for `ksl.layers.CRF`.

    The scheme is recognized from the tags, which are spelled as for `ksl.metrics.entities`:

    - In BIO, `I-x` may follow only `B-x` or `I-x`.
    - In a scheme with E tags, such as BIOES, the same holds for `E-x`, and no other tag may follow `B-x` or
      `I-x`. The exception is a scheme without S tags, in which a B tag alone is an entity of one word.
    - With E tags but no B tag, the scheme is IOE2, in which an entity may begin with any tag and ends with E.

    A list of tags does not show whether the data uses IOB1 or IOE1, so those get the rules of BIO and IOE2.
    Convert such data first.

    Args:
        labels: The tags' names in order of id, such as `["O", "B-person", "I-person"]`.

    Returns:
        (tags + 1, tags + 1). The last row says which tags may start a sequence, and the last column which
        may end one.

    Example:
        >>> ksl.decoding.allowed_transitions(["O", "B", "I"]).astype(int).tolist()
        [[1, 1, 0, 1], [1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 0, 1]]
    """
    roles, kinds = np.array([*_tags.parse(labels), ("O", "")]).T  # a boundary behaves as O
    continues = np.isin(roles, ("I", "E"))
    goes_on = np.isin(roles, ("B", "I"))[:, None] & continues & (kinds[:, None] == kinds)
    may_end = ~np.isin(roles, ("B", "I") if "S" in roles else "I") | ("E" not in roles)
    if "E" in roles and "B" not in roles:
        return goes_on | may_end[:, None]
    if stranded := list(itertools.compress(labels, continues & ~np.isin(kinds, kinds[roles == "B"]))):
        raise ValueError(
            f"The tags {stranded} could never be predicted, since no B- tag begins their type. Add it, and "
            "make sure that every entity in the data begins with one."
        )
    return goes_on | (may_end[:, None] & ~continues)
