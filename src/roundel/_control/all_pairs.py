"""A control plane with one connection between each pair of ranks.

The kernel closes a process's connections however it dies, so every peer sees a death at once.
"""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Iterator

from roundel import _exits
from roundel._control import heartbeat
from roundel._control.channel import Channel
from roundel._control.plane import Disconnected, Event, Message, Received, Silent
from roundel._rendezvous.polling import attempts
from roundel._rendezvous.ranks import RankTable
from roundel._settings import Settings

_UPKEEP_EVERY = 0.2
_LONGEST_PAUSE = 0.5  # A longer gap between calls of `events` counts as this much.
_DELIVERY_WAIT = 1.0  # For peers to take the last messages.


class AllPairs:
    """A `ControlPlane`. It takes over `channels`, which lead to every other rank."""

    def __init__(
        self, rank: int, rank_table: RankTable, channels: list[Channel], settings: Settings
    ) -> None:
        self.now = self._upkeep_at = 0.0
        self._polled_at = time.monotonic()
        self._channels = {channel.peer: channel for channel in channels}
        self._sending = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        for channel in channels:
            self._selector.register(channel.socket, selectors.EVENT_READ, channel)
        self._heard = dict.fromkeys(self._channels, 0.0)  # When each living peer last wrote.
        self._local_pids = {r: rank_table.infos[r].pid for r in rank_table.neighbours(rank)}
        self._timeout = settings.peer_timeout
        self._interval = min(self._timeout / 8, max(1.0, len(rank_table.infos) / 128))
        self._heartbeat = heartbeat.start(
            channels, self._interval, settings.stall_check_time_seconds / 2
        )

    def send(self, rank: int, message: Message) -> None:
        self._write(json.dumps(message).encode() + b"\n", [rank])

    def broadcast(self, message: Message) -> None:
        self._write(json.dumps(message).encode() + b"\n", self._channels)

    def _write(self, data: bytes, peers: Iterable[int]) -> None:
        """What a peer does not take now goes with a later write."""
        with self._sending:
            for peer in peers:
                self._channels[peer].unsent += data
                self._channels[peer].flush()

    def events(self, timeout: float) -> Iterator[Event]:
        ready = self._selector.select(timeout)
        before, self._polled_at = self._polled_at, time.monotonic()
        self.now += min(self._polled_at - before, _LONGEST_PAUSE)
        for key, _ in ready:
            if key.data:
                yield from self._read(key.data)
            else:
                self._wake_reader.recv(64)
        if self.now - self._upkeep_at >= _UPKEEP_EVERY:
            self._upkeep_at = self.now
            if self._heartbeat:
                self._heartbeat.tick()
            self._write(b"" if self._heartbeat else b"\0", self._channels)
            yield from self._find_silent()

    def _read(self, channel: Channel) -> Iterator[Event]:
        try:
            data = channel.socket.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._selector.unregister(channel.socket)  # It stays open for the heartbeat's sake.
            self._heard.pop(channel.peer, None)
            yield Disconnected(channel.peer)
        self._note_alive(channel.peer)
        for event in channel.decode(data):
            match event:
                case Received(_, {"kind": "debugged", "rank": rank}):
                    self._note_alive(rank)
                case _:
                    yield event

    def _note_alive(self, peer: int) -> None:
        if peer in self._heard:
            self._heard[peer] = self.now

    def _silent_for(self, seconds: float) -> list[int]:
        return sorted(peer for peer, at in self._heard.items() if self.now - at > seconds)

    def _find_silent(self) -> Iterator[Silent]:
        for peer in self._silent_for(self._timeout / 2):
            if peer in self._local_pids and _exits.is_being_debugged(self._local_pids[peer]):
                self._note_alive(peer)
                self.broadcast({"kind": "debugged", "rank": peer})
        if self._silent_for(self._timeout + self._interval):
            # The ranks of a host that is cut off fall silent within a beat of each other.
            silent = self._silent_for(self._timeout - self._interval)
            for peer in silent:
                del self._heard[peer]
            yield Silent(silent)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def close(self) -> None:
        for _ in attempts(_DELIVERY_WAIT):
            self._write(b"", self._channels)
            list(self.events(0))  # Unread data would turn the close into a reset.
            if all(self._channels[peer].is_flushed() for peer in self._heard):
                break
        if self._heartbeat:
            self._heartbeat.stop()
        self.disown()

    def disown(self) -> None:
        for channel in self._channels.values():
            channel.socket.close()
        for resource in (self._wake_reader, self._wake_writer, self._selector):
            resource.close()
