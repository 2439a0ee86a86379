"""Each worker's part of a batch, under `keras.distribution` or `tf.distribute`."""

from typing import NamedTuple

import keras
import numpy as np

from keras_seqlab import _backend
from keras_seqlab._types import Nested


class Share(NamedTuple):
    """One process's place among all of them, and the number of devices that a batch is cut over."""

    worker: int = 0
    workers: int = 1
    replicas: int = 1

    def of(self, batch: Nested) -> Nested:
        """This worker's rows. A last batch that does not divide evenly first repeats a few."""
        if self.replicas == 1:
            return batch
        size = len(keras.tree.flatten(batch)[0])
        rows = np.split(np.arange(size + -size % self.replicas) % size, self.workers)[self.worker]
        return keras.tree.map_structure(lambda part: part[rows], batch)


def addable(batch: Nested) -> Nested:
    """Under `tf.distribute`, `fit` begins by averaging the devices' rows, which fails on booleans.

    It takes the dtypes from batches that it reads in the caller's scope, and casts later batches to them.
    """
    if _backend.mirrored_replicas() == 1:
        return batch
    return keras.tree.map_structure(lambda part: part.astype("int32") if part.dtype == bool else part, batch)


def current_share(batch_size: int) -> Share:
    """Refuses the arrangements under which workers would wait for ever, or all train on the same rows."""
    worker, workers = _backend.process()
    distribution = keras.distribution.distribution()
    is_data_parallel = isinstance(distribution, keras.distribution.DataParallel)
    if workers > 1 and (not is_data_parallel or distribution.auto_shard_dataset):
        received = "auto_shard_dataset=True" if is_data_parallel else distribution
        raise ValueError(
            f"This dataset cuts each batch among the {workers} workers itself. Before you make the model, "
            "call `keras.distribution.set_distribution(keras.distribution.DataParallel("
            f"auto_shard_dataset=False))`. Received: {received}."
        )
    replicas = distribution.device_mesh.shape[0] if is_data_parallel else _backend.mirrored_replicas()
    if batch_size % replicas:
        raise ValueError(
            f"`batch_size` counts the sequences of all {replicas} devices together, so it must be a multiple "
            f"of {replicas}. Received: {batch_size}."
        )
    return Share(worker, workers, replicas)
