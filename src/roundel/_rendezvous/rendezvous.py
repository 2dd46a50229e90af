"""Ranks that have found a common store, and the swapping of small JSON values through it."""

import base64
import itertools
import json
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from roundel._errors import PeerLostError, StartupError
from roundel._rendezvous import stores
from roundel._rendezvous.addresses import HostInfo
from roundel._rendezvous.stores import Store

T = TypeVar("T")
_CHECKS_AT_ONCE = 4


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    size: int
    store: Store | None = None  # Empty, and this job's alone. None for a rank on its own.
    address: str = "127.0.0.1"  # Where this rank listens, and nowhere else.
    # A launcher that outlives the ranks sets key str(worker) here to how that process ended, as
    # words to follow "rank 3": "was killed by SIGKILL". `worker` is the rank unless given.
    endings: Store | None = None
    worker: str | None = None
    communicator: Any = None  # mpi4py's, with the same ranks, if data is to travel over MPI.
    slot: int | None = None  # In an elastic job: a local rank that lasts while others come and go.
    continues: bool = False  # Whether this is a later generation of an elastic job.

    def ending_of(self, worker: str) -> str | None:
        """How `worker` ended, if it has and the launcher says so."""
        return self.endings.get(worker) if self.endings else None


def swap(
    store: Store,
    topic: str,
    rank: int,
    members: Sequence[int],
    value: Any,
    timeout: float,
    check: Callable[[int], None] = lambda member: None,
) -> list[Any]:
    """Every member's `value`, for a few requests each: the last to come joins them under one key.

    During a long wait, `check(member)` may raise PeerLostError, which ends the wait of all.
    """
    outcome, began = f"{topic}/all", time.monotonic()

    def settle(kind: str, content: object) -> None:
        packed = base64.b64encode(zlib.compress(json.dumps([kind, content]).encode()))
        store.set_default(outcome, packed.decode())  # The first outcome stands.

    def is_absent(member: int) -> bool:
        return store.get(f"{topic}/{member}") is None

    def successors() -> Iterator[int]:
        """Each rank looks after the absent ones that follow it, and the first that is present."""
        position = members.index(rank)
        while True:
            for step in range(1, len(members) + 1):
                yield (member := members[(position + step) % len(members)])
                if not is_absent(member):
                    break

    with stores.in_use():
        store.set(f"{topic}/{rank}", json.dumps(value))
        if store.add(f"{topic}/count", 1) == len(members):
            values = store.get_many([f"{topic}/{member}" for member in members])
            settle("values", [json.loads(data) for data in values])
        charges = successors()
        while not (packed := stores.wait(store, outcome, time.monotonic() - began, timeout)):
            try:
                for member in set(itertools.islice(charges, _CHECKS_AT_ONCE)):
                    check(member)
            except PeerLostError as error:
                settle("lost", str(error))
            if time.monotonic() - began > timeout:
                absent = list(filter(is_absent, members))
                settle("late", str(stores.late(absent or members, timeout)))
    kind, content = json.loads(zlib.decompress(base64.b64decode(packed)))
    if kind != "values":
        raise (PeerLostError if kind == "lost" else StartupError)(content)
    return list(content)


def choose_address(
    store: Store,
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
