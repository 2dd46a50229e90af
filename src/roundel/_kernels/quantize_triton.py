"""The kernels of `quantize.py` in Triton. A program takes some blocks, one in each row of its tile.

Packets are read and written 16 bits at a time, since a block is aligned no better than that.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from roundel._kernels import quantize as formats

_TILE = 2048  # Values in a program.
_LEAST_PEAK, _INFINITY = tl.constexpr(formats.LEAST_PEAK), tl.constexpr(formats.INFINITY)
_INFINITE_SCALE, _NAN_SCALE = tl.constexpr(formats.INFINITE_SCALE), tl.constexpr(formats.NAN_SCALE)
_UNIT_SCALE = tl.constexpr(formats.UNIT_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds a small number to a whole one.


@triton.jit
def _tile(bits: tl.constexpr, words: tl.constexpr, rows: tl.constexpr):  # type: ignore[no-untyped-def]
    """Indices along the tile's three axes: the block, the place in a word, and the word."""
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    place, word = tl.arange(0, 32 // bits), tl.arange(0, words)
    return row[:, None, None], place[None, :, None], word[None, None, :]


@triton.jit
def _step(scale, levels: tl.constexpr):  # type: ignore[no-untyped-def]
    return (scale << 16).to(tl.float32, bitcast=True) * (1 / levels)


@triton.jit(do_not_specialize=["blocks"])
def _quantize(  # type: ignore[no-untyped-def]
    values, before, after, packet, threshold, blocks,
    bits: tl.constexpr, levels: tl.constexpr, words: tl.constexpr, rows: tl.constexpr,
):  # fmt: skip
    row, place, word = _tile(bits, words, rows)
    index, inside = (row * (32 // bits) + place) * words + word, row < blocks
    x = tl.load(values + index, inside, 0.0)
    if before is not None:
        x += tl.load(before + index, inside, 0.0)
    sizes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    peak = tl.max(tl.max(sizes, 2, keep_dims=True), 1, keep_dims=True)
    scale = (tl.minimum(tl.maximum(peak, _LEAST_PEAK), _INFINITY) + 0xFFFF) >> 16
    overflowed = scale == _INFINITE_SCALE
    if bits == 2:
        step = threshold
        level = (x >= step).to(tl.float32) - (x <= -step).to(tl.float32)
        scale = tl.full(scale.shape, _UNIT_SCALE, tl.int32)
    else:
        step = _step(scale, levels)
        # Triton's plain float32 division is approximate.
        level = x * tl.div_rn(tl.full(step.shape, 1, tl.float32), step) + _ROUNDER - _ROUNDER
    tl.store(after + index, tl.where(overflowed, 0.0, x - level * step), inside)
    codes = tl.where(overflowed, 0.0, level + levels).to(tl.int32)
    packed = tl.sum(codes << place * bits, 1, keep_dims=True)
    block = packet + row * (2 * words + 1)
    tl.store(block + 2 * word, packed.to(tl.int16), inside)
    tl.store(block + 2 * word + 1, (packed >> 16).to(tl.int16), inside)
    tl.store(block + 2 * words, tl.where(overflowed, _NAN_SCALE, scale).to(tl.int16), inside)


@triton.jit
def _values(  # type: ignore[no-untyped-def]
    block, place, word, inside, bits: tl.constexpr, levels: tl.constexpr, words: tl.constexpr
):
    low = tl.load(block + 2 * word, inside, 0).to(tl.int32) & 0xFFFF
    packed = low | tl.load(block + 2 * word + 1, inside, 0).to(tl.int32) << 16
    level = (packed >> place * bits & (2 * levels + 1)) - levels
    return level.to(tl.float32) * _step(tl.load(block + 2 * words, inside, 0).to(tl.int32), levels)


@triton.jit(do_not_specialize=["count", "blocks"])
def _dequantize(  # type: ignore[no-untyped-def]
    packets, target, count, add: tl.constexpr, blocks,
    bits: tl.constexpr, levels: tl.constexpr, words: tl.constexpr, rows: tl.constexpr,
):  # fmt: skip
    row, place, word = _tile(bits, words, rows)
    index, inside = (row * (32 // bits) + place) * words + word, row < blocks
    total = _values(packets + row * (2 * words + 1), place, word, inside, bits, levels, words)
    if add:
        total += tl.load(target + index, inside, 0.0)
    while count > 1:
        row, count = row + blocks, count - 1
        total += _values(packets + row * (2 * words + 1), place, word, inside, bits, levels, words)
    tl.store(target + index, total, inside)


def _launch(kernel: Any, floats: Tensor, form: formats.Format, *arguments: Any) -> None:
    blocks, rows = floats.numel() // form.block, _TILE // form.block
    shape = blocks, form.bits, form.levels, form.block * form.bits // 32, rows
    with torch.cuda.device_of(floats):
        # A fused multiply-add would round differently from the other implementations.
        kernel[(triton.cdiv(blocks, rows),)](*arguments, *shape, enable_fp_fusion=False)


def quantize(
    values: Tensor, before: Tensor | None, after: Tensor, packet: Tensor, form: formats.Format
) -> None:
    halves = packet.view(torch.int16)
    _launch(_quantize, values, form, values, before, after, halves, form.threshold)


def dequantize(packets: Tensor, target: Tensor, form: formats.Format, *, add: bool = False) -> None:
    count = packets.numel() // form.nbytes(target.numel())
    _launch(_dequantize, target, form, packets.view(torch.int16), target, count, add)
