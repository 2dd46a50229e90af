"""Ranks in a side environment, for packages that cannot live beside those of the main one."""

import multiprocessing
import os
import subprocess
from pathlib import Path

from tests.support.ranks import Pool, Worker

ROOT = Path(__file__).parents[2]

_SERVE = """
import importlib, sys
from multiprocessing.connection import Connection
for module in sys.argv[2:]:
    importlib.import_module(module)
from tests.support.ranks import _serve
_serve(Connection(int(sys.argv[1])))
"""


def side_python(name):
    python = ROOT / f".venv-{name}/bin/python"
    assert python.exists(), f"Run `make .venv-{name}/ready` first."
    return python


def side_environment(**variables):
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])  # This checkout, whichever is installed.
    quiet = {"PYTHONWARNINGS": "ignore:A NumPy version"}
    return os.environ | quiet | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables


class _Process(subprocess.Popen):
    """With the parts of `multiprocessing.Process` that a `Job` uses."""

    join = subprocess.Popen.wait
    exitcode = property(lambda self: self.returncode)


class _SideWorker(Worker):
    def __init__(self, name, imports, variables):
        self.connection, theirs = multiprocessing.Pipe()
        sentinel, held = multiprocessing.Pipe(duplex=False)
        with theirs, held:
            self.process = _Process(
                [side_python(name), "-c", _SERVE, str(theirs.fileno()), *imports],
                env=side_environment(**variables),
                pass_fds=[theirs.fileno(), held.fileno()],
            )
        self.process.sentinel = sentinel


class SidePool(Pool):
    """Its workers run in `.venv-NAME` with these variables, and import `imports` first."""

    def __init__(self, name, imports=(), **variables):
        super().__init__()
        self._recipe = name, imports, variables

    def job(self, size, **options):
        self.release()
        self._workers += [_SideWorker(*self._recipe) for _ in range(size - len(self._workers))]
        return super().job(size, **options)
