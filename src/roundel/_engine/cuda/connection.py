"""Builds a group's CUDA transport, and sees that no GPU is left waiting for a lost peer."""

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._engine.cuda import serialization, startup
from roundel._engine.cuda.progress import Progress
from roundel._engine.fault import Failure
from roundel._engine.request import Request
from roundel._errors import name_ranks
from roundel._kernels.packers import fused_packer
from roundel._kernels.packing import Packer
from roundel._log import log
from roundel._rendezvous import addresses
from roundel._rendezvous.ranks import RankTable
from roundel._settings import Settings
from roundel._transport.base import HostTransport, Transport
from roundel._transport.cuda import driver, nccl
from roundel._transport.cuda.channels import SharedChannel
from roundel._transport.cuda.ipc import SharedGpu
from roundel._transport.cuda.staged import Staged
from roundel._transport.cuda.topology import Links, Topology

_TICK = 0.1
_DRAIN_SECONDS = 5.0  # For a stream to finish once its waits have been ended, and for NCCL to.


class Group(NamedTuple):
    ranks: Sequence[int]
    position: int
    rank_table: RankTable
    settings: Settings
    last_round_failed: Callable[[], bool]  # Whether a peer will never do its part of it.
    fail: Callable[[ConnectionError], None]  # Ends the group.


class Routes(NamedTuple):
    usual: Transport  # That of ROUNDEL_GPU_ALGORITHM.
    ordered: Transport


class GpuInfo(NamedTuple):
    gpu: str
    visible: int
    no_nccl: str | None  # Reasons.
    no_triton: str | None


def own_gpu_info(device: torch.device, alone: bool) -> GpuInfo:
    # To NCCL, one GPU under two host ids is two GPUs, so it is here too.
    gpu = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
    no_nccl = None if alone else nccl.missing()
    return GpuInfo(gpu.strip(), torch.cuda.device_count(), no_nccl, fused_packer(device).no_triton)


def crowding(ranks: Sequence[int], hosts: Sequence[str], infos: Sequence[GpuInfo]) -> str | None:
    """A warning, if ranks share a GPU although their host has one for each."""
    for host in dict.fromkeys(hosts):
        near = {r: info for r, h, info in zip(ranks, hosts, infos, strict=True) if h == host}
        gpus = [info.gpu for info in near.values()]
        visible = min(info.visible for info in near.values())
        if len(set(gpus)) < len(near) <= visible:
            gpu = max(gpus, key=gpus.count)
            who = name_ranks(rank for rank, info in near.items() if info.gpu == gpu)
            return (
                f"{who} share the GPU {gpu}, although {host} has {visible}. "
                "Put the model and the data on roundel.device()."
            )
    return None


@functools.cache
def _warn_once(text: str, detail: str) -> None:
    log.warning(text, detail)


