"""Sending less than the whole of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from roundel._kernels.quantize import INT4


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


class Quantized(Cast):
    """A built-in compression with error feedback. Whoever reduces with it keeps a `Residual`."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        raise self.needs_state()

    def needs_state(self) -> ValueError:
        return ValueError(
            f"{self!r} carries each step's rounding error into the next, so it needs an optimizer "
            "to keep that error. Pass it to roundel.DistributedOptimizer, roundel.DiLoCo or "
            "horovod.torch.DistributedOptimizer. For a single collective, and with TensorFlow, "
            "Keras or MXNet, use Compression.fp16."
        )


class Compression:
    """Ways of sending fewer bytes over a slow link. Every rank must choose the same one.

    All of them form sums in float32, and give every rank the same bits.

    Attributes:
        none: Send the values as they are.
        fp16: Round what crosses between hosts or GPUs to float16.
        bf16: Round it to bfloat16, which has the range of float32 and fewer digits.
        int8: Round what crosses between hosts to 8 bits, in blocks that each have a scale, and
            add what the rounding left out to the next step. Only PyTorch optimizers take it.
        int4: The same with 4 bits.

    Example:
        >>> optimizer = roundel.DistributedOptimizer(
        ...     optimizer, model, compression=roundel.Compression.int8
        ... )
    """

    none = Cast("none", None)
    fp16 = Cast("fp16", torch.float16)
    bf16 = Cast("bf16", torch.bfloat16)
    int8 = Quantized("int8", torch.int8)
    int4 = Quantized("int4", INT4)


def check_compressor(compression: Any) -> None:
    if not all(callable(getattr(compression, m, None)) for m in ("compress", "decompress")):
        raise TypeError(
            "compression must be Compression.none, .fp16, .bf16, .int8 or .int4, or an object with "
            f"compress() and decompress(), not {compression!r:.80}."
        )


def check_stateless(compression: Any) -> None:
    """For a caller that keeps no residual."""
    if isinstance(compression, Quantized):
        raise compression.needs_state()


def compress(
    tensors: Sequence[Any], compression: Compressor
) -> tuple[list[Any], Cast, Callable[[Sequence[Any]], list[Any]]]:
    """Prepare the tensors of any framework for a reduction.

    Returns what to reduce, the built-in compression to reduce it with, and a function that
    restores the results. A user's compressor is called here, once for each tensor.
    """
    check_stateless(compression)
    if isinstance(compression, Cast):
        return list(tensors), compression, list
    check_compressor(compression)
    pairs = [compression.compress(tensor) for tensor in tensors]

    def restore(results: Sequence[Any]) -> list[Any]:
        return [compression.decompress(r, ctx) for r, (_, ctx) in zip(results, pairs, strict=True)]

    return [small for small, _ in pairs], Compression.none, restore
