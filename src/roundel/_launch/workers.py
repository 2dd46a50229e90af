"""The workers of one job, with their hosts, their store and their output.

A pool has no policy, and does not know ranks: hosts and workers may come and go at any time, and
whoever drives it decides what an ending means.
"""

import contextlib
import math
import os
import queue
import re
import secrets
import signal
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from roundel import _debugger
from roundel._errors import StartupError, name_ranks
from roundel._exits import describe_exit
from roundel._launch.options import LaunchError, Options, UsageError, as_variables
from roundel._launch.output import Console
from roundel._launch.remote.connection import Connection, Event
from roundel._launch.signed import SECRET_VARIABLE
from roundel._rendezvous import addresses, stores

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # Schedulers warn of pre-emption with these.
_HOST_TIMEOUT = 30.0
_READER_GRACE = 5.0
_PAUSE_AT = 2**20  # With this much output unread, the workers are made to wait for its reader.
_DROP_AT = 2**26  # Those that are being stopped must not wait, so output beyond this is dropped.
# These describe the launcher's own login or machine, and would be wrong on another.
_NOT_CARRIED = re.compile(
    r"_|HOME|HOST|HOSTNAME|USER|LOGNAME|SHELL|SHLVL|MAIL|OLDPWD|TMPDIR|DISPLAY|XAUTHORITY"
    r"|KRB5CCNAME|SLURMD_NODENAME|XDG_RUNTIME_DIR|(SSH|DBUS|XDG_SESSION)_.*"
    r"|SLURM_(STEP_ID|PROCID)|(PMIX?|OMPI_COMM_WORLD)_RANK"
)
# These would place a worker in the job, if any, that the launcher itself is a rank of.
_OUTER = re.compile(
    r"(ROUNDEL|HOROVOD)_(RANK|SIZE|HOSTNAME|ELASTIC|GLOO_RENDEZVOUS_.*|DEBUGGER_INPUT)"
    r"|TORCHELASTIC_.*|(LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE"
)


@dataclass(frozen=True)
class Exited:
    worker: str
    host: str
    code: int  # As `subprocess` gives it.
    how: str  # Completes a sentence that begins with "rank 3".
    stderr: str  # The end of it.


@dataclass(frozen=True)
class HostReady:
    host: str


@dataclass(frozen=True)
class HostLost:
    host: str
    why: str
    workers: list[str]  # Those that were running. No `Exited` follows for them.


@dataclass(frozen=True)
class Interrupted:
    signal: signal.Signals


@dataclass(frozen=True)
class StoppedProcesses:
    host: str
    by_worker: dict[str, list[int]]  # The process ids, for every worker that runs there.


News = Exited | HostReady | HostLost | Interrupted | StoppedProcesses