class Connection:
    """The host returns from an operation before the GPU has done it, so a peer can be lost while
    only the GPU waits for it. A thread watches for that and for stalls, and ends the waits.
    """

    def __init__(self, group: Group, stream: torch.cuda.Stream) -> None:
        self.name = "host memory"  # What carries the data.
        self.routes: Routes | None = None  # Once it is open.
        self.capturable = False  # Whether an operation is nothing but work on the stream.
        self.is_prompt = False  # Whether a submitter should queue it itself: see the engine.
        self.sums_in_order = False  # Whether it is known that no sum's bits depend on fusion.
        self.nonfinite: Tensor | None = None
        self._group = group
        self._stream = stream
        self._who = f"rank {group.ranks[group.position]}"
        if len(group.rank_table.hosts) > 1:
            self._who += f" (on {group.rank_table.infos[group.ranks[group.position]].host})"
        self.progress = Progress(group.settings, f"the GPU of {self._who}")
        self._shared: SharedGpu | None = None
        self._communicators: list[nccl.Communicator] = []
        self._queuing: Request | None = None
        self._aborted = False  # No more operations will be queued.
        self._interrupted = False  # One was queued only in part, so the peers cannot finish it.
        self._disconnected = False  # The GPU's waits are being ended.
        self._closing = threading.Event()
        self._monitor = threading.Thread(target=self._watch, name="roundel-gpu", daemon=True)
        self._monitor.start()
        serialization.wait_without_the_gil()

    def _open(self, host: HostTransport) -> Routes:
        """Called by every rank together, with the stream current."""

        def tell(value: Any) -> list[Any]:
            return [json.loads(part) for part in host.exchange(json.dumps(value).encode())]

        ranks, position, rank_table, settings, *_ = self._group
        device = self._stream.device
        infos = [GpuInfo(*info) for info in tell(own_gpu_info(device, len(ranks) == 1))]
        hosts = [rank_table.infos[rank].host for rank in ranks]
        gpus = [info.gpu for info in infos]
        topology = Topology.of(gpus, hosts, settings.hierarchical_allreduce)
        shape = topology.shared_shape(settings.slot_bytes)
        if warning := crowding(ranks, hosts, infos):
            self._warn("%s", warning)

        problems = [info.no_nccl for info in infos] if topology.needs_nccl else []
        shared_channel = None
        if topology.needs_ipc and not any(problems):
            shared_channel, problems = self._share(topology, shape, tell)
        if problem := next(filter(None, problems), None):
            self._warn("CUDA tensors go through host memory, which is slower: %s", problem)
            self.sums_in_order = True
            return Routes(*[Staged(host, position)] * 2)
        if topology.needs_nccl:
            self._connect(topology, tell)

        # All or none, since the twin may round a quotient differently.
        packer = fused_packer(device)
        if reason := next(filter(None, (info.no_triton for info in infos)), None):
            self._warn("CUDA tensors are packed without Triton, which is slower: %s", reason)
            packer = Packer()
        if settings.debug:
            self.nonfinite = torch.zeros((), dtype=torch.int32, device=device)
        self.name = topology.name
        log.debug("%s: CUDA tensors on %s go by %s", name_ranks(ranks), device, self.name)
        self.capturable = not topology.needs_ipc
        self.is_prompt = topology.needs_ipc and not topology.needs_nccl and not settings.debug
        self.sums_in_order = topology.needs_ipc or not topology.needs_nccl
        everyone, of_host = [*self._communicators, None, None][:2]
        links = Links(shared_channel, everyone, of_host, device, shape[1])
        usual, ordered = (
            topology.route(position, links, algorithm, packer, self.nonfinite)
            for algorithm in (settings.gpu_algorithm, "ordered")
        )
        return Routes(usual, ordered)

    def _warn(self, text: str, detail: str) -> None:
        if self._group.position == 0:
            _warn_once(text, detail)

    def _share(
        self, topology: Topology, shape: tuple[int, int], tell: Callable[[Any], list[Any]]
    ) -> tuple[SharedChannel | None, list[str | None]]:
        """The shared channel of this rank's GPU, and each rank's reason for having none."""
        ranks, position, rank_table, *_ = self._group
        sharers = topology.gpus[topology.gpu_of(position)]
        shared_channel = offer = problem = shared = None
        if len(sharers) == 1:
            slots = torch.empty(shape, dtype=torch.uint8, device=self._stream.device)
            shared_channel = SharedChannel(0, [slots], lambda: None)
        elif not (problem := rank_table.infos[ranks[position]].no_shared_memory):
            shared = self._shared = SharedGpu(
                sharers.index(position), len(sharers), shape, self._stream
            )
            try:
                offer = shared.offer()
            except OSError as error:
                problem = f"CUDA IPC failed: {error}"
        offers = tell(offer)
        if shared and all(offers[peer] for peer in sharers):
            try:
                crowded = rank_table.crowded(ranks[position])
                shared_channel = shared.accept([offers[peer] for peer in sharers], crowded)
            except OSError as error:
                problem = f"CUDA IPC failed: {error}"
        problems = tell(problem)
        if shared and any(problems):
            self._stream.synchronize()
            self._shared = None
            shared.close()
        return shared_channel, problems

    def _connect(self, topology: Topology, tell: Callable[[Any], list[Any]]) -> None:
        ranks, position, rank_table, settings, *_ = self._group
        # A job on one host stays off the network, and an interface that the user named is obeyed.
        address = rank_table.infos[ranks[position]].address
        chosen = settings.gloo_iface or addresses.is_loopback(address)
        algorithm, timeout = settings.gpu_algorithm, settings.start_timeout
        try:
            with nccl.preferring(addresses.interface_of(address) if chosen else None):
                startup.connect(topology, position, algorithm, timeout, tell, self._communicators)
        except ConnectionError as error:
            raise startup.could_not_connect(self._who, error) from None

    def _check(self) -> None:
        if self._aborted or self._disconnected:
            raise ConnectionError("the GPU's transport was aborted")

    def operate(self, first: Request, host: HostTransport, work: Callable[[Routes], None]) -> None:
        """`work` queues the batch that begins with `first`. The first call opens the connection."""
        self._queuing = first
        try:
            self._check()
            self.routes = self.routes or self._open(host)
            work(self.routes)
            if self._shared:
                self._shared.finish()
            if self._disconnected:
                self._check()
        except BaseException as error:
            self._interrupted = True
            if isinstance(error, nccl.ConnectTimeout):
                raise startup.could_not_connect(self._who, error) from None
            raise
        finally:
            self._queuing = None

    def abort(self) -> None:
        """End the host's waits. What is queued goes on if it can: a peer may just have finished."""
        self._aborted = True
        self._interrupted |= self._queuing is not None
        if shared := self._shared:
            shared.abort()

    def _watch(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            torch.cuda.set_device(self._stream.device)
            driver.ignore_captures()
        while not self._closing.wait(_TICK):
            if not self._disconnected:
                self._check_errors()
            self._disconnected = (
                self._disconnected or self._interrupted or self._group.last_round_failed()
            )
            if self._disconnected:
                self._end_waits()

    def _check_errors(self) -> None:
        request, communicators = self._queuing, self._communicators
        try:
            # While the connection opens, its errors are for the thread that opens it.
            ready = all(c.poll() for c in communicators) if self.routes else not communicators
            connecting = request.label if request and not ready else None
            with contextlib.suppress(RuntimeError):  # After an illegal access, every call fails.
                if fault := self.progress.review(time.monotonic(), connecting):
                    log.error("%s", fault.text)  # The program may make no further call.
                    raise Failure(fault)
        except ConnectionError as error:
            self._group.fail(error)
            self._interrupted = True

    def _end_waits(self) -> None:
        if self.routes and self._shared:  # Again and again, since peers' streams also write there.
            self._shared.release()
        for communicator in self._communicators:
            communicator.abort()

    def close(self) -> None:
        """Wait until neither this GPU nor a peer needs anything of this rank, and free it all."""
        shared = self._shared if self.routes else None
        began = intact = time.monotonic()
        with contextlib.suppress(RuntimeError):  # After an illegal access, every call fails.
            while not self._stream.query() or (shared and shared.in_use()):
                now = time.monotonic()
                intact = intact if self._disconnected else now
                if now - intact > _DRAIN_SECONDS:  # Freeing memory would wait for the stream.
                    return self._closing.set()
                time.sleep(min((now - began) / 8, 0.01))
        self._closing.set()
        self._monitor.join(_DRAIN_SECONDS)
        if self._interrupted:
            self._end_waits()
        for communicator in self._communicators:
            communicator.close()
            communicator.join(_DRAIN_SECONDS)
        if self._shared:
            with torch.cuda.device(self._stream.device):
                self._shared.close()
