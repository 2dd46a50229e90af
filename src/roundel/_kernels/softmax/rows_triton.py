"""The kernels of `rows` for any GPU that Triton supports. That module documents them.

A program owns one row. It reads the row once for its summary, and once more to write the gradient
over it. The second pass runs backwards, so that it begins with what is still in the cache. With one
shard a single launch does both. With several, the summaries travel in between.
"""

# mypy: disallow-untyped-defs=False, check-untyped-defs=False

import torch
import triton
import triton.language as tl
from torch import Tensor

from roundel._kernels.softmax.rows import Gather, Rows

_WARPS, _UNROLL = 16, 2
_EACH = tl.constexpr(8)  # A thread's columns of a tile. In 16 bits they make the widest load.
_SCALE_TILE = 16384
_LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _tanh(x):
    """Near 0 the quotient cancels, so the series is used there."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - decay) / (1 + decay)
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, near, tl.where(x < 0, -far, far))


@triton.jit
def _load(logits, bias, softcap, columns, stored, held, EVICT: tl.constexpr):
    """The logits with their bias and cap, and the cap's derivative.

    `stored` covers a row's padding too, because loads are wide only under an aligned mask.
    """
    z = tl.load(logits + columns, stored, 0.0, eviction_policy=EVICT).to(tl.float32)
    if bias is not None:
        z += tl.load(bias + columns, held, 0.0)
    slope = 1.0
    if softcap is not None:
        squashed = _tanh(z * (1 / softcap))
        z, slope = softcap * squashed, 1 - squashed * squashed
    return z, slope


@triton.jit
def _summarize(
    logits, bias, column, softcap, smoothing, tile,
    HELD: tl.constexpr, STRIDE: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Each thread keeps a peak and sums of its own, so that none waits for another in the loop."""
    own = column >= 0
    target = tl.where(own, _load(logits, bias, softcap, column, own, own, "")[0], 0)
    masses = tl.zeros([tile.shape[0]], tl.float32)
    peaks, totals = masses + tl.where(own, target, _LOWEST), masses
    for begin in tl.range(0, HELD, tile.numel, loop_unroll_factor=UNROLL):
        columns = begin + tile
        z = _load(logits, bias, softcap, columns, columns < STRIDE, columns < HELD, "")[0]
        if smoothing is not None:
            totals += tl.sum(tl.where(columns < HELD, z, 0), 1)
        z = tl.where((columns < HELD) & (columns != column), z, -float("inf"))
        higher = tl.maximum(peaks, tl.max(z, 1))
        masses = masses * tl.exp(peaks - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks, 0)
    total = 0.0 if smoothing is None else tl.sum(totals, 0)
    return peak, tl.sum(masses * tl.exp(peaks - peak), 0), total, target


@triton.jit
def _merge(summaries, rows, SHARDS: tl.constexpr):
    peak = tl.load(summaries)
    for shard in range(1, SHARDS):
        peak = tl.maximum(peak, tl.load(summaries + 4 * rows * shard))
    others, total, target = 0.0, 0.0, 0.0
    for shard in range(SHARDS):
        summary = summaries + 4 * rows * shard
        others += tl.load(summary + rows) * tl.exp(tl.load(summary) - peak)
        total += tl.load(summary + 2 * rows)
        target += tl.load(summary + 3 * rows)
    return peak, others, total, target


@triton.jit
def _terms(peak, others, target, classes, smoothing, z_loss):
    """Share, floor and exact, as in `Objective.of_rows`."""
    own = tl.exp(target - peak)
    mass = others + own
    share, floor, exact = 1 / mass, 0.0, -others / mass
    if smoothing is not None:
        floor = smoothing / classes
        exact += smoothing - floor
    if z_loss is not None:
        pull = 2 * z_loss * (peak + tl.log(mass)) / mass
        share += pull
        exact += pull * own
    return share, floor, exact


@triton.jit(do_not_specialize=["rows", "classes"])
def _cross_entropy(
    logits, bias, targets, summaries, rows, classes, softcap, smoothing, z_loss, magnify,
    SHARDS: tl.constexpr, HELD: tl.constexpr, STRIDE: tl.constexpr,
    THREADS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """With `SHARDS` it reads that many summaries. Without, it writes this shard's."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    summaries += row
    column = tl.load(targets + row).to(tl.int32)
    tile = tl.arange(0, THREADS)[:, None] * _EACH + tl.arange(0, _EACH)[None, :]
    if SHARDS is None:
        peak, others, total, target = _summarize(
            logits, bias, column, softcap, smoothing, tile, HELD, STRIDE, UNROLL
        )
        tl.store(summaries, peak)
        tl.store(summaries + rows, others)
        tl.store(summaries + 2 * rows, total)
        tl.store(summaries + 3 * rows, target)
    else:
        peak, others, total, target = _merge(summaries, rows, SHARDS)
    if magnify is not None:
        share, floor, exact = _terms(peak, others, target, classes, smoothing, z_loss)
        tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
        TILES: tl.constexpr = (HELD + tile.numel - 1) // tile.numel
        for done in tl.range(0, TILES, loop_unroll_factor=UNROLL):
            columns = (TILES - 1 - done) * tile.numel + tile
            stored, held = columns < STRIDE, columns < HELD
            z, slope = _load(logits, bias, softcap, columns, stored, held, "evict_first")
            gradient = tl.where(columns == column, exact, tl.exp(z - peak) * share - floor)
            gradient = tl.where(held, gradient * slope * magnify, 0)
            tl.store(logits + columns, gradient, stored, eviction_policy="evict_first")


@triton.jit
def _scale(values, factor, count, TILE: tl.constexpr):
    by = tl.load(factor).to(tl.float32)
    if by != 1:  # The usual case costs no pass over memory, and the host need not wait to know.
        at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
        tl.store(values + at, tl.load(values + at, at < count).to(tl.float32) * by, at < count)


def cross_entropy_(block: Rows, gather: Gather | None, magnify: float | None) -> Tensor:
    logits, (smoothing, z_loss, softcap) = block.logits, block.objective
    rows, held = logits.shape

    def launch(summaries: Tensor, shards: int | None, magnify: float | None) -> Tensor:
        with torch.cuda.device(logits.get_device()):
            _cross_entropy[(rows,)](
                logits, block.bias, block.targets, summaries, rows, block.classes,
                softcap, smoothing or None, z_loss or None, magnify,
                SHARDS=shards, HELD=held, STRIDE=logits.stride(0),
                THREADS=32 * _WARPS, UNROLL=_UNROLL, num_warps=_WARPS,
            )  # fmt: skip
        return summaries

    summary = logits.new_empty(4, rows, dtype=torch.float32)
    if gather is None:
        return launch(summary, None, magnify)[None]
    summaries = gather(launch(summary, None, None))
    return launch(summaries, len(summaries), magnify) if magnify else summaries


def scale_(tensor: Tensor, factor: Tensor) -> None:
    with torch.cuda.device(tensor.get_device()):
        _scale[(triton.cdiv(tensor.numel(), _SCALE_TILE),)](
            tensor, factor, tensor.numel(), _SCALE_TILE, num_warps=8
        )
