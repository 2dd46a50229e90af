"""Ranks that have found a common store, and the swapping of small JSON values through it."""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from roundel._rendezvous import stores
from roundel._rendezvous.addresses import HostInfo
from roundel._rendezvous.polling import attempts

T = TypeVar("T")


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    size: int
    store: dist.Store | None = None  # Empty, and this job's alone. None for a rank on its own.
    address: str = "127.0.0.1"  # Where this rank listens, and nowhere else.
    # A launcher that outlives the ranks sets key str(worker) here to how that process ended, as
    # words to follow "rank 3": "was killed by SIGKILL". `worker` is the rank unless given.
    endings: dist.Store | None = None
    worker: str | None = None
    communicator: Any = None  # mpi4py's, with the same ranks, if data is to travel over MPI.
    slot: int | None = None  # In an elastic job: a local rank that lasts while others come and go.
    continues: bool = False  # Whether this is a later generation of an elastic job.


def swap(
    store: dist.Store,
    topic: str,
    rank: int,
    members: Sequence[int],
    value: Any,
    timeout: float,
    check: Callable[[list[int]], None] = lambda absent: None,
) -> list[Any]:
    """Every member's `value`. During a long wait, `check(absent ranks)` may raise to end it."""
    keys = [f"{topic}/{member}" for member in members]
    checked = 0.0
    with stores.in_use():
        store.set(f"{topic}/{rank}", json.dumps(value))
        for waited in attempts(timeout):
            if store.check(keys):
                break
            if waited - checked > 0.1 + len(members) / 100 or waited > timeout:
                checked = waited
                absent = [m for m, key in zip(members, keys, strict=True) if not store.check([key])]
                check(absent)
                if absent and waited > timeout:
                    raise stores.late(absent, timeout)
        return [json.loads(data) for data in store.multi_get(keys)]


def choose_address(
    store: dist.Store,
    store_host: str | None,
    rank: int,
    members: Sequence[int],
    interface: str | None,
    timeout: float,
) -> str:
    """Where this rank should listen for the other `members`, who all call this."""
    own = HostInfo.own(store_host)
    peers = [HostInfo(*info) for info in swap(store, "host", rank, members, own, timeout)]
    return own.choose(peers, store_host, interface)


class PollingStore(dist.Store):
    """A view of `store` for Gloo, whose waits `check()` can end.

    A store's own wait would keep its client busy after the attempt has been abandoned.
    """

    def __init__(self, store: dist.Store, timeout: float, check: Callable[[], None]) -> None:
        super().__init__()
        self._store, self._timeout, self._check = store, timeout, check

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for _ in attempts(self._timeout):
            if self._store.check(keys):
                return
            self._check()
        raise RuntimeError(f"a peer did not come within {self._timeout:g} s")


def watched(work: Callable[[], T], check: Callable[[], None]) -> T:
    """Run a call that cannot be interrupted, and abandon it if `check()` raises meanwhile."""
    outcome: futures.Future[T] = futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="roundel-connect", daemon=True).start()
    while not futures.wait([outcome], 0.05).done:
        check()
    return outcome.result()
