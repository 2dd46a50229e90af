"""Ranks in the environment that has MXNet, which the tests' own process cannot import.

Its NumPy cannot unpickle this one's arrays, so a rank's function makes those that it needs.
"""

import importlib

from tests.support.side_workers import ROOT, SidePool, side_environment, side_python

PYTHON = ROOT / ".venv-mxnet/bin/python"
_QUIET = {"MXNET_SUBGRAPH_VERBOSE": "0"}


class _OnRanks:
    """Stands for a module in a test's source, and is that module once it has reached a rank."""

    def __init__(self, name):
        self._name = name

    def __reduce__(self):
        return importlib.import_module, (self._name,)


mx = _OnRanks("mxnet")
hvd = _OnRanks("horovod.mxnet")


def environment(**variables):
    side_python("mxnet")
    return side_environment(**_QUIET | variables)


class MXNetPool(SidePool):
    def __init__(self):
        super().__init__("mxnet", ["horovod.mxnet"], **_QUIET)
