"""Times contenders in turns on the ranks of a job, so that noise falls on all of them alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from roundel._collectives.objects import allgather_object, broadcast_object
from roundel._collectives.verbs import moving, reducing
from roundel._job.lifecycle import current_job, device
from roundel._rendezvous.addresses import interface_of, listen

_served: list[dist.Store] = []  # Peers may still read one when rank 0 has destroyed its group.

Contenders = Mapping[str, Callable[[], object]]


def interleave(
    contenders: Contenders, *, turns: int = 15, turn_seconds: float = 0.02
) -> dict[str, float]:
    """Seconds for one call of each: the median of what `take_turns` finds."""
    return medians(take_turns(contenders, turns=turns, turn_seconds=turn_seconds))


def medians(times: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in times.items()}


def take_turns(
    contenders: Contenders, *, turns: int, turn_seconds: float = 0.02
) -> dict[str, list[float]]:
    """Seconds for one call of each, in each turn: the slowest rank's mean.

    Every rank calls this with the same names. A turn repeats a call for about `turn_seconds`.
    """

    def turn(call: Callable[[], object], repeats: int) -> float:
        moving.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        own = torch.tensor((time.perf_counter() - began) / repeats, device="cpu")
        return reducing.allreduce(own, op="max").item()

    repeats = {}
    for name, call in contenders.items():
        turn(call, 1)
        once = turn(call, 1)
        repeats[name] = max(1, round(turn_seconds / turn(call, 5))) if once < turn_seconds else 1
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for index in range(turns):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            times[name].append(turn(contenders[name], repeats[name]))
    return times


def pytorch_store() -> dist.Store:
    """A new TCPStore for the job's ranks, which rank 0 serves on the job's interface alone."""
    rendezvous = current_job("pytorch_store()").rendezvous
    if rendezvous.rank:
        return dist.TCPStore(*broadcast_object(("", 0)))
    listener = listen(rendezvous.address)
    place = rendezvous.address, listener.getsockname()[1]
    store = dist.TCPStore(
        *place, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    broadcast_object(place)
    _served.append(store)
    return store


def start_gloo(backend: str = "gloo") -> None:
    """Make torch.distributed's default group among the job's ranks, with Gloo on its interface."""
    rendezvous = current_job("start_gloo()").rendezvous
    store = pytorch_store()
    os.environ["GLOO_SOCKET_IFNAME"] = interface_of(rendezvous.address)
    dist.init_process_group(backend, store=store, rank=rendezvous.rank, world_size=rendezvous.size)


def start_nccl() -> int:
    """As `start_gloo`, with NCCL. Returns how many ranks use this rank's GPU.

    NCCL refuses ranks that share a GPU. Each then poses as its own host, and they use sockets.
    """
    job = current_job("start_nccl()")
    torch.cuda.set_device(device())
    gpus = allgather_object(str(torch.cuda.get_device_properties(device()).uuid))
    if len(set(gpus)) < len(gpus):
        os.environ["NCCL_HOSTID"] = f"rank{job.rank}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface_of(job.rendezvous.address)}")
    start_gloo("nccl")
    return gpus.count(gpus[job.rank])
