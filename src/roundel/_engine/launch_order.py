"""One order for the GPU launches of a process's groups, which is consistent across all ranks.

A collective's kernel waits for its peers' kernels, so ranks that launch two of them in different
orders can deadlock. The order is that of Skeen's atomic multicast. Each member proposes a timestamp
above all that its process has seen, the members exchange these, and the highest is the launch's
own. A launch has its turn when no other in the process has, or can still get, a lower one. Members
propose only after they have agreed on the operation, so a rank that is late holds up no other set.

Usually only one group uses the GPU. When all of its members say so in an exchange, it becomes
exclusive: it launches without timestamps, ahead of whatever another group may begin. A member on
which another group does begin recalls that right, by saying so in the group's next round.

That member may be inside a round already, which the other group must then wait for. But the round
may be waiting for a late rank. So the member sends a recall over the control plane, and any rank
that has not begun the round answers that it will recall the right there, which ends the wait.
"""

import os
import secrets
import struct
import threading
from collections.abc import Callable

from roundel._errors import RoundelError
from roundel._transport.base import HostTransport

# How many launches in a row make a group exclusive, in a process where another has launched.
LAUNCHES_ALONE = 256
_PROPOSAL = struct.Struct("<QQ?")  # A timestamp, and whether the group is alone in that process.
_Timestamp = tuple[int, int]  # A clock, and the id of its process to break ties.


class _Process:
    """What all groups of a process share, whichever job they belong to."""

    def __init__(self) -> None:
        self.id = secrets.randbits(64)
        self.lock = threading.Lock()  # Guards all that follows, and the state of each `Turns`.
        self.changed = threading.Condition(self.lock)
        self.clock = 0
        self.queue: dict[Turns, _Timestamp] = {}  # The groups that launch or wait to.
        self.ahead: Turns | None = None  # The group whose present round needs no timestamps.
        self.latest: Turns | None = None  # The last group to propose, ...
        self.until_alone = 0  # ... and how many more launches it needs to count as alone.


_process = _Process()
os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


class Turns:
    """One group's part in the order. The group's driver calls the first four methods.

    `send_recall(n)` must see that each other member's `on_recall(n)` is called, and for every
    true result, this rank's `on_recalled(n)`.
    """

    def __init__(self, size: int, send_recall: Callable[[int], None]) -> None:
        self.exclusive = False  # Between rounds, it is the same on every member.
        self._size = size
        self._send_recall = send_recall
        self._rounds = 0  # How many have begun while the group was exclusive.
        self._thread = 0  # The driver, while the group is in the queue or ahead of it.
        self._recalled = False
        self._aborted = False

    def begin_round(self) -> bool:
        """For an exclusive group. Returns whether this rank must recall the right in this round."""
        with _process.lock:
            self._rounds += 1
            if not self._recalled:
                _process.ahead, self._thread = self, threading.get_ident()
            return self._recalled

    def end_round(self) -> None:
        """For an exclusive group, whether the round has succeeded or not."""
        with _process.lock:
            self._give_way()

    def end_exclusive(self) -> None:
        """A member has recalled the right in this round."""
        self.exclusive = False
        self.end_round()

    def launch(self, host: HostTransport, work: Callable[[], None]) -> None:
        """Call `work` in its turn. All members call this, for an operation that is agreed."""
        if _process.ahead is self or self._size == 1:
            return work()
        try:
            proposals = [_PROPOSAL.unpack(part) for part in host.exchange(self._propose())]
            self._await_turn(max(proposals)[:2])
            self.exclusive = all(alone for _, _, alone in proposals)
            work()
        finally:
            with _process.lock:
                _process.queue.pop(self, None)
                _process.changed.notify_all()

    @property
    def may_wait(self) -> bool:
        """Whether the next launch is likely to wait for the peers, or for another group."""
        return self._size > 1 and (self._recalled or not self.exclusive)

    def _propose(self) -> bytes:
        process, thread, overtaken = _process, threading.get_ident(), None
        with process.lock:
            if any(other and other._thread == thread for other in (process.ahead, *process.queue)):
                raise RoundelError(
                    "A collective on the GPU was called from a signal handler or a finalizer that "
                    "interrupted another. Set a flag there, and act on it in the loop."
                )
            if process.latest and process.latest is not self:
                process.latest._recalled = True
                process.until_alone = LAUNCHES_ALONE
                if process.ahead is process.latest:
                    overtaken = process.latest, process.latest._rounds
            process.latest = self
            process.until_alone -= 1
            alone = process.until_alone <= 0 and not process.queue
            self._recalled = not alone
            process.clock += 1
            timestamp = process.queue[self] = process.clock, process.id
            self._thread = thread
        if overtaken:
            group, round_ = overtaken
            group._send_recall(round_)
        return _PROPOSAL.pack(*timestamp, alone)

    def _await_turn(self, timestamp: _Timestamp) -> None:
        process = _process
        with process.lock:
            process.clock = max(process.clock, timestamp[0])
            process.queue[self] = timestamp
            process.changed.notify_all()
            while process.ahead or min(process.queue.values()) < timestamp:
                if self._aborted:
                    raise ConnectionError("the wait for a turn on the GPU was aborted")
                process.changed.wait()

    def _give_way(self) -> None:
        if _process.ahead is self:
            _process.ahead = None
            if _process.queue:
                _process.changed.notify_all()

    def on_recall(self, round_: int) -> bool:
        """If this rank has not begun that round, promise to recall the right by then."""
        with _process.lock:
            in_time = self._rounds < round_
            self._recalled |= in_time
            return in_time

    def on_recalled(self, round_: int) -> None:
        """A member has made that promise, so the round will launch nothing ahead of others."""
        with _process.lock:
            if self._rounds == round_:
                self._give_way()

    def abort(self) -> None:
        """End the wait for a turn. The driver gives up its place itself, once it has stopped."""
        with _process.lock:
            self._aborted = True
            _process.changed.notify_all()
