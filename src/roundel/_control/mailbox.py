"""Values that ranks leave for each other, for a receiver that may look much later, or never."""

from collections.abc import Callable, Collection
from typing import Any

from roundel._control.plane import ControlPlane, Event, Received
from roundel._rendezvous.polling import attempts


class Mailbox:
    """It keeps the latest value from each rank on each topic."""

    def __init__(self, control: ControlPlane, gone: Callable[[], Collection[int]]) -> None:
        self._control, self._gone = control, gone
        self._values: dict[tuple[str, int], Any] = {}

    def post(self, topic: str, value: Any, ranks: Collection[int]) -> None:
        """Send a JSON value to other ranks. It arrives even if this rank leaves next."""
        for rank in ranks:
            self._control.send(rank, {"kind": "mail", "topic": topic, "value": value})

    def collect(self, topic: str, ranks: Collection[int], timeout: float) -> dict[int, Any]:
        """What `ranks` have posted, after waiting up to `timeout` for those still in the job."""
        for _ in attempts(timeout):
            if all((topic, rank) in self._values or rank in self._gone() for rank in ranks):
                break
        return {rank: self._values[topic, rank] for rank in ranks if (topic, rank) in self._values}

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "mail", "topic": topic, "value": value}):
                self._values[topic, rank] = value
