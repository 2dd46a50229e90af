"""For an adapter inside a rank: the job, collectives outside autograd, and training policy."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from roundel._collectives import sparse, start
from roundel._collectives.compression import Cast, Compressor, check_stateless, compress
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Op, op_name
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import Verb, eager
from roundel._collectives.verbs.gradients import backward_options, with_gradient
from roundel._engine.request import key_of
from roundel._errors import StartupError
from roundel._exits import describe_error, uncaught_error
from roundel._job import lifecycle
from roundel._job.lifecycle import leave
from roundel._rendezvous import bootstrap, launchers
from roundel._settings import Settings
from roundel._training.checks.replicas import ReplicaCheck, find_difference, sample_stride
from roundel._training.optimizer import Distributed, wrap
from roundel._training.optimizer_state import check_optimizer, copy_state
from roundel._training.options import Options, whole_number
from roundel.elastic import _torch_state as state_handlers
from roundel.elastic._loop import looped as elastic_loop
from roundel.nn._placement.report import Copy, ModulePlacement

__all__ = [  # noqa: RUF022
    # The job.
    "init_among", "is_homogeneous", "started_by_mpirun", "process_sets", "job_token", "until_join",
    "launched_as", "leave", "describe_error", "uncaught_error",
    # Collectives on lists of tensors or NumPy arrays, outside autograd. Each returns a `Handle`.
    "start_allreduce", "start_sparse_allreduce", "start_reducescatter", "start_allgather",
    "start_broadcast", "start_alltoall", "when_done",
    # `Verb` gives one of those its single, grouped and blocking forms, and makes repeats quick.
    "Verb", "eager",
    # Arguments.
    "Op", "op_name", "check_allreduce", "check_root", "Cast", "Compressor", "compress",
    "check_stateless",
    # Gradients of collectives.
    "with_gradient", "backward_options", "operation_key",
    # Training.
    "Options", "whole_number", "check_optimizer", "Distributed", "wrap", "copy_state",
    "ReplicaCheck", "find_difference", "sample_stride", "elastic_loop", "state_handlers",
    # The rows of a `PlacementReport`.
    "ModulePlacement", "Copy",
]  # fmt: skip

# For each group's engine: the number of joins so far, and what has been kept since the last.
_until_join = weakref.WeakKeyDictionary[Any, tuple[int, dict[Any, Any]]]()


def init_among(comm_or_ranks: Any, process_sets: Iterable[ProcessSet]) -> None:
    """`init`, for a job of only these ranks, or of those of an mpi4py communicator."""
    lifecycle.start(
        lambda settings: bootstrap.find_ranks_among(settings, comm_or_ranks), process_sets
    )


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return len(set(map(len, lifecycle.current_job("is_homogeneous()").rank_table.hosts))) == 1


def started_by_mpirun() -> bool:
    settings = lifecycle.current_job("mpi_enabled()").settings
    return any(launch.launcher == "mpirun" for launch in launchers.detect(settings))


def launched_as() -> tuple[int, int]:
    """The rank and the size that a launcher's variables give, or 0 and 1. It needs no job."""
    launches = launchers.detect(Settings.from_environment())
    if launches and launches[0].size == launchers.UNKNOWN:
        raise StartupError("This launcher's variables give no size. Call init(), and then size().")
    return (launches[0].rank, launches[0].size) if launches else (0, 1)


def process_sets() -> dict[int, ProcessSet]:
    """The process sets that are in use, by id. There are none outside a job."""
    return dict(lifecycle._sets)


def job_token(what: str) -> object:
    """A key for state that must end with the job, as it does at each reset of an elastic one.

    It can be referenced weakly. Outside a job, the error says that `what` needs one.
    """
    return lifecycle.current_job(what)


def until_join(process_set: ProcessSet) -> dict[Any, Any]:
    """A place for counts that all members keep alike. It ends with the process set.

    It is emptied when `join()` returns, since the ranks that joined early have counted less.
    """
    engine = process_set._require("A collective")
    if engine not in _until_join or _until_join[engine][0] != engine.joins:
        _until_join[engine] = engine.joins, {}
    return _until_join[engine][1]


start_reducescatter = start.reducescatter
start_allgather = start.allgather
start_broadcast = start.broadcast
start_alltoall = start.alltoall


def start_allreduce(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    """As in Horovod, an average divides by all ranks, those that are in `join()` too."""
    return start.allreduce(values, under_join="all", **options)


def start_sparse_allreduce(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    """`start_allreduce` for sparse COO tensors."""
    return sparse.allreduce(values, under_join="all", **options)


def when_done(handle: Handle[Any], callback: Callable[[], None]) -> None:
    """Call `callback` once `handle.wait()` would not block. It may only wake another thread."""
    handle._engine.when_done(handle._request, callback)


def check_allreduce(name: str | None, op: Op, prescale: float, postscale: float) -> None:
    """Refuse bad arguments now, for an allreduce that a graph will run later."""
    start.reduction_spec("allreduce", [], op, prescale, postscale)
    if name is not None:
        key_of("allreduce", name)


def check_root(what: str, root_rank: int) -> None:
    """Refuse a bad root now, for a broadcast that will run later."""
    start.check_root(what, root_rank, global_process_set._require(what))


def operation_key(handle: Handle[Any]) -> int:
    """A number that all ranks have for this operation. Calls of one name share theirs."""
    return handle._request.key
