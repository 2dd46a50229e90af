"""Carries the recalls of `_engine.launch_order`. The watchdog answers for a rank that is late."""

from collections.abc import Callable, Mapping

from roundel._control.plane import ControlPlane, Event, Received
from roundel._engine.engine import Engine
from roundel._health.forming import Watched


class Recalls:
    def __init__(self, control: ControlPlane, groups: Callable[[], Mapping[int, Watched]]) -> None:
        self._control, self._groups = control, groups

    def send(self, number: int, round_: int) -> None:
        self._control.broadcast({"kind": "recall", "group": number, "round": round_})

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "recall", "group": number, "round": round_}):
                group = self._groups().get(number)
                if isinstance(group, Engine) and group.executor.turns.on_recall(round_):
                    self._control.send(rank, {"kind": "recalled", "group": number, "round": round_})
            case Received(_, {"kind": "recalled", "group": number, "round": round_}):
                if isinstance(group := self._groups().get(number), Engine):
                    group.executor.turns.on_recalled(round_)
