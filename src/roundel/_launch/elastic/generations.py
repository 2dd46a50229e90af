"""The launcher's side of an elastic job's protocol: who is in it, and who wants to be."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from roundel._rendezvous import membership
from roundel._rendezvous.membership import Call, Place
from roundel._rendezvous.stores import Store


@dataclass
class Worker:
    host: str
    slot: int
    pid: int | None = None  # Known from its first call.
    calls: int = 0
    call: Call | None = None  # One that is yet to be answered.
    retiring: bool = False  # Its slot is no longer offered.


class Generations:
    """`workers` are the living ones by id, oldest first. `members` has the latest ranks' ids."""

    def __init__(self, store: Store) -> None:
        self.number = 0
        self.workers: dict[str, Worker] = {}
        self.members: list[str] = []
        self._store = store.under(membership.PREFIX)
        self._calls_seen = self._notice = 0

    @property
    def survivors(self) -> dict[str, Worker]:
        return {name: self.workers[name] for name in self.members if name in self.workers}

    @property
    def newcomers(self) -> dict[str, Worker]:
        return {name: w for name, w in self.workers.items() if name not in self.members}

    def listen(self) -> set[str]:
        """Take in new calls. Returns the members that their peers have found frozen or cut off."""
        silent: set[str] = set()
        if (calls := self._store.add(membership.CALLS, 0)) != self._calls_seen:
            self._calls_seen = calls
            for name, worker in self.workers.items():
                key = membership.call_key(name, worker.calls + 1)
                if not worker.call and (text := self._store.get(key)):
                    worker.calls += 1
                    worker.call = call = json.loads(text)
                    worker.pid = call["pid"]
                    silent.update(self.members[rank] for rank in call["silent"])
                    self._tell_ending(name, "left to join the next generation")
        return {name for name in silent if name in self.workers and not self.workers[name].call}

    def remove(self, name: str, how: str) -> Worker:
        self._tell_ending(name, how)
        return self.workers.pop(name)

    def _tell_ending(self, name: str, how: str) -> None:
        if name in self.members:
            self._store.set(
                f"{membership.endings_prefix(self.number)}/{self.members.index(name)}", how
            )

    def give_notice(self, notice: int) -> None:
        """Ask the members to call at their next commit."""
        if notice > self._notice:
            self._store.add(membership.notice_key(self.number), notice - self._notice)
            self._notice = notice

    def dismiss(self, names: Collection[str]) -> None:
        """They have called, and will exit. They count as gone from now on."""
        for name in names:
            self._answer(name, None)
            del self.workers[name]

    def begin(self, chosen: Mapping[str, Worker]) -> None:
        """Answer `chosen`. Rank 0 holds the state, and the ranks of a host are neighbours."""
        by_age = sorted(chosen, key=lambda name: not holds_state(chosen[name]))
        hosts = list(dict.fromkeys(chosen[name].host for name in by_age))
        self.members = sorted(by_age, key=lambda name: hosts.index(chosen[name].host))
        self.number, self._notice = self.number + 1, 0
        for rank, name in enumerate(self.members):
            size, slot = len(chosen), chosen[name].slot
            self._answer(name, Place(generation=self.number, rank=rank, size=size, slot=slot))

    def _answer(self, name: str, place: Place | None) -> None:
        worker = self.workers[name]
        self._store.set(membership.answer_key(name, worker.calls), json.dumps(place))
        worker.call = None


def holds_state(worker: Worker) -> bool:
    return worker.call is not None and worker.call["holds_state"]
