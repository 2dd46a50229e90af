"""Finds the first of several tensors that holds an infinity or a NaN, and waits for the answer."""

import cmath
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter

from torch import Tensor

from roundel._kernels import native
from roundel._kernels.reduction import FLOAT_TYPES

_NATIVE = {(Tensor, True, dtype) for dtype in FLOAT_TYPES}
_kind = attrgetter("__class__", "is_cpu", "dtype")


def first_non_finite(tensors: Sequence[Tensor]) -> int | None:
    kinds = set(map(_kind, tensors))
    alike = len(kinds) == 1 and kinds <= _NATIVE and all(map(Tensor.is_contiguous, tensors))
    if native.missing or not alike:
        return first_non_finite_in_torch(tensors)
    spans = native.spans(tensors, list(accumulate(map(Tensor.numel, tensors))))
    index = native.core.first_non_finite(native.DTYPES[tensors[0].dtype], spans)
    return index if index < len(tensors) else None


def first_non_finite_in_torch(tensors: Sequence[Tensor]) -> int | None:
    for index, tensor in enumerate(tensors):
        # A sum is the quickest pass, but it can overflow on finite values.
        if not cmath.isfinite(tensor.sum().item()) and not tensor.isfinite().all():
            return index
    return None
