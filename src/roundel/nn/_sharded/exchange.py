"""The classifier's collectives. A set of one rank runs none, and no rank may be in join()."""

from collections.abc import Sequence

from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet


def reduce(tensor: Tensor, op: str, process_set: ProcessSet | None, name: str) -> Tensor:
    if process_set is None or process_set.size() == 1:
        return tensor
    return start.allreduce(
        [tensor], op=op, name=name, process_set=process_set, under_join=None, blocking=True
    ).wait()[0]


def gather(
    tensor: Tensor, process_set: ProcessSet, name: str, context: start.Context = None
) -> tuple[Tensor, Sequence[int]]:
    """All ranks' rows, and how many came from each."""
    if process_set.size() == 1:
        return tensor, [len(tensor)]
    (joined,), (counts,) = start.allgather(
        [tensor], name=name, process_set=process_set, context=context, blocking=True
    ).wait()
    return joined, counts


def sum_own_rows(tensor: Tensor, rows: Sequence[int], process_set: ProcessSet, name: str) -> Tensor:
    if process_set.size() == 1:
        return tensor
    return start.reducescatter(
        [tensor], op="sum", rows=rows, name=name, process_set=process_set, blocking=True
    ).wait()[0]


def return_rows(tensor: Tensor, rows: Sequence[int], process_set: ProcessSet, name: str) -> Tensor:
    """Undo `gather`: this rank's rows of every rank's `tensor`, as [ranks, rows, ...]."""
    if (size := process_set.size()) > 1:
        handle = start.alltoall(tensor, rows, name=name, process_set=process_set, blocking=True)
        tensor = handle.wait()[0]
    return tensor.unflatten(0, (size, rows[process_set.rank()]))
