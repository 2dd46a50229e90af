"""Finds where a non-finite gradient began, before a reduction spreads it to every rank."""

import math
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
from roundel._kernels.packing import Bundle, fused_packer
from roundel._kernels.scan import first_non_finite
from roundel._log import log


class _Finding(NamedTuple):
    step: int
    name: str
    applied: bool  # Whether an update has used it already.


class _Scan(NamedTuple):
    names: Sequence[str]
    flags: Tensor  # On the GPU: whether each gradient has a value that is not finite.


def _values(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad


def _peaks(grads: Sequence[Tensor]) -> list[Tensor]:
    """The largest magnitude in each, or NaN."""
    grads = [grad if grad.numel() else grad.new_zeros(1) for grad in grads]
    if all(grad.is_cpu and not grad.is_complex() for grad in grads):  # Their norm is slow.
        return [torch.maximum(-low, high) for low, high in map(torch.aminmax, grads)]
    return list(torch._foreach_norm(grads, math.inf))


def _flags(grads: Sequence[Tensor]) -> Tensor:
    """Of CUDA gradients. A usual bucket takes one launch, and makes no tensor for each gradient."""
    device = grads[0].device
    kinds = set(map(attrgetter("dtype"), grads)), set(map(Tensor.get_device, grads))
    if len(kinds[0]) == len(kinds[1]) == 1 and all(map(Tensor.is_contiguous, grads)):
        with torch.cuda.device(device.index):
            if not isinstance(packer := fused_packer(device), str):
                return packer.scan(Bundle(grads))
    return (~torch.stack([peak.to(device) for peak in _peaks(grads)]).isfinite()).long()


class Watch:
    """Logs one warning in the whole job, when an update uses a non-finite gradient.

    A step that GradScaler skips is no update. What a GPU finds is read once it has arrived,
    usually a step later, so that the host never waits for it.
    """

    def __init__(self) -> None:
        self.warned = False
        self._found: _Finding | None = None
        self._scans: list[_Scan] = []
        self._arriving: deque[tuple[int, Sequence[str], Tensor, torch.Event]] = deque()
        self._verdict: tuple[str, bool] | None = None  # The message, and whether to log it here.

    def begin(self) -> None:
        """A new reduction starts."""
        self._scans = []

    def scan(self, step: int, names: Sequence[str], grads: Sequence[Tensor]) -> None:
        """Look at this rank's own gradients, in the order in which backward made them."""
        if self.warned or self._found:
            return
        if not any(map(attrgetter("is_cpu"), grads)):
            if grads:
                self._scans.append(_Scan(names, _flags(grads)))
        elif (index := first_non_finite(grads)) is not None:
            self._found = _Finding(step, names[index], False)

    def alarmed(self, *, wait: bool = False) -> bool:
        """Whether this rank has something to tell the others."""
        while self._arriving and not self._found and (wait or self._arriving[0][3].query()):
            step, names, flags, arrived = self._arriving.popleft()
            arrived.synchronize()
            if any(found := flags.tolist()):
                self._found = _Finding(step, names[found.index(1)], True)
        return self._found is not None

    def confer(self, alarms: int, name: str, process_set: ProcessSet) -> None:
        """End a reduction, in which `alarms` ranks were alarmed. Every active rank calls this."""
        if not alarms:
            self._verdict = None
            return
        self.alarmed(wait=True)
        found, self._found = self._found, None
        everyone = gather_objects(found, name, process_set, skip_joined=True)
        first = min(filter(None, everyone.values()))
        origins = {rank: f for rank, f in everyone.items() if f and f.step == first.step}
        if not self._verdict:  # Else it began in an earlier pass of this step.
            rank, others = min(origins), sorted(origins)[1:]
            message = (
                f'The gradient of "{origins[rank].name}" is not finite on rank {rank}, in step '
                f"{first.step}" + (f"; {name_ranks(others)} had one too" * bool(others)) + ". "
                "The update has spread it to every rank. Look at that rank's batch and loss; "
                "torch.autograd.detect_anomaly() finds the operation. This is logged only once."
            )
            engine = process_set._require(name)
            self._verdict = message, engine.ranks[engine.position] == min(everyone)
        if first.applied:
            self._warn()

    def discard(self) -> None:
        """The gradients will not be used."""
        self._scans, self._verdict = [], None

    def apply(self, step: int) -> None:
        """An update uses the gradients."""
        self._warn()
        scans, self._scans = self._scans, []
        by_device: dict[int, tuple[list[str], list[Tensor]]] = {}
        for scan in scans:
            names, flags = by_device.setdefault(scan.flags.get_device(), ([], []))
            names += scan.names
            flags.append(scan.flags)
        for device, (names, flags) in by_device.items():
            copy = torch.cat(flags).to("cpu", non_blocking=True)
            self._arriving.append(
                (step, names, copy, torch.cuda.current_stream(device).record_event())
            )

    def _warn(self) -> None:
        if self._verdict and not self.warned:
            self.warned = True
            self._arriving.clear()
            if self._verdict[1]:
                log.warning("%s", self._verdict[0])
        self._verdict = None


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
    peaks = [peak.to(device) for peak in _peaks(grads)] if grads else []
    flag = (torch.stack(peaks) * 0).sum().float() if peaks else torch.zeros((), device=device)
    start.allreduce(
        [flag], op="sum", name=name, process_set=process_set, in_place=True, blocking=True
    ).wait()
    for parameter in (*parameters, *others):
        if parameter.grad is not None and (grad := _values(parameter.grad).detach()).numel():
            grad[(0,) * grad.dim()].add_(flag.to(grad.device))
            return
