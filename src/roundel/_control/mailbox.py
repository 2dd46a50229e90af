"""Values that ranks leave for each other, for a receiver that may look much later, or never."""

import threading
from collections.abc import Callable, Collection
from typing import Any

from roundel._control.plane import ControlPlane, Disconnected, Event, Received, Silent

_CHECK_EVERY = 0.05


class Mailbox:
    """It keeps the latest value from each rank on each topic."""

    def __init__(self, control: ControlPlane) -> None:
        self.gone: set[int] = set()
        """The ranks from which no more will come."""
        self._control = control
        self._values: dict[tuple[str, int], Any] = {}
        self._changed = threading.Condition()

    def post(self, topic: str, value: Any, ranks: Collection[int]) -> None:
        """Send a JSON value to other ranks. It arrives even if this rank leaves next."""
        for rank in ranks:
            self._control.send(rank, {"kind": "mail", "topic": topic, "value": value})

    def deliver(self, topic: str, value: Any, rank: int) -> None:
        """Like `post`, by way of `ControlPlane.deliver`."""
        self._control.deliver(rank, {"kind": "mail", "topic": topic, "value": value})

    def collect(self, topic: str, ranks: Collection[int], timeout: float) -> dict[int, Any]:
        """What `ranks` have posted, after waiting up to `timeout` for those still in the job."""
        with self._changed:
            self._changed.wait_for(
                lambda: all((topic, r) in self._values or r in self.gone for r in ranks), timeout
            )
        return {rank: self._values[topic, rank] for rank in ranks if (topic, rank) in self._values}

    def take(self, topic: str, rank: int, check: Callable[[], None]) -> Any:
        """Wait for a value and remove it. Meanwhile `check()` may raise to end the wait."""
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: (topic, rank) in self._values, _CHECK_EVERY):
                    return self._values.pop((topic, rank))
            check()

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "mail", "topic": topic, "value": value}):
                self._values[topic, rank] = value
            case Disconnected(rank):
                self.gone.add(rank)
            case Silent(ranks):
                self.gone.update(ranks)
            case _:
                return
        with self._changed:
            self._changed.notify_all()
