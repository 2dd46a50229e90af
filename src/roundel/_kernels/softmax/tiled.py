"""The kernels of `plain` for Hopper GPUs and 16-bit operands. That module documents them.

A program owns some rows and walks a *run* of class tiles. Each tile of logits lives and dies in
the registers that accumulated it.
"""

# mypy: disallow-untyped-defs=False, check-untyped-defs=False

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from roundel._kernels.softmax.plain import Block

_LOG2_E = tl.constexpr(math.log2(math.e))
_LONGEST_RUN = 64  # The bits of the mask that marks the tiles with a target.
_BLOCK_BYTES = 576 << 20


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_SUMMARIZE = _Tile(256, 128, 64, 8, 4)
_DIFFERENTIATE = _Tile(128, 128, 64, 4, 3)  # Two share a processor: one stores as one multiplies.


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def _product(features, weight, row, column, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = features.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    DEPTH: tl.constexpr = weight.block_shape[1]
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, WIDTH, DEPTH):
        z = tl.dot(features.load([row, k]), weight.load([column, k]).T, z)
    return z


@triton.jit
def _per_class(values, columns, classes):
    return tl.load(values + columns, columns < classes, 0.0)[None, :]


@triton.jit
def absorb(z, peak, mass):
    higher = tl.maximum(peak, tl.max(z, 1))
    mass *= tl.exp2((peak - higher) * _LOG2_E)
    return higher, mass + tl.sum(tl.exp2((z - higher[:, None]) * _LOG2_E), 1)


@triton.jit
def store_summary(out, rows, batch, peak, mass, total):
    out += tl.program_id(1) * 3 * batch + rows
    tl.store(out, peak, rows < batch)
    tl.store(out + batch, mass, rows < batch)
    tl.store(out + 2 * batch, total, rows < batch)


@triton.jit
def dlogits_of(z, peak, share, floor):
    return tl.exp2((z - peak[:, None]) * _LOG2_E) * share[:, None] - floor[:, None]


