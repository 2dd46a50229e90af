"""What `roundel top` shows. The rank that it has reached collects a status from every rank."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from roundel._control.plane import ControlPlane, Event, Received
from roundel._engine.request import JOIN_KEY
from roundel._errors import name_ranks
from roundel._health import stacks
from roundel._health.forming import Watched
from roundel._health.monitoring.steps import StepTimer
from roundel._rendezvous.polling import attempts
from roundel._rendezvous.ranks import RankTable

_ANSWER_WAIT = 1.5

Status = dict[str, Any]


class Statuses:
    def __init__(
        self,
        rank: int,
        rank_table: RankTable,
        control: ControlPlane,
        groups: Callable[[], Mapping[int, Watched]],
        timers: Mapping[int, StepTimer],
    ) -> None:
        self._rank = rank
        self._rank_table = rank_table
        self._control = control
        self._groups = groups
        self._timers = timers
        self._numbers = itertools.count()
        self._answers: dict[int, dict[int, Status]] = {}  # For each open question, by rank.

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "status?", "number": number, "stack": stack}):
                status = self._own(stack == self._rank)
                self._control.send(rank, {"kind": "status", "number": number, "status": status})
            case Received(rank, {"kind": "status", "number": number, "status": status}):
                self._answers.get(number, {})[rank] = status

    def collect(self, request: Any) -> list[Status]:
        """A row for each rank. `request` may name one whose stack is wanted."""
        if not isinstance(request, dict) or not isinstance(
            stack := request.get("stack"), int | None
        ):
            raise ValueError("This is no request of roundel top.")
        infos, number = self._rank_table.infos, next(self._numbers)
        self._answers[number] = {self._rank: self._own(stack == self._rank)}
        self._control.broadcast({"kind": "status?", "number": number, "stack": stack})
        for _ in attempts(_ANSWER_WAIT):
            if len(self._answers[number]) == len(infos):
                break
        answers = self._answers.pop(number).copy()
        _name_absentees(answers, silent=set(range(len(infos))) - set(answers))
        return [
            {"rank": rank, "host": info.host, "answered": rank in answers} | answers.get(rank, {})
            for rank, info in enumerate(infos)
        ]

    def _own(self, with_stack: bool) -> Status:
        activities = {number: group.activity() for number, group in self._groups().items()}
        waits = [
            (thread, [number, key, each.pending[key]])
            for number, each in activities.items()
            for thread, key in each.waiting.items()
            if key in each.pending
        ]
        thread, wait = waits[0] if waits else (threading.main_thread().ident or 0, None)
        timer = max([*self._timers.values(), StepTimer()], key=lambda timer: timer.steps)
        ends, window, now = list(timer.ended_at), timer.latest, time.monotonic()
        # The rate falls once the present step has taken longer than the oldest one did.
        rate = (len(ends) - 1) / max(ends[-1] - ends[0], now - ends[1]) if ends[1:] else None
        return {
            "steps": timer.steps,
            "steps_per_second": rate,
            "seconds_since_step": now - ends[-1] if ends else None,
            "own_ms": window and window.usual.own * 1e3,
            "line": stacks.users_line(thread),
            "stack": stacks.stacks() if with_stack else None,
            "wait": wait,
            "pending": [[number, [*each.pending]] for number, each in activities.items()],
        }


def _name_absentees(answers: Mapping[int, Status], silent: set[int]) -> None:
    """Turn the keys in `answers` into words: what each rank waits in, and for whom."""
    pending = {rank: dict(status.pop("pending")) for rank, status in answers.items()}

    @functools.cache
    def absentees(group: int, key: int) -> str | None:
        members = {rank: groups[group] for rank, groups in pending.items() if group in groups}
        late = {rank for rank, keys in members.items() if key not in keys and JOIN_KEY not in keys}
        late |= silent if group == 0 else set()  # Every rank is a member of the first group.
        return name_ranks(sorted(late)) if late else None

    for status in answers.values():
        group, key, status["waits_in"] = status.pop("wait") or (None, None, None)
        status["waits_for"] = status["waits_in"] and absentees(group, key)
