"""The parent of a host's ranks. It ends their whole tree when it loses the launcher.

Orders arrive on stdin as lines of JSON. Events leave on stdout in the same way, each followed by
`size` raw bytes. The launcher sends this file's text over ssh to whichever Python 3 the host has,
so it may import nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import termios
import time
import tty
from collections.abc import Iterator
from fcntl import ioctl
from pathlib import Path
from struct import pack
from typing import Any

GREETING = b"roundel agent ready\n"  # What comes before it is the noise of a login script.

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_BACKLOG = 2**20  # With this much unsent, ranks wait for whoever reads their output.
_CLEANUP_TIME = 1.0  # For helpers to clean up in, such as multiprocessing's resource tracker.


class Agent:
    def __init__(self) -> None:
        self._prctl = ctypes.CDLL(None).prctl
        self._workers: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._streams: dict[int, tuple[str, str]] = {}
        self._unsent = bytearray(GREETING)
        self._keepalive: socket.socket | None = None
        self._paused = False
        # While it is bound and does not listen, only a server that asks for this port can have it.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("", 0))
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def serve(self) -> None:
        # Orphans are handed to this process, so not even a daemon leaves the tree.
        self._prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limits[1],) * 2)
        wakeup, waker = os.pipe()
        for fd in (1, waker):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(waker)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self.signal(signal.SIGTERM, None))
        route = os.environ.get("SSH_CONNECTION", "").split()[::2]  # The client, then this host.
        machine, port = socket.gethostname(), self._reserved.getsockname()[1]
        self._emit("hello", machine=machine, cores=usable_cores(), route=route, port=port)
        try:
            with contextlib.suppress(ConnectionError):
                self._follow_orders(wakeup)
        finally:
            self._end_descendants()
        with contextlib.suppress(OSError):
            for fd in list(self._streams):
                self._drain(fd)
            while self._unsent and select.select([], [1], [], _CLEANUP_TIME)[1]:
                del self._unsent[: os.write(1, self._unsent)]

    def _follow_orders(self, wakeup: int) -> None:
        parent, orders = os.getppid(), b""
        while os.getppid() == parent:  # A fork of a dead launcher may keep stdin open.
            poller = select.poll()
            forwarding = len(self._unsent) < _BACKLOG and not self._paused
            for fd in (0, wakeup, *(self._streams if forwarding else ())):
                poller.register(fd, select.POLLIN)
            if self._keepalive:
                poller.register(self._keepalive, select.POLLIN)
            if self._unsent:
                poller.register(1, select.POLLOUT)
            for fd, _ in poller.poll(1000):
                if fd == 0:
                    data = os.read(0, 2**16)
                    if not data:
                        return
                    *lines, orders = (orders + data).split(b"\n")
                    for order in map(json.loads, lines):
                        getattr(self, order.pop("do"))(**order)
                elif fd == 1:
                    del self._unsent[: os.write(1, self._unsent)]
                elif fd == wakeup:
                    os.read(wakeup, 4096)
                elif fd in self._streams:
                    self._forward(fd)
                else:
                    return
            self._reap()

    def watch(self, address: str, port: int, timeout: float, patience: float) -> None:
        """Hold a connection to the store, since sshd may take hours to notice a cut link.

        The launcher's kernel answers the probes, so a suspended launcher is not a lost one.
        """
        try:
            probe = socket.create_connection((address, port), timeout)
        except OSError as error:
            self._emit("error", text=f"cannot reach the launcher at {address} port {port}: {error}")
            return
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        interval = min(int(patience / 3) + 1, 32767)
        probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        self._keepalive = probe

    def spawn(
        self,
        worker: str,
        command: list[str],
        folder: str,
        variables: dict[str, str],
        inherit: bool,
        stdin: int | None,
        columns: dict[str, int | None],
    ) -> None:
        """Start a worker. A stream with `columns` gets a terminal of that width, else a pipe."""
        ends = {stream: _pipe_or_terminal(width) for stream, width in columns.items()}
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**(os.environ if inherit else {}), **variables},
                stdin=subprocess.DEVNULL if stdin is None else stdin,
                stdout=ends["stdout"][1],
                stderr=ends["stderr"][1],
                start_new_session=True,
                preexec_fn=self._prepare_child,
            )
        except OSError as error:
            what = f"enter the folder {folder}" if error.filename == folder else f"run {command[0]}"
            code = 127 if isinstance(error, FileNotFoundError) else 126
            self._emit("exit", worker=worker, code=code, how=f"could not {what}: {error.strerror}")
        else:
            self._workers[process.pid] = worker, process
            self._emit("started", worker=worker, pid=process.pid)
        for stream, (ours, theirs) in ends.items():
            os.close(theirs)
            os.set_blocking(ours, False)
            self._streams[ours] = worker, stream

    def _prepare_child(self) -> None:
        self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    def signal(self, number: int, worker: str | None) -> None:
        """Signal a worker's process group, or every worker's, as a terminal would."""
        for pid, (name, _) in list(self._workers.items()):
            if worker in (None, name):
                _kill(-pid, number)

    def pause_output(self, paused: bool) -> None:
        self._paused = paused

    def signal_tree(self, number: int) -> None:
        for pid in _descendants():
            _kill(pid, number)

    def find_stopped(self) -> None:
        """Report the processes in each worker's session that a signal has stopped."""
        stopped = [(pid, int(fields[3])) for pid, fields in _processes() if fields[0] == b"T"]
        processes = {
            name: [pid for pid, session in stopped if session == leader]
            for leader, (name, _) in self._workers.items()
        }
        self._emit("stopped", processes=processes)

    def _emit(self, event: str, data: bytes = b"", **facts: Any) -> None:
        header = json.dumps({"event": event, "size": len(data), **facts})
        self._unsent += header.encode() + b"\n" + data

    def _forward(self, fd: int) -> bool:
        try:
            data = os.read(fd, 2**16)
        except BlockingIOError:
            return False
        except OSError:  # A terminal's way to say that the other end is closed.
            data = b""
        if data:
            worker, stream = self._streams[fd]
            self._emit("output", data, worker=worker, stream=stream)
        else:
            del self._streams[fd]
            os.close(fd)
        return bool(data)

    def _drain(self, fd: int) -> None:
        for _ in range(32):  # More than a pipe holds; a helper may go on writing for ever.
            if not self._forward(fd):
                return

    def _reap(self) -> bool:
        """Report the workers that have ended, and return whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid in self._workers:
                worker, process = self._workers.pop(pid)
                killed = os.WIFSIGNALED(status)
                process.returncode = -os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)
                for fd in [fd for fd, (name, _) in self._streams.items() if name == worker]:
                    self._drain(fd)
                self._emit("exit", worker=worker, code=process.returncode, how=None)
                if process.returncode:
                    _kill(-pid, signal.SIGTERM)

    def _end_descendants(self) -> None:
        if not self._reap():
            return
        self.signal_tree(signal.SIGTERM)
        self.signal_tree(signal.SIGCONT)
        began = time.monotonic()
        while self._reap() and time.monotonic() - began < 30:  # One stuck in a driver never dies.
            if time.monotonic() - began > _CLEANUP_TIME:
                self.signal_tree(signal.SIGKILL)
            time.sleep(0.01)


def _pipe_or_terminal(columns: int | None) -> tuple[int, int]:
    if columns:
        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            ioctl(theirs, termios.TIOCSWINSZ, pack("4H", 24, columns, 0, 0))
            return ours, theirs
    return os.pipe()


def _kill(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _processes() -> Iterator[tuple[int, list[bytes]]]:
    """Each process, with the fields of its /proc/PID/stat: state, parent, group, session, ..."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if fields := Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split():
                yield int(name), fields


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, fields in _processes():
        children.setdefault(int(fields[1]), []).append(pid)
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's quota."""
    threads = os.sched_getaffinity(0)
    cores = len(threads)
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(siblings.format(thread)).read_text() for thread in threads})
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, max(quota // period, 1))
    return cores


if __name__ == "__main__":
    Agent().serve()
