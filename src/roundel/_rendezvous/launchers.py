"""Reads which launcher started this process, and what it says of the job."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import psutil

from roundel import _memfd
from roundel._errors import StartupError
from roundel._log import log
from roundel._rendezvous import slurm
from roundel._settings import Settings

UNKNOWN = -1  # The size of a launch that only MPI can tell.

_TAKEN = "ROUNDEL_RANK_TAKEN"
_NO_LAUNCHER = "no launcher"  # The job id for a size of 1 that any shell or pod may have set.
# Launchers whose ranks meet through MPI, with their variables for the rank, size and job id.
_MPI_LAUNCHERS = [
    ("PMI_RANK", "PMI_SIZE", "PMI_JOBID"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ""),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", ""),
    ("PALS_RANKID", "", "PALS_APID"),
    ("ALPS_APP_PE", "", "ALPS_APP_ID"),
    ("PMIX_RANK", "", "PMIX_NAMESPACE"),
]


@dataclass(frozen=True)
class Launch:
    """This process's place in a job, as one launcher's variables give it."""

    launcher: Literal["roundel", "torchrun", "mpirun", "srun"]
    rank: int
    size: int
    job: str  # The same on all ranks, and different for jobs that run at the same time.
    one_host: bool = False  # Known to be so.
    store: tuple[str, int] | None = None  # The launcher's own, if it serves one.
    hosts: tuple[str, ...] = ()
    ordered: bool = True  # Whether rank 0's host is the first of `hosts`.
    port: int | None = None  # MASTER_PORT, if no launcher serves a store there.

    def mark(self) -> str:
        """A name for this rank of this job."""
        identity = repr((self.launcher, self.job, self.rank)).encode(errors="replace")
        return "roundel-rank-" + hashlib.sha256(identity).hexdigest()[:16]


class _HalfSet(StartupError):
    has_peers = False  # Whether the variables give a rank above 0.


def detect(settings: Settings, environ: Mapping[str, str] = os.environ) -> list[Launch]:
    """Every launch that the variables describe, innermost first: srun may start torchrun."""
    launches = _read(settings, environ)
    # A size of 1 may merely be inherited. It counts only if a launcher set it inside the larger
    # launch, as in `srun -n 8 roundel run -np 1`.
    at = next((at for at, launch in enumerate(launches) if launch.size != 1), 0)
    ones = [launch for launch in launches[:at] if launch.job != _NO_LAUNCHER]
    if at and not any(_started_inside(one, launches[at]) for one in ones):
        launches.insert(0, launches.pop(at))
    return launches


def _started_inside(inner: Launch, outer: Launch) -> bool:
    """Whether an ancestor of this process was a rank of `outer`, and not yet one of `inner`."""
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error, StartupError, ValueError):
            environ = ancestor.environ()
            theirs = _read(Settings.from_environment(environ), environ)
            if outer in theirs and inner not in theirs:
                return True
    return False


def _read(settings: Settings, environ: Mapping[str, str]) -> list[Launch]:
    env = {name: text.strip() for name, text in environ.items() if text.strip()}
    readers: list[Callable[[Mapping[str, str]], Launch | None]]
    readers = [partial(_roundel, settings), _torchrun, _open_mpi, _hydra, _srun]
    readers += [partial(_other_mpi, *names) for names in _MPI_LAUNCHERS]
    if "TORCHELASTIC_RUN_ID" in env:  # `roundel run` removes it, so torchrun came later.
        readers[:2] = readers[1::-1]
    launches: list[Launch] = []
    problems = []
    for reader in readers:
        try:
            launch = reader(env)
        except _HalfSet as problem:
            problems.append(problem)
            continue
        # Open MPI and others set PMIX_RANK beside variables that do give the size.
        if launch and (launch.size != UNKNOWN or all(e.launcher != "mpirun" for e in launches)):
            launches.append(launch)
    # Job scripts often export some of torchrun's variables and then call srun. So half a set is an
    # error only if no launcher explains it, and one of size 1 cannot explain a rank above 0.
    for half_set in problems:
        if all(e.size == 1 if half_set.has_peers else e.job == _NO_LAUNCHER for e in launches):
            raise half_set
    for launch in launches:
        if launch.size != UNKNOWN and not 0 <= launch.rank < launch.size:
            raise StartupError(
                f"The variables of {launch.launcher} make this process rank {launch.rank} of "
                f"{launch.size}, but ranks run from 0 to one less than the size."
            )
    return launches


def _complete(values: Mapping[str, object]) -> None:
    """Raise unless every variable has a value. The first is that of the rank."""
    if missing := [name for name, value in values.items() if value is None]:
        given = ", ".join(name for name in values if name not in missing)
        problem = _HalfSet(
            f"The launcher's variables are only half set: {given}, but not {', '.join(missing)}.\n"
            "Start the job with `roundel run`, torchrun, mpirun or srun; or, to run alone, unset "
            f"{given}."
        )
        problem.has_peers = next(iter(values.values())) not in (None, 0, "0")
        raise problem


def _numbers(env: Mapping[str, str], *names: str, also: tuple[str, ...] = ()) -> list[int]:
    _complete({name: env.get(name) for name in names + also})
    for name in names:
        if not (env[name].isascii() and env[name].isdigit() and len(env[name]) < 20):
            raise StartupError(f"{name} is {env[name][:80]!r}, but must be a whole number.")
    return [int(env[name]) for name in names]


def _roundel(settings: Settings, env: Mapping[str, str]) -> Launch | None:
    names = ("rank", "size", "gloo_rendezvous_addr", "gloo_rendezvous_port")
    rank, size, host, port = values = [getattr(settings, name) for name in names]
    if values == [None] * 4:
        return None
    if size == 1 and None in values:
        return Launch("roundel", rank or 0, 1, _NO_LAUNCHER)
    prefix = "ROUNDEL_" if any(f"ROUNDEL_{name.upper()}" in env for name in names) else "HOROVOD_"
    _complete({prefix + n.upper(): value for n, value in zip(names, values, strict=True)})
    return Launch("roundel", rank, size, f"{host} {port}", store=(host, port))


def _torchrun(env: Mapping[str, str]) -> Launch | None:
    if "RANK" not in env and "WORLD_SIZE" not in env:
        return None
    if env.get("WORLD_SIZE") == "1":
        return Launch("torchrun", 0, 1, env.get("TORCHELASTIC_RUN_ID", _NO_LAUNCHER))
    rank, size, port = _numbers(env, "RANK", "WORLD_SIZE", "MASTER_PORT", also=("MASTER_ADDR",))
    host = env["MASTER_ADDR"]
    job = f"{port} {size} {env.get('TORCHELASTIC_RUN_ID', '')}"
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return Launch("torchrun", rank, size, job, store=(host, port))
    # MASTER_ADDR=localhost does not mean one host: Kubeflow gives it to the master pod alone.
    one_host = env.get("LOCAL_WORLD_SIZE") == str(size)
    return Launch("torchrun", rank, size, job, one_host, hosts=(host,), port=port)


def _open_mpi(env: Mapping[str, str]) -> Launch | None:
    if "OMPI_COMM_WORLD_RANK" not in env and "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    rank, size = _numbers(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    job = " ".join(env.get(name, "") for name in ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"))
    return Launch("mpirun", rank, size, job, env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size))


def _hydra(env: Mapping[str, str]) -> Launch | None:
    """MPICH's and Intel's launcher. It gives no job id, but a host's ranks share one proxy."""
    if "MPI_LOCALNRANKS" not in env:
        return None
    rank, size = _numbers(env, "PMI_RANK", "PMI_SIZE")
    job = ""
    with contextlib.suppress(psutil.Error):
        job = next((str(p.pid) for p in psutil.Process().parents() if "pmi_proxy" in p.name()), "")
    return Launch("mpirun", rank, size, job, bool(job) and env["MPI_LOCALNRANKS"] == str(size))


