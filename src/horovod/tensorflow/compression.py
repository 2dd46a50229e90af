"""`Compression`, and the classes from which scripts derive compressors of their own."""

from typing import Any

import tensorflow as tf
import torch

import roundel
from horovod.common._conventions import Compressor, NoneCompressor
from roundel._adapter.runtime import Cast

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Cast(Cast):
    def is_floating(self, tensor: Any) -> bool:
        return bool(tensor.dtype.is_floating)

    def convert(self, tensor: Any, dtype: Any) -> Any:
        is_torch = isinstance(dtype, torch.dtype)
        return tf.cast(tensor, str(dtype).removeprefix("torch.") if is_torch else dtype)


class Compression:
    """`fp16` and `bf16` round what crosses between hosts; sums stay in float32."""

    none = _Cast("none", None)
    fp16 = _Cast("fp16", torch.float16)
    bf16 = _Cast("bf16", torch.bfloat16)
    int8, int4 = roundel.Compression.int8, roundel.Compression.int4  # To be refused clearly.


class FP16Compressor(Compressor):
    """Unlike `Compression.fp16`, it rounds even what stays within a host."""

    compress = staticmethod(Compression.fp16.compress)
    decompress = staticmethod(Compression.fp16.decompress)
