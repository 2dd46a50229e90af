"""Finds where a non-finite gradient began, before a reduction spreads it to every rank."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._errors import name_ranks
from roundel._kernels.flags import Flags
from roundel._kernels.packing import peaks
from roundel._kernels.scan import first_non_finite
from roundel._log import log

_IS_CPU = attrgetter("is_cpu")


class _Finding(NamedTuple):
    step: int
    name: str
    applied: bool  # Whether an update has used it already.


class _Scan(NamedTuple):
    step: int
    names: Sequence[str]
    flags: Flags


def _values(grad: Tensor) -> Tensor:
    if share := getattr(grad, "share", None):  # The rank keeps only a part of it.
        grad = share.values
    return grad._values() if grad.is_sparse else grad


class FiniteCheck:
    """Logs one warning in the whole job, when an update uses a non-finite gradient.

    A step that GradScaler skips is no update. What a GPU finds is read once it has arrived,
    usually a step later, so that the host never waits for it.
    """

    def __init__(self) -> None:
        self.warned = False
        self._step = 0
        self._paused = False
        self._found: _Finding | None = None
        self._scans: list[_Scan] = []
        self._arriving: deque[_Scan] = deque()  # Of gradients that an update has used.
        self.warning: tuple[str, bool] | None = None  # What to log, and whether on this rank.

    def begin(self, step: int, paused: bool) -> None:
        """A new reduction starts. If the check is `paused`, it looks at none of its gradients."""
        self._step, self._paused, self._scans = step, paused or self.warned, []

    def scan(self, names: Sequence[str], grads: Sequence[Tensor]) -> None:
        """Look at this rank's own gradients, in the order in which backward made them."""
        if self._paused or self._found or not grads:
            return
        if not any(map(_IS_CPU, grads)):
            if flags := self.flags_for(names):
                flags.scan(grads)
        elif (index := first_non_finite(grads)) is not None:
            self._found = _Finding(self._step, names[index], False)

    def flags_for(self, names: Sequence[str]) -> Flags | None:
        """In the place of a scan: flags for a GPU to set as it sends the gradients."""
        if self._paused or self._found:
            return None
        self._scans.append(_Scan(self._step, names, flags := Flags(len(names))))
        return flags

    def alarmed(self, *, wait: bool = False) -> bool:
        """Whether this rank has something to tell the others."""
        while self._arriving and not self._found and self._arriving[0].flags.arrived(wait=wait):
            step, names, flags = self._arriving.popleft()
            if (index := flags.first()) is not None:
                self._found = _Finding(step, names[index], True)
        return self._found is not None

    def find_origin(self, name: str, process_set: ProcessSet) -> None:
        """End a reduction in which some rank was alarmed. Every active rank calls this."""
        self.alarmed(wait=True)
        found, self._found = self._found, None
        everyone = gather_objects(found, name, process_set, skip_joined=True)
        first = min(filter(None, everyone.values()))
        origins = {rank: f for rank, f in everyone.items() if f and f.step == first.step}
        if not self.warning:  # Else it began in an earlier pass of this step.
            rank, others = min(origins), sorted(origins)[1:]
            message = (
                f'The gradient of "{origins[rank].name}" is not finite on rank {rank}, in step '
                f"{first.step}" + (f"; {name_ranks(others)} had one too" * bool(others)) + ". "
                "The update has spread it to every rank. Look at that rank's batch and loss; "
                "torch.autograd.detect_anomaly() finds the operation. This is logged only once."
            )
            engine = process_set._require(name)
            self.warning = message, engine.ranks[engine.position] == min(everyone)
        if first.applied:
            self._warn()

    def discard(self) -> None:
        """The gradients will not be used."""
        self._scans, self.warning = [], None
        if self._found and not self._found.applied:
            self._found = None

    def apply(self) -> None:
        """An update uses the gradients."""
        self._arriving += self._scans
        self._scans = []
        if self.warning:
            self._warn()

    def _warn(self) -> None:
        if self.warning and not self.warned:
            self.warned = True
            self._arriving.clear()
            if self.warning[1]:
                log.warning("%s", self.warning[0])
        self.warning = None


def overflow_together(
    parameters: Sequence[Tensor], others: Sequence[Tensor], name: str, process_set: ProcessSet
) -> None:
    """If a gradient of `parameters` is not finite on any rank, make one so on every rank.

    GradScaler looks at this rank's gradients only, and must skip the step everywhere or nowhere.
    The gradients of `others` serve on a rank that has none of its own. The host does not wait.
    """
    device = parameters[0].device
    grads = [_values(p.grad).detach() for p in parameters if p.grad is not None]
    # Zero times a peak is zero, or NaN: a flag that survives the sum, and adds nothing if clear.
    found = [peak.to(device) for peak in peaks(grads)] if grads else []
    flag = (torch.stack(found) * 0).sum().float() if found else torch.zeros((), device=device)
    start.allreduce(
        [flag], op="sum", name=name, process_set=process_set, in_place=True, blocking=True
    ).wait()
    for parameter in (*parameters, *others):
        if parameter.grad is not None and (grad := _values(parameter.grad).detach()).numel():
            grad[(0,) * grad.dim()].add_(flag.to(grad.device))
            return
