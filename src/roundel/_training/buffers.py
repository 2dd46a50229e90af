"""What a forward pass changes on one rank alone: buffers, and embeddings that have a `max_norm`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet
from roundel._training.locality import locality_of
from roundel._training.parameters import Named
from roundel._transport.tensor_list import as_bytes


def shared_buffers(model: nn.Module, *, statistics: bool) -> Named:
    """The dense buffers that are not rank-local, with or without batch norm's `statistics`."""
    named = [
        (name, buffer)
        for prefix, module in model.named_modules()
        if statistics or not isinstance(module, _NormBase)
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if not is_lazy(buffer) and buffer.layout == torch.strided and not locality_of(buffer)
    ]
    return sorted(named, key=lambda pair: pair[0])


def _reduce(tensor: Tensor, op: str, name: str, process_set: ProcessSet) -> Tensor:
    handle = start.allreduce([tensor], op=op, name=name, process_set=process_set, blocking=True)
    result: Tensor = handle.wait()[0]
    return result


@torch.no_grad()
def equalize(model: nn.Module, mode: str, name: str, process_set: ProcessSet) -> None:
    """Give every rank the first active rank's buffers; or with "average", the floating ones' mean.

    Both are allreduces, because a broadcast cannot run while some ranks are in join().
    """
    kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for _, buffer in shared_buffers(model, statistics=True):
        kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
    first = None
    for (dtype, _), buffers in kinds.items():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        if mode == "average" and dtype.is_floating_point:
            # In float64, the mean of equal values is those values.
            flat = _reduce(flat.double(), "average", name, process_set).to(dtype)
        else:
            if first is None:
                own = torch.tensor(process_set.rank(), device="cpu")
                first = bool(_reduce(own, "min", name, process_set) == own)
            flat = _reduce(as_bytes(flat) * first, "sum", name, process_set).view(dtype)
        pieces = flat.split([buffer.numel() for buffer in buffers])
        torch._foreach_copy_(buffers, [p.view_as(b) for p, b in zip(pieces, buffers, strict=True)])


def renormed_tables(model: nn.Module | None) -> set[int]:
    """The `id` of each weight whose rows a forward pass shrinks to a `max_norm`."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    modules = model.modules() if model is not None else ()
    return {id(m.weight) for m in modules if isinstance(m, tables) and m.max_norm is not None}


@torch.no_grad()
def merge_renormed_rows(tables: Sequence[Tensor], name: str, process_set: ProcessSet) -> None:
    """Shrink every row that some rank has shrunk, as one process would have on the joined batch."""
    for table in tables:
        norms = torch.linalg.vector_norm(table, 1, dim=1, dtype=torch.float64)
        most, least = _reduce(torch.stack([norms, -norms]), "max", name, process_set)
        if len(rows := (most != -least).nonzero()[:, 0]):
            smallest = _reduce(table[rows].abs(), "min", name, process_set)
            table.data[rows] = smallest.copysign(table[rows])
