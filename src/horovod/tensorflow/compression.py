"""`Compression`, and the classes from which scripts derive compressors of their own."""

from typing import Any

import tensorflow as tf
import torch

from roundel._collectives.compression import Cast

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Cast(Cast):
    """The engine's own compression, with methods that take TensorFlow's tensors."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        if self.dtype is None or not tensor.dtype.is_floating:
            return tensor, None
        return tf.cast(tensor, str(self.dtype).removeprefix("torch.")), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else tf.cast(tensor, ctx)


class Compression:
    """`fp16` and `bf16` round what crosses between hosts; sums stay in float32."""

    none = _Cast("none", None)
    fp16 = _Cast("fp16", torch.float16)
    bf16 = _Cast("bf16", torch.bfloat16)


class Compressor:
    """A subclass has `compress(tensor) -> (tensor, ctx)` and `decompress(tensor, ctx)`."""


class NoneCompressor(Compressor):
    compress = staticmethod(Compression.none.compress)
    decompress = staticmethod(Compression.none.decompress)


class FP16Compressor(Compressor):
    """Unlike `Compression.fp16`, it rounds even what stays within a host."""

    compress = staticmethod(Compression.fp16.compress)
    decompress = staticmethod(Compression.fp16.decompress)
