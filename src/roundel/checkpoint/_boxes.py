"""Which part of a larger tensor a rank holds, for sharded layers, optimizer state and DTensors."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from roundel.checkpoint._container import CheckpointError
from roundel.nn._sharded.layer import Shard

USE_DCP = "Use torch.distributed.checkpoint for it."


class Box(NamedTuple):
    """A range of indices on each axis of a tensor whose shape is `whole`."""

    whole: tuple[int, ...]
    spans: tuple[range, ...]
    writes: bool = True  # Of several ranks that hold the same box, one saves it.

    @classmethod
    def all_of(cls, shape: Sequence[int], writes: bool = True) -> Self:
        return cls(tuple(shape), tuple(map(range, shape)), writes)

    @classmethod
    def of_shard(cls, shard: Shard, shape: torch.Size, writes: bool = True) -> Self:
        whole = cls.all_of(shard.whole(shape), writes)
        return whole.narrowed(shard.dim, shard.span.start, shard.span.stop)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @property
    def starts(self) -> list[int]:
        return [span.start for span in self.spans]

    def narrowed(self, axis: int, start: int, stop: int) -> Self:
        """`start` and `stop` count from this box's own edge."""
        spans = list(self.spans)
        spans[axis] = spans[axis][start:stop]
        return self._replace(spans=tuple(spans))

    def within(self, rows: range | None, writes: bool) -> Self:
        """The part that a sharded optimizer's `Portion` names."""
        box = self if rows is None else self.narrowed(0, rows.start, rows.stop)
        return box._replace(writes=self.writes and writes)


def copy_overlap(target: Tensor, at: Sequence[int], source: Tensor, starts: Sequence[int]) -> None:
    """Copy what two parts of one tensor have in common. They begin at `at` and at `starts`."""
    for axis, (ours, theirs) in enumerate(zip(at, starts, strict=True)):
        low = max(ours, theirs)
        length = min(ours + target.shape[axis], theirs + source.shape[axis]) - low
        if length <= 0:
            return
        target = target.narrow(axis, low - ours, length)
        source = source.narrow(axis, low - theirs, length)
    target.copy_(source)


def add_up(shapes: Iterable[Sequence[int]], whole: Sequence[int]) -> bool:
    return sum(map(math.prod, shapes)) == math.prod(whole)


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Importing it takes half a second.
    return module is not None and isinstance(value, module.DTensor)


def of_dtensor(tensor: Any, ranks: int) -> Box:
    """The part of a DTensor that this rank holds, in a job of so many `ranks`."""
    from torch.distributed.tensor import Shard as Sharded

    box, mesh = Box.all_of(tensor.shape), tensor.device_mesh
    if mesh.size() != ranks:
        raise CheckpointError(
            f"A DTensor spans {mesh.size()} ranks, and the job has {ranks}. If the process group "
            f"has another back end, call roundel.init() as well. If not: {USE_DCP}"
        )
    for placement, count, index in zip(
        tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if type(placement) is Sharded:  # It divides as `torch.chunk` does.
            each = math.ceil(box.shape[placement.dim] / count)
            box = box.narrowed(placement.dim, index * each, (index + 1) * each)
        elif placement.is_replicate():
            box = box._replace(writes=box.writes and index == 0)
        else:
            raise CheckpointError(
                f"A DTensor has the placement {placement!r}, and only Shard and Replicate can be "
                f"stored. {USE_DCP}"
            )
    return box


def as_dtensor(local: Tensor, like: Any) -> Tensor:
    """`local` as this rank's part of a DTensor that is divided as `like` is."""
    from torch.distributed.tensor import DTensor

    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=stride
    )
