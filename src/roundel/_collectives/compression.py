"""Sending less than the whole of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    """What is reduced is the first result of `compress`; the second goes to `decompress`."""

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor: ...


class Cast:
    """A built-in compressor. The transports cast while they copy, so Roundel does not call its
    methods; they are for users' compressors that build on it.
    """

    def __init__(self, name: str, dtype: torch.dtype | None) -> None:
        self._name = name
        self.dtype = dtype

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        if self.dtype is None or not self.is_floating(tensor):
            return tensor, None
        return self.convert(tensor, self.dtype), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else self.convert(tensor, ctx)

    # An adapter overrides these two for the tensors of its framework.

    def is_floating(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point())

    def convert(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(dtype)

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


def compress(
    tensors: Sequence[Any], compression: Compressor
) -> tuple[list[Any], Cast, Callable[[Sequence[Any]], list[Any]]]:
    """Prepare the tensors of any framework for a reduction.

    Returns what to reduce, the built-in compression to reduce it with, and a function that
    restores the results. A user's compressor is called here, once for each tensor.
    """
    if isinstance(compression, Cast):
        return list(tensors), compression, list
    check_compressor(compression)
    pairs = [compression.compress(tensor) for tensor in tensors]

    def restore(results: Sequence[Any]) -> list[Any]:
        return [compression.decompress(r, ctx) for r, (_, ctx) in zip(results, pairs, strict=True)]

    return [small for small, _ in pairs], Compression.none, restore
