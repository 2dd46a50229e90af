"""The default job: starting and ending it, its process sets, and this rank's place in it."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from roundel import _exits, _log
from roundel._collectives.objects import allgather_object
from roundel._collectives.process_set import ProcessSet, global_process_set, not_initialized
from roundel._collectives.verbs.moving import barrier
from roundel._errors import MismatchError, by_rank
from roundel._job import elastic
from roundel._job.job import Job
from roundel._rendezvous import bootstrap
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings

_job: Job | None = None
_sets: dict[int, ProcessSet] = {}
_changing = threading.RLock()
_pid = os.getpid()


def init(process_sets: Iterable[ProcessSet] = ()) -> None:
    """Join the job that launched this process; without a launcher, start a job of one.

    Every rank must call this. It does nothing if the job is running, and starts a new one after
    `shutdown`.

    Args:
        process_sets: Sets to pass to `add_process_set`, which must be the same on every rank.

    Raises:
        StartupError: If a rank does not arrive in time, or cannot be reached.
    """
    start(bootstrap.find_ranks, process_sets)


def start(
    find_ranks: Callable[[Settings], Rendezvous], process_sets: Iterable[ProcessSet] = ()
) -> None:
    """Like `init`, with the ranks that `find_ranks` finds."""
    global _job, _pid
    with _changing:
        if _job is not None:
            return
        settings = Settings.from_environment()
        _log.configure(settings)
        _job = elastic.enter(settings) if settings.elastic else Job(find_ranks(settings), settings)
        _pid = os.getpid()
        _leave_at_exit(_pid)
        global_process_set.ranks = list(range(_job.size))
        global_process_set.mpi_comm = _job.rendezvous.communicator
        global_process_set.process_set_id, global_process_set._engine = 0, _job.world
        _sets[0] = global_process_set
        for process_set in process_sets:
            if process_set is not global_process_set:
                add_process_set(process_set)


def shutdown() -> None:
    """Leave the job. This also happens when the interpreter exits.

    Operations that this rank has queued are finished first, if every rank submits them. One that
    another rank shuts down without submitting fails by name: in its handle, and in the log.
    """
    leave(None)


def leave(how: str | None) -> None:
    """Shut down; or with `how`, as in "raised ValueError", leave at once and tell the peers so."""
    global _job
    with _changing:
        if _job is None or _pid != os.getpid():
            return
        try:
            _job.close(how)
        finally:
            _job = None
            for process_set in _sets.values():
                process_set.process_set_id = process_set._engine = None
            _sets.clear()


@functools.cache
def _leave_at_exit(pid: int) -> None:
    """Register once in each process. Doing so after MPI's start makes it run before MPI's end."""
    _exits.at_exit(leave)


def _after_fork() -> None:
    global _changing
    _changing = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def current_job(what: str) -> Job:
    if _job is None:
        raise not_initialized(what)
    return _job


def any_job() -> Job | None:
    """The default job, or else the one behind `init_process_group("roundel")`, if there is one."""
    session = getattr(dist.group.WORLD, "_session", None)
    return _job or (session.job if session else None)


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return _job is not None


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return current_job("rank()").rank


def size() -> int:
    """How many ranks the job has."""
    return current_job("size()").size


def local_rank() -> int:
    """This rank's position among the ranks of its host; in an elastic job, its slot there."""
    return current_job("local_rank()").local_rank


def local_size() -> int:
    """How many ranks this rank's host has."""
    job = current_job("local_size()")
    return len(job.rank_table.neighbours(job.rank))


def cross_rank() -> int:
    """This rank's position among the ranks that have the same local rank."""
    job = current_job("cross_rank()")
    return job.rank_table.counterparts(job.rank).index(job.rank)


def cross_size() -> int:
    """How many hosts have a rank with this local rank."""
    job = current_job("cross_size()")
    return len(job.rank_table.counterparts(job.rank))


def device() -> torch.device:
    """This rank's device: its GPU if the host has any, else the CPU.

    The GPU is the one that the rank's collectives have used, else the one that the script gave
    `torch.cuda.set_device`, else number `local_rank()` modulo those visible, which this call
    then makes current.
    """
    return current_job("device()").rank_device.device()


def _same_everywhere(call: str, ranks: object) -> None:
    values = allgather_object(f"{call}({ranks})", name="roundel.process_sets")
    if len(set(values)) > 1:
        raise MismatchError(
            f"{call} has different process sets across ranks.\n{by_rank(dict(enumerate(values)))}\n"
            "Every rank must add and remove the same sets in the same order, members or not."
        )


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Bring a process set into use, and return it. Every rank must call this, members or not.

    Args:
        process_set: A `ProcessSet`, or the ranks to make one of.

    Raises:
        ValueError: If a rank is repeated or out of range, or a set of those ranks is in use.
        MismatchError: If the ranks name different sets.

    Example:
        >>> even = roundel.add_process_set(range(0, roundel.size(), 2))
        >>> if even.included():
        ...     mean = roundel.allreduce(torch.ones(3), process_set=even)
    """
    job = current_job("add_process_set()")
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        process_set.ranks, new_sets = _sets_of_communicator(process_set.mpi_comm, job.rank)
    else:
        _same_everywhere("add_process_set", process_set.ranks)
        new_sets = [list(process_set.ranks or ())]
    for ranks in new_sets:
        if not ranks or len(set(ranks)) < len(ranks) or not 0 <= ranks[0] <= ranks[-1] < job.size:
            raise ValueError(
                f"add_process_set: {ranks} must be distinct ranks from 0 to {job.size - 1}."
            )
        if any(existing.ranks == ranks for existing in _sets.values()):
            raise ValueError(f"add_process_set: a set of the ranks {ranks} is in use already.")
    for ranks in new_sets:
        added = process_set if ranks == process_set.ranks else ProcessSet(ranks)
        added._engine = job.open_group(ranks)
        added.process_set_id = next(n for n in itertools.count() if n not in _sets)
        _sets[added.process_set_id] = added
    barrier(name="roundel.process_sets")  # The store may live in a rank that is not a member.
    return process_set


def _sets_of_communicator(comm: Any, rank: int) -> tuple[list[int], list[list[int]]]:
    """This rank's set, and every rank's. They differ, since a split makes several communicators."""
    from mpi4py import MPI

    own = sorted(comm.allgather(rank)) if comm != MPI.COMM_NULL else []
    sets = [tuple(ranks) for ranks in allgather_object(own, name="roundel.comm") if ranks]
    return own or list(sets[0]), [list(ranks) for ranks in sorted(set(sets))]


def process_set_of(ranks: Iterable[int]) -> ProcessSet:
    """The set of exactly these ranks, added if need be. Every rank must call this."""
    wanted = sorted(ranks)
    return next((s for s in _sets.values() if s.ranks == wanted), None) or add_process_set(wanted)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Take `process_set` out of use. Every rank must call this, members or not.

    Returns:
        Whether it was removed. The global set is not, and nor is one that is not in use.

    Raises:
        MismatchError: If the ranks name different sets.
    """
    job = current_job("remove_process_set()")
    if not process_set.process_set_id:
        return False
    _same_everywhere("remove_process_set", process_set.ranks)
    if process_set._engine is not None:
        job.close_group(process_set._engine)
    del _sets[process_set.process_set_id]
    process_set.process_set_id = process_set._engine = None
    return True
