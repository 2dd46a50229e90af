"""Rendezvous through mpi4py, which is imported only if asked for or if nothing else serves."""

import atexit
import functools
from collections.abc import Sequence
from typing import Any

from roundel import _exits
from roundel._errors import StartupError
from roundel._rendezvous import stores
from roundel._rendezvous.addresses import HostInfo
from roundel._rendezvous.launchers import UNKNOWN, Launch
from roundel._settings import Settings

_GROUP_TAG = 32767


def communicator(launch: Launch, members: Sequence[int], purpose: str) -> Any:
    """The communicator of `members`, who all call this."""
    comm = world(launch, purpose)
    if list(members) == list(range(comm.size)):
        return comm
    return comm.Create_group(comm.group.Incl(list(members)), _GROUP_TAG)


def world(launch: Launch, purpose: str) -> Any:
    """MPI.COMM_WORLD, if it agrees with `launch`. `purpose` is what needs it, for errors."""
    if launch.launcher == "roundel" or launch.store:
        raise StartupError(
            f"{purpose} needs ranks that mpirun or srun started, and these are {launch.launcher}'s."
            "\nUse `roundel run --mpi` or mpirun, or unset ROUNDEL_CONTROLLER and "
            "HOROVOD_CONTROLLER."
        )
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise StartupError(
            f"{purpose} needs mpi4py, which cannot be loaded: {error}\n"
            "Run `pip install mpi4py` on every host, or start the job with `roundel run`."
        ) from None
    if not MPI.Is_initialized():
        MPI.Init_thread()
    comm = MPI.COMM_WORLD
    if comm.rank != launch.rank or launch.size not in (comm.size, UNKNOWN):
        library = MPI.Get_library_version().splitlines()[0][:60]
        size = "a job" if launch.size == UNKNOWN else launch.size
        raise StartupError(
            f"{launch.launcher} made this process rank {launch.rank} of {size}, but MPI "
            f"says {comm.rank} of {comm.size}: mpi4py uses another MPI ({library}).\n"
            "Use that MPI's own mpirun, or under srun give --mpi=pmix or --mpi=pmi2."
        )
    _abort_after_a_traceback()
    return comm


@functools.cache
def _abort_after_a_traceback() -> None:
    """MPI_Finalize waits for every rank, so one that has raised would never exit."""

    def check() -> None:
        if _exits.uncaught_error():
            from mpi4py import run

            run.set_abort_status(1)

    atexit.register(check)


def require_threads() -> None:
    from mpi4py import MPI

    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise StartupError(
            "Sending data over MPI needs MPI_THREAD_MULTIPLE, but MPI was started with less.\n"
            "Leave mpi4py.rc.thread_level alone, or leave out --mpi to use Gloo."
        )


def share_store(comm: Any, settings: Settings) -> tuple[stores.Store, str]:
    """A new store that the first rank of `comm` serves, and its address."""
    hosts = comm.gather(HostInfo.own())
    store = answer = None
    if comm.rank == 0:
        try:
            address = hosts[0].choose(hosts, None, settings.gloo_iface)
            store, port = stores.serve(address, comm.size)
            answer = address, port
        except StartupError as error:
            answer = error  # type: ignore[assignment]
    answer = comm.bcast(answer)
    if isinstance(answer, StartupError):
        raise answer
    address, port = answer
    return store or stores.connect(address, port, settings.start_timeout, "rank 0"), address
