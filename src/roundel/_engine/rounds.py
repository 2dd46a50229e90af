"""One round of a group's protocol: announce what is new, and learn what can run.

Ranks first compare a hash of their announcements. When all are equal, which is the usual case,
that is the whole of it. Otherwise they swap (key, digest) pairs, and only when digests differ,
or a rank is in join(), the requests in full.
"""

import hashlib
import json
import struct
from collections.abc import Sequence

from roundel._engine import description
from roundel._engine.execute import Executor
from roundel._engine.fault import peers_left
from roundel._engine.negotiation import Decision, Table
from roundel._engine.request import JOIN_KEY, LEAVE_KEY, Request, label_of
from roundel._errors import name_ranks

_PAIR = struct.Struct("<QQ")


class Rounds:
    """Used by one thread at a time: the engine's driver."""

    def __init__(self, ranks: Sequence[int], position: int, executor: Executor) -> None:
        self._ranks = ranks
        self._position = position
        self._executor = executor
        self._table = Table(len(ranks))
        self._announced: dict[int, Request] = {}

    def play(self, fresh: list[Request], *, compared: bool = False) -> tuple[int, list[Request]]:
        """Announce `fresh`. Return how many operations are now decided, and this rank's among them.

        Those are to be run, unless they have an error.
        `compared` says that this round's hashes were already compared, and differed.
        """
        host = self._executor.host
        news = b"".join([_PAIR.pack(request.key, request.digest) for request in fresh])
        if compared or not host.agree(
            *_PAIR.unpack(hashlib.blake2b(news, digest_size=16).digest())
        ):
            everyone = host.exchange(news)
        elif self._table.empty and all(request.key > LEAVE_KEY for request in fresh):
            return len(fresh), fresh
        else:
            everyone = [news] * len(self._ranks)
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
