"""`Compression`, whose methods take MXNet's arrays."""

from typing import Any

import numpy as np
import torch

import roundel
from roundel._adapter.runtime import Cast

__all__ = ["Compression"]


class _Cast(Cast):
    def is_floating(self, tensor: Any) -> bool:
        return bool(np.issubdtype(tensor.dtype, np.floating))

    def convert(self, tensor: Any, dtype: Any) -> Any:
        return tensor.astype(np.float16 if dtype is torch.float16 else dtype, copy=False)


class Compression:
    """`fp16` rounds what crosses between hosts or devices; sums stay in float32."""

    none = _Cast("none", None)
    fp16 = _Cast("fp16", torch.float16)
    int8, int4 = roundel.Compression.int8, roundel.Compression.int4  # To be refused clearly.
