"""The route of `cpu/quantized.py` for CUDA tensors, with NCCL inside and between the hosts."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._kernels.packing import Packer, PaddedList
from roundel._kernels.quantize import Format
from roundel._kernels.reduction import Reduction
from roundel._transport.base import Transport
from roundel._transport.cpu.quantized import QuantizedRoute, Quantizing, Task
from roundel._transport.cuda.channels import Channel, MessageChannel, SendRecv
from roundel._transport.cuda.nccl_route import NcclRoute
from roundel._transport.hierarchy import Hierarchy
from roundel._transport.tensor_list import TensorList


def on_gpus(
    transport: Transport, on_cpus: Quantizing, hosts: Sequence[Sequence[int]], device: torch.device
) -> Quantizing:
    """The route beside `transport`. Unless NCCL joins `hosts` as such, it is by host memory."""
    if not isinstance(transport, NcclRoute):
        return _Staged(on_cpus)
    channel, send_recv = transport.channel, transport.communicator.send_recv
    if transport.levels:
        plan, within = transport.levels.plan, transport.levels.within
    elif len(hosts) == channel.size:
        plan = Hierarchy(hosts, channel.rank, 1)
        within = MessageChannel(0, [channel.rank], send_recv, device, channel.capacity)
    else:
        return _Staged(on_cpus)
    length = channel.capacity // 8  # A chunk is small, since five are alive at a time.
    local = _Host(within, transport.packer)
    return QuantizedRoute(plan, local, _Link(send_recv), device, length, length)


class _Host:
    """The GPUs of this rank's host, as a `HostLevel`."""

    def __init__(self, channel: Channel, packer: Packer) -> None:
        self._channel, self._packer = channel, packer

    def scatter_reduced(
        self, source: TensorList, start: int, counts: Sequence[int], target: Tensor, how: Reduction
    ) -> None:
        def fill(flat: Tensor) -> None:
            pieces, places = zip(*source.beside(start, flat), strict=True)
            torch._foreach_copy_(places, pieces)

        if terms := self._channel.scatter(fill, source.dtype, counts, how.op):
            self._packer.unpack(PaddedList([target]), 0, terms, how)

    def gather_into(
        self, source: Tensor | None, counts: Sequence[int], target: TensorList, start: int
    ) -> None:
        """Only packets are gathered, so the elements are bytes."""
        assert source is not None
        target.write(start, self._channel.gather(source, counts))


class _Link:
    """NCCL as a `Link`. Transfers start when they are waited for, together and in the stream.

    All ranks wait for the two ends of a message at the same point, so no tags are needed.
    """

    def __init__(self, send_recv: SendRecv) -> None:
        self._send_recv = send_recv

    def send(self, tensor: Tensor, peer: int, tag: int) -> list[Any]:
        return [(True, (tensor, peer))] if tensor.numel() else []

    def receive(self, tensor: Tensor, peer: int, tag: int) -> list[Any]:
        return [(False, (tensor, peer))] if tensor.numel() else []

    def wait(self, transfers: Iterable[Any]) -> None:
        if transfers := list(transfers):
            sends = [message for sending, message in transfers if sending]
            self._send_recv(sends, [message for sending, message in transfers if not sending])

    def abort(self) -> None:
        """The waits are NCCL's, and are ended there."""


class _Staged:
    def __init__(self, on_cpus: Quantizing) -> None:
        self._on_cpus = on_cpus

    def reduce(self, tasks: Sequence[Task], how: Reduction, form: Format) -> None:
        for task in tasks:
            sources = [source.cpu() for source in task.sources]
            results = [torch.empty_like(target, device="cpu") for target in task.targets]
            self._on_cpus.reduce([task._replace(sources=sources, targets=results)], how, form)
            for target, result in zip(task.targets, results, strict=True):
                target.copy_(result)
