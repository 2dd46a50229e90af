"""Runs a job of fixed size: every rank starts once, and the first failure ends them all."""

import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from roundel._errors import name_ranks
from roundel._launch import hosts
from roundel._launch.crew import Crew, Exited, HostLost, Interrupted, interruption
from roundel._launch.options import LaunchError, as_variables

_GRACE = 3.0  # Peers of a failed rank raise within 2 s, and may have something to save.
_TRACEBACK = "Traceback (most recent call last):"
_CONSEQUENCE = re.compile(r"\b(PeerLostError|HorovodInternalError)\b")
_LINES_SHOWN = 60


def supervise(
    crew: Crew, command: Sequence[str], prepare: Callable[[], Mapping[str, str]] = dict
) -> int:
    """Run `command` on every rank to its end, and return how many ranks there were.

    `prepare` is called once the store is open, and returns more variables for the ranks.

    Raises:
        LaunchError: With the first cause, if the job cannot start or a rank fails.
    """
    options = crew.options
    if options.elasticity:
        raise LaunchError("This version cannot run elastic jobs. Give -np and fixed hosts.", 2)
    places = hosts.place(options.hosts, options.ranks)
    counts = Counter(place.hostname for place in places)
    crew.connect(counts)
    crew.open_store()
    rendezvous = {"gloo_rendezvous_addr": crew.address, "gloo_rendezvous_port": crew.port}
    common = {**prepare(), **as_variables(rendezvous | {"elastic": False})}
    threads = {host: crew.threads_each(host, counts) for host in counts}
    for place in places:
        crew.spawn(
            str(place.rank),
            place.hostname,
            command,
            common | as_variables(place._asdict()),
            threads=threads[place.hostname],
            label=str(place.rank),
            digits=len(str(len(places) - 1)),
            stdin=place.rank == 0,
        )
    if failures := _watch(crew):
        raise explain(failures, name_hosts=len(counts) > 1)
    return len(places)


def _watch(crew: Crew) -> list[Exited | HostLost]:
    """Wait until no worker runs, and return the failures that the launcher did not cause."""
    failures: list[Exited | HostLost] = []
    deadline = None
    while crew.running:
        news = crew.next(deadline and deadline - time.monotonic())
        if news is None:
            crew.stop(signal.SIGTERM)
            break
        if isinstance(news, Interrupted):
            crew.stop(signal.SIGINT if news.signal == signal.SIGINT else signal.SIGTERM)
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
    where = f" (on {cause.host})" if name_hosts else ""
    text = f"The job failed because rank {cause.worker}{where} {cause.how}."
    if cause.code == -signal.SIGKILL:
        text += " If nobody killed it, the host may be out of memory: see `dmesg`."
    if words := _last_words(cause):
        text += f" Its last words:\n{words}"
    return LaunchError(text, cause.code if cause.code > 0 else 128 - cause.code)


def _is_consequence(failure: Exited | HostLost) -> bool:
    return isinstance(failure, Exited) and bool(_CONSEQUENCE.search(_last_words(failure)))


def _last_words(failure: Exited) -> str:
    """The final traceback, or else the last few lines of stderr."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in failure.stderr.rstrip().split("\n")]
    starts = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    recent = starts and len(lines) - starts[-1] <= _LINES_SHOWN
    return "\n".join(lines[starts[-1] :] if recent else lines[-(_LINES_SHOWN if starts else 10) :])
