"""An optimizer for BERT together with its schedule."""

from typing import Any

from keras_seqlab import _checks
from keras_seqlab.optimizers.bert import BertAdam
from keras_seqlab.optimizers.muon import BertMuon
from keras_seqlab.optimizers.schedules import WarmupLinearDecay


def bert_optimizer(
    learning_rate: float = 1e-4,
    *,
    total_steps: int,
    warmup_steps: int | None = None,
    muon: bool = False,
    **options: Any,
) -> BertAdam:
    """Returns `BertAdam` or `BertMuon` with BERT's learning rate schedule, `WarmupLinearDecay`.

    Args:
        learning_rate: The learning rate that the warm-up rises towards.
        total_steps: The number of batches in the whole run, `epochs * len(data)`. The learning rate is 0
            after them. Keras advances a schedule at every batch, even with `gradient_accumulation_steps`.
        warmup_steps: The number of batches in the warm-up. The default is a tenth of `total_steps`.
        muon: Whether to use `BertMuon`, which pretrains in far fewer steps. It needs a higher `learning_rate`
            than the default, and 1.5e-3 to 6e-3 suits the "tiny" encoder. Its `weight_decay` is 0.1 unless
            you pass one.
        **options: Other arguments of the optimizer, such as `layer_decay` and `head_rate_factor`.

    Example:
        >>> optimizer = ksl.optimizers.bert_optimizer(1.5e-3, total_steps=10_000, muon=True)
    """
    if warmup_steps is None:
        warmup_steps = _checks.count("total_steps", total_steps) // 10
    schedule = WarmupLinearDecay(learning_rate, warmup_steps=warmup_steps, total_steps=total_steps)
    if muon:
        options.setdefault("weight_decay", 0.1)
    return (BertMuon if muon else BertAdam)(schedule, **options)
