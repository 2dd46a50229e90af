"""How the ranks of a group agree on which operations run next.

Agreement goes in rounds. In each, every rank announces the operations that are new to it. All keep
the same table of announcements, so all decide alike and in the same order, with no coordinator.

Ranks first compare a hash of their announcements. When all are equal, which is the usual case,
that is the whole of it. Otherwise they swap (key, digest) pairs, and only when digests differ,
or a rank is in join(), the requests in full.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roundel._engine import description
from roundel._engine.executor import Executor
from roundel._engine.fault import peers_left
from roundel._engine.request import JOIN_KEY, LEAVE_KEY, RECALL_KEY, Request, label_of
from roundel._errors import name_ranks

_PAIR = struct.Struct("<QQ")
_RECALL = _PAIR.pack(RECALL_KEY, 0)  # It may end a rank's announcements: see `launch_order`.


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

    def awaits(self, rank: int) -> bool:
        """Whether others have announced an operation that `rank` has not."""
        return any(
            rank not in digests for key, digests in self._announced.items() if key > JOIN_KEY
        )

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


class Agreement:
    """Used by one thread at a time: the engine's driver."""

    def __init__(self, ranks: Sequence[int], position: int, executor: Executor) -> None:
        self._ranks = ranks
        self._position = position
        self._executor = executor
        self._table = Table(len(ranks))
        self._announced: dict[int, Request] = {}

    def awaits_this_rank(self) -> bool:
        return self._table.awaits(self._position)

    def round(self, fresh: list[Request], *, compared: bool = False) -> tuple[int, list[Request]]:
        """Announce `fresh`. Return how many operations are now decided, and this rank's among them.

        Those are to be run, unless they have an error.
        `compared` says that this round's hashes were already compared, and differed.
        """
        host, turns = self._executor.host, self._executor.turns
        news = b"".join([_PAIR.pack(request.key, request.digest) for request in fresh])
        if recall := turns.exclusive and turns.begin_round():
            news += _RECALL
        if compared or not host.agree(
            *_PAIR.unpack(hashlib.blake2b(news, digest_size=16).digest())
        ):
            everyone = host.exchange(news)
        elif self._table.empty and not recall and all(request.key > LEAVE_KEY for request in fresh):
            return len(fresh), fresh
        else:
            everyone = [news] * len(self._ranks)
        if turns.exclusive and any(part.endswith(_RECALL) for part in everyone):
            turns.end_exclusive()
            everyone = [part.removesuffix(_RECALL) for part in everyone]
        self._announced.update((request.key, request) for request in fresh)
        decisions = self._table.merge([_PAIR.iter_unpack(part) for part in everyone])
        described = self._describe([d for d in decisions if d.needs_descriptions])
        return len(decisions), [r for d in decisions if (r := self._settle(d, described))]

    def _describe(self, decisions: list[Decision]) -> list[dict[str, description.Description]]:
        if not decisions:
            return []
        own = {
            d.key: description.describe(self._announced[d.key])
            for d in decisions
            if self._position in d.digests and (not d.agreed or self._position == min(d.digests))
        }
        return [json.loads(part) for part in self._executor.host.exchange(json.dumps(own).encode())]

    def _settle(
        self, decision: Decision, described: list[dict[str, description.Description]]
    ) -> Request | None:
        key, digests, joined, gone = decision
        request = self._announced.pop(key) if self._position in digests else None
        error = None
        if gone:
            fault = peers_left(name_ranks(self._ranks[position] for position in gone))
            error = fault.error(request.label if request else "")
        elif decision.needs_descriptions:
            first = described[min(digests)][str(key)]
            label = label_of(first["kind"], first["name"], key)
            if decision.agreed:
                absent = [self._ranks[position] for position in joined]
                error = description.refuse_under_join(label, first, absent)
            else:
                each = {self._ranks[p]: described[p][str(key)] for p in digests}
                error = description.explain_mismatch(label, each)
            if not request and not error:
                request = description.stand_in(first, key, self._executor.devices)
        if request:
            request.error, request.absent = error, tuple(joined)
            if key == JOIN_KEY:
                request.answer = self._ranks[list(digests)[-1]]
        return request
