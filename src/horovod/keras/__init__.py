"""Horovod's interface for Keras 2 and 3, on TensorFlow, JAX or PyTorch. See docs/keras.md."""

from horovod._keras.optimizer import load_model
from horovod._keras.variables import broadcast_global_variables
from horovod.common import basics
from horovod.common.basics import *  # noqa: F403
from horovod.keras import callbacks, elastic
from horovod.keras._optimizers import DistributedOptimizer, PartialDistributedOptimizer
from horovod.keras._values import allgather, allreduce, broadcast, reducescatter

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
