"""Ranks that share a GPU: they map each other's outboxes, and their streams wait on counters.

The counters lie in host memory that all of them map. CUDA's interprocess events would order the
streams as well, but nothing can end a wait for one whose process has died, whereas the host can
always raise a counter. The outboxes come from the driver, because the memory of PyTorch's
allocator cannot be shared under all of its settings.
"""

import contextlib
import mmap
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel._transport.cpu import segment
from roundel._transport.cuda import driver
from roundel._transport.cuda.channels import SharedChannel

_DEVICE_MAP, _AT_LEAST = 2, 0  # Flags of the driver's calls.
_WRAP = 2**32  # Counters are compared in a circle.


class SharedGpu:
    """One rank's side. Each makes an `offer`, and then all `accept` the offers of all.

    Both raise OSError if the ranks cannot share memory. The stream's device must be current.
    """

    def __init__(
        self, rank: int, size: int, shape: tuple[int, int], stream: torch.cuda.Stream
    ) -> None:
        self._rank, self._size, self._shape, self._stream = rank, size, shape, stream
        self._peers = [peer for peer in range(size) if peer != rank]
        self._slot_bytes = segment.slot_size(size, 64)
        self._undo = contextlib.ExitStack()
        self._segment: Any = None
        self._counters: Any = None  # [reader * size + writer], written by the writer's stream.
        self._count = 0
        self._reading = False

    def offer(self) -> dict[str, Any]:
        driver.use_device_of(self._stream)
        self._memory = driver.call("cuMemAlloc", self._shape[0] * self._shape[1])
        self._undo.callback(driver.call, "cuMemFree", self._memory)
        offer: dict[str, Any] = {"memory": driver.export_memory(self._memory).hex()}
        for file in ("segment", "counters") if self._rank == 0 else ():
            fd, offer[file] = segment.create(self._size, self._slot_bytes)
            self._undo.callback(os.close, fd)
        return offer

    def accept(self, offers: list[dict[str, Any]], crowded: bool) -> SharedChannel:
        first, size = offers[0], self._size
        self._segment = segment.attach(
            first["segment"], self._rank, size, self._slot_bytes, crowded
        )
        with open(first["counters"]["path"], "r+b") as file:
            self._counters = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint32)
        pages = self._counters.ctypes.data
        driver.call("cuMemHostRegister", pages, self._counters.nbytes, _DEVICE_MAP)
        self._undo.callback(driver.call, "cuMemHostUnregister", pages)
        self._counters_at = int(driver.call("cuMemHostGetDevicePointer", pages, 0))
        self._signal()  # Not every platform lets a stream do this.
        slots = []
        for peer, offer in enumerate(offers):
            address = self._memory
            if peer != self._rank:
                address = driver.import_memory(bytes.fromhex(offer["memory"]))
                self._undo.callback(driver.call, "cuIpcCloseMemHandle", address)
            slots.append(self._wrap(int(address)))
        return SharedChannel(self._rank, slots, self._barrier)

    def _wrap(self, address: int) -> Tensor:
        layout = {"shape": self._shape, "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=layout)
        return torch.as_tensor(memory, device=self._stream.device)

    def _counter(self, reader: int, writer: int) -> int:
        return self._counters_at + 4 * (reader * self._size + writer)

    def _signal(self) -> None:
        self._count = count = (self._count + 1) % _WRAP
        stream = self._stream.cuda_stream
        driver.use_device_of(self._stream)
        for peer in self._peers:
            driver.call("cuStreamWriteValue32", stream, self._counter(peer, self._rank), count, 0)

    def _barrier(self) -> None:
        self._signal()
        self._reading = True
        # CUDA cannot see these waits, and may put any stream behind one. If a wait is queued only
        # after the write that ends it, no arrangement of streams and groups can form a cycle.
        self._segment.agree(0, 0)
        stream = self._stream.cuda_stream
        for peer in self._peers:
            counter = self._counter(self._rank, peer)
            driver.call("cuStreamWaitValue32", stream, counter, self._count, _AT_LEAST)

    def finish(self) -> None:
        """After an operation: have the stream tell the peers when it has read their outboxes."""
        if self._reading:
            self._reading = False
            self._signal()

    def in_use(self) -> bool:
        """Whether a peer may still read this rank's outboxes."""
        row = self._counters[self._rank * self._size :][: self._size].tolist()
        return any((row[peer] - self._count) % _WRAP > 2**31 for peer in self._peers)

    def abort(self) -> None:
        """End the host's wait. Safe from any thread."""
        if self._segment is not None:
            self._segment.abort()

    def release(self) -> None:
        """End the stream's waits. What it goes on to read is undefined. Safe from any thread."""
        for peer in self._peers:
            self._counters[self._rank * self._size + peer] = (self._count + 2**30) % _WRAP

    def close(self) -> None:
        """With the stream idle."""
        with contextlib.suppress(OSError):  # After an illegal access, every call fails.
            self._undo.close()
        self._segment = None