@triton.jit(do_not_specialize=["batch", "classes", "run", "first"])
def _summarize(
    features, weight, gain, bias, batch, classes, run, targets, first, out, one,
    WIDTH: tl.constexpr, WITH_TOTAL: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = features.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    row = tl.program_id(0) * ROWS
    rows = row + tl.arange(0, ROWS)
    begin = tl.program_id(1) * run * COLUMNS
    end = tl.minimum(begin + run * COLUMNS, classes)
    target = (tl.load(targets + rows, rows < batch, -1) - first).to(tl.int32)
    bits = tl.full((ROWS,), 1, tl.int64) << ((target - begin) // COLUMNS & 63).to(tl.int64)
    marked = tl.reduce(tl.where((target >= begin) & (target < end), bits, 0), 0, _either)
    peak = tl.full((ROWS,), -3.0e38, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for tile in tl.range(0, tl.cdiv(end - begin, COLUMNS), flatten=True):
        column = begin + tile * COLUMNS
        offsets = tl.arange(0, COLUMNS)
        z = _product(features, weight, row, column, WIDTH)
        if gain is not None:
            z *= _per_class(gain, column + offsets, classes)
        elif bias is None:
            z *= one  # A copy: ptxas serialises the dots if a branch changes their accumulators.
        if bias is not None:
            z += _per_class(bias, column + offsets, classes)
        if WITH_TOTAL:
            total += tl.sum(z, 1)  # Columns past the end were loaded as zeros.
        if ((marked >> tile) & 1 != 0) | (column + COLUMNS > classes):  # Few tiles need this.
            others = offsets[None, :] != (target - column)[:, None]
            z = tl.where(others & (offsets[None, :] < classes - column), z, -float("inf"))
        peak, mass = absorb(z, peak, mass)
    store_summary(out, rows, batch, peak, mass, total)


@triton.jit
def _store_dlogits(out, z, gain, bias, row, column, classes, peak, share, floor):
    columns = column + tl.arange(0, z.shape[1])
    if gain is not None:
        gains = _per_class(gain, columns, classes)
        z *= gains
    if bias is not None:
        z += _per_class(bias, columns, classes)
    dlogits = dlogits_of(z, peak, share, floor)
    if gain is not None:
        dlogits *= gains
    out.store([row, column], dlogits.to(out.dtype))


@triton.jit(do_not_specialize=["batch", "classes", "run"])
def _differentiate(
    features, weight, gain, bias, batch, classes, run, terms, out, WIDTH: tl.constexpr
):
    ROWS: tl.constexpr = features.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    row = tl.program_id(0) * ROWS
    rows = row + tl.arange(0, ROWS)
    begin = tl.program_id(1) * run * COLUMNS
    end = tl.minimum(begin + run * COLUMNS, classes)
    peak = tl.load(terms + rows, rows < batch, 0.0)
    share = tl.load(terms + batch + rows, rows < batch, 0.0)
    floor = tl.load(terms + 2 * batch + rows, rows < batch, 0.0)
    for tile in tl.range(0, tl.cdiv(end - begin, COLUMNS), flatten=True):
        column = begin + tile * COLUMNS
        z = _product(features, weight, row, column, WIDTH)
        # Half a tile at a time needs half the shared memory on its way out.
        left, right = z.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        middle = column + COLUMNS // 2
        _store_dlogits(out, left, gain, bias, row, column, classes, peak, share, floor)
        _store_dlogits(out, right, gain, bias, row, middle, classes, peak, share, floor)


@triton.jit(do_not_specialize=["first", "batch", "classes"])
def _put_at_targets(out, stride, exact, gain, targets, first, batch, classes, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.load(targets + rows, rows < batch, -1) - first
    inside = (columns >= 0) & (columns < classes)
    values = tl.load(exact + rows, inside)
    if gain is not None:
        values *= tl.load(gain + columns, inside)
    tl.store(out + rows.to(tl.int64) * stride + columns, values, inside)


@triton.jit(do_not_specialize=["classes"])
def _project(
    gradient, weight, norms, classes, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, PADDED)
    at = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    inside = (rows < classes)[:, None] & (columns < WIDTH)[None, :]
    inverse = 1 / tl.load(norms + rows, rows < classes, 1.0)
    directions = tl.load(weight + at, inside, 0.0).to(tl.float32) * inverse[:, None]
    values = tl.load(gradient + at, inside, 0.0).to(tl.float32)
    tl.store(gradient + at, values - directions * tl.sum(values * directions, 1)[:, None], inside)


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def aligned(matrix: Tensor) -> Tensor:
    matrix = matrix.contiguous()
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def _plan(block: Block, tile: _Tile) -> tuple[tuple[int, int], list[Any], dict[str, Any]]:
    """The grid, which fills whole waves of processors, and the arguments both kernels take."""
    (batch, width), classes = block.features.shape, len(block.weight)
    row_tiles, class_tiles = triton.cdiv(batch, tile.rows), triton.cdiv(classes, tile.columns)
    wave = processors(block.weight.device)
    run = min(triton.cdiv(class_tiles, wave // math.gcd(wave, row_tiles)), _LONGEST_RUN)
    features = TensorDescriptor.from_tensor(aligned(block.features), [tile.rows, tile.depth])
    weight = TensorDescriptor.from_tensor(aligned(block.weight), [tile.columns, tile.depth])
    return (
        (row_tiles, triton.cdiv(class_tiles, run)),
        [features, weight, block.gain, block.bias, batch, classes, run],
        {"WIDTH": width, "num_warps": tile.warps, "num_stages": tile.stages},
    )


def block_classes(features: Tensor) -> int:
    classes = _BLOCK_BYTES // (max(features.shape) * features.element_size())
    wave = 128 * processors(features.device)
    return classes // wave * wave or max(classes // 256, 1) * 256


def summarize(block: Block, with_total: bool) -> Tensor:
    grid, arguments, options = _plan(block, _SUMMARIZE)
    out = block.features.new_empty(grid[1], 3, len(block.features), dtype=torch.float32)
    with torch.cuda.device(out.get_device()):
        _summarize[grid](
            *arguments, block.targets, block.first, out, 1.0, WITH_TOTAL=with_total, **options
        )
    return out


def new_dlogits(block: Block) -> Tensor:
    batch, classes = len(block.features), len(block.weight)
    return block.features.new_empty(batch, triton.cdiv(classes, 64) * 64)[:, :classes]


def put_at_targets(out: Tensor, block: Block, exact: Tensor) -> None:
    batch, classes = out.shape
    _put_at_targets[(triton.cdiv(batch, 128),)](
        out, out.stride(0), exact, block.gain, block.targets, block.first, batch, classes, 128
    )


def differentiate(block: Block, terms: Tensor) -> Tensor:
    tile, out = _DIFFERENTIATE, new_dlogits(block)
    grid, arguments, options = _plan(block, tile)
    halves = TensorDescriptor.from_tensor(out, [tile.rows, tile.columns // 2])
    with torch.cuda.device(out.get_device()):
        _differentiate[grid](*arguments, terms, halves, **options)
        put_at_targets(out, block, terms[3])
    return out


def project(gradient: Tensor, weight: Tensor, norms: Tensor) -> None:
    classes, width = weight.shape
    padded = triton.next_power_of_2(width)
    rows = max(2048 // padded, 1)
    with torch.cuda.device(weight.get_device()):
        _project[(triton.cdiv(classes, rows),)](
            gradient, weight.contiguous(), norms, classes, WIDTH=width, ROWS=rows, PADDED=padded
        )
