"""Sums one process's contributions to a key, over its devices."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel._kernels.reduction import HALF_TYPES
from roundel.kvstore import _two_bit
from roundel.kvstore._entry import Entry
from roundel.nn._transfer import move

Closeness = Callable[[torch.device, torch.device], int]


def _closeness(a: torch.device, b: torch.device) -> int:
    if a == b:
        return 2
    return int(a.type == b.type == "cuda" and torch.cuda.can_device_access_peer(a, b))


def tree_steps(
    devices: Sequence[torch.device], root: torch.device, closeness: Closeness = _closeness
) -> list[tuple[int, int]]:
    """Pairs (into, from) of positions in `devices`; the last `into` ends up with the whole sum.

    Each level halves the partial sums, pairing devices that have a direct link where it can. The
    pairs of a level share no device, so their copies and additions run side by side.
    """
    level = sorted(range(len(devices)), key=lambda i: devices[i] != root)
    steps = []
    while len(level) > 1:
        unpaired, level = level, []
        while unpaired:
            level.append(into := unpaired.pop(0))
            if unpaired:
                partner = max(unpaired, key=lambda i: closeness(devices[into], devices[i]))
                unpaired.remove(partner)
                steps.append((into, partner))
    return steps


def needs_no_sum(entry: Entry, parts: Sequence[Tensor]) -> bool:
    """Whether `add_up` would only make a copy."""
    first, value = parts[0], entry.value
    alike = (first.dtype, first.device, first.layout) == (value.dtype, value.device, value.layout)
    return len(parts) == 1 and alike and first.is_contiguous()


def add_up(entry: Entry, parts: Sequence[Tensor], *, tree: bool) -> Tensor:
    """A new tensor with the stored value's dtype and device. Half types are added in float32.

    It is sparse if all of `parts` are.
    """
    home, dtype = entry.value.device, entry.value.dtype
    wide = torch.float32 if dtype in HALF_TYPES and len(parts) > 1 else dtype
    if all(part.is_sparse for part in parts):
        rows = torch.cat([move(part._indices(), home) for part in parts], dim=1)
        wide = torch.float32 if dtype in HALF_TYPES else dtype
        values = torch.cat([move(part._values(), home).to(wide) for part in parts])
        total = torch.sparse_coo_tensor(rows, values, entry.value.shape, check_invariants=False)
        return total.coalesce().to(dtype)

    sums = [part.to_dense() for part in parts]
    if tree:
        steps = tree_steps([part.device for part in sums], home)
    else:
        sums[0] = move(sums[0], home)
        steps = [(0, other) for other in range(1, len(sums))]
    for own in {into for into, _ in steps} or {0}:  # The caller's arrays are only read.
        sums[own] = sums[own].to(wide, copy=True, memory_format=torch.contiguous_format)
    for into, other in steps:
        sums[into].add_(move(sums[other], sums[into].device))
    return move(sums[steps[-1][0] if steps else 0], home).to(dtype)


def add_up_compressed(entry: Entry, parts: Sequence[Tensor], threshold: float) -> Tensor:
    """Like `add_up`, but each part leaves its device as two bits an element."""
    packets = [
        move(_two_bit.packet_of(entry, sender, part.to_dense(), threshold), entry.value.device)
        for sender, part in enumerate(parts)
    ]
    return _two_bit.restore(entry, _two_bit.count(entry, torch.cat(packets), threshold), threshold)
