"""CTC's forward-backward algorithm in place, for PyTorch, which pays for each operation and each new array.

PyTorch's own kernel is no substitute: in float32 it loses digits on long rows, and in float64 it is slower.
Tensors are (frames, states, batch), so that a shift by one label is a contiguous view.
"""

from collections.abc import Callable
from typing import Any

import torch

from keras_seqlab._types import Tensor

_LOG_ZERO = -(2.0**100)  # as in the losses
_FRAMES_BETWEEN_LOWERINGS = 4


class LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, plain: Callable, logs: Tensor, labels: Tensor, mask: Tensor | None, blank: int
    ) -> Tensor:
        classes = torch.nn.functional.pad(labels, (1, 0), value=blank).T.long()
        emitted, order = _emissions(logs, classes, mask)
        labels, lengths = classes[1:], (classes != blank).sum(0)
        if not context.needs_input_grad[1]:
            return _walk(emitted[:, :1], emitted[:, 1:], labels, torch.zeros_like(lengths), lengths)[0]
        totals, shares = _forward_backward(emitted, labels, lengths)
        if mask is not None:
            shares = torch.empty_like(shares).scatter_(0, order, shares).mul_(mask.T[:, None])
        context.plain, context.blank = plain, blank
        context.save_for_backward(logs, classes, mask, shares)
        return totals

    @staticmethod
    def backward(context: Any, d_totals: Tensor) -> tuple[Tensor | None, ...]:
        logs, classes, mask, shares = context.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is coming
            totals = context.plain(logs, classes[1:].T.int(), mask, context.blank)
            (d_logs,) = torch.autograd.grad(totals, logs, d_totals, create_graph=True)
        else:
            shares = (shares * d_totals).permute(2, 0, 1)
            d_logs = shares.new_zeros(logs.shape).scatter_add_(
                2, classes.T[:, None].expand_as(shares), shares
            )
        return None, d_logs, None, None, None


def _emissions(logs: Tensor, classes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities of the blank and of each label, real frames first, and where each frame was."""
    emitted = logs.permute(1, 2, 0).gather(1, classes.expand(logs.shape[1], -1, -1))
    is_label, order = classes != classes[0], None
    if mask is not None:
        is_padding, order = mask.logical_not().T[:, None].byte().sort(dim=0, stable=True)
        order = order.expand_as(emitted)
        emitted = emitted.gather(0, order)
        # After the last real frame, a blank that is certain changes nothing.
        emitted[:, :1].masked_fill_(is_padding.bool(), 0)
        emitted[:, 1:].add_(is_padding, alpha=_LOG_ZERO)
    emitted[:, 1:].add_(is_label[1:].logical_not().to(logs.dtype), alpha=_LOG_ZERO)
    return emitted.clamp_(min=_LOG_ZERO), order


def _forward_backward(emitted: Tensor, labels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The log-likelihoods, and their gradient: the share of the alignments that use each emission.

    The backward pass is a forward pass over the reversed frames and labels, so both run as one batch.
    """
    (slots, batch), blank, label = labels.shape, emitted[:, :1], emitted[:, 1:]
    totals, reached = _walk(
        torch.cat([blank, blank.flip(0, 1)], dim=2),
        torch.cat([label, label.flip(0, 1)], dim=2),
        torch.cat([labels, labels.flip(0)], dim=1),
        first=torch.cat([torch.zeros_like(lengths), slots - lengths]),
        last=lengths.repeat(2),
        keep_frames=True,
    )
    through = reached[..., batch:].flip(0, 1)  # which puts the labels before the blanks
    through[:, :slots].add_(reached[:, slots + 1 :, :batch]).add_(label)
    through[:, slots:].add_(reached[:, : slots + 1, :batch]).add_(blank)
    shares = through.softmax(1)
    return totals[:batch].clone(), torch.cat(
        [shares[:, slots:].sum(1, keepdim=True), shares[:, :slots]], dim=1
    )


def _walk(
    blank: Tensor, label: Tensor, labels: Tensor, first: Tensor, last: Tensor, keep_frames: bool = False
) -> tuple[Tensor, Tensor]:
    """The log-sum of the alignments from blank `first` to `last`, and what reaches the states at each frame.

    The recursion is that of `ksl.losses.CTC`. The states are the blanks, and then the labels.
    """
    frames, slots, batch = label.shape
    repeats = (labels == labels.roll(1, 0)).to(label.dtype).contiguous()
    states = label.new_full((2 * slots + 2, batch), _LOG_ZERO).scatter_(0, first[None], 0.0)
    on_blank, on_label_before, on_label = states[: slots + 1], states[slots + 1 :], states[slots + 2 :]
    on_blank_before, entering = on_blank[:-1], torch.empty_like(on_label)
    reached = label.new_empty(frames if keep_frames else 1, 2 * slots + 1, batch).expand(frames, -1, -1)
    parts, growth = (reached[:, : slots + 1], reached[:, :slots], reached[:, slots + 1 :]), []
    for frame, (to_blank, to_blank_before, to_label, of_blank, of_label) in enumerate(
        zip(*parts, blank, label, strict=True)
    ):
        torch.logaddexp(on_blank, on_label_before, out=to_blank)
        torch.lerp(to_blank_before, on_blank_before, repeats, out=entering)  # a quicker `where`
        torch.logaddexp(on_label, entering, out=to_label)
        torch.add(to_blank, of_blank, out=on_blank)
        torch.add(to_label, of_label, out=on_label)
        if frame % _FRAMES_BETWEEN_LOWERINGS == 0:
            growth.append(states.amax(0))
            states.sub_(growth[-1])
    rest = torch.logaddexp(on_blank, on_label_before).gather(0, last[None])[0]
    return rest + torch.stack(growth).sum(0), reached
