"""Loads the native core, and packs arguments for it."""

import functools
import struct
from array import array
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch

from roundel._kernels.reduction import Reduction

_INTERFACE = 7

missing: str | None = None
"""Why the core cannot be used, or None if it can."""

try:
    from roundel._kernels import _core as core

    if core.INTERFACE != _INTERFACE:
        missing = "the native core was built from other sources; install Roundel again"
except ImportError:
    missing = "the native core was not built; install Roundel again on Linux with a C++ compiler"

# In the order of the enums in csrc/reduce.h.
_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64"
_NAMES += " float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = {getattr(torch, name): code for code, name in enumerate(_NAMES.split())}
_OPS = {"sum": 0, "min": 1, "max": 2, "product": 3}
_KINDS = {"allreduce": 0, "broadcast": 1, "allgather": 2}
_REDUCTION = struct.Struct("iiiidd")


def _describer(name: str, *arguments: object) -> Callable[[Any], bytes | None]:
    """A function of the core that reads tensors through DLPack. Without the core it gives None."""
    if missing:
        return lambda _: None
    interface = torch.Tensor.__dlpack_c_exchange_api__
    return functools.partial(getattr(core, name), interface, *arguments)


form_of = _describer("form_of")
"""A key for a tensor's device, dtype and shape, which is quicker to get than any two of them.

It is None unless the tensor is contiguous and has elements in memory.
"""

layouts_of = _describer("layouts_of", torch.Tensor)
"""One key for the devices, dtypes, shapes and strides of a list of tensors.

It is None unless all are dense tensors of no subclass, with elements in memory.
"""


def reduction(how: Reduction, source: torch.dtype, target: torch.dtype) -> bytes:
    return _REDUCTION.pack(
        DTYPES[source], DTYPES[target], _OPS[how.op], how.divisor, how.prescale, how.postscale
    )


def call(kind: str, lengths: Iterable[int], how: bytes | None = None, root: int = 0) -> bytes:
    """A whole collective on tensors of `lengths`. These are in bytes unless `how` reduces them."""
    how = how or reduction(Reduction(), torch.uint8, torch.uint8)
    return struct.pack("ii", _KINDS[kind], root) + how + words(accumulate(lengths))


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """What `dtype` is reduced as: itself, unless it is an 8-bit float or complex32."""
    return dtype if dtype in DTYPES else torch.complex64 if dtype.is_complex else torch.float32


def words(values: Iterable[int]) -> bytes:
    return array("Q", values).tobytes()


def spans(tensors: Iterable[torch.Tensor], ends: list[int]) -> bytes:
    """Contiguous tensors as one buffer. `ends` is the running count of their elements."""
    pairs = [0] * (2 * len(ends))
    pairs[0::2], pairs[1::2] = map(torch.Tensor.data_ptr, tensors), ends
    return words(pairs)


def choose_isa(name: str) -> None:
    """Use the named vector instructions, or with "auto" the best that the processor has."""
    if not missing and not core.use_isa(core.isas()[0] if name == "auto" else name):
        raise ValueError(f"ROUNDEL_ISA is {name!r}, but this processor has {core.isas()} only.")
