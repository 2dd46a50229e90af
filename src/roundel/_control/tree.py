"""The shape of the control plane: which ranks are connected, given who is able to relay.

A host's leader is its first rank that is neither gone nor away. The host's other ranks are the
leader's children, and the hosts themselves form a tree with `FAN_OUT` branches at each level. A
host without a leader is skipped. A rank is away while it is alive but too busy to relay.
"""

from collections.abc import Iterator

from roundel._rendezvous.ranks import RankTable

FAN_OUT = 16


class Tree:
    """One rank's view. Ranks that know of the same `gone` and `away` see the same tree."""

    def __init__(self, rank_table: RankTable) -> None:
        self._hosts, self._host_of = rank_table.hosts, rank_table.host_of
        self.gone: set[int] = set()
        self.away: set[int] = set()

    def _leader(self, host: int) -> int | None:
        able = (r for r in self._hosts[host] if r not in self.gone and r not in self.away)
        return next(able, None)

    def leads(self, rank: int) -> bool:
        return self._leader(self._host_of[rank]) == rank

    def root(self) -> int | None:
        leaders = map(self._leader, range(len(self._hosts)))
        return next((leader for leader in leaders if leader is not None), None)

    def parent(self, rank: int) -> int | None:
        host = self._host_of[rank]
        while (leader := self._leader(host)) in (None, rank) and host:
            host = (host - 1) // FAN_OUT
        if leader in (None, rank):
            leader = self.root()
        return None if leader == rank else leader

    def neighbours(self, rank: int) -> set[int]:
        """The parent and children of `rank`."""
        parent, host = self.parent(rank), self._host_of[rank]
        found = set() if parent is None else {parent}
        if self.leads(rank):
            found.update(self._hosts[host], self._under(host))
            if parent is None and host:  # It stands in for the first host.
                found.update(self._hosts[0], self._under(0))
        return {peer for peer in found if peer != rank and peer not in self.gone}

    def _under(self, host: int) -> Iterator[int]:
        for child in range(len(self._hosts))[host * FAN_OUT + 1 : (host + 1) * FAN_OUT + 1]:
            if (leader := self._leader(child)) is None:
                yield from self._hosts[child]
                yield from self._under(child)
            else:
                yield leader

    def next_hop(self, rank: int, target: int) -> int | None:
        """The neighbour of `rank` on the way to `target`."""
        while (above := self.parent(target)) is not None:
            if above == rank:
                return target
            target = above
        return self.parent(rank)
