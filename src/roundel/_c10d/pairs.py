"""Send and receive, as a broadcast in a group of the two ranks that is opened at first use."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from roundel._c10d.session import Session
from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._collectives.process_set import ProcessSet

Starter = Callable[[ProcessSet], Handle[Any]]


class _Start(Future[Handle[Any]]):
    """An operation that awaits its pair. It tells the watchdog which threads wait for it."""

    def __init__(self, waiters: set[int]) -> None:
        super().__init__()
        self._blocked = waiters

    def result(self, timeout: float | None = None) -> Handle[Any]:
        self._blocked.add(thread := threading.get_ident())
        try:
            return super().result(timeout)
        finally:
            self._blocked.discard(thread)


class Pair:
    """Opening waits for the peer, so it happens on another thread: `isend` must not block."""

    def __init__(self, session: Session, name: str, ranks: list[int]) -> None:
        self.members: ProcessSet | None = None
        self._sent: Counter[tuple[int, int]] = Counter()
        self._lock = threading.Lock()
        self._backlog: list[tuple[Starter, Future[Handle[Any]]]] | None = []
        self._waiters: set[int] = set()
        self._failure: Exception | None = None
        opening = threading.Thread(
            target=self._open, args=[session, name, ranks], name="roundel-connect", daemon=True
        )
        opening.start()

    def _open(self, session: Session, name: str, ranks: list[int]) -> None:
        try:
            self.members = session.open(name, ranks, self._waiters)
        except Exception as error:
            self._failure = error
        with self._lock:
            for begin, future in self._backlog or ():
                try:
                    future.set_result(self._start(begin))
                except Exception as error:
                    future.set_exception(error)
            self._backlog = None

    def _start(self, begin: Starter) -> Handle[Any]:
        if self.members is None:
            raise self._failure or RuntimeError("The pair is not open.")
        return begin(self.members)

    def transfer(
        self, tensors: list[Tensor], sender: int, tag: int
    ) -> Handle[Any] | Future[Handle[Any]]:
        with self._lock:
            name = f"message {self._sent[sender, tag]} from rank {sender} with tag {tag}"
            self._sent[sender, tag] += 1

            def begin(members: ProcessSet) -> Handle[Any]:
                return start.broadcast(
                    tensors, sender, name=name, process_set=members, in_place=True
                )

            if self._backlog is None:
                return self._start(begin)
            if tensors[0].is_cuda:  # The other thread cannot order it after this one's stream.
                torch.cuda.current_stream(tensors[0].device).synchronize()
            self._backlog.append((begin, future := _Start(self._waiters)))
            return future
