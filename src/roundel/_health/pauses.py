"""Lets any rank ask all to pause at one step of a loop, and sends nothing until one does.

A rank that wants a pause proposes its next step to rank 0, which asks every other rank for its
own. Watchdogs answer, so a rank that is busy holds up nobody. The highest proposal is chosen. No
rank passes the step that it has proposed before it knows the choice, so none is beyond it.
"""

import threading
from collections.abc import Collection

from roundel._control.plane import ControlPlane, Disconnected, Event, Message, Received, Silent


class Loop:
    """One rank's place in a loop, whose steps all ranks count alike."""

    def __init__(self) -> None:
        self.wanted: set[int] = set()
        """Reasons for a pause, as numbers. A signal handler may add to it: that takes no lock."""
        self.passed = 0
        self.proposed = False
        self.chosen: dict[int, set[int]] = {}  # The reasons for each pause to come, by step.
        self.proposals: dict[int, tuple[int, list[int]]] = {}  # Rank 0 collects them, by rank.


class Pauses:
    def __init__(self, rank: int, size: int, control: ControlPlane) -> None:
        self._rank, self._size, self._control = rank, size, control
        self._loops: dict[str, Loop] = {}
        self._given_up = False
        self._changed = threading.Condition()

    def loop(self, name: str) -> Loop:
        with self._changed:
            return self._loops.get(name) or self._loops.setdefault(name, Loop())

    def pass_step(self, name: str) -> Collection[int]:
        """Count a step. Returns the reasons, the same on all ranks, if they pause at this one."""
        with self._changed:
            loop = self.loop(name)
            self._propose_if_wanted(name, loop)
            while loop.proposed and not self._given_up:
                self._changed.wait()
            loop.passed += 1
            return loop.chosen.pop(loop.passed, ())

    def review(self) -> None:
        """Propose for a rank that is in the middle of a long step, so that it can be the last."""
        with self._changed:
            for name, loop in self._loops.items():
                self._propose_if_wanted(name, loop)

    def give_up(self) -> None:
        """A rank has left, so no more pauses can be chosen."""
        with self._changed:
            self._given_up = True
            self._changed.notify_all()

    def _propose_if_wanted(self, name: str, loop: Loop) -> None:
        if loop.wanted:
            loop.wanted.difference_update(*loop.chosen.values())
        if loop.wanted:
            self._propose(name, loop)

    def _propose(self, name: str, loop: Loop) -> None:
        if not loop.proposed:
            loop.proposed, reasons = True, list(loop.wanted)
            loop.wanted.difference_update(reasons)
            proposal = loop.passed + 1, reasons
            self._control.send(0, {"kind": "pause proposal", "loop": name, "proposal": proposal})

    def handle(self, event: Event) -> None:
        match event:
            case Received(rank, {"kind": "pause proposal", "loop": name, "proposal": proposal}):
                proposals = self.loop(name).proposals
                proposals[rank] = proposal
                if len(proposals) == 1:
                    self._tell_all({"kind": "pause poll", "loop": name})
                if len(proposals) == self._size:
                    step = max(step for step, _ in proposals.values())
                    reasons = [*{reason for _, each in proposals.values() for reason in each}]
                    proposals.clear()
                    self._tell_all({"kind": "pause", "loop": name, "step": step, "why": reasons})
            case Received(_, {"kind": "pause poll", "loop": name}):
                with self._changed:
                    self._propose(name, self.loop(name))
            case Received(_, {"kind": "pause", "loop": name, "step": step, "why": reasons}):
                with self._changed:
                    loop = self.loop(name)
                    loop.chosen.setdefault(step, set()).update(reasons)
                    loop.proposed = False
                    self._changed.notify_all()
            case Disconnected() | Silent():
                self.give_up()

    def _tell_all(self, message: Message) -> None:
        self._control.broadcast(message)
        self.handle(Received(self._rank, message))
