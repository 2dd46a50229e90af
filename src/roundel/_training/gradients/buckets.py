"""Divides parameters into buckets, the groups in which their gradients travel."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._engine.request import hash64
from roundel._kernels.native import layouts_of
from roundel._training.internals import unshared
from roundel._training.options import Options

# Small enough that a 1 Gbit/s link starts early and ends soon after backward. On a GPU, links are
# faster and each launch costs the host more.
CPU_BUCKET_BYTES, GPU_BUCKET_BYTES = 4 * 2**20, 64 * 2**20
_LAST_SHARE = 8  # The first layers' bucket is this many times smaller.


class Entry:
    """A parameter, with the order of axes in which its memory is contiguous (None: as it is)."""

    __slots__ = ("axes", "index", "name", "parameter")

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name = name
        self.parameter = parameter
        self.index = 0  # Its place among the entries of all buckets.
        self.axes: list[int] | None = None
        if not parameter.is_contiguous():
            axes = sorted(range(parameter.dim()), key=parameter.stride().__getitem__, reverse=True)
            if parameter.detach().permute(axes).is_contiguous():
                self.axes = axes

    def describe(self) -> str:
        p = self.parameter
        order = f", stored in the axis order {tuple(self.axes)}" if self.axes else ""
        return f"{str(p.dtype).removeprefix('torch.')} {tuple(p.shape)} on {p.device.type}{order}"

    def reduces_in_place(self, grad: Tensor | None) -> bool:
        # Autograd may share a gradient's memory with another, or with one that it still reads.
        if grad is None or grad.is_sparse or not unshared([grad]):
            return False
        return (grad.permute(self.axes) if self.axes else grad).is_contiguous()


class Bucket:
    """Gradients that travel as one operation."""

    def __init__(self, number: int, entries: list[Entry]) -> None:
        self.number = number
        self.entries = entries
        self.parameters = [entry.parameter for entry in entries]
        self.labels = tuple(entry.name for entry in entries)
        self.devices = set(map(Tensor.get_device, self.parameters))
        self.unfrozen = frozenset(id(p) for p in self.parameters if p.requires_grad)
        self.axes = [(i, entry.axes) for i, entry in enumerate(entries) if entry.axes]
        self._last_in_place: bytes | None = None  # The layouts of gradients that all were.

    def irregular(self, grads: list[Tensor]) -> list[int]:
        """The positions of the gradients that cannot be reduced in place.

        If they are laid out as the last ones were, it makes no Python call for each.
        """
        if (layouts := layouts_of(grads)) and layouts == self._last_in_place and unshared(grads):
            return []
        found = [i for i, entry in enumerate(self.entries) if not entry.reduces_in_place(grads[i])]
        self._last_in_place = None if found else layouts
        return found

    def in_memory_order(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Views that are contiguous if the gradients are laid out as their parameters are."""
        views = list(grads)
        for i, axes in self.axes:
            views[i] = views[i].permute(axes)
        return views


class Buckets:
    """All buckets of the parameters `named`, which are in the order of the forward pass."""

    def __init__(self, named: Collection[tuple[str, Tensor]], options: Options) -> None:
        self.named = dict(named)
        groups = _divide([Entry(*pair) for pair in named][::-1], options)
        self.all = [Bucket(number, entries) for number, entries in enumerate(groups)]
        self.entries = [entry for entries in groups for entry in entries]
        self.parameters = [entry.parameter for entry in self.entries]
        for index, entry in enumerate(self.entries):
            entry.index = index
        # The first layers' bucket fills as backward ends. If it is small, it need not leave early.
        last = self.all[-1].parameters if self.all else []
        small = (
            last and sum(_size(p, options) for p in last) <= _limit(last[0], options) // _LAST_SHARE
        )
        self.early = self.all[:-1] if small else self.all
        self.description = {entry.name: entry.describe() for entry in self.entries}
        self.digest = hash64(repr([self.description, list(map(len, groups))]).encode())


def _limit(parameter: Tensor, options: Options) -> int:
    return options.bucket_bytes or (CPU_BUCKET_BYTES if parameter.is_cpu else GPU_BUCKET_BYTES)


def _size(parameter: Tensor, options: Options) -> int:
    """With sharded gradients, buckets bound the memory, so master weights' wider ones count."""
    widened = options.shard == "gradients" and options.master_weights
    return parameter.numel() * max(parameter.element_size(), 4 * widened)


def _divide(entries: list[Entry], options: Options) -> list[list[Entry]]:
    """The entries and the result are in the order of the backward pass."""
    groups, chosen = options.groups, []
    if isinstance(groups, int):
        share = max(math.ceil(len(entries) / groups), 1)
        return [entries[at : at + share] for at in range(0, len(entries), share)]
    left = {id(entry.parameter): entry for entry in entries}
    for group in groups or ():
        if members := [left.pop(id(p)) for p in group if id(p) in left]:
            chosen.append(members)
    filling: dict[tuple[torch.device, torch.dtype], Any] = {}
    rest = []
    for entry in reversed(left.values()):
        p = entry.parameter
        size, limit = _size(p, options), _limit(p, options)
        if size >= limit:  # Alone, it costs nothing if it turns out unused or sparse.
            rest.append([entry])
            continue
        members, room = filling.get((p.device, p.dtype), ([], 0))
        if not members or size > room:
            # The first layers' bucket cannot leave before backward ends, so it is a small one.
            members, room = [], limit if members else limit // _LAST_SHARE
            rest.append(members)
        members.append(entry)
        filling[p.device, p.dtype] = members, room - size
    return chosen + [members[::-1] for members in reversed(rest)]
