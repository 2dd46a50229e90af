"""Eager tensors as PyTorch's tensors and back, by DLPack: on the same memory, on any device."""

import ctypes
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from horovod.tensorflow._kernel import torch_dtype

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CUDA = 2


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int), ("index", ctypes.c_int))


def _visible_gpus() -> list[int]:
    """CUDA's number for each of TensorFlow's GPUs.

    TensorFlow numbers only the GPUs that a script has left visible, in its DLPack capsules too.
    """
    return [int(gpu.name.rpartition(":")[2]) for gpu in tf.config.get_visible_devices("GPU")]


def to_torch(tensor: Any) -> Tensor:
    """A view, which must not be written to."""
    torch_dtype(tensor.dtype)
    if torch.version.cuda is None and "GPU" in tensor.backing_device:
        with tf.device("CPU:0"):
            tensor = tf.identity(tensor)
    capsule = tf.experimental.dlpack.to_dlpack(tensor)  # This waits for TensorFlow's stream.
    if (header := _Header.from_address(_contents(capsule, b"dltensor"))).kind == _CUDA:
        header.index = _visible_gpus()[header.index]
    return torch.from_dlpack(capsule)


def from_torch(tensor: Tensor) -> Any:
    """The caller has waited for the work that is queued on `tensor`."""
    capsule = to_dlpack(tensor)
    if (header := _Header.from_address(_contents(capsule, b"dltensor"))).kind == _CUDA:
        header.index = _visible_gpus().index(header.index)
    return tf.experimental.dlpack.from_dlpack(capsule)
