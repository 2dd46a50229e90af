"""Moves a list of tensors into a flat buffer and back, with casts and scaling in the same pass.

On a GPU one Triton launch does it. The twins here serve every device and every dtype.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from roundel._kernels.reduce import reduce_in_torch
from roundel._kernels.reduction import FLOAT_TYPES, Reduction

ALIGNMENT = 16
"""Tensors start at multiples of this many elements, so that a kernel can use its widest loads."""

COPY = Reduction()


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


class Layout:
    """The places of some tensors in a flat buffer. Hashed by identity, which is quick."""

    def __init__(self, dtype: torch.dtype, lengths: tuple[int, ...], stride: int) -> None:
        self.dtype, self.lengths = dtype, lengths
        steps = [stride or aligned(length) for length in lengths[:-1]]
        self.offsets = (0, *accumulate(steps))
        self.length = self.offsets[-1] + lengths[-1]


_layout = functools.lru_cache(maxsize=1024)(Layout)


class PaddedList:
    """Contiguous tensors, and the place of each in a flat buffer. The gaps hold anything.

    With `raw`, the elements are bytes and the tensors may differ in dtype. With `stride`, the
    tensors start that far apart. `layout` is that of an earlier list of tensors like these.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        *,
        raw: bool = False,
        stride: int = 0,
        layout: Layout | None = None,
    ) -> None:
        if layout is None:
            lengths = tuple([t.nbytes for t in tensors] if raw else map(Tensor.numel, tensors))
            layout = _layout(torch.uint8 if raw else tensors[0].dtype, lengths, stride)
        self.tensors, self.layout = tensors, layout
        self.dtype, self.offsets, self.length = layout.dtype, layout.offsets, layout.length
        self._addresses: tuple[int, ...] | None = None

    def addresses(self) -> tuple[int, ...]:
        if self._addresses is None:
            self._addresses = tuple(map(Tensor.data_ptr, self.tensors))
        return self._addresses

    def beside(self, start: int, flat: Tensor) -> tuple[int, list[Tensor], list[Tensor]]:
        """The first tensor from `start` on, its and the next ones' pieces, and those of `flat`."""
        pieces, places = [], []
        stop, head = start + len(flat), bisect_right(self.offsets, start) - 1
        for index in range(head, len(self.offsets)):
            offset, tensor = self.offsets[index], self.tensors[index]
            if offset >= stop:
                break
            first, end = max(offset, start), min(offset + self.layout.lengths[index], stop)
            end = max(first, end)
            whole = tensor.as_strided((tensor.numel(),), (1,)).view(self.dtype)
            pieces.append(whole[first - offset : end - offset])
            places.append(flat[first - start : end - start])
        return head, pieces, places


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy flat tensors to others of the same dtypes and lengths."""
    # As bytes, because some dtypes have no kernel for lists.
    pairs = [(t, s) for t, s in zip(targets, sources, strict=True) if t.numel()]
    if len(pairs) == 1:
        pairs[0][0].copy_(pairs[0][1])
    elif pairs:
        torch._foreach_copy_(
            [target.view(torch.uint8) for target, _ in pairs],
            [source.view(torch.uint8) for _, source in pairs],
        )


def peaks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The largest magnitude in each, or NaN."""
    tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    if all(tensor.is_cpu and not tensor.is_complex() for tensor in tensors):  # Their norm is slow.
        return [torch.maximum(-low, high) for low, high in map(torch.aminmax, tensors)]
    return list(torch._foreach_norm(tensors, math.inf))


def _check(head: int, tensors: Sequence[Tensor], nonfinite: Tensor | None) -> None:
    if nonfinite is None or not tensors:
        return
    device = tensors[0].device
    found = ~torch.stack([peak.to(device) for peak in peaks(tensors)]).isfinite()
    # In the stream's order, since an earlier piece of the same tensor may be yet to set its word.
    words = nonfinite.to(device, non_blocking=True)
    if words.dim():
        words[head : head + len(found)].bitwise_or_(found)
    else:
        words.bitwise_or_(found.any())
    nonfinite.copy_(words, non_blocking=True)


class Packer:
    """The plain PyTorch twin of `packing_triton.TritonPacker`, which falls back on it.

    `nonfinite` is one int32, or a row with one for each tensor of the list, on the device or
    in pinned memory. A word becomes 1 if a value, as it is written, is infinite or NaN, and is left
    as it is otherwise.
    """

    no_triton: str | None = None  # Why this packer stands in for Triton's.

    def for_graph(self, upload: Callable[[Tensor], Tensor]) -> "Packer":
        """The packer to use while a CUDA graph is being captured.

        `upload` copies a table to the device at once, and keeps it for as long as the graph lives.
        """
        return self

    def scan(self, padded: PaddedList, nonfinite: Tensor) -> None:
        """Only check. Here the tensors may have any strides, dtypes and devices."""
        _check(0, padded.tensors, nonfinite)

    def pack(
        self,
        source: PaddedList,
        start: int,
        flat: Tensor,
        how: Reduction = COPY,
        nonfinite: Tensor | None = None,
    ) -> None:
        """Fill `flat` with `source` from `start` on, scaled as `how` says."""
        head, pieces, places = source.beside(start, flat)
        if how == COPY and source.dtype == flat.dtype:
            copy_all(places, pieces)
        else:
            for piece, place in zip(pieces, places, strict=True):
                reduce_in_torch(place, [piece], how)
        _check(head, places, nonfinite)

    def unpack(
        self,
        target: PaddedList,
        start: int,
        flats: Sequence[Tensor],
        how: Reduction = COPY,
        weights: Sequence[float] = (),
        nonfinite: Tensor | None = None,
    ) -> None:
        """Write the reduction of `flats`, which are equally long, to `target` from `start` on."""
        reduced = flats[0]
        if len(flats) > 1 or weights or how != COPY or reduced.dtype != target.dtype:
            reduced = torch.empty_like(reduced, dtype=target.dtype)
            reduce_in_torch(reduced, flats, how, weights)
        head, pieces, places = target.beside(start, reduced)
        copy_all(pieces, places)
        _check(head, places, nonfinite)


def has_kernel(listed: torch.dtype, flat: torch.dtype, copying: bool) -> bool:
    """Whether Triton takes the case: any arithmetic on real floats, or a copy of bytes."""
    floats = listed in FLOAT_TYPES and flat in FLOAT_TYPES
    return floats or (copying and listed == flat == torch.uint8)
