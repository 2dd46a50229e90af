"""Decides which operations can run, from what each rank has announced.

Every rank keeps the same table and feeds it the same announcements, so all reach the same
decisions in the same order, and there is no coordinator.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roundel._engine.request import JOIN_KEY, LEAVE_KEY


class Decision(NamedTuple):
    key: int
    digests: dict[int, int]  # Of the ranks that announced the operation, in order of arrival.
    joined: list[int]  # Ranks that did not, because they are in join().
    gone: list[int]  # Ranks that never will, because they are shutting down.

    @property
    def agreed(self) -> bool:
        return len(set(self.digests.values())) == 1

    @property
    def needs_descriptions(self) -> bool:
        return not self.gone and (bool(self.joined) or not self.agreed)


class Table:
    def __init__(self, size: int) -> None:
        self._size = size
        self._announced: dict[int, dict[int, int]] = {}
        self._leaving: set[int] = set()

    @property
    def empty(self) -> bool:
        return not self._announced and not self._leaving

    def merge(self, announcements: Sequence[Iterable[tuple[int, int]]]) -> list[Decision]:
        """Take in each rank's new (key, digest) pairs; return what they have settled."""
        touched: dict[int, None] = {}
        for rank, entries in enumerate(announcements):
            for key, digest in entries:
                touched[key] = None
                if key == LEAVE_KEY:
                    self._leaving.add(rank)
                else:
                    self._announced.setdefault(key, {})[rank] = digest
        if JOIN_KEY in touched or LEAVE_KEY in touched:  # These can settle any operation.
            touched = dict.fromkeys(sorted(self._announced, key=lambda key: key == JOIN_KEY))
        return [decision for key in touched if (decision := self._decide(key))]

    def _decide(self, key: int) -> Decision | None:
        digests = self._announced[key]
        joined = [rank for rank in self._announced.get(JOIN_KEY, ()) if rank not in digests]
        gone = [rank for rank in self._leaving if rank not in digests and rank not in joined]
        if not gone and len(digests) + len(joined) < self._size:
            return None
        del self._announced[key]
        return Decision(key, digests, sorted(joined), sorted(gone))
