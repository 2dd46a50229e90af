"""Sending less than the whole of a tensor."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    """What is reduced is the first result of `compress`; the second goes to `decompress`."""

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor: ...


class Cast:
    """A built-in compressor. The transports cast in their own pass, so its methods are not called
    by Roundel; they are for compressors that build on it.
    """

    def __init__(self, name: str, dtype: torch.dtype | None) -> None:
        self._name = name
        self.dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        if self.dtype is None:
            return tensor, None
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor:
        return tensor if ctx is None else tensor.to(ctx)

    def __repr__(self) -> str:
        return f"Compression.{self._name}"


class Compression:
    """`fp16` and `bf16` round what crosses between hosts or devices; sums stay in float32."""

    none = Cast("none", None)
    fp16 = Cast("fp16", torch.float16)
    bf16 = Cast("bf16", torch.bfloat16)


def check_compressor(compression: Any) -> None:
    if not all(callable(getattr(compression, m, None)) for m in ("compress", "decompress")):
        raise TypeError(
            "compression must be Compression.none, .fp16 or .bf16, or an object with compress() "
            f"and decompress(), not {compression!r:.80}."
        )
