"""The sharded layers' collectives. A set of one rank runs none, and no rank may be in join()."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel.nn._sharded.pairs import Pair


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


def share_rows(tensor: Tensor, rows: Sequence[int], process_set: ProcessSet, name: str) -> Tensor:
    """`gather` for rows on their way to the shards. Backward undoes the division in `deliver`."""
    if (size := process_set.size()) == 1:
        return tensor
    return Pair.apply(
        tensor,
        lambda x: gather(x, process_set, name)[0],
        lambda x: sum_own_rows(x * size, rows, process_set, f"gradient of {name}"),
    )


def deliver(tensor: Tensor, counts: Sequence[int], process_set: ProcessSet, name: str) -> Tensor:
    """Send each rank its count of the rows that a shard has computed, and join what arrives.

    Each rank has a loss of its own, and the optimizer minimises their mean. It does not average a
    shard's gradient over `process_set`, so backward divides by the number of ranks there.
    """
    if (size := process_set.size()) == 1:
        return tensor
    received: list[int] = []

    def send(rows: Tensor, counts: Sequence[int], name: str) -> tuple[Tensor, list[int]]:
        return start.alltoall(
            rows, counts, name=name, process_set=process_set, blocking=True
        ).wait()

    def forward(rows: Tensor) -> Tensor:
        rows, received[:] = send(rows, counts, name)
        return rows

    return Pair.apply(tensor, forward, lambda x: send(x, received, f"gradient of {name}")[0] / size)


def return_columns(
    tensor: Tensor, rows: Sequence[int], widths: Sequence[int], process_set: ProcessSet, name: str
) -> Tensor:
    """Undo `gather`: this rank's rows of all ranks' tensors, which have `widths`, side by side."""
    if process_set.size() == 1:
        return tensor
    own, width = rows[process_set.rank()], tensor.shape[1]
    flat = deliver(tensor.flatten(), [count * width for count in rows], process_set, name)
    parts = flat.split([own * width for width in widths])
    return torch.cat([x.view(own, width) for x, width in zip(parts, widths, strict=True)], 1)
