"""Connects a group's GPUs through NCCL, and tries the connection before anything depends on it."""

import time
from collections.abc import Callable
from typing import Any

import torch

from roundel._engine.fault import Failure, Fault
from roundel._transport.cuda import nccl
from roundel._transport.cuda.topology import Topology

_ADVICE = """\
NCCL_DEBUG=INFO shows what NCCL tried. The usual causes:
- The wrong network interface, or a firewall. Set NCCL_SOCKET_IFNAME, as in `=eth0`.
- Slurm's --gpus-per-task or --gpu-bind hides a host's GPUs from each other. Use --gpus-per-node.
- The GPUs are MIG instances, which NCCL does not join. Give each rank a whole GPU.
- A container's /dev/shm is too small. Start it with --shm-size=1g."""


def could_not_connect(who: str, reason: object) -> Failure:
    return Failure(Fault("startup", f"{who} could not connect its GPU. {reason}\n{_ADVICE}"))


def connect(
    topology: Topology,
    position: int,
    algorithm: str,
    timeout: float,
    tell: Callable[[Any], list[Any]],
    communicators: list[nccl.Communicator],
) -> None:
    """Append this rank's communicators: that of all GPUs, and then that of its host.

    Every rank calls this. Each is appended as soon as it exists, so that it can be aborted.
    """
    gpu, host = topology.gpu_of(position), topology.host_of(position)
    of_host = topology.needs_host_nccl(position, algorithm)
    leads = position == 0, of_host and position == host[0]
    ids = tell([nccl.new_unique_id() if first else None for first in leads])
    if position != topology.gpus[gpu][0]:
        return
    communicators.append(everyone := nccl.Communicator(ids[0][0], gpu, len(topology.gpus), timeout))
    everyone.wait()
    _try(everyone, timeout)
    if of_host:
        own = nccl.Communicator(ids[host[0]][1], host.index(position), len(host), timeout)
        communicators.append(own)
        own.wait()


def _try(communicator: nccl.Communicator, timeout: float) -> None:
    """NCCL opens links at their first use, so only an exchange shows that they work."""
    size, device = communicator.size, torch.cuda.current_device()
    values = torch.full((2**12,), communicator.rank + 1, dtype=torch.int32, device=device)
    communicator.allreduce(values, values, "sum")
    done, deadline = torch.cuda.current_stream().record_event(), time.monotonic() + timeout
    while not done.query():
        communicator.poll()
        if time.monotonic() > deadline:
            raise nccl.ConnectTimeout(timeout)
        time.sleep(0.001)
    if set(values.tolist()) != {size * (size + 1) // 2}:
        raise ConnectionError(
            "A trial allreduce gave a wrong sum, as happens where PCIe's ACS or the IOMMU is on. "
            "Run `roundel doctor`, and try NCCL_P2P_DISABLE=1."
        )
