"""Quicker forms of the kernels of `tiled`, for features that fit in registers.

A program has two consumers and a producer. Each consumer is a warpgroup of four warps, which holds
64 rows of features from start to end. The producer is one warp, which loads tiles of the weight
into the stages of a ring buffer in shared memory. The consumers take turns at the tensor cores: as
one multiplies, the other takes exponentials. Triton's compiler finds neither the turns nor the
place in registers by itself, so this is written in Gluon, its lower-level language.
"""

# mypy: disallow-untyped-defs=False, check-untyped-defs=False
# mypy: disable-error-code="annotation-unchecked, assignment"

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from roundel._kernels.softmax import tiled
from roundel._kernels.softmax.plain import Block
from roundel._kernels.softmax.tiled import absorb, dlogits_of, store_summary

block_classes, project = tiled.block_classes, tiled.project

_SIDE = gl.constexpr(64)  # A consumer's rows, a tile's classes, and the depth of a tile's piece.
_RING_PIECES = 24  # 192 KiB.
_MOST_STAGES = 6
_START_TILES = 8  # Loading the features takes about as long as this many tiles.
_TYPES = {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16}
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_FEATURES = gl.constexpr(gl.DotOperandLayout(0, _LOGITS.value, 2))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _LOGITS.value))
_BY_CLASS = gl.constexpr(gl.SliceLayout(0, _LOGITS.value))


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _ring(weight, STAGES: gl.constexpr, PIECES: gl.constexpr):
    """The tiles' pieces; a stage's barriers, for full and for read; and one for each turn."""
    pieces = gl.allocate_shared_memory(weight.dtype, [STAGES * PIECES, _SIDE, _SIDE], weight.layout)
    ring = pieces, _barriers(STAGES, 1), _barriers(STAGES, 2), _barriers(2, 1)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def _run(run, classes):
    begin = gl.program_id(1) * run * _SIDE
    return begin, gl.minimum(begin + run * _SIDE, classes)