def _srun(env: Mapping[str, str]) -> Launch | None:
    if slurm.runs_alone(env):
        return None
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID")
    rank, size, job, step = _numbers(env, *names, also=("SLURM_STEP_NODELIST",))
    try:
        hosts = tuple(slurm.expand(env["SLURM_STEP_NODELIST"]))
    except ValueError as error:
        raise StartupError(f"Cannot read SLURM_STEP_NODELIST: {error}") from None
    ordered = "arbitrary" not in env.get("SLURM_DISTRIBUTION", "")
    return Launch("srun", rank, size, f"{job}.{step}", len(hosts) == 1, None, hosts, ordered)


def _other_mpi(rank: str, size: str, job: str, env: Mapping[str, str]) -> Launch | None:
    """The arguments name variables, and are empty for one that the launcher does not set."""
    # Slurm's plug-ins for MPI set these too, and shells and batch scripts then inherit them.
    slurms = "SLURM_STEP_ID" in env and re.fullmatch(r"(slurm\.pmix\.)?\d+\.\d+", env.get(job, ""))
    if slurms or (rank not in env and size not in env):
        return None
    numbers = _numbers(env, rank, size) if size else [*_numbers(env, rank, also=(job,)), UNKNOWN]
    return Launch("mpirun", numbers[0], numbers[1], env.get(job, ""))


_marks: dict[tuple[int, str], int] = {}


def claim(settings: Settings) -> Launch | None:
    """The launch in which this process is a rank; None if it is on its own.

    A process that a rank starts inherits the variables, and must not take the rank's place. So a
    rank leaves marks: in its environment, and, for descendants that got theirs earlier, as the
    names of open files.
    """
    launches, pid = detect(settings), os.getpid()
    if all((pid, launch.mark()) in _marks for launch in launches):
        return launches[0] if launches else None
    holder, *inherited = os.environ.get(_TAKEN, "").split() or [""]
    taken = _marks_of_ancestors() | set(inherited if holder != str(pid) else ())
    free = [launch for launch in launches if launch.mark() not in taken]
    if not free:
        if launches[0].size != 1:
            log.warning(
                "init() was called in a process that rank %d started, so it gets a job of one. If "
                'a worker imported your script, move init() under `if __name__ == "__main__":`.',
                launches[0].rank,
            )
        return None
    if free[0].rank == 0 and free[0].size > 1 and any(e.job == _NO_LAUNCHER for e in free):
        log.warning(
            f"{free[0].launcher} started {free[0].size} ranks, so a size of 1 in the environment "
            "is ignored. For separate jobs of one, start each with `roundel run -np 1`."
        )
    for key in list(_marks):
        os.close(_marks.pop(key))
    for launch in free:
        _marks[pid, launch.mark()] = _memfd.create_or_temporary(launch.mark())
    os.environ[_TAKEN] = " ".join([str(pid), *(launch.mark() for launch in launches)])
    return free[0]


def _marks_of_ancestors() -> set[str]:
    marks = set()
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            with contextlib.suppress(OSError), os.scandir(f"/proc/{ancestor.pid}/fd") as files:
                for file in files:
                    with contextlib.suppress(OSError):
                        marks.add(os.readlink(file).removeprefix("/memfd:").partition(" ")[0])
    return marks
