"""The control plane: a tree of host leaders, in which each rank watches those it is linked to.

A leader that is busy or has missed some heartbeats is announced as away, and the next rank of its
host relays in its place. That accuses nobody, so it can be done early. Only after the whole peer
timeout is a rank announced as silent.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator

from roundel import _exits
from roundel._control.channel import Channel
from roundel._control.connections import Connections
from roundel._control.plane import Event, Message
from roundel._control.router import Router
from roundel._control.tree import Tree
from roundel._log import log
from roundel._rendezvous.ranks import RankTable
from roundel._settings import Settings

_UPKEEP_EVERY = 0.2
_LONGEST_PAUSE = 0.5  # A longer gap between calls of `events` counts as this much.
_DELIVERY_WAIT = 1.0  # For peers to take the last messages.


class TreePlane:
    """A `ControlPlane`. It takes over `listener`, and `channels` to the first neighbours."""

    def __init__(
        self,
        rank: int,
        rank_table: RankTable,
        listener: socket.socket | None,
        channels: list[Channel],
        settings: Settings,
    ) -> None:
        self.now = self._upkeep_at = 0.0
        self.judge = 0
        self._polled_at = time.monotonic()
        self._rank, self._rank_table = rank, rank_table
        self._timeout, self._start_timeout = settings.peer_timeout, settings.start_timeout
        self._interval = min(self._timeout / 8, 0.5)
        self._doubt = self._timeout * 3 / 8  # The silence that makes a leader away.
        self._lock = threading.Lock()
        self._closed = False
        self._tree = Tree(rank_table)
        self._router = Router(rank, self._tree)
        dump_after = settings.stall_check_time_seconds / 2
        self._connections = Connections(
            self._router, rank_table, listener, channels, self._interval, dump_after
        )

    def send(self, rank: int, message: Message) -> None:
        with self._lock:
            self._router.send(rank, message)
            self._flush()

    def broadcast(self, message: Message) -> None:
        with self._lock:
            self._router.broadcast(message)
            self._flush()

    def deliver(self, rank: int, message: Message) -> None:
        self._connections.deliver(rank, message, self._start_timeout)

    def _flush(self) -> None:
        if not self._closed:
            self._connections.flush()
            if self._router.events:
                self.interrupt()

    def events(self, timeout: float) -> Iterator[Event]:
        ready = self._connections.wait(timeout)
        before, self._polled_at = self._polled_at, time.monotonic()
        with self._lock:
            self.now = self._router.now = self.now + min(self._polled_at - before, _LONGEST_PAUSE)
            self._connections.serve(ready)
            if self.now - self._upkeep_at >= _UPKEEP_EVERY:
                self._upkeep_at = self.now
                self._connections.beat()
                self._watch()
                self._router.upkeep(memory=2 * self._timeout + 10)
            self._connections.flush()
            self.judge = self._tree.root() or 0
            events, self._router.events = self._router.events, []
        return iter(events)

    def _silent_for(self, seconds: float) -> list[int]:
        quiet = {peer for peer, at in self._connections.heard.items() if self.now - at > seconds}
        return sorted(quiet - self._tree.gone)

    def _watch(self) -> None:
        router, heard = self._router, self._connections.heard
        near = self._rank_table.neighbours(self._rank)
        doubtful = self._silent_for(self._doubt)
        for peer in doubtful:
            if peer not in near:
                # Its whole host may be cut off. Calling the others now gets them named with it.
                for other in set(self._rank_table.neighbours(peer)) - self._tree.gone:
                    heard.setdefault(other, self.now - self._doubt)
                    router.link(other)
            elif _exits.is_being_debugged(self._rank_table.infos[peer].pid):
                router.announce("debugged", [peer])
        for peer in sorted(heard):
            if self._tree.leads(peer) and (peer in doubtful or self._connections.is_busy(peer)):
                router.announce("away", [peer])
        while router.vouched_for:
            if (peer := router.vouched_for.pop()) in heard:
                heard[peer] = self.now
        if self._silent_for(self._timeout + self._interval):
            # The ranks of a host that is cut off fall silent at about the same time.
            router.announce("silent", self._silent_for(self._timeout - self._interval))

    def interrupt(self) -> None:
        self._connections.interrupt()

    def close(self) -> None:
        router, others = self._router, len(self._rank_table.infos) - 1
        try:
            self._serve_until(lambda: not router.unacknowledged)
            with self._lock:
                router.leave()
            self._serve_until(
                lambda: (
                    (router.handed_over or len(self._tree.gone) == others)
                    and self._connections.is_flushed()
                )
            )
        except OSError as error:  # Raising would hide the error that made this rank leave.
            log.warning("Rank %d could not tell its peers that it leaves: %s", self._rank, error)
        finally:
            with self._lock:
                self._closed = True
                self._connections.close()

    def _serve_until(self, done: Callable[[], bool]) -> None:
        deadline, pause = time.monotonic() + _DELIVERY_WAIT, 0.0
        while time.monotonic() < deadline and self._rank not in self._router.silenced:
            self.events(pause)  # Also, unread data would turn the close into a reset.
            with self._lock:
                if done():
                    return
            pause = 0.01

    def disown(self) -> None:
        self._lock, self._closed = threading.Lock(), True
        self._connections.disown()