@gluon.jit
def _produce(weight, ring, run, classes):
    pieces, full, read, _ = ring
    STAGES: gl.constexpr = full.shape[0]
    PIECES: gl.constexpr = pieces.shape[0] // STAGES
    begin, end = _run(run, classes)
    for tile in range(gl.cdiv(end - begin, _SIDE)):
        stage = tile % STAGES
        mbarrier.wait(read.index(stage), (tile // STAGES & 1) ^ 1)  # A new barrier passes phase 1.
        mbarrier.expect(full.index(stage), PIECES * _SIDE * _SIDE * 2)
        for k in gl.static_range(PIECES):
            corner = [begin + tile * _SIDE, k * _SIDE]
            place = pieces.index(stage * PIECES + k)
            tma.async_copy_global_to_shared(weight, corner, full.index(stage), place)


@gluon.jit
def _hold(features, row, batch, WIDTH: gl.constexpr):
    rows = (row + gl.arange(0, _SIDE, gl.SliceLayout(1, _FEATURES)))[:, None]
    held = ()
    for k in gl.static_range(0, WIDTH, _SIDE):
        depths = (k + gl.arange(0, _SIDE, gl.SliceLayout(0, _FEATURES)))[None, :]
        inside = (rows < batch) & (depths < WIDTH)
        held += (gl.load(features + rows.to(gl.int64) * WIDTH + depths, inside, 0.0),)
    return held


@gluon.jit
def _logits(held, ring, tile, column, gain, bias, CONSUMER: gl.constexpr):
    """The logits of a tile, and its gains. `gain` and `bias` are padded to whole tiles."""
    pieces, full, read, turns = ring
    STAGES: gl.constexpr = full.shape[0]
    columns = column + gl.arange(0, _SIDE, _BY_CLASS)
    gains = 1.0 if gain is None else gl.load(gain + columns)[None, :]
    if bias is not None:
        biases = gl.load(bias + columns)[None, :]
    stage = tile % STAGES
    z = gl.zeros((_SIDE, _SIDE), gl.float32, _LOGITS)
    mbarrier.wait(full.index(stage), tile // STAGES & 1)
    mbarrier.wait(turns.index(CONSUMER), (tile + 1 - CONSUMER) & 1)
    for k in gl.static_range(len(held)):
        piece = pieces.index(stage * len(held) + k).permute((1, 0))
        z = hopper.warpgroup_mma(held[k], piece, z, use_acc=k > 0, is_async=True)
    mbarrier.arrive(turns.index(1 - CONSUMER))
    z = hopper.warpgroup_mma_wait(0, deps=(z,))
    mbarrier.arrive(read.index(stage))
    if gain is not None:
        z *= gains
    if bias is not None:
        z += biases
    return z, gains


@gluon.jit
def _summarize_as_consumer(
    features, ring, gain, bias, batch, classes, run, targets, first, out,
    WIDTH: gl.constexpr, WITH_TOTAL: gl.constexpr, CONSUMER: gl.constexpr,
):  # fmt: skip
    row = (2 * gl.program_id(0) + CONSUMER) * _SIDE
    rows = row + gl.arange(0, _SIDE, _BY_ROW)
    begin, end = _run(run, classes)
    held = _hold(features, row, batch, WIDTH)
    target = (gl.load(targets + rows, rows < batch, -1) - first).to(gl.int32)
    masked = begin  # No class from this tile up to here is a target, or past the end.
    peak = gl.full((_SIDE,), -3.0e38, gl.float32, _BY_ROW)
    mass = gl.zeros((_SIDE,), gl.float32, _BY_ROW)
    total = gl.zeros((_SIDE,), gl.float32, _BY_ROW)
    for tile in range(gl.cdiv(end - begin, _SIDE)):
        column = begin + tile * _SIDE
        z = _logits(held, ring, tile, column, gain, bias, CONSUMER)[0]
        if WITH_TOTAL:
            total += gl.sum(z, 1)  # Columns past the end were loaded as zeros.
        if masked < column + _SIDE:
            offsets = gl.arange(0, _SIDE, _BY_CLASS)[None, :]
            others = offsets != (target - column)[:, None]
            z = gl.where(others & (offsets < classes - column), z, -float("inf"))
            upcoming = gl.where(target >= column + _SIDE, target, classes)
            masked = gl.minimum(gl.min(upcoming, 0), classes)
        peak, mass = absorb(z, peak, mass)
    store_summary(out, rows, batch, peak, mass, total)


@gluon.jit
def _differentiate_as_consumer(
    features, ring, gain, bias, batch, classes, run, terms, out, buffers,
    WIDTH: gl.constexpr, CONSUMER: gl.constexpr,
):  # fmt: skip
    row = (2 * gl.program_id(0) + CONSUMER) * _SIDE
    rows = row + gl.arange(0, _SIDE, _BY_ROW)
    begin, end = _run(run, classes)
    held = _hold(features, row, batch, WIDTH)
    peak = gl.load(terms + rows, rows < batch, 0.0)
    share = gl.load(terms + batch + rows, rows < batch, 0.0)
    floor = gl.load(terms + 2 * batch + rows, rows < batch, 0.0)
    buffer = buffers.index(CONSUMER)
    for tile in range(gl.cdiv(end - begin, _SIDE)):
        column = begin + tile * _SIDE
        z, gains = _logits(held, ring, tile, column, gain, bias, CONSUMER)
        dlogits = (dlogits_of(z, peak, share, floor) * gains).to(out.dtype)
        tma.store_wait(0)
        buffer.store(dlogits)
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(out, [row, column], buffer)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["batch", "classes", "run", "first"])
def _summarize(
    features, weight, gain, bias, batch, classes, run, targets, first, out,
    WIDTH: gl.constexpr, STAGES: gl.constexpr, WITH_TOTAL: gl.constexpr,
):  # fmt: skip
    ring = _ring(weight, STAGES, (WIDTH + _SIDE - 1) // _SIDE)
    gl.warp_specialize([
        (_summarize_as_consumer, (
            features, ring, gain, bias, batch, classes, run, targets, first, out,
            WIDTH, WITH_TOTAL, gl.constexpr(0),
        )),
        (_summarize_as_consumer, (
            features, ring, gain, bias, batch, classes, run, targets, first, out,
            WIDTH, WITH_TOTAL, gl.constexpr(1),
        )),
        (_produce, (weight, ring, run, classes)),
    ], [4, 1], [240, 24])  # fmt: skip


@gluon.jit(do_not_specialize=["batch", "classes", "run"])
def _differentiate(
    features, weight, gain, bias, batch, classes, run, terms, out,
    WIDTH: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    ring = _ring(weight, STAGES, (WIDTH + _SIDE - 1) // _SIDE)
    buffers = gl.allocate_shared_memory(out.dtype, [2, _SIDE, _SIDE], out.layout)
    gl.warp_specialize([
        (_differentiate_as_consumer, (
            features, ring, gain, bias, batch, classes, run, terms, out, buffers,
            WIDTH, gl.constexpr(0),
        )),
        (_differentiate_as_consumer, (
            features, ring, gain, bias, batch, classes, run, terms, out, buffers,
            WIDTH, gl.constexpr(1),
        )),
        (_produce, (weight, ring, run, classes)),
    ], [4, 1], [240, 24])  # fmt: skip


@functools.cache
def _layout(dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for([_SIDE.value] * 2, _TYPES[dtype])


def _in_pieces(matrix: Tensor) -> Any:
    return TensorDescriptor.from_tensor(matrix, [_SIDE.value] * 2, _layout(matrix.dtype))


def _in_whole_tiles(values: Tensor | None) -> Tensor | None:
    if values is None or not (short := -len(values) % _SIDE.value):
        return values
    return functional.pad(values, (0, short))


@functools.lru_cache(maxsize=256)
def _quickest_run(row_tiles: int, class_tiles: int, processors: int) -> int:
    def time(run: int) -> int:
        return cdiv(row_tiles * cdiv(class_tiles, run), processors) * (_START_TILES + run)

    counts = (max(waves * processors // row_tiles, 1) for waves in range(1, 17))
    return min((cdiv(class_tiles, count) for count in counts), key=time)


def _plan(block: Block) -> tuple[tuple[int, int], list[Any], dict[str, Any]]:
    """The grid, and the arguments that both kernels take."""
    (batch, width), classes, side = block.features.shape, len(block.weight), _SIDE.value
    row_tiles, class_tiles = cdiv(batch, 2 * side), cdiv(classes, side)
    run = _quickest_run(row_tiles, class_tiles, tiled.processors(block.weight.device))
    features, weight = map(tiled.aligned, (block.features, block.weight))
    gain, bias = map(_in_whole_tiles, (block.gain, block.bias))
    stages = min(_RING_PIECES // cdiv(width, side), _MOST_STAGES)
    return (
        (row_tiles, cdiv(class_tiles, run)),
        [features, _in_pieces(weight), gain, bias, batch, classes, run],
        {"WIDTH": width, "STAGES": stages, "num_warps": 4, "maxnreg": 168},
    )


def summarize(block: Block, with_total: bool) -> Tensor:
    grid, arguments, options = _plan(block)
    out = block.features.new_empty(grid[1], 3, len(block.features), dtype=torch.float32)
    with torch.cuda.device(out.get_device()):
        _summarize[grid](
            *arguments, block.targets, block.first, out, WITH_TOTAL=with_total, **options
        )
    return out


def differentiate(block: Block, terms: Tensor) -> Tensor:
    grid, arguments, options = _plan(block)
    out = tiled.new_dlogits(block)
    with torch.cuda.device(out.get_device()):
        _differentiate[grid](*arguments, terms, _in_pieces(out), **options)
        tiled.put_at_targets(out, block, terms[3])
    return out
