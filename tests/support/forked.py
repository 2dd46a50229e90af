"""A pool whose workers are forked, and so start in milliseconds. The driver is the real one."""

import contextlib
import os
import signal
import sys
import types
from multiprocessing.connection import wait

import cloudpickle
import psutil

from roundel._exits import describe_exit
from roundel._launch.elastic import driver
from roundel._launch.options import Elasticity, Options
from roundel._launch.workers import Exited, StoppedProcesses
from roundel._rendezvous import stores
from tests.support.ranks import Ended, Raised, Worker


def _be_worker(variables, task):
    os.environ.update(variables)
    return cloudpickle.loads(task)()


class _Connection:
    hello = True


class ForkedPool:
    """`on_poll(pool)` is called whenever the driver waits. `results` are by worker number."""

    def __init__(self, options, on_poll):
        self.options, self.settings = options, options.resolved_settings()
        self.said, self.results, self.running, self.hosts = [], {}, {}, {}
        self.console = types.SimpleNamespace(say=self.said.append)
        self.note = self.said.append
        self._on_poll, self._asked = on_poll, []

    def connect(self, hosts):
        for host in hosts:
            self.add_host(host)

    def add_host(self, host):
        self.hosts[host] = _Connection()

    def open_store(self, towards):
        self.address = "127.0.0.1"
        self.store, self.port = stores.serve(self.address)

    def threads_each(self, host, workers):
        return 1

    def spawn(self, worker, host, command, variables, **_):
        self.running[worker] = process = Worker()
        process.host = host
        process.send(_be_worker, [self.options.environment() | variables, command])

    def signal(self, number, worker):
        os.kill(self.running[worker].process.pid, number)

    def find_stopped(self, host):
        self._asked.append(host)

    def _stopped_on(self, host):
        stopped = {name: [] for name, worker in self.running.items() if worker.host == host}
        for name, pids in stopped.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.running[name].process.pid)
                pids += [process.pid] * (process.status() == psutil.STATUS_STOPPED)
        return StoppedProcesses(host, stopped)

    def stop(self, number):
        while self.running:
            self.running.popitem()[1].kill()

    def next(self, timeout):
        self._on_poll(self)
        if self._asked:
            return self._stopped_on(self._asked.pop())
        ready = wait([process.connection for process in self.running.values()], timeout)
        for name, process in self.running.items():
            if process.connection in ready:
                del self.running[name]
                outcome = self.results[int(name)] = process.receive()
                process.kill()
                code, trace = 0, ""
                if isinstance(outcome, Ended):
                    code = outcome.code
                elif isinstance(outcome, Raised) and not isinstance(outcome.error, SystemExit):
                    code, trace = 1, outcome.trace
                    print(trace, file=sys.stderr)
                return Exited(name, process.host, code, describe_exit(code), trace)
        return None


def run_elastic(function, ranks, *, hosts=None, settings=None, on_poll=lambda pool: None, **wishes):
    """The results of the last generation, by rank, and the pool."""
    settings = {"elastic_timeout": 120} | (settings or {})
    pool = ForkedPool(Options(ranks, hosts or {}, Elasticity(**wishes), settings), on_poll)
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    try:
        members = driver.drive(pool, cloudpickle.dumps(function))
    finally:
        pool.stop(signal.SIGKILL)
    return [pool.results[number] for number in members], pool
