"""Runs a benchmark on the ranks of a new job on this host."""

import argparse
import functools
import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from roundel._job import lifecycle
from roundel._launch.api import run_function
from roundel._launch.arguments import number
from roundel._launch.options import LaunchError, Options

# Open MPI's refusals are meant for clusters. MPICH has none, and ignores these.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
positive = number(int, 1)


def add_ranks_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-np", "--num-proc", type=positive, default=2, metavar="N", help="ranks (default 2)"
    )


def run_on_ranks(work: Callable[[], Any], ranks: int) -> Any:
    """Rank 0's result of `work()`, which runs after `init()`."""
    try:
        return run_function(_in_job, [work], options=Options(ranks))[0]
    except LaunchError as error:
        raise SystemExit(str(error)) from None


def run_beside_mpi(work: Callable[[Any], Any], ranks: int) -> Any:
    """Like `run_on_ranks`, under mpirun: `work` gets mpi4py's `MPI`, or None if there is none.

    `work` must be picklable by name, and its result must fit JSON.
    """
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    mpirun = shutil.which("mpirun", path=folders)
    if not mpirun or not importlib.util.find_spec("mpi4py"):
        return run_on_ranks(functools.partial(work, None), ranks)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work").write_bytes(pickle.dumps(work))
        command = [mpirun, "-np", str(ranks), sys.executable, "-m", __name__, folder]
        if status := subprocess.run(command, env=_OPEN_MPI | dict(os.environ)).returncode:
            raise SystemExit(f"The benchmark failed: {mpirun} exited with status {status}.")
        return json.loads(Path(folder, "result").read_text())


def _in_job(work: Callable[[], Any]) -> Any:
    lifecycle.init()
    result = work()
    lifecycle.shutdown()
    return result


def _under_mpirun(folder: str) -> None:
    from mpi4py import MPI

    torch.set_num_threads(1)
    result = _in_job(functools.partial(pickle.loads(Path(folder, "work").read_bytes()), MPI))
    if MPI.COMM_WORLD.rank == 0:
        Path(folder, "result").write_text(json.dumps(result))


if __name__ == "__main__":
    _under_mpirun(sys.argv[1])
