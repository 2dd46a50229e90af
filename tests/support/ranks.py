"""Runs functions on real ranks.

Workers are forked from a server that has imported PyTorch once, so one starts in milliseconds.
A `Job` plays the launcher for some of them: it holds the store and reports how workers end.
"""

import contextlib
import inspect
import io
import marshal
import multiprocessing
import os
import signal
import sys
import time
import traceback
import types
from dataclasses import dataclass
from multiprocessing.connection import wait

import cloudpickle
import torch

import roundel
from roundel._exits import describe_exit
from roundel._rendezvous import stores

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "roundel._api", __name__])


@dataclass
class Raised:
    """The outcome of a rank whose function raised."""

    error: BaseException
    trace: str


@dataclass
class Ended:
    """The outcome of a rank whose process ended."""

    code: int


def _serve(connection):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` makes it ignored.
    with contextlib.suppress(EOFError):
        while True:
            task = connection.recv_bytes()
            try:
                function, args = cloudpickle.loads(task)
                reply = cloudpickle.dumps(function(*args))
            except BaseException as error:
                trace = traceback.format_exc()
                try:
                    cloudpickle.loads(reply := cloudpickle.dumps(Raised(error, trace)))
                except Exception:
                    reply = cloudpickle.dumps(Raised(RuntimeError(repr(error)), trace))
            connection.send_bytes(reply)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj):
        if isinstance(obj, types.CodeType):  # Keeps file names, for tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class Worker:
    def __init__(self):
        self.connection, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=[theirs])
        self.process.start()
        theirs.close()

    def send(self, function, args):
        module = inspect.getmodule(function)
        if module and module.__name__.rpartition(".")[2].startswith("test_"):
            cloudpickle.register_pickle_by_value(module)  # Keeps pytest's assertion messages.
        _Pickler(task := io.BytesIO()).dump((function, args))
        self.connection.send_bytes(task.getvalue())

    def receive(self):
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return cloudpickle.loads(self.connection.recv_bytes())
        self.process.join()
        return Ended(self.process.exitcode)

    def kill(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def _set_environment(everyone, rank):
    for name in [name for name in os.environ if name.startswith(("ROUNDEL_", "HOROVOD_"))]:
        del os.environ[name]
    os.environ.update(everyone[rank])


def _leave():
    roundel.shutdown()
    sys.stderr.flush()


class Job:
    """`hosts` gives each rank's host name; `settings` become ROUNDEL_ variables."""

    def __init__(self, workers, hosts=None, *, address="127.0.0.1", init=True, **settings):
        self.workers = workers
        self.size = len(workers)
        self.healthy = True
        self.store, port = stores.serve(address)
        common = {"size": self.size, "gloo_rendezvous_addr": address, "gloo_rendezvous_port": port}
        common |= {"start_timeout": 120} | settings
        everyone = [
            {f"ROUNDEL_{name.upper()}": str(value) for name, value in (common | own).items()}
            for rank in range(self.size)
            for own in [{"rank": rank} | ({"hostname": hosts[rank]} if hosts else {})]
        ]
        self.run(_set_environment, everyone, pass_rank=True)
        if init:
            self.run(roundel.init)

    def start(self, function, *args, pass_rank=False):
        """Start `function(*args)` on every rank, or `function(*args, rank)`."""
        for rank, worker in enumerate(self.workers):
            worker.send(function, (*args, rank) if pass_rank else args)

    def collect(self, ranks=None, *, timeout=240, patience=None):
        """The outcome of each of `ranks`: a value, `Raised` or `Ended`.

        With `patience`, the other ranks get only that long after one has failed.
        """
        ranks = range(self.size) if ranks is None else ranks
        outcomes, deadline = {}, time.monotonic() + timeout
        watched = {self.workers[rank].connection: rank for rank in range(self.size)}
        watched |= {self.workers[rank].process.sentinel: rank for rank in range(self.size)}
        was_healthy, self.healthy = self.healthy, False
        while any(rank not in outcomes for rank in ranks):
            ready = wait(list(watched), max(deadline - time.monotonic(), 0))
            if not ready:
                late = [rank for rank in ranks if rank not in outcomes]
                raise AssertionError(f"ranks {late} did not finish\n{_failures(outcomes)}")
            rank = watched[ready[0]]
            watched = {source: r for source, r in watched.items() if r != rank}
            outcome = outcomes[rank] = self.workers[rank].receive()
            if isinstance(outcome, Ended):
                self.store.set(f"roundel/ended/{rank}", describe_exit(outcome.code))
            if patience and isinstance(outcome, Ended | Raised):
                deadline = min(deadline, time.monotonic() + patience)
        self.healthy = was_healthy and len(outcomes) == self.size and not _failures(outcomes)
        return [outcomes[rank] for rank in ranks]

    def attempt(self, function, *args, pass_rank=False, timeout=240):
        """Run `function` on every rank, and return the outcomes, failures included."""
        self.start(function, *args, pass_rank=pass_rank)
        return self.collect(timeout=timeout)

    def run(self, function, *args, pass_rank=False, timeout=240):
        """Run `function` on every rank, and return the results. A failure fails the test."""
        self.start(function, *args, pass_rank=pass_rank)
        results = self.collect(timeout=timeout, patience=3)
        if failures := _failures(dict(enumerate(results))):
            raise AssertionError(failures)
        return results


def _failures(outcomes):
    return "\n".join(
        f"--- rank {rank} ---\n{outcome.trace if isinstance(outcome, Raised) else outcome}"
        for rank, outcome in outcomes.items()
        if isinstance(outcome, Raised | Ended)
    )


class Pool:
    """Workers that serve one job after another. They are replaced after any failure."""

    def __init__(self):
        self._workers = []
        self._job = None

    def job(self, layout, **options):
        """`layout` is a number of ranks on one host, or a host name for each rank, as in "aab"."""
        self.release()
        size, hosts = (layout, None) if isinstance(layout, int) else (len(layout), layout)
        self._workers += [Worker() for _ in range(size - len(self._workers))]
        try:
            self._job = Job(self._workers[:size], hosts, **options)
        except BaseException:
            self.close()
            raise
        return self._job

    def release(self):
        job, self._job = self._job, None
        if job and job.healthy:
            job.attempt(_leave, timeout=30)
        if job and not job.healthy:
            self.close()

    def close(self):
        for worker in self._workers:
            worker.kill()
        self._workers, self._job = [], None
