"""`Compression`, whose methods take MXNet's arrays."""

from typing import Any

import numpy as np
import torch

from roundel._collectives.compression import Cast

__all__ = ["Compression"]


class _Cast(Cast):
    def compress(self, tensor: Any) -> tuple[Any, Any]:
        if self.dtype is None or not np.issubdtype(tensor.dtype, np.floating):
            return tensor, None
        return tensor.astype(np.float16, copy=False), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else tensor.astype(ctx, copy=False)


class Compression:
    """`fp16` rounds what crosses between hosts or devices; sums stay in float32."""

    none = _Cast("none", None)
    fp16 = _Cast("fp16", torch.float16)
