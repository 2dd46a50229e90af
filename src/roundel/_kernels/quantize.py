"""Rounds float32 values to a few bits each, and keeps what the rounding left out.

Values are rounded in *blocks*. A block's *scale* is its largest magnitude, rounded up to a
bfloat16, and each value becomes the nearest of the evenly spaced *levels* from minus the scale to
plus the scale. A block with an infinity or a NaN has the scale NaN, and leaves nothing out.

A *packet* is the bytes of whole blocks, so it can be split between any two. A block is stored as
W words of 32 bits, and then its scale. Word j holds the levels of the values j, j + W, j + 2W, ...
from its lowest bits up, which lets vector instructions pack them with shifts alone.

The native core, Triton and the PyTorch twins here all give the same bits.
"""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._kernels import native
from roundel._kernels.packers import fused_packer

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]


class Format(NamedTuple):
    """With a `threshold`, a value becomes its sign if it is at least that large, and else zero.

    That much is then taken from it. The scale is 1, so a packet stands for the signs themselves.
    """

    bits: int
    block: int
    threshold: float = 0.0

    @property
    def levels(self) -> int:
        """How many lie above zero."""
        return (1 << self.bits - 1) - 1

    def padded(self, count: int) -> int:
        """`count` values, filled up to whole blocks."""
        return count + -count % self.block

    def nbytes(self, count: int) -> int:
        """The length of the packet of `count` values, which are whole blocks."""
        return count * self.bits // 8 + count // self.block * 2


# csrc/quantize.cc has the same blocks. A scale adds 1.6% to 8 bits, and 6% to 4 bits.
FORMATS: dict[torch.dtype | None, Format] = {torch.int8: Format(8, 128), INT4: Format(4, 64)}


def two_bits(threshold: float) -> Format:
    return Format(2, 256, threshold)


# The bits of some float32 values, and of a block's scale when it is a bfloat16.
LEAST_PEAK, INFINITY = (127 - 100) << 23, 0x7F800000  # The least keeps 1 / step finite.
INFINITE_SCALE, NAN_SCALE, UNIT_SCALE = 0x7F80, 0x7FC0, 0x3F80


def quantize(
    values: Tensor, before: Tensor | None, after: Tensor, packet: Tensor, form: Format
) -> None:
    """Write `values` plus `before` to `packet`, and what the rounding left out to `after`.

    All are flat and contiguous, and hold whole blocks. `before` and `after` may be one tensor.
    """
    if not (blocks := values.numel() // form.block):
        return
    if values.is_cpu and not native.missing:
        inputs = values.data_ptr(), 0 if before is None else before.data_ptr()
        outputs = after.data_ptr(), packet.data_ptr()
        native.core.quantize(form.bits, *inputs, *outputs, blocks, form.threshold)
    elif kernels := _triton(values.device):
        kernels.quantize(values, before, after, packet, form)
    else:
        quantize_in_torch(values, before, after, packet, form)


def dequantize(packets: Tensor, target: Tensor, form: Format, *, add: bool = False) -> None:
    """Write to `target`, or `add` to it, the packets of its length that fill `packets`, in turn."""
    if not (blocks := target.numel() // form.block):
        return
    if target.is_cpu and not native.missing:
        count = packets.numel() // form.nbytes(target.numel())
        native.core.dequantize(form.bits, packets.data_ptr(), count, target.data_ptr(), blocks, add)
    elif kernels := _triton(target.device):
        kernels.dequantize(packets, target, form, add=add)
    else:
        dequantize_in_torch(packets, target, form, add=add)


def _triton(device: torch.device) -> Any:
    """The module with Triton's kernels, if Triton works on `device`."""
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        works = not fused_packer(device).no_triton
    return importlib.import_module("roundel._kernels.quantize_triton") if works else None


def _shifts(form: Format, device: torch.device) -> Tensor:
    return torch.arange(0, 32, form.bits, dtype=torch.int32, device=device)[:, None]


def _steps(scales: Tensor, form: Format) -> Tensor:
    """The distance between two levels."""
    return scales.view(torch.bfloat16).float() * (1 / form.levels)


def quantize_in_torch(
    values: Tensor, before: Tensor | None, after: Tensor, packet: Tensor, form: Format
) -> None:
    x = (values if before is None else values + before).view(-1, form.block)
    peaks = x.abs().view(torch.int32).amax(1, keepdim=True).clamp(LEAST_PEAK, INFINITY)
    scales = ((peaks + 0xFFFF) >> 16).short()
    overflowed = scales == INFINITE_SCALE
    if form.threshold:
        steps = x.new_full((), form.threshold)
        levels = (x >= steps).float() - (x <= -steps).float()
        scales.fill_(UNIT_SCALE)
    else:
        steps = _steps(scales, form)
        levels = (x * steps.reciprocal()).round() + 0  # The sum turns -0 into 0.
    after.copy_((x - levels * steps).masked_fill(overflowed, 0).view(-1))
    codes = (levels + form.levels).masked_fill(overflowed, 0).int()
    shifts = _shifts(form, x.device)
    words = (codes.view(len(x), len(shifts), -1) << shifts).sum(1, dtype=torch.int32)
    blocks = words.view(torch.int16), scales.masked_fill(overflowed, NAN_SCALE)
    packet.view(torch.int16).copy_(torch.cat(blocks, dim=1).view(-1))


def dequantize_in_torch(
    packets: Tensor, target: Tensor, form: Format, *, add: bool = False
) -> None:
    shifts, blocks = _shifts(form, target.device), target.numel() // form.block
    terms = packets.view(torch.int16).view(-1, blocks, form.nbytes(form.block) // 2)
    for number, term in enumerate(terms):
        words = term[:, :-1].flatten().clone().view(torch.int32).view(blocks, 1, -1)
        levels = ((words >> shifts) & (2**form.bits - 1)) - form.levels
        values = (levels.view(blocks, -1).float() * _steps(term[:, -1:], form)).view(-1)
        target.copy_(target + values if add or number else values)
