"""Cuts the weights into fragments of equal size, and takes the outer step of one fragment."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._engine.engine import Engine
from roundel._kernels.residual import Residual
from roundel._training.checks.replicas import checksums
from roundel._training.diloco.groups import fragment_set
from roundel._training.diloco.options import OuterOptions

_FEWEST_ELEMENTS = 2**15  # With fewer in a fragment, agreeing on it costs much of its traffic.


@dataclass
class Shared:
    """What all replicas hold alike for one parameter."""

    anchor: Tensor  # The weights after the last outer step. Changes are measured from them.
    momentum: Tensor
    checksum: int | None = None  # Of the weights, from average_replicas() until the next step.

    @classmethod
    @torch.inference_mode(False)
    def of(cls, parameter: Tensor) -> "Shared":
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        return cls(anchor := parameter.detach().to(dtype, copy=True), torch.zeros_like(anchor))

    @classmethod
    def loaded(cls, parameter: Tensor, saved: dict[str, Any]) -> "Shared":
        shared = cls.of(parameter)
        shared.anchor.copy_(saved["anchor"])
        shared.momentum.copy_(saved["momentum"])
        shared.checksum = saved["checksum"]
        return shared


def _rows(tensor: Tensor) -> Tensor:
    """A real view whose first axis can be cut, whatever the tensor's memory format."""
    view = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return torch.atleast_1d(view.squeeze())


class Fragment:
    """Some rows of some parameters, which are averaged together.

    `change` is how far this replica had moved from the anchors when it was sent, and is None
    unless the fragment is in flight. It travels from the CPU, because a GPU runs collectives one
    after another, and the gradients must not wait for a slow link.
    """

    def __init__(self, pieces: list[tuple[Tensor, slice]], shared: dict[Tensor, Shared]) -> None:
        self.change: Tensor | None = None
        self.residual = Residual()
        self._pieces, self._shared = pieces, shared
        self._started: tuple[Engine | None, Handle[list[Any]]] | None = None

    def _views(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for parameter, rows in self._pieces:
            shared = self._shared[parameter]
            yield _rows(parameter)[rows], _rows(shared.anchor)[rows], _rows(shared.momentum)[rows]

    def measure(self) -> None:
        moves = [weight.to(anchor) - anchor for weight, anchor, _ in self._views()]
        self.change = torch.cat([move.reshape(-1).to(moves[0].device) for move in moves]).cpu()

    def send(self, name: str, options: OuterOptions) -> None:
        """Start to average `change`, unless that has been started in this job."""
        engine = fragment_set._engine
        if self.change is None or (self._started and self._started[0] is engine):
            return
        self.residual.discard()
        anchors = checksums(anchor for _, anchor, _ in self._views())
        handle = start.allreduce(
            [self.change],
            name=name,
            compression=options.compression,
            residual=self.residual,
            process_set=fragment_set,
            context={"the anchors' checksum": sum(anchors)},
        )
        self._started = engine, handle

    def wait(self) -> Tensor | None:
        """The mean of the replicas' changes, if this job has been asked for it."""
        started, self._started = self._started, None
        return started[1].wait()[0] if started and started[0] is fragment_set._engine else None

    def take_outer_step(self, options: OuterOptions) -> None:
        """Put the outer step in the place of `change`. What was learnt since then stays."""
        mean, change = self.wait(), self.change
        if mean is None or change is None:
            return
        self.change = None
        self.residual.commit()
        views = list(self._views())
        sizes, device = [weight.numel() for weight, _, _ in views], views[0][1].device
        means, changes = mean.to(device).split(sizes), change.to(device).split(sizes)
        for (weight, anchor, momentum), common, own in zip(views, means, changes, strict=True):
            # Nothing here may become a fused multiply-add, which only some hosts' CPUs would use.
            common = common.view_as(anchor).to(anchor)
            momentum.mul_(options.outer_momentum).add_(common)
            step = (momentum * options.outer_momentum).add_(common).mul_(options.outer_lr)
            anchor.add_(step)
            weight.add_(step.sub_(own.view_as(anchor).to(anchor)).to(weight.device))


def cut(shared: dict[Tensor, Shared], every: int) -> dict[int, Fragment]:
    """Fragments of about one size, each under the step from 1 to `every` after which it leaves."""
    total = sum(_rows(parameter).numel() for parameter in shared)
    count = min(max(total // _FEWEST_ELEMENTS, 1), every)
    pieces: dict[int, list[tuple[Tensor, slice]]] = {}
    position = 0
    for parameter in shared:
        view, row = _rows(parameter), 0
        while view.numel() and row < len(view):
            # A row goes to the fragment that its first element lies in.
            number, width = position * count // total + 1, view[0].numel()
            room = -(-number * total // count) - position
            rows = min(-(-room // width), len(view) - row)
            pieces.setdefault(number * every // count, []).append(
                (parameter, slice(row, row + rows))
            )
            row, position = row + rows, position + rows * width
    return {step: Fragment(each, shared) for step, each in pieces.items()}
