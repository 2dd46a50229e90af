"""2-bit compression: each element travels as -t, 0 or +t, and the rest waits in a residual.

The kernels, the packets and the residual are those of `Compression.int8` and `.int4`. The rule for
rounding and the choice of senders are MXNet's.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from roundel._kernels.quantize import dequantize, quantize, two_bits
from roundel.kvstore._entry import Entry

_WHAT = "set_gradient_compression"


def threshold_of(params: Mapping[str, Any]) -> float | None:
    """The threshold that `params` asks for; None for no compression."""
    if not isinstance(params, Mapping) or params.get("type") not in ("2bit", "none"):
        raise ValueError(
            f"{_WHAT} takes {{'type': '2bit', 'threshold': 0.5}} or {{'type': 'none'}}, "
            f"not {params!r:.200}."
        )
    if unknown := [name for name in params if name not in ("type", "threshold")]:
        raise ValueError(f"{_WHAT}: the options are type and threshold, not {unknown[0]!r:.80}.")
    given = params.get("threshold", 0.5)
    try:
        threshold = float(given)
    except (TypeError, ValueError):
        threshold = math.nan
    if not 0 < threshold < math.inf:
        raise ValueError(f"{_WHAT}: the threshold must be a number above 0, not {given!r:.80}.")
    return threshold if params["type"] == "2bit" else None


def packet_of(entry: Entry, sender: int, gradient: Tensor, threshold: float) -> Tensor:
    """The signs that `gradient` sends. The rest stays in the residual of that sender."""
    form, device = two_bits(threshold), gradient.device
    length = form.padded(gradient.numel())
    values = torch.nn.functional.pad(gradient.reshape(-1).float(), (0, length - gradient.numel()))
    packet = torch.empty(form.nbytes(length), dtype=torch.uint8, device=device)
    quantize(values, *entry.residual.advance(f"sender {sender}", length, device), packet, form)
    return packet


def count(entry: Entry, packets: Tensor, threshold: float) -> Tensor:
    """For each element, the sum of its signs in `packets`. An overflow gives NaN."""
    form, length = two_bits(threshold), entry.value.numel()
    dequantize(packets, counts := packets.new_empty(form.padded(length), dtype=torch.float32), form)
    return counts[:length]


def as_integers(signs: Tensor, senders: int) -> Tensor:
    """In the narrowest type that holds their sum, and with one more that is 1 after an overflow."""
    dtype = torch.int8 if senders < 2**7 else torch.int16 if senders < 2**15 else torch.int32
    return torch.cat([signs.nan_to_num().to(dtype), signs.sum().isnan().to(dtype)[None]])


def from_integers(totals: Tensor) -> Tensor:
    """The counts that a sum of `as_integers` stands for."""
    return totals[:-1].float().masked_fill_(totals[-1] != 0, math.nan)


def restore(entry: Entry, counts: Tensor, threshold: float) -> Tensor:
    """The sum that `counts` stands for, in the form of the stored value. One NaN makes all NaN."""
    counts = counts.to(torch.promote_types(entry.value.dtype, torch.float32))
    return counts.mul_(counts.sum() * 0 + threshold).to(entry.value.dtype).view(entry.value.shape)
