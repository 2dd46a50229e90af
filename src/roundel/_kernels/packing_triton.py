"""One Triton launch that packs or unpacks a whole list of tensors. `packing.py` has the twin.

Each tensor is cut into blocks, and a program finds its block's tensor in a table. The tables live
on the device and are kept, since a training loop shows the same lengths at every step.
"""

import functools
import threading
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from roundel._kernels.packing import ALIGNMENT, COPY, Layout, Packer, PaddedList, has_kernel
from roundel._kernels.reduction import Reduction

_BLOCK_BYTES = 8192  # Of the wider of the two dtypes.
_WARPS = 4
_INLINE_BYTES = 2**16  # Up to here, CUDA copies unpinned memory without waiting for the stream.
_MOST_ROWS = 32
_STEP = tl.constexpr(512)
# Arguments that must not change the compiled code, since one kernel is kept for each variant.
_VARYING = ["nonfinite", "spread", "tensors", "flats", "first_block", "start", "count", "unaligned"]
_compiled: dict[tuple[Any, ...], Any] = {}
_current_stream = triton.runtime.driver.active.get_current_stream
_TYPES = {
    torch.uint8: tl.uint8,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


@triton.jit
def _pointers(address, index, dtype: tl.constexpr, whole: tl.constexpr):  # type: ignore[no-untyped-def]
    base = address.to(tl.pointer_type(dtype))
    if whole:
        base = tl.multiple_of(base, 16)
    return base + index


@triton.jit
def _cast(x, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    if x.dtype != dtype and (x.dtype == tl.float64 or dtype == tl.float64):
        x = x.to(tl.float32)  # As PyTorch does between float64 and the half types.
    return x.to(dtype)


@triton.jit
def _is_nonfinite(x):  # type: ignore[no-untyped-def]
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return ~(tl.abs(x) < float("inf"))


@triton.jit
def _factor(word, wide: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(word).to(tl.float64, bitcast=True).to(wide)


@triton.jit
def _move_block(  # type: ignore[no-untyped-def]
    listed, shift, mask, reduction, flats, nonfinite,
    packing: tl.constexpr, read: tl.constexpr, written: tl.constexpr, wide: tl.constexpr,
    op: tl.constexpr, block: tl.constexpr, whole: tl.constexpr,
):  # fmt: skip
    """`listed` is the block's address in its tensor; in a flat buffer it is `shift` bytes in."""
    index = tl.arange(0, block)
    flat = tl.load(reduction + 2) + shift
    total = tl.load(_pointers(listed if packing else flat, index, read, whole), mask)
    if wide != tl.uint8:
        total = _cast(total, wide) * _factor(reduction + 3, wide)
        if not packing:
            for k in range(1, flats):
                address = tl.load(reduction + 2 + 2 * k) + shift
                x = tl.load(_pointers(address, index, read, whole), mask)
                x = _cast(x, wide) * _factor(reduction + 3 + 2 * k, wide)
                if op == "sum":
                    total += x
                elif op == "product":
                    total *= x
                elif op == "min":
                    total = tl.where((x < total) | (x != x), x, total)
                else:
                    total = tl.where((x > total) | (x != x), x, total)
        divisor = _factor(reduction, wide)
        if divisor != 1:
            # Triton's plain float32 division is approximate.
            total = total / divisor if wide == tl.float64 else tl.div_rn(total, divisor)
        total = _cast(total * _factor(reduction + 1, wide), written)
    tl.store(_pointers(flat if packing else listed, index, written, whole), total, mask)
    if nonfinite is not None:
        bad = _is_nonfinite(total)
        if not whole:
            bad &= mask
        if tl.max(bad.to(tl.int32)):
            tl.store(nonfinite, 1)


@triton.jit
def _find(table, tensors, number):  # type: ignore[no-untyped-def]
    """The tensor that has block `number`."""
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle) <= number
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit(do_not_specialize=_VARYING)
def _scan(  # type: ignore[no-untyped-def]
    table, addresses, nonfinite, spread, tensors, read: tl.constexpr, block: tl.constexpr
):
    """The arguments are as in `_move`."""
    own = _find(table, tensors, tl.program_id(0))
    index = (tl.program_id(0) - tl.load(table + own)) * block + tl.arange(0, block)
    mask = index < tl.load(table + 2 * tensors + own)
    x = tl.load(_pointers(tl.load(addresses + own), index, read, False), mask, 0.0)
    if tl.max(_is_nonfinite(x).to(tl.int32)):
        tl.store(nonfinite + own * spread, 1)


@triton.jit(do_not_specialize=_VARYING)
def _move(  # type: ignore[no-untyped-def]
    table, reduction, addresses, nonfinite, spread, tensors, flats, first_block,
    start: tl.int64, count: tl.int64, unaligned,
    packing: tl.constexpr, read: tl.constexpr, written: tl.constexpr, wide: tl.constexpr,
    op: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """`table` has three rows, with each tensor's first block, offset and length.

    `reduction` has the divisor, the last factor, and then each flat buffer's address and factor.
    The buffers hold `count` elements, from the offset `start` on. `spread` is 1 if `nonfinite` has
    a word for each tensor, and 0 if they share one.
    """
    number = first_block + tl.program_id(0)
    own = _find(table, tensors, number)
    if nonfinite is not None:
        nonfinite += own * spread
    at = (number - tl.load(table + own)) * block
    place = tl.load(table + tensors + own) + at - start
    end = tl.minimum(tl.load(table + 2 * tensors + own) - at, count - place)
    listed = tl.load(addresses + own)
    listed_width: tl.constexpr = (read if packing else written).primitive_bitwidth // 8
    flat_width: tl.constexpr = (written if packing else read).primitive_bitwidth // 8
    listed += at * listed_width
    if (place >= 0) & (end >= block) & (((listed | unaligned) & 15) == 0):
        _move_block(
            listed, place * flat_width, None, reduction, flats, nonfinite,
            packing, read, written, wide, op, block, True,
        )  # fmt: skip
    else:
        # In short steps: single loads for a whole block would take registers from every program.
        for done in range(0, tl.minimum(end, block).to(tl.int32), _STEP):
            index = done + tl.arange(0, _STEP)
            _move_block(
                listed + done * listed_width, (place + done) * flat_width,
                (index >= -place) & (index < end), reduction, flats, nonfinite,
                packing, read, written, wide, op, _STEP, False,
            )  # fmt: skip


def _sendable(host: Tensor) -> Tensor:
    """What can be copied to the device without a wait, after which `host` may be changed."""
    return host.pin_memory() if host.nbytes > _INLINE_BYTES else host


class _Destination(NamedTuple):
    """Where a launch goes. In a cache's key, it has a table filled, read and freed in one order."""

    device: torch.device
    stream: int
    graph_upload: Callable[[Tensor], Tensor] | None  # See `Packer.for_graph`.

    def upload(self, words: "array[int]") -> Tensor:
        host = torch.frombuffer(words, dtype=torch.int64)
        if self.graph_upload:
            return self.graph_upload(host)
        return _sendable(host).to(self.device, non_blocking=True)


class _AddressCache:
    """Rows on the device with the addresses of some lists of `count` tensors.

    Gradients come back to the same addresses only if nothing else disturbs the allocator, so a new
    row has to be cheap too: it overwrites the oldest, in the order of the stream.
    """

    def __init__(self, count: int, to: _Destination) -> None:
        self.lock = threading.Lock()  # Until a row is used. Two groups may be given one stream.
        self._to = to
        self._rows: dict[tuple[int, ...], Tensor] = {}
        self._words = array("q", [0]) * count
        self._host = torch.frombuffer(self._words, dtype=torch.int64)

    def row(self, addresses: tuple[int, ...]) -> Tensor:
        if self._to.graph_upload:  # A graph's rows must never be overwritten.
            return self._to.upload(array("q", addresses))
        rows = self._rows
        if (row := rows.get(addresses)) is None:
            if len(rows) < _MOST_ROWS:
                with torch.inference_mode(False):
                    row = torch.empty_like(self._host, device=self._to.device)
            else:
                row = rows.pop(next(iter(rows)))
            self._words[:] = array("q", addresses)
            rows[addresses] = row.copy_(_sendable(self._host), non_blocking=True)
        return row


@functools.lru_cache(maxsize=1024)
def _table(layout: Layout, block: int, to: _Destination) -> tuple[Tensor, list[int], _AddressCache]:
    """With it, each tensor's first block, followed by their number."""
    firsts = [0, *accumulate([-(-length // block) for length in layout.lengths])]
    table = to.upload(array("q", [*firsts[:-1], *layout.offsets, *layout.lengths]))
    return table, firsts, _AddressCache(len(layout.lengths), to)


@functools.lru_cache(maxsize=1024)
def _reduction_table(
    addresses: tuple[int, ...],
    how: Reduction,
    weights: tuple[float, ...],
    to: _Destination,
) -> Tensor:
    numbers = array("d", [how.divisor, how.postscale])
    for weight in weights or [1.0] * len(addresses):
        numbers.extend((0.0, how.prescale * weight))
    words = array("q", numbers.tobytes())
    words[2::2] = array("q", addresses)
    return to.upload(words)


def _launcher(kernel: Any, variant: tuple[Any, ...], blocks: int, *arguments: Any) -> Any:
    """What launches without Triton's inspection of the arguments, which takes most of the time."""
    if (compiled := _compiled.get(variant)) is None:
        # With fused multiply-adds, the last bit would depend on which branch an element takes.
        compiled = _compiled[variant] = kernel.warmup(
            *arguments, grid=(blocks,), num_warps=_WARPS, enable_fp_fusion=False
        )
    return compiled[blocks, 1, 1]


@functools.lru_cache(maxsize=1024)
def _prepare(
    packing: bool,
    layout: Layout,
    start: int,
    flats: tuple[int, ...],
    count: int,
    dtype: torch.dtype,
    how: Reduction,
    weights: tuple[float, ...],
    spread: int | None,
    to: _Destination,
) -> Callable[[tuple[int, ...], Tensor | None], None]:
    """A launch of `_move`, which is yet to be given the tensors' addresses and `nonfinite`."""
    offsets = layout.offsets
    block = _BLOCK_BYTES // max(layout.dtype.itemsize, dtype.itemsize)
    table, firsts, rows = _table(layout, block, to)
    head, tail = bisect_right(offsets, start) - 1, bisect_right(offsets, start + count - 1) - 1
    first = min(firsts[head] + (start - offsets[head]) // block, firsts[head + 1])
    end = min(firsts[tail] - (offsets[tail] - start - count) // block, firsts[tail + 1])
    if end <= first:
        return lambda addresses, nonfinite: None
    tables = table, _reduction_table(flats, how, weights, to)
    unaligned = int(bool(start % ALIGNMENT) or any(address % 16 for address in flats))
    read, written = (layout.dtype, dtype) if packing else (dtype, layout.dtype)
    wide = tl.float64 if torch.float64 in (read, written) else tl.float32
    wide = tl.uint8 if dtype == torch.uint8 else wide
    op = how.op if len(flats) > 1 else "sum"
    numbers = spread or 0, len(offsets), len(flats), first, start, count, unaligned
    rest = *numbers, packing, _TYPES[read], _TYPES[written], wide, op, block
    variant = to.device, packing, read, written, op, spread is None
    word = None if spread is None else torch.int32  # Here a dtype stands for a tensor.
    launch = _launcher(_move, variant, end - first, *tables, torch.int64, word, *rest)

    def move(addresses: tuple[int, ...], nonfinite: Tensor | None) -> None:
        with rows.lock:
            # Triton would ask the driver about each tensor, and takes an address on trust.
            at = map(Tensor.data_ptr, (*tables, rows.row(addresses)))
            flags = None if nonfinite is None else nonfinite.data_ptr()
            launch(*at, flags, *rest, stream=to.stream)

    return move


class TritonPacker(Packer):
    """The tensors' device must be current."""

    def __init__(self, graph_upload: Callable[[Tensor], Tensor] | None = None) -> None:
        self._graph_upload = graph_upload

    def for_graph(self, upload: Callable[[Tensor], Tensor]) -> Packer:
        return TritonPacker(upload)

    def _destination(self, device: torch.device) -> _Destination:
        return _Destination(device, _current_stream(device.index), self._graph_upload)

    def _move_all(
        self,
        packing: bool,
        padded: PaddedList,
        start: int,
        flats: Sequence[Tensor],
        how: Reduction,
        weights: Sequence[float],
        nonfinite: Tensor | None,
    ) -> None:
        flat = flats[0]
        if count := flat.numel():
            nonfinite = None if flat.dtype == torch.uint8 else nonfinite
            _prepare(
                packing, padded.layout, start,
                tuple(map(Tensor.data_ptr, flats)), count, flat.dtype, how, tuple(weights),
                None if nonfinite is None else nonfinite.dim(), self._destination(flat.device),
            )(padded.addresses(), nonfinite)  # fmt: skip

    def scan(self, padded: PaddedList, nonfinite: Tensor) -> None:
        dtype, device = padded.dtype, padded.tensors[0].device
        if not has_kernel(dtype, dtype, copying=False):
            return super().scan(padded, nonfinite)
        block, to = _BLOCK_BYTES // dtype.itemsize, self._destination(device)
        table, firsts, _ = _table(padded.layout, block, to)
        if firsts[-1]:
            # Not from the cache, since any thread may scan, and its rows would stay for good among
            # the caller's gradients.
            addresses = to.upload(array("q", padded.addresses()))
            numbers = nonfinite.dim(), len(padded.tensors), _TYPES[dtype], block
            arguments = table, addresses, nonfinite, *numbers
            _launcher(_scan, (device, dtype), firsts[-1], *arguments)(*arguments, stream=to.stream)

    def pack(
        self,
        source: PaddedList,
        start: int,
        flat: Tensor,
        how: Reduction = COPY,
        nonfinite: Tensor | None = None,
    ) -> None:
        if has_kernel(source.dtype, flat.dtype, how == COPY):
            self._move_all(True, source, start, [flat], how, (), nonfinite)
        else:
            super().pack(source, start, flat, how, nonfinite)

    def unpack(
        self,
        target: PaddedList,
        start: int,
        flats: Sequence[Tensor],
        how: Reduction = COPY,
        weights: Sequence[float] = (),
        nonfinite: Tensor | None = None,
    ) -> None:
        if has_kernel(target.dtype, flats[0].dtype, how == COPY and len(flats) == 1):
            self._move_all(False, target, start, flats, how, weights, nonfinite)
        else:
            super().unpack(target, start, flats, how, weights, nonfinite)
