"""The watchdog's part that follows the job's progress.

Each member of a group sends a summary of every window of steps to the group's first rank, which
compares them and warns of a slow rank.
"""

import functools
import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from roundel._control.plane import ControlPlane, Event, Received
from roundel._health.forming import Watched
from roundel._health.monitoring.slow_rank import LOOKBACKS, Step, Window, describe, find_slow_rank
from roundel._health.monitoring.status import Statuses
from roundel._health.monitoring.steps import StepTimer
from roundel._health.monitoring.top_socket import Listener
from roundel._log import log
from roundel._rendezvous.ranks import RankTable


class Monitoring:
    """Any thread may ask for a `timer`. The rest runs on the watchdog's thread."""

    def __init__(
        self,
        rank: int,
        rank_table: RankTable,
        control: ControlPlane,
        groups: Callable[[], Mapping[int, Watched]],
    ) -> None:
        self.waited: dict[int, float] = {}
        """Engines add to it the seconds for which a thread is blocked, if the thread is in it."""
        self._rank = rank
        self._rank_table = rank_table
        self._control = control
        self._groups = groups
        self._timers: dict[int, StepTimer] = {}  # By group, as the next two are.
        self._history: dict[int, dict[int, list[Window]]] = defaultdict(dict)
        self._heard: dict[int, set[int]] = defaultdict(set)  # Ranks, since the last comparison.
        self._arrived: deque[tuple[int, int, Window]] = deque()
        self._named: set[int] = set()
        self._statuses = Statuses(rank, rank_table, control, groups, self._timers)
        job = hashlib.sha256(rank_table.infos[0].token.encode()).hexdigest()[:8]
        self._listener: Listener | None = None
        try:
            self._listener = Listener(job, rank, self._statuses.collect)
        except OSError as error:
            log.info("roundel top cannot reach this rank: %s", error)

    def timer(self, group: Watched) -> StepTimer:
        """The timer of the steps that `group` takes together."""
        report = functools.partial(self._send, group.number, group.ranks[0])
        timer = StepTimer(report if len(group.ranks) > 1 else None, self.waited)
        return self._timers.setdefault(group.number, timer)

    def _send(self, group: int, first_rank: int, window: Window) -> None:
        if first_rank == self._rank:
            self._arrived.append((group, self._rank, window))
        else:
            self._control.send(first_rank, {"kind": "step times", "group": group, "window": window})

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "step times", "group": group, "window": [usual, *rest]}):
                self._arrived.append((group, rank, Window(Step(*usual), *rest)))
                self._compare()
            case _:
                self._statuses.handle(event)

    def review(self) -> None:
        self._compare()
        for number in set(self._timers) - set(self._groups()):
            for table in (self._timers, self._history, self._heard):
                table.pop(number, None)
        if self._listener:
            self._listener.poll()

    def _compare(self) -> None:
        """Compare a group's ranks whenever each of them has sent a new window."""
        while self._arrived:
            number, rank, window = self._arrived.popleft()
            history, heard = self._history[number], self._heard[number]
            history[rank] = [*history.get(rank, ()), window][-max(LOOKBACKS) :]
            heard.add(rank)
            if not (group := self._groups().get(number)) or len(heard) < len(group.ranks):
                continue
            heard.clear()
            if (slow := find_slow_rank(history)) and slow.rank not in self._named:
                self._named.update([slow.rank, *slow.others])
                log.warning("%s", describe(slow, self._rank_table.infos[slow.rank].host))

    def close(self) -> None:
        self._compare()
        if self._listener:
            self._listener.close()
