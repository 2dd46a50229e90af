"""Horovod's interface for `tf.keras`, whether that is Keras 2 or 3. See docs/keras.md."""

from horovod.common import basics
from horovod.common.basics import *  # noqa: F403
from horovod.keras import (
    PartialDistributedOptimizer,
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    load_model,
    reducescatter,
)
from horovod.tensorflow.keras import callbacks, elastic
from horovod.tensorflow.keras._optimizers import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += basics.__all__
