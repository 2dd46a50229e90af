"""Ranks in the environment that has MXNet, which the tests' own process cannot import.

Its NumPy cannot unpickle this one's arrays, so a rank's function makes those that it needs.
"""

import importlib
import multiprocessing
import os
import subprocess
from pathlib import Path

from tests.support.ranks import Pool, Worker

ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".venv-mxnet/bin/python"


class _OnRanks:
    """Stands for a module in a test's source, and is that module once it has reached a rank."""

    def __init__(self, name):
        self._name = name

    def __reduce__(self):
        return importlib.import_module, (self._name,)


mx = _OnRanks("mxnet")
hvd = _OnRanks("horovod.mxnet")


def environment(**variables):
    assert PYTHON.exists(), "Run `make .venv-mxnet/ready` first."
    quiet = {"MXNET_SUBGRAPH_VERBOSE": "0", "PYTHONWARNINGS": "ignore:A NumPy version"}
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])  # This checkout, whichever is installed.
    return os.environ | quiet | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables


class _Process(subprocess.Popen):
    """With the parts of `multiprocessing.Process` that a `Job` uses."""

    join = subprocess.Popen.wait
    exitcode = property(lambda self: self.returncode)


_SERVE = """
import sys
from multiprocessing.connection import Connection
import horovod.mxnet
from tests.support.ranks import _serve
_serve(Connection(int(sys.argv[1])))
"""


class MXNetWorker(Worker):
    def __init__(self):
        self.connection, theirs = multiprocessing.Pipe()
        sentinel, held = multiprocessing.Pipe(duplex=False)
        with theirs, held:
            self.process = _Process(
                [PYTHON, "-c", _SERVE, str(theirs.fileno())],
                env=environment(),
                pass_fds=[theirs.fileno(), held.fileno()],
            )
        self.process.sentinel = sentinel


class MXNetPool(Pool):
    def job(self, size, **options):
        self.release()
        self._workers += [MXNetWorker() for _ in range(size - len(self._workers))]
        return super().job(size, **options)
