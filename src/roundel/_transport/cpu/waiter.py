"""Waits for Gloo's transfers in a way that can always be ended.

When a connection closes, Gloo does not wake a thread that waits for a message which is partly
sent or received. Nor can a transfer be polled, since a wait that times out closes the connection.
So the waiting is done by a helper thread, which is left behind if it never returns.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

_FOREVER = timedelta(days=3650)  # A slow peer is no fault; the watchdog decides when a wait ends.
# A peer may exit just after a transfer, so one must outlast the closing by this long to fail.
_CLOSING_GRACE = 1.0


class Transfer(NamedTuple):
    peer: int
    work: Any  # PyTorch's `Work`, or a `Future` of one while the peer is being connected.


class Waiter:
    """One thread at a time may wait, and any may abort."""

    def __init__(self, probe_seconds: float) -> None:
        self._probe_seconds = probe_seconds
        self._asked: SimpleQueue[list[Transfer] | None] = SimpleQueue()
        self._ended: SimpleQueue[str | None] = SimpleQueue()  # None, or what went wrong.
        self.thread = threading.Thread(
            target=_serve, args=[self._asked, self._ended], name="roundel-gloo", daemon=True
        )
        self.thread.start()
        weakref.finalize(self, self._asked.put, None).atexit = False

    def wait(self, transfers: list[Transfer], probe: Callable[[int], str | None]) -> str | None:
        """Return None when all have finished, or else what went wrong.

        While a wait is long, `probe` is asked now and then for the error of a peer's connection.
        """
        unfinished = transfers[::-1]
        self._asked.put(unfinished)
        current: list[Transfer] = []  # The transfer that was last probed, if there is one.
        error = None
        while True:
            with contextlib.suppress(Empty):
                return self._ended.get(timeout=_CLOSING_GRACE if error else self._probe_seconds)
            previous, current = current, unfinished[-1:]
            if error and current == previous:
                return error
            error = probe(current[0].peer) if current else None

    def abort(self, reason: str) -> None:
        self._asked.put(None)
        self._ended.put(reason)


def _serve(asked: SimpleQueue[list[Transfer] | None], ended: SimpleQueue[str | None]) -> None:
    """Wait for the transfers of each list from its end, and remove those that have finished."""
    while (unfinished := asked.get()) is not None:
        try:
            while unfinished:
                _finish(unfinished[-1].work)
                unfinished.pop()
            ended.put(None)
        except (RuntimeError, ConnectionError) as error:
            ended.put(str(error))


def _finish(work: Any) -> None:
    (work.result() if isinstance(work, Future) else work).wait(_FOREVER)
