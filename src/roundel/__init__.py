"""Train one model on many processes, GPUs and hosts."""

from roundel import _c10d
from roundel._collectives.compression import Compression
from roundel._collectives.handle import Handle, poll, synchronize
from roundel._collectives.lifecycle import (
    add_process_set,
    cross_rank,
    cross_size,
    device,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    remove_process_set,
    shutdown,
    size,
)
from roundel._collectives.moving import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_broadcast,
    grouped_broadcast_,
    grouped_broadcast_async,
    grouped_broadcast_async_,
)
from roundel._collectives.objects import allgather_object, broadcast_object
from roundel._collectives.ops import Adasum, Average, Max, Min, Product, ReduceOp, Sum
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.reducing import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from roundel._errors import (
    DeadlockError,
    MismatchError,
    NotInitializedError,
    PeerLostError,
    RoundelError,
    StartupError,
)
from roundel._version import __version__

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DeadlockError",
    "Handle",
    "Max",
    "Min",
    "MismatchError",
    "NotInitializedError",
    "PeerLostError",
    "ProcessSet",
    "Product",
    "ReduceOp",
    "RoundelError",
    "StartupError",
    "Sum",
    "__version__",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "device",
    "global_process_set",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_broadcast",
    "grouped_broadcast_",
    "grouped_broadcast_async",
    "grouped_broadcast_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "shutdown",
    "size",
    "synchronize",
]

_c10d.register()


def __getattr__(name):  # type: ignore[no-untyped-def]
    import importlib

    if name in ("nn", "kvstore", "elastic", "checkpoint"):
        return importlib.import_module(f"roundel.{name}")
    if not name.startswith("_"):
        for module in ("roundel._training", "roundel._data", "roundel._tracing"):
            try:
                return getattr(importlib.import_module(module), name)
            except (AttributeError, ModuleNotFoundError):
                pass
    raise AttributeError(name)
