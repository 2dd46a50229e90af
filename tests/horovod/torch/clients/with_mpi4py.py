"""A program that uses mpi4py beside Horovod, to be started by mpirun on three ranks."""

import sys

import torch
from mpi4py import MPI

import horovod.torch as hvd

if __name__ == "__main__":
    world = MPI.COMM_WORLD
    x, half = torch.tensor(2**world.rank), world.Split(world.rank % 2)
    parity = hvd.ProcessSet(half)
    hvd.init(world, [parity])
    outcome = {
        "queries": (hvd.mpi_enabled(), hvd.mpi_threads_supported(), hvd.gloo_enabled()),
        "set": (parity.ranks, hvd.allreduce(x, op=hvd.Sum, process_set=parity).item()),
    }
    hvd.shutdown()
    hvd.init(comm=half)
    outcome["job"] = (hvd.rank(), hvd.allreduce(x, op=hvd.Sum).item())
    torch.save(outcome, f"{sys.argv[1]}/{world.rank}.pt")
