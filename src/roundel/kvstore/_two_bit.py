"""2-bit compression: each element travels as -t, 0 or +t, and the rest waits in a residual."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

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


def quantize(entry: Entry, sender: int, gradient: Tensor, threshold: float) -> Tensor:
    """The sign, as int8, of what each element sends; then one more that is 1 after an overflow.

    A NaN is neither above nor below the threshold, so without that flag it would send nothing
    for ever, unseen. With it, the receiver gets NaN, and the residual forgets the element.
    """
    if (residual := entry.residuals.get(sender)) is None:
        wide = torch.promote_types(entry.value.dtype, torch.float32)
        residual = gradient.new_zeros(gradient.numel(), dtype=wide)
    residual = entry.residuals[sender] = residual.to(gradient.device).add_(gradient.reshape(-1))
    signs = residual.new_empty(len(residual) + 1, dtype=torch.int8)
    signs[-1] = ~residual.sum().isfinite()
    residual.nan_to_num_(0.0, 0.0, 0.0)
    above, below = residual >= threshold, residual <= -threshold
    torch.sub(above.view(torch.int8), below.view(torch.int8), out=signs[:-1])
    residual.sub_(signs[:-1], alpha=threshold)
    return signs


def pack(signs: Tensor) -> Tensor:
    """Four signs to a byte, one from each quarter of `signs`, so that all access is contiguous."""
    codes = torch.nn.functional.pad(signs, (0, -len(signs) % 4)).add_(1)
    a, b, c, d = codes.view(torch.uint8).view(4, -1)
    return a.add(b, alpha=4).add_(c, alpha=16).add_(d, alpha=64)


def counting_type(senders: int) -> torch.dtype:
    """The narrowest type that holds a sum of that many signs."""
    return torch.int8 if senders < 2**7 else torch.int16 if senders < 2**15 else torch.int32


def count(packets: Sequence[Tensor]) -> Tensor:
    """The sum of the signs in `packets`, with some padding after it."""
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=packets[0].device)[:, None]
    counts = shifts.new_full((4, len(packets[0])), -len(packets), dtype=counting_type(len(packets)))
    for packet in packets:
        counts += (packet >> shifts).bitwise_and_(3).view(torch.int8)
    return counts.view(-1)


def restore(entry: Entry, counts: Tensor, threshold: float) -> Tensor:
    """The sum that `counts` stands for, in the form of the stored value."""
    length, dtype = entry.value.numel(), entry.value.dtype
    wide = torch.promote_types(dtype, torch.float32)
    step = counts.new_full((), threshold, dtype=wide).masked_fill_(counts[length] != 0, math.nan)
    return counts[:length].to(wide).mul_(step).to(dtype).view(entry.value.shape)
