"""Send and receive, as a broadcast in a group of the two ranks that is formed at first use."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from roundel._c10d.session import Session
from roundel._c10d.work import Started
from roundel._collectives import start
from roundel._collectives.handle import Handle


class _Watched(Future[Any]):
    """A future that lists the threads that wait for it in `waiters`, for the watchdog."""

    def __init__(self, waiters: set[int]) -> None:
        super().__init__()
        self.waiters = waiters

    def run(self, compute: Callable[[], Any]) -> None:
        try:
            self.set_result(compute())
        except Exception as error:
            self.set_exception(error)

    def result(self, timeout: float | None = None) -> Any:
        self.waiters.add(thread := threading.get_ident())
        try:
            return super().result(timeout)
        finally:
            self.waiters.discard(thread)


class Pair:
    """Forming waits for the peer, so it happens on another thread: `isend` must not block."""

    def __init__(self, session: Session, name: str, ranks: list[int]) -> None:
        self._numbers: dict[tuple[int, int], Iterator[int]] = defaultdict(itertools.count)
        self.members = members = _Watched(set())
        form = [lambda: session.open(name, ranks, members.waiters)]
        threading.Thread(target=members.run, args=form, name="roundel-connect", daemon=True).start()

    def transfer(self, tensors: list[Tensor], sender: int, tag: int, finish: Any) -> Started:
        name = f"message {next(self._numbers[sender, tag])} from rank {sender} with tag {tag}"

        def begin() -> Handle[Any]:
            pair = self.members.result()
            handle = start.broadcast(tensors, sender, name=name, process_set=pair, in_place=True)
            return handle._then(finish)

        if self.members.done():
            return begin()
        if tensors[0].is_cuda:  # The other thread cannot order it after this one's stream.
            torch.cuda.current_stream(tensors[0].device).synchronize()
        started = _Watched(self.members.waiters)
        self.members.add_done_callback(lambda _: started.run(begin))
        return started
