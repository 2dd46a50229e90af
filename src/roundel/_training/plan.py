"""Cuts an optimizer's parameters into buckets, in the same way on every rank."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from roundel._collectives.persistent import PersistentOperation
from roundel._collectives.process_set import ProcessSet
from roundel._engine.request import hash64
from roundel._job.job import Job
from roundel._training.locality import locality_of, replicas_of
from roundel._training.options import Options

# Small enough that a 1 Gbit/s link starts early and ends soon after backward. On a GPU, links are
# faster and each launch costs the host more.
CPU_BUCKET_BYTES, GPU_BUCKET_BYTES = 4 * 2**20, 64 * 2**20
_LAST_SHARE = 8  # The first layers' bucket is this many times smaller.


class Slot:
    """A parameter, with the order of axes in which its memory is contiguous (None: as it is)."""

    __slots__ = ("axes", "index", "name", "parameter")

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name = name
        self.parameter = parameter
        self.index = 0  # Its place in the plan.
        self.axes: list[int] | None = None
        if not parameter.is_contiguous():
            axes = sorted(range(parameter.dim()), key=parameter.stride().__getitem__, reverse=True)
            if parameter.detach().permute(axes).is_contiguous():
                self.axes = axes

    def describe(self) -> str:
        p = self.parameter
        order = f", stored in the axis order {tuple(self.axes)}" if self.axes else ""
        return f"{str(p.dtype).removeprefix('torch.')} {tuple(p.shape)} on {p.device.type}{order}"


class Bucket:
    """Gradients that travel as one operation."""

    def __init__(self, number: int, slots: list[Slot]) -> None:
        self.number = number
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        self.labels = tuple(slot.name for slot in slots)
        self.unfrozen = frozenset(id(p) for p in self.parameters if p.requires_grad)
        self.routine: PersistentOperation | None = None  # As it last travelled.
        self._axes = [(i, slot.axes) for i, slot in enumerate(slots) if slot.axes]
        self._permuted = [bool(slot.axes) for slot in slots]
        self._usual = [not axes for axes in self._permuted], self._geometry(self.parameters)

    def _geometry(self, tensors: Sequence[Tensor]) -> list[object]:
        permuted = list(compress(tensors, self._permuted))
        return [*map(Tensor.size, permuted), *map(Tensor.stride, permuted)]

    def laid_out_as_usual(self, grads: Sequence[Tensor]) -> bool:
        """Whether `in_memory_order` is sure to give contiguous views, without making them."""
        return (list(map(Tensor.is_contiguous, grads)), self._geometry(grads)) == self._usual

    def in_memory_order(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Views that are contiguous if the gradients are laid out as their parameters are."""
        views = list(grads)
        for i, axes in self._axes:
            views[i] = views[i].permute(axes)
        return views


class Plan:
    """The parameters that one process set keeps equal, and the buckets of those that train."""

    def __init__(
        self, process_set: ProcessSet, held: list[Slot], trained: set[int], options: Options
    ) -> None:
        self.process_set = process_set
        self.held = held
        cuts = _cut([slot for slot in reversed(held) if id(slot.parameter) in trained], options)
        self.buckets = [Bucket(number, slots) for number, slots in enumerate(cuts)]
        self.slots = [slot for slots in cuts for slot in slots]
        for index, slot in enumerate(self.slots):
            slot.index = index
        # The first layers' bucket fills as backward ends. If it is small, it leaves with the tally.
        last = self.buckets[-1].parameters if self.buckets else []
        small = last and sum(p.nbytes for p in last) <= _limit(last[0], options) // _LAST_SHARE
        self.early_buckets = self.buckets[:-1] if small else self.buckets
        self.tally: PersistentOperation | None = None
        self.description = {slot.name: slot.describe() for slot in self.slots}
        self.digest = hash64(repr([self.description, [len(slots) for slots in cuts]]).encode())


def overlap_pays(plan: Plan, job: Job) -> bool:
    engine = plan.process_set._engine
    on_cpu = all(slot.parameter.is_cpu for slot in plan.slots)
    return not (engine and on_cpu) or job.overlap_pays(engine)


def make_plans(
    named: Sequence[tuple[str, Tensor]], trained: set[int], options: Options
) -> tuple[list[Plan], list[Slot]]:
    """A plan for each set of replicas, the optimizer's own first; and the slots with a locality.

    `named` is in the order of the forward pass, as far as that is known.
    """
    held: dict[ProcessSet, list[Slot]] = {options.process_set: []}
    special = []
    for name, parameter in named:
        slot, locality = Slot(name, parameter), locality_of(parameter)
        if replicas := replicas_of(locality, options.process_set):
            held.setdefault(replicas, []).append(slot)
        if locality and id(parameter) in trained:
            special.append(slot)
    return [Plan(ranks, slots, trained, options) for ranks, slots in held.items()], special


def _limit(parameter: Tensor, options: Options) -> int:
    return options.bucket_bytes or (CPU_BUCKET_BYTES if parameter.is_cpu else GPU_BUCKET_BYTES)


def _cut(slots: list[Slot], options: Options) -> list[list[Slot]]:
    groups, cuts = options.groups, []
    if isinstance(groups, int):
        share = max(math.ceil(len(slots) / groups), 1)
        return [slots[at : at + share] for at in range(0, len(slots), share)]
    left = {id(slot.parameter): slot for slot in slots}
    for group in groups or ():
        if members := [left.pop(id(p)) for p in group if id(p) in left]:
            cuts.append(members)
    filling: dict[tuple[torch.device, torch.dtype], Any] = {}
    rest = []
    for slot in reversed(left.values()):
        p = slot.parameter
        limit = _limit(p, options)
        if p.nbytes >= limit:  # Alone, it costs nothing if it turns out unused or sparse.
            rest.append([slot])
            continue
        members, room = filling.get((p.device, p.dtype), ([], 0))
        if not members or p.nbytes > room:
            # The first layers' bucket cannot leave before backward ends, so it is a small one.
            members, room = [], limit if members else limit // _LAST_SHARE
            rest.append(members)
        members.append(slot)
        filling[p.device, p.dtype] = members, room - p.nbytes
    return cuts + [members[::-1] for members in reversed(rest)]
