"""Reads which launcher started this process, and what it says of the job."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import psutil

from roundel import _memfd
from roundel._errors import StartupError
from roundel._log import log
from roundel._rendezvous import addresses, slurm
from roundel._settings import Settings

_TAKEN = "ROUNDEL_RANK_TAKEN"
_SPECIAL_STEPS = 0xFFFFFFF0  # From here on, Slurm's batch, extern and interactive steps.


@dataclass(frozen=True)
class Launch:
    launcher: Literal["roundel", "torchrun", "mpirun", "srun"]
    rank: int
    size: int
    job: str  # The same on all ranks, and different for jobs that run at the same time.
    one_host: bool = False  # Known to be so.
    store: tuple[str, int] | None = None  # The launcher's own, if it serves one.
    hosts: tuple[str, ...] = ()  # Rank 0's comes first, ...
    ordered: bool = True  # ... unless this is False.

    def mark(self) -> str:
        identity = repr((self.launcher, self.job, self.rank)).encode(errors="replace")
        return "roundel-rank-" + hashlib.sha256(identity).hexdigest()[:16]


class _HalfSet(StartupError):
    pass


def detect(settings: Settings, environ: Mapping[str, str] = os.environ) -> list[Launch]:
    """Every launch that the variables describe, innermost first: srun may start torchrun."""
    env = {name: text.strip() for name, text in environ.items() if text.strip()}
    readers: list[Callable[[Mapping[str, str]], Launch | None]]
    readers = [lambda env: _roundel(env, settings), _torchrun, _open_mpi, _hydra, _srun, _other_pmi]
    if "TORCHELASTIC_RUN_ID" in env:  # `roundel run` removes it, so torchrun came later.
        readers[:2] = readers[1::-1]
    launches, problems = [], []
    for reader in readers:
        try:
            if launch := reader(env):
                launches.append(launch)
        except _HalfSet as problem:
            problems.append(str(problem))
    # Job scripts often export some of torchrun's variables and then call srun.
    if problems and all(launch.job == "alone" for launch in launches):
        raise StartupError(problems[0])
    for launch in launches:
        if not 0 <= launch.rank < launch.size:
            raise StartupError(
                f"The variables of {launch.launcher} make this process rank {launch.rank} of "
                f"{launch.size}, but ranks run from 0 to one less than the size."
            )
    return launches


def _complete(values: Mapping[str, object]) -> None:
    if missing := [name for name, value in values.items() if value is None]:
        given = ", ".join(name for name in values if name not in missing)
        raise _HalfSet(
            f"The launcher's variables are only half set: {given}, but not {', '.join(missing)}.\n"
            "Start the job with `roundel run`, torchrun, mpirun or srun; or, to run alone, unset "
            f"{given}."
        )


def _numbers(env: Mapping[str, str], *names: str, also: tuple[str, ...] = ()) -> list[int]:
    _complete({name: env.get(name) for name in names + also})
    for name in names:
        if not (env[name].isascii() and env[name].isdigit() and len(env[name]) < 20):
            raise StartupError(f"{name} is {env[name][:80]!r}, but must be a whole number.")
    return [int(env[name]) for name in names]


def _roundel(env: Mapping[str, str], settings: Settings) -> Launch | None:
    names = ("rank", "size", "gloo_rendezvous_addr", "gloo_rendezvous_port")
    rank, size, host, port = values = [getattr(settings, name) for name in names]
    if values == [None] * 4:
        return None
    if size == 1 and None in values:
        return Launch("roundel", rank or 0, 1, "alone")
    prefix = "ROUNDEL_" if any(f"ROUNDEL_{name.upper()}" in env for name in names) else "HOROVOD_"
    _complete({prefix + n.upper(): value for n, value in zip(names, values, strict=True)})
    return Launch("roundel", rank, size, f"{host} {port}", store=(host, port))


def _torchrun(env: Mapping[str, str]) -> Launch | None:
    if "RANK" not in env and "WORLD_SIZE" not in env:
        return None
    if env.get("WORLD_SIZE") == "1":
        return Launch("torchrun", 0, 1, "alone")
    rank, size, port = _numbers(env, "RANK", "WORLD_SIZE", "MASTER_PORT", also=("MASTER_ADDR",))
    host = env["MASTER_ADDR"]
    served = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    one_host = (
        env.get("LOCAL_WORLD_SIZE") == str(size)
        or host == "localhost"
        or addresses.is_loopback(host)
    )
    job = f"{port} {size} {env.get('TORCHELASTIC_RUN_ID', '')}"
    return Launch("torchrun", rank, size, job, one_host, (host, port) if served else None, (host,))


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
    # A batch script and an interactive shell have SLURM_PROCID and SLURM_NTASKS too, yet are alone.
    if "SLURM_STEP_ID" not in env or "SLURM_PTY_PORT" in env:
        return None
    if env["SLURM_STEP_ID"].startswith("-") or _numbers(env, "SLURM_STEP_ID")[0] >= _SPECIAL_STEPS:
        return None
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID")
    rank, size, job, step = _numbers(env, *names, also=("SLURM_STEP_NODELIST",))
    try:
        hosts = tuple(slurm.expand(env["SLURM_STEP_NODELIST"]))
    except ValueError as error:
        raise StartupError(f"Cannot read SLURM_STEP_NODELIST: {error}") from None
    ordered = "arbitrary" not in env.get("SLURM_DISTRIBUTION", "")
    return Launch("srun", rank, size, f"{job}.{step}", len(hosts) == 1, None, hosts, ordered)


def _other_pmi(env: Mapping[str, str]) -> Launch | None:
    if "PMI_RANK" not in env and "PMI_SIZE" not in env:
        return None
    rank, size = _numbers(env, "PMI_RANK", "PMI_SIZE")
    return Launch("mpirun", rank, size, "")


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
        if launches[0].size > 1:
            log.warning(
                "init() was called in a process that rank %d started, so it gets a job of one. If "
                'a worker imported your script, move init() under `if __name__ == "__main__":`.',
                launches[0].rank,
            )
        return None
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
