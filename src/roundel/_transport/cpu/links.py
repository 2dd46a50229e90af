"""Point-to-point messages between ranks, over MPI or (in gloo.py) Gloo.

Links move bytes and do no arithmetic. That gives every dtype and op the same treatment on both,
and keeps the order of a sum independent of where in a fused buffer an element lies.
"""

import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor

from roundel._transport.tensor_list import as_bytes


class Link(Protocol):
    """Messages with one tag between two ranks arrive in order. Empty tensors are not sent."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> list[Any]: ...

    def receive(self, tensor: Tensor, peer: int, tag: int) -> list[Any]: ...

    def wait(self, transfers: Iterable[Any]) -> None: ...

    def abort(self) -> None: ...


class MpiLink:
    _LARGEST = 2**30  # Counts are 32-bit before MPI 4.
    _abandoned: list[Any] = []  # noqa: RUF012  MPI may yet write to the buffers of these.

    def __init__(self, parent: Any, members: Sequence[int], tag: int) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        everyone = parent.Get_group()
        group = everyone.Incl(list(members))
        self._comm = parent.Create_group(group, tag % 32767)
        group.Free()
        everyone.Free()
        # MPICH has about 2,000 communicators to give. At exit, MPI_Finalize frees them.
        weakref.finalize(self, self._comm.free).atexit = False
        self._unfinished: dict[int, Any] = {}
        self._aborted = False

    def send(self, tensor: Tensor, peer: int, tag: int) -> list[Any]:
        return self._start(self._comm.Isend, tensor, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> list[Any]:
        return self._start(self._comm.Irecv, tensor, peer, tag)

    def _start(self, call: Any, tensor: Tensor, peer: int, tag: int) -> list[Any]:
        data = as_bytes(tensor).numpy()
        starts = range(0, len(data), self._LARGEST)
        try:
            transfers = [call(data[at : at + self._LARGEST], peer, tag) for at in starts]
        except self._mpi.Exception as error:
            raise ConnectionError(f"MPI: {error}") from None
        self._unfinished.update((id(transfer), transfer) for transfer in transfers)
        return transfers

    def wait(self, transfers: Iterable[Any]) -> None:
        # MPI's own wait spins, and cannot be ended; it also moves data only while it is called.
        for transfer in transfers:
            began = time.monotonic()
            try:
                while not transfer.Test():
                    if self._aborted:
                        raise ConnectionError("the wait was aborted")
                    time.sleep(min((time.monotonic() - began) / 16, 0.002))
            except self._mpi.Exception as error:
                raise ConnectionError(f"MPI: {error}") from None
            del self._unfinished[id(transfer)]

    def abort(self) -> None:
        self._aborted = True
        self._abandoned.append(self._unfinished)
