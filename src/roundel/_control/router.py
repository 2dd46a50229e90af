"""Carries messages through the tree, and loses none when the tree changes. It touches no socket.

A broadcast is passed to every linked rank, and remembered for a while. A new link begins with all
that is remembered, so it fills whatever gap a lost leader has left. Changes of the tree are
broadcasts too, so a rank that relays a message knows all that its sender knew.

A message for one rank follows the tree. Its sender keeps it until the receiver acknowledges it, and
sends it again if the tree changes meanwhile.

A frame is one line: its type, the ranks that it is from and for, a sequence number, and JSON.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from roundel._control.plane import Disconnected, Event, Message, Received, Silent
from roundel._control.tree import Tree

_MESSAGE, _ACK, _BROADCAST, _NOTICE = b"M", b"A", b"B", b"N"
_FAREWELL = b"F"  # To a rank that is leaving: "I am staying, and have all your broadcasts."
_EVERYONE = -1


def _frame(kind: bytes, sender: int, target: int, number: int, body: object = None) -> bytes:
    return b"%s %d %d %d %s\n" % (kind, sender, target, number, json.dumps(body).encode())


class Router:
    """Its owner delivers what is in `outboxes`, and empties `events`."""

    def __init__(self, rank: int, tree: Tree) -> None:
        self.rank, self.tree = rank, tree
        self.now = 0.0
        self.outboxes: dict[int, bytearray] = {}  # One for each linked rank.
        self.events: list[Event] = []
        self.silenced: set[int] = set()  # Gone, though their processes may speak again.
        self.vouched_for: list[int] = []  # Ranks that a debugger has stopped. The owner empties it.
        self.leaving = self.handed_over = False
        self._history: deque[tuple[float, bytes]] = deque()
        self._latest: dict[int, int] = {}  # The number of each rank's latest broadcast.
        self._turns: dict[int, int] = {}  # Counts each rank's goings and returns: odd is away.
        self._sent: Counter[int] = Counter()
        self._delivered: Counter[int] = Counter()
        self.unacknowledged: dict[int, dict[int, bytes]] = {}
        self._early: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # They overtook others.
        self._relink, self._resend = True, False

    def send(self, target: int, message: Message) -> None:
        if target == self.rank:
            self.events.append(Received(target, json.loads(json.dumps(message))))
        elif target not in self.tree.gone:
            frame = _frame(_MESSAGE, self.rank, target, self._sent[target] + 1, message)
            self._sent[target] += 1
            self.unacknowledged.setdefault(target, {})[self._sent[target]] = frame
            self._route(target, frame)

    def broadcast(self, message: Message, kind: bytes = _BROADCAST) -> None:
        number = self._latest[self.rank] = self._latest.get(self.rank, 0) + 1
        self._flood(_frame(kind, self.rank, _EVERYONE, number, message), None)

    def announce(self, change: str, ranks: Iterable[int]) -> None:
        """Tell all that `ranks` have "ended", or are "silent", "away", "back" or "debugged"."""
        turns = [[rank, self._turns.get(rank, 0) + 1] for rank in ranks]
        self.broadcast({change: turns}, _NOTICE)
        self._apply(change, turns)

    def leave(self) -> None:
        """Announce this rank's end. It goes on linking, until `handed_over` or all are gone."""
        self.leaving = True
        self.announce("ended", [self.rank])

    def link(self, peer: int) -> None:
        if peer not in self.outboxes:
            self.outboxes[peer] = bytearray().join(frame for _, frame in self._history)
            if peer in self.tree.gone:
                self._see_off(peer)

    def repair(self) -> None:
        """Link to this rank's neighbours, if the tree has changed."""
        if self._relink and self.rank not in self.silenced:
            self._relink = False
            for peer in self.tree.neighbours(self.rank):
                self.link(peer)

    def upkeep(self, memory: float) -> None:
        """Send again what a change may have lost, and forget broadcasts older than `memory`."""
        if self._resend:
            self._resend = False
            for target, frames in self.unacknowledged.items():
                self._route(target, b"".join(frames.values()))
        while self._history and self.now - self._history[0][0] > memory:
            self._history.popleft()

    def receive(self, peer: int, frame: bytes) -> None:
        kind, *numbers, body = frame.split(b" ", 4)
        sender, target, number = map(int, numbers)
        if target == _EVERYONE:
            if number > self._latest.get(sender, 0):
                self._latest[sender] = number
                self._flood(frame, peer)
                if kind == _NOTICE:
                    self._apply(*json.loads(body).popitem())
                else:
                    self.events.append(Received(sender, json.loads(body)))
        elif kind == _FAREWELL:
            self.handed_over = True
        elif target != self.rank:
            if not self.leaving:  # The sender is about to hear of that, and will take another way.
                self._route(target, frame)
        elif kind == _MESSAGE:
            self._deliver(sender, number, body)
        elif frames := self.unacknowledged.get(sender):
            frames.pop(number, None)
            if not frames:
                del self.unacknowledged[sender]

    def _deliver(self, sender: int, number: int, body: bytes) -> None:
        early = self._early[sender]
        if number > self._delivered[sender]:
            early[number] = body
        while self._delivered[sender] + 1 in early:
            self._delivered[sender] += 1
            self.events.append(Received(sender, json.loads(early.pop(self._delivered[sender]))))
        self._route(sender, _frame(_ACK, self.rank, sender, number))

    def _route(self, target: int, frames: bytes) -> None:
        peer = None if target in self.tree.gone else self.tree.next_hop(self.rank, target)
        if peer is not None:
            self.link(peer)
            self.outboxes[peer] += frames

    def _flood(self, frame: bytes, source: int | None) -> None:
        self._history.append((self.now, frame))
        for peer, outbox in self.outboxes.items():
            if peer != source:
                outbox += frame

    def _apply(self, change: str, turns: list[list[int]]) -> None:
        if change == "debugged":
            self.vouched_for += [rank for rank, _ in turns]
        elif change in ("away", "back"):
            for rank, turn in turns:
                self._take_turn(rank, turn)
        elif ranks := [rank for rank, _ in turns if rank not in self.tree.gone]:
            self._remove(ranks, silent=change == "silent")

    def _take_turn(self, rank: int, turn: int) -> None:
        if turn > self._turns.get(rank, 0):
            self._turns[rank] = turn
            self._relink = self._resend = True
            if turn % 2 == 0:
                self.tree.away.discard(rank)
            elif rank == self.rank:
                self.announce("back", [rank])
            else:
                self.tree.away.add(rank)

    def _remove(self, ranks: list[int], silent: bool) -> None:
        others = [rank for rank in ranks if rank != self.rank]
        self.tree.gone.update(others)
        self._relink = self._resend = True
        if silent:
            self.silenced.update(ranks)
        self.events += [Silent(ranks)] if silent else map(Disconnected, others)
        for rank in others:
            self.unacknowledged.pop(rank, None)
            if rank in self.outboxes:
                self._see_off(rank)

    def _see_off(self, peer: int) -> None:
        if not self.leaving:
            self.outboxes[peer] += _frame(_FAREWELL, self.rank, peer, 0)
