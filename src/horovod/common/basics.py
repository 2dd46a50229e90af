"""The names that horovod.torch, horovod.tensorflow and horovod.mxnet have in common.

`__all__` lists them. `is_homogeneous` is here too, though not every adapter has it.
"""

import importlib.util
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

import roundel
from roundel import (
    Compression,
    ProcessSet,
    ReduceOp,
    add_process_set,
    cross_rank,
    cross_size,
    global_process_set,
    is_initialized,
    local_rank,
    local_size,
    rank,
    remove_process_set,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from roundel._adapter import runtime
from roundel._adapter.runtime import is_homogeneous as is_homogeneous

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

Average, Sum, Adasum, Min, Max, Product = map(int, ReduceOp)


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job that launched this process; without a launcher, start a job of one.

    `comm`, a list of ranks or an mpi4py communicator, makes a job of those ranks alone.
    Process sets can always be added later, so `process_sets="dynamic"` changes nothing.
    """
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(
                f'init: process_sets must be a list of ProcessSet or "dynamic", '
                f"not {process_sets!r:.80}."
            )
        process_sets = None
    if comm is None or (isinstance(comm, list | tuple) and not comm):
        roundel.init(process_sets or ())
    else:
        runtime.init_among(comm, process_sets or ())


def mpi_built() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def mpi_enabled() -> bool:
    """Whether MPI started the ranks, so that a script can use mpi4py beside Horovod's calls."""
    return is_initialized() and mpi_built() and runtime.started_by_mpirun()


def mpi_threads_supported() -> bool:
    """Whether several threads may call MPI at once. A ValueError unless `mpi_enabled()`."""
    if not mpi_enabled():
        raise ValueError(
            "mpi_threads_supported(): MPI is not enabled. Install mpi4py, start the job with "
            "mpirun or `horovodrun --mpi`, and call init() first."
        )
    from mpi4py import MPI

    return bool(MPI.Query_thread() == MPI.THREAD_MULTIPLE)


def gloo_built() -> bool:
    return dist.is_gloo_available()


def gloo_enabled() -> bool:
    """Whether the job runs without MPI."""
    return is_initialized() and not mpi_enabled()


def nccl_built() -> int:
    """NCCL's version as one number, such as 22703; 0 if PyTorch has no NCCL."""
    if not dist.is_nccl_available():
        return 0
    major, minor, patch = torch.cuda.nccl.version()[:3]
    return int(major * 10_000 + minor * 100 + patch)


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False