class WorkerPool:
    """Use it in a `with` block, from one thread. Nothing that it started outlives the block.

    Call `connect`, then `open_store`, then `spawn` and `next` for as long as the job lasts.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.settings = options.resolved_settings()
        self.secret = secrets.token_hex(32)
        self.running: dict[str, str] = {}  # Each worker's host.
        self.hosts: dict[str, Connection] = {}
        self._environment = {
            name: text for name, text in options.environment().items() if not _OUTER.fullmatch(name)
        }
        given = any(self._environment.get(name) for name in as_variables({"start_timeout": 0}))
        self._host_timeout = self.settings.start_timeout if given else _HOST_TIMEOUT
        self._deadlines: dict[str, float] = {}  # Of the hosts that are yet to answer.
        self._watching: set[Connection] = set()
        self._inbox: queue.SimpleQueue[tuple[Connection | None, Event]] = queue.SimpleQueue()
        self._handlers: dict[int, Any] = {}
        self._paused: set[Connection] = set()  # These agents forward no output for now.
        self._stopping = False
        self._signal: signal.Signals | None = None  # The first that was to end the job.
        self._signalled_at = math.inf

    def __enter__(self) -> Self:
        self.console = Console(self.options, lambda: self._on_signal(signal.SIGPIPE))
        if threading.current_thread() is threading.main_thread():
            for number in (*_ENDING_SIGNALS, *_PASSED_SIGNALS, signal.SIGTSTP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            for connection in self.hosts.values():
                connection.hang_up()
            deadline = time.monotonic() + 10
            for connection in self.hosts.values():
                connection.finish(max(deadline - time.monotonic(), 0))
            self._close_console(failed=failure is not None)
        finally:
            vars(self).pop("store", None)  # Closes its port now, not at the next collection.
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _close_console(self, failed: bool) -> None:
        """A job that succeeded loses no output, however long its reader pauses.

        Otherwise the reader gets a few seconds, and less than the stop timeout.
        """
        failed_at = time.monotonic() if failed else math.inf
        grace = min(self.options.stop_timeout / 2, _READER_GRACE)
        self.console.close(lambda: time.monotonic() < min(failed_at, self._signalled_at) + grace)
        if self._signal and self.console.backlog and not failed:
            raise interruption(self._signal)

    def add_host(self, host: str) -> None:
        """Start reaching a host. `HostReady` or `HostLost` follows within the start timeout."""
        self._deadlines[host] = time.monotonic() + self._host_timeout
        self.hosts[host] = Connection(host, self.options, self.settings.peer_timeout, self._hear)

    def connect(self, hosts: Iterable[str]) -> None:
        """Reach all of `hosts`, before any worker runs, or raise with each one that failed."""
        for host in hosts:
            self.add_host(host)
        failures: list[str] = []
        while self._deadlines:
            # Once the job cannot start, wait only for the hosts that fail in the same way.
            news = self.next(1 if failures else None)
            if isinstance(news, Interrupted):
                raise interruption(news.signal)
            if isinstance(news, HostLost):
                failures.append(f"Cannot start ranks on {news.host}: {news.why}")
            if news is None:
                break
        if failures:
            advice = "`ssh HOST true` must work from here without a password or a question."
            raise LaunchError("\n".join([*failures, advice]))

    def open_store(self, towards: Iterable[str] = ()) -> None:
        """Serve the store where the connected hosts, and any named in `towards`, can reach it."""
        remote = [c for c in self.hosts.values() if not c.local]
        targets = [name for name in towards if not addresses.is_this_host(name)]
        targets += [end for c in remote for end in (*c.hello["route"][1:], c.host)]
        try:
            self.address = addresses.choose(targets, self.settings.gloo_iface)
            self.store, self.port = stores.serve(self.address)
        except StartupError as error:
            raise LaunchError(str(error)) from None
        self.note(f"the rendezvous is at {self.address} port {self.port}")

    def master_endpoint(self, host: str) -> tuple[str, int]:
        """An address of `host` that the others reach, and a port there that is kept for a rank."""
        connection = self.hosts[host]
        reached_at = connection.hello["route"][1:] or [host.rpartition("@")[2]]
        return self.address if connection.local else reached_at[0], connection.hello["port"]

    def threads_each(self, host: str, workers: Mapping[str, int]) -> int:
        """A worker's share of `host`'s cores, given how many workers each host has."""
        hello = self.hosts[host].hello
        same = [name for name in workers if self.hosts[name].hello["machine"] == hello["machine"]]
        return max(int(hello["cores"]) // sum(workers[name] for name in same), 1)

    def spawn(
        self,
        worker: str,
        host: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        threads: int,
        label: str,
        digits: int = 1,
        stdin: bool = False,
    ) -> None:
        """Start a worker on a host that is ready. `worker` is an id that is never used again.

        It gets the launcher's folder and environment, the secret, and `variables`. Its output is
        tagged with `label`. When it ends, the store's key roundel/ended/WORKER says how. With
        `stdin` it reads the launcher's input. The others of this host do so only in a debugger,
        or if that is a terminal.
        """
        connection, environment = self.hosts[host], self._environment
        if not connection.local:
            environment = {k: v for k, v in environment.items() if not _NOT_CARRIED.fullmatch(k)}
            if connection not in self._watching:
                self._watching.add(connection)
                timeouts = {"timeout": self._host_timeout, "patience": self.settings.peer_timeout}
                connection.order("watch", address=self.address, port=self.port, **timeouts)
        defaults = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
        if connection.local:
            defaults[_debugger.INPUT_VARIABLE] = f"/proc/{os.getpid()}/fd/0"
        columns = self.console.add(worker, label, digits)
        self.running[worker] = host
        connection.order(
            "spawn",
            worker=worker,
            command=list(command),
            folder=_working_folder(),
            variables={**defaults, **environment, **variables, SECRET_VARIABLE: self.secret},
            inherit=not connection.local,
            stdin=connection.stdin if stdin or os.isatty(0) else None,
            columns=columns,
        )

    def carried_names(self) -> list[str]:
        """The variables that a worker must pass on, if it starts ranks on other hosts itself."""
        names = [name for name in self._environment if not _NOT_CARRIED.fullmatch(name)]
        return sorted({*names, "OMP_NUM_THREADS", "PYTHONUNBUFFERED", SECRET_VARIABLE})

    def signal(self, number: int, worker: str | None = None) -> None:
        """Signal a worker, or all of them, together with the helpers in their process groups."""
        for connection in self._ready():
            connection.order("signal", number=number, worker=worker)

    def find_stopped(self, host: str) -> None:
        """Ask a host that is ready which processes are stopped. `StoppedProcesses` follows."""
        self.hosts[host].order("find_stopped")

    def stop(self, number: int) -> None:
        """Ask every worker to end. Those that outlast the stop timeout or a Ctrl-C are killed."""
        self._stopping = True
        self.console.limit_backlog(_DROP_AT)
        self.signal(number)
        self._signal_trees(signal.SIGCONT)
        timeout = self.options.stop_timeout
        if self._await_exits(timeout) and self.running:
            self.console.say(
                f"Killing {self._name_running()}, still running {timeout:g} s after "
                f"{signal.Signals(number).name}. If saving takes longer, raise --stop-timeout."
            )
        for _ in range(2):  # A process may fork while the first SIGKILL is on its way.
            if self.running:
                self._signal_trees(signal.SIGKILL)
                self._await_exits(1)

    def _await_exits(self, timeout: float) -> bool:
        """Wait until no worker runs. Returns False if a Ctrl-C ends the wait."""
        deadline = time.monotonic() + timeout
        while self.running and (left := deadline - time.monotonic()) > 0:
            if self.next(left) == Interrupted(signal.SIGINT):
                return False
        return True

    def _name_running(self) -> str:
        if not all(map(str.isdecimal, self.running)):
            return ", ".join(self.running)
        ranks = name_ranks(map(int, self.running))
        return ranks.replace("rank", "worker") if self.options.elasticity else ranks

    def note(self, text: str) -> None:
        if self.options.verbose:
            self.console.say(text)

    def next(self, timeout: float | None = None) -> News | None:
        """The next thing that happens, or None if nothing does within `timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            self._pace_output()
            try:
                # Python runs a handler only once this thread wakes, if another took the signal.
                wait = min(max(deadline - time.monotonic(), 0), 0.02 if self._paused else 0.2)
                if news := self._interpret(*self._inbox.get(timeout=wait)):
                    return news
            except queue.Empty:
                for host in [h for h, due in self._deadlines.items() if time.monotonic() > due]:
                    why = f"no answer within {self._host_timeout:g} s (--start-timeout)."
                    return self._lose(self.hosts[host], why)
                if time.monotonic() >= deadline:
                    return None

    def _congested(self) -> bool:
        return self.console.backlog > _PAUSE_AT and not self._stopping

    def _pace_output(self) -> None:
        """Hold output back at the agents, whose news of exits then still gets through."""
        paused = set(self._ready() if self._congested() else ())
        for connection in paused ^ self._paused:
            connection.order("pause_output", paused=connection in paused)
        self._paused = paused

    def _interpret(self, connection: Connection | None, event: Event) -> News | None:
        if connection is None:
            return self._handle_signal(event["signal"])
        host, kind = connection.host, event["event"]
        if self.hosts.get(host) is not connection or kind == "output":
            return None  # The host has been given up, or the event was only to wake this thread.
        if kind == "hello":
            connection.hello = event
            del self._deadlines[host]
            return HostReady(host)
        if kind == "started":
            self.note(f"worker {event['worker']} is process {event['pid']} on {host}")
            return None
        if kind == "exit":
            how = event["how"] or describe_exit(event["code"])
            self._record_ending(event["worker"], how)
            return Exited(event["worker"], host, event["code"], how, event["stderr"])
        if kind == "stopped":
            return StoppedProcesses(host, event["processes"])
        if kind == "error":
            advice = "Check the firewall, or choose another interface with --network-interface."
            return self._lose(connection, f"it {event['text']}\n{advice}")
        return self._lose(connection, event["text"])

    def _lose(self, connection: Connection, why: str) -> HostLost:
        host = connection.host
        del self.hosts[host]
        self._deadlines.pop(host, None)
        connection.hang_up()
        connection.finish(2)
        workers = [worker for worker, place in self.running.items() if place == host]
        for worker in workers:
            self._record_ending(worker, "was lost with its host")
        return HostLost(host, why, workers)

    def _record_ending(self, worker: str, how: str) -> None:
        del self.running[worker]
        self.store.set(f"roundel/ended/{worker}", how)
        self.note(f"worker {worker} {how}")

    def _handle_signal(self, number: int) -> Interrupted | None:
        if number in _PASSED_SIGNALS:
            self.signal(number)
        elif number == signal.SIGTSTP:
            self._signal_trees(signal.SIGSTOP)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # Returns on `fg`.
            signal.signal(number, self._on_signal)
            self._signal_trees(signal.SIGCONT)
        else:
            return Interrupted(signal.Signals(number))
        return None

    def _ready(self) -> list[Connection]:
        return [connection for connection in self.hosts.values() if connection.hello]

    def _signal_trees(self, number: int) -> None:
        for connection in self._ready():
            connection.order("signal_tree", number=number)

    def _hear(self, connection: Connection, event: Event, data: bytes) -> None:
        if event["event"] == "output":
            self.console.feed(event["worker"], event["stream"], data)
            if connection in self._paused or not self._congested():
                return  # Otherwise `next` must wake, and pause it.
        elif event["event"] == "exit":
            event["stderr"] = self.console.retire(event["worker"])
        self._inbox.put((connection, event))

    def _on_signal(self, number: int, _: object = None) -> None:
        if number in _ENDING_SIGNALS and not self._signal:
            self._signal, self._signalled_at = signal.Signals(number), time.monotonic()
        self._inbox.put((None, {"signal": number}))


def interruption(number: signal.Signals) -> LaunchError:
    return LaunchError(f"The job was ended by {number.name}.", 128 + number, number)


def _working_folder() -> str:
    """By the name that the shell has for it, since a mount point may differ between hosts."""
    with contextlib.suppress(KeyError, OSError):
        if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], "."):
            return os.environ["PWD"]
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("The working folder no longer exists.") from None
