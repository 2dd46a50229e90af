"""Runs a job of fixed size: every rank starts once, and the first failure ends them all."""

import re
import shlex
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from roundel import _descriptors
from roundel._errors import StartupError, name_ranks
from roundel._launch import hosts, mpirun
from roundel._launch.options import LaunchError, as_variables
from roundel._launch.output import ALL
from roundel._launch.workers import Exited, HostLost, Interrupted, WorkerPool, interruption

_GRACE = 3.0  # Peers of a failed rank raise within 2 s, and may have something to save.
_TRACEBACK = "Traceback (most recent call last):"
# A rank that ends with one of these has failed only because another did.
_CONSEQUENCE = re.compile(r"\b(PeerLostError|HorovodInternalError)\b")
# A rank that has saved a checkpoint on one of these exits with 128 + its number.
_SAVING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LINES_SHOWN = 60
_MPIRUN = "mpirun"


def supervise(
    pool: WorkerPool, command: Sequence[str], prepare: Callable[[], Mapping[str, str]] = dict
) -> list[int]:
    """Run `command` on every rank to its end, and return the workers' numbers by rank.

    `prepare` is called once the store is open, and returns more variables for the ranks.

    Raises:
        LaunchError: With the first cause, if the job cannot start or a rank fails.
    """
    options = pool.options
    places = hosts.place(options.hosts, options.ranks)
    counts = Counter(place.hostname for place in places)
    try:
        _descriptors.reserve_for_store(len(places))
    except StartupError as error:
        raise LaunchError(str(error)) from None
    if pool.settings.controller == "mpi":
        pool.connect(["localhost"])
        pool.open_store(towards=counts)
        _start_mpirun(pool, command, counts, prepare())
    else:
        pool.connect(counts)
        pool.open_store()
        _start_ranks(pool, command, places, prepare())
    if failures := _watch(pool):
        raise explain(failures, name_hosts=len(counts) > 1)
    return [place.rank for place in places]


def _start_ranks(
    pool: WorkerPool,
    command: Sequence[str],
    places: Sequence[hosts.Place],
    common: Mapping[str, str],
) -> None:
    counts = Counter(place.hostname for place in places)
    threads = {host: pool.threads_each(host, counts) for host in counts}
    indices = {host: index for index, host in enumerate(counts)}
    rendezvous = {"gloo_rendezvous_addr": pool.address, "gloo_rendezvous_port": pool.port}
    master, master_port = pool.master_endpoint(places[0].hostname)
    for place in places:
        variables = {**common, **as_variables(rendezvous | place._asdict())}
        if pool.options.torch_variables:
            variables |= {
                "RANK": str(place.rank),
                "WORLD_SIZE": str(place.size),
                "LOCAL_RANK": str(place.local_rank),
                "LOCAL_WORLD_SIZE": str(place.local_size),
                "GROUP_RANK": str(indices[place.hostname]),
                "MASTER_ADDR": master,
                "MASTER_PORT": str(master_port),
                # With True, no rank would serve a store at an address that the script chooses.
                "TORCHELASTIC_USE_AGENT_STORE": "False",
            }
        pool.spawn(
            str(place.rank),
            place.hostname,
            command,
            variables,
            threads=threads[place.hostname],
            label=str(place.rank),
            digits=len(str(len(places) - 1)),
            stdin=place.rank == 0,
        )


def _start_mpirun(
    pool: WorkerPool, command: Sequence[str], counts: Mapping[str, int], common: Mapping[str, str]
) -> None:
    exported = [*pool.carried_names(), *common]
    words, variables = mpirun.command(pool.options, counts, exported, pool.settings.gloo_iface)
    pool.note(shlex.join(words))
    threads = pool.threads_each("localhost", {"localhost": max(counts.values())})
    variables |= common
    pool.spawn(
        _MPIRUN, "localhost", [*words, *command], variables, threads=threads, label=ALL, stdin=True
    )


def _watch(pool: WorkerPool) -> list[Exited | HostLost]:
    """Wait until no worker runs, and return the failures that the launcher did not cause."""
    failures: list[Exited | HostLost] = []
    deadline = None
    while pool.running:
        news = pool.next(deadline and deadline - time.monotonic())
        if news is None:
            pool.stop(signal.SIGTERM)
            break
        if isinstance(news, Interrupted):
            pool.stop(signal.SIGINT if news.signal == signal.SIGINT else signal.SIGTERM)
            if not failures:
                raise interruption(news.signal)
            break
        if (isinstance(news, Exited) and news.code) or (
            isinstance(news, HostLost) and news.workers
        ):
            failures.append(news)
            deadline = deadline or time.monotonic() + _GRACE
    return failures


def explain(failures: Sequence[Exited | HostLost], name_hosts: bool) -> LaunchError:
    """The first cause. A rank that only lost a peer often exits sooner than that peer does."""
    cause = min(failures, key=_is_consequence)
    if isinstance(cause, HostLost):
        who = name_ranks(map(int, cause.workers))
        return LaunchError(f"Lost the host {cause.host}, with {who}: {cause.why}")
    status = cause.code if cause.code > 0 else 128 - cause.code
    if cause.worker == _MPIRUN:
        return LaunchError(f"The job failed: mpirun {cause.how}. The cause is above.", status)
    if cause.code - 128 in _SAVING_SIGNALS and _TRACEBACK not in _final_error(cause):
        name = signal.Signals(cause.code - 128).name
        return LaunchError(f"The job was ended by {name}: rank {cause.worker} {cause.how}.", status)
    where = f" (on {cause.host})" if name_hosts else ""
    text = f"The job failed because rank {cause.worker}{where} {cause.how}."
    if cause.code == -signal.SIGKILL:
        text += " If nobody killed it, the host may be out of memory: see `dmesg`."
    if words := _final_error(cause):
        text += f" Its last words:\n{words}"
    return LaunchError(text, status)


def _is_consequence(failure: Exited | HostLost) -> bool:
    return isinstance(failure, Exited) and bool(_CONSEQUENCE.search(_final_error(failure)))


def _final_error(failure: Exited) -> str:
    """The final traceback, or else the last few lines of stderr."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in failure.stderr.rstrip().split("\n")]
    starts = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    recent = starts and len(lines) - starts[-1] <= _LINES_SHOWN
    return "\n".join(lines[starts[-1] :] if recent else lines[-(_LINES_SHOWN if starts else 10) :])
