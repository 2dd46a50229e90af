"""The watchdog's part that follows the job's progress."""

from collections.abc import Callable, Mapping

from roundel._control.plane import ControlPlane, Event
from roundel._health.forming import Watched
from roundel._rendezvous.ranks import RankTable


class Monitoring:
    def __init__(
        self,
        rank: int,
        rank_table: RankTable,
        control: ControlPlane,
        groups: Callable[[], Mapping[int, Watched]],
    ) -> None:
        self.waited: dict[int, float] = {}
        """Engines add to it the seconds for which a thread is blocked, if the thread is in it."""

    def handle(self, event: Event) -> None:
        pass

    def review(self) -> None:
        pass

    def close(self) -> None:
        pass
