"""Test hosts: namespaces with their own name, network and /etc/hosts, joined by a switch.

    with Cluster(2, rate="1gbit") as cluster:
        a, b = cluster.hosts
        subprocess.run(a.command("ping", b.name))
        cluster.job([2, 2]).run(work)
        b.cut()

Each namespace is held by a process that ends with this one, so none has a name and nothing is
left after `kill -9`. They share the machine's files and processes, and cannot reach its network.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.ranks import Job, Worker

_CLONE_FS = 0x200
_libc = ctypes.CDLL(None, use_errno=True)


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise OSError(f"{' '.join(command)}: {done.stderr.strip()}")


@functools.cache
def unavailable():
    """Why hosts cannot be made here, or None if they can."""
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"{', '.join(missing)} must be installed"
    script = "ip link add one type veth peer name two && ip link add three type bridge"
    try:
        _run("unshare", "--net", "--uts", "--mount", "sh", "-c", script)
    except OSError as error:
        return f"network namespaces cannot be made: {error}"
    return None


def require(problem):
    """Skip a test for what this machine lacks. In CI, which must lack nothing, fail it."""
    import pytest

    if problem:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)


def _join(path):
    with open(path) as namespace:
        if _libc.setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")


@dataclass(frozen=True)
class Host:
    """Its interface to the others is eth0. It can be pickled, and so sent to a worker."""

    name: str
    address: str
    pid: int  # Of the process that holds its namespaces.
    switch: "Host | None"

    def command(self, *words):
        """The command line that runs `words` on this host, in the folder that it is started in."""
        enter = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount"]
        return ["sh", "-c", f'exec {" ".join(enter)} env -C "$PWD" "$@"', "sh", *map(str, words)]

    def run(self, *words, **options):
        _run(*self.command(*words), **options)

    def enter(self):
        """Move the calling thread here for good, with the threads and processes that it starts."""
        folder = os.getcwd()
        _libc.unshare(_CLONE_FS)
        for kind in ("net", "uts", "mnt"):
            _join(f"/proc/{self.pid}/ns/{kind}")
        os.chdir(folder)

    @contextlib.contextmanager
    def network(self):
        """The sockets that this thread makes inside the block belong to this host."""
        with open("/proc/thread-self/ns/net") as home:
            _join(f"/proc/{self.pid}/ns/net")
            try:
                yield
            finally:
                _join(f"/proc/self/fd/{home.fileno()}")

    def bytes_sent(self):
        """All that has left through eth0, headers included."""
        table = Path(f"/proc/{self.pid}/net/dev").read_text()
        return int(table.partition("eth0:")[2].split()[8])

    def processes(self):
        """The live processes on this host."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == own:
                    found.append(process)
        return found

    def cut(self):
        """Lose every packet to and from this host without a word, as a dead switch would."""
        self.switch.run("ip", "link", "set", self.name, "nomaster")

    def mend(self):
        self.switch.run("ip", "link", "set", self.name, "master", "switch")


class Cluster:
    """`count` hosts named node0, node1, ..., and a `switch` with an address of its own.

    `rate`, in the notation of `tc`, limits each direction of each host's link. With `debian`,
    each host resolves its own name to 127.0.1.1, as a stock Debian or Ubuntu does.
    """

    def __init__(self, count, *, rate=None, debian=False):
        self._count, self._rate, self._debian = count, rate, debian
        self._workers = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        require(unavailable())
        with self._cleanup as cleanup:
            self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.switch = self._make("switch", "10.77.0.254", None)
            self.hosts = [
                self._make(f"node{n}", f"10.77.0.{n + 1}", self.switch) for n in range(self._count)
            ]
            self._wire()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self.end_job()
        self._cleanup.close()

    def _make(self, name, address, switch):
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._cleanup.enter_context(holder)
        self._cleanup.callback(holder.kill)
        if not holder.stdout.readline():
            raise OSError("unshare failed")
        host = Host(name, address, holder.pid, switch)
        self._cleanup.callback(_kill_all, host)
        return host

    def _wire(self):
        shape = f"root tbf rate {self._rate} burst 128kb latency 100ms"
        script = ["ip link add switch type bridge", "ip link set switch up"]
        script += [f"ip address add {self.switch.address}/24 dev switch"]
        for host in self.hosts:
            script += [
                f"ip link add {host.name} type veth peer name eth0 netns {host.pid}",
                f"ip link set {host.name} master switch up",
            ]
            script += [f"tc qdisc add dev {host.name} {shape}"] * bool(self._rate)
        self._configure(self.switch, script)
        for host in self.hosts:
            script = [f"ip address add {host.address}/24 dev eth0", "ip link set eth0 up"]
            self._configure(host, script + [f"tc qdisc add dev eth0 {shape}"] * bool(self._rate))

    def _configure(self, host, script):
        lines = ["127.0.0.1 localhost"]
        for other in (self.switch, *self.hosts):
            address = "127.0.1.1" if self._debian and other is host else other.address
            lines.append(f"{address} {other.name}")
        names = self._folder / host.name
        names.write_text("\n".join(lines) + "\n")
        start = [f"hostname {host.name}", f"mount --bind {names} /etc/hosts", "ip link set lo up"]
        host.run("sh", "-ec", "\n".join(start + script))

    def job(self, counts, **options):
        """A `Job` of new workers, `counts[i]` on host i, with its store on the switch."""
        self.end_job()
        places = [host for host, n in zip(self.hosts, counts, strict=True) for _ in range(n)]
        self._workers = [Worker() for _ in places]
        for worker, host in zip(self._workers, places, strict=True):
            worker.send(Host.enter, [host])
        for worker in self._workers:
            worker.connection.poll(120)
            assert (outcome := worker.receive()) is None, outcome
        with self.switch.network():
            return Job(self._workers, address=self.switch.address, **options)

    def end_job(self):
        while self._workers:
            self._workers.pop().kill()


def _kill_all(host):
    """End what a test has left on one of its own hosts."""
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()
