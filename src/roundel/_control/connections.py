"""The sockets under a router: one connection for each rank that it links to.

A connection is kept until its peer is gone, so its end always means that. The kernel closes a
process's connections however it dies, and refuses new ones.
"""

import contextlib
import errno
import json
import os
import selectors
import socket
from array import array
from selectors import EVENT_READ, EVENT_WRITE

from roundel._control import heartbeat
from roundel._control.channel import HELLO, Channel, caller_of, is_local
from roundel._control.plane import GilHeld, Message, Received
from roundel._control.router import Router
from roundel._rendezvous.ranks import RankTable

_WAKE = -(2**31)  # In the pipe, where other numbers are accepted descriptors or negated errnos.
_HELLO_WAIT = 60.0


class Connections:
    """It takes over `listener` and `channels`. `wait`, `interrupt` and `deliver` need no lock."""

    def __init__(
        self,
        router: Router,
        rank_table: RankTable,
        listener: socket.socket | None,
        channels: list[Channel],
        interval: float,
        dump_after: float,
    ) -> None:
        self.heard: dict[int, float] = {}  # When each linked rank last wrote, or was first called.
        self._router, self._infos, self._listener = router, rank_table.infos, listener
        self._local = is_local(rank_table)
        self._token = self._infos[0].token.encode()
        # Two ranks that call each other at once have two channels. Each writes to its first.
        self._channels: dict[int, list[Channel]] = {}
        self._callers: dict[Channel, float] = {}  # Not yet known, or delivering; and since when.
        self._unreachable: set[int] = set()  # These are not called again before the next `beat`.
        self._selector = selectors.DefaultSelector()
        self._pipe = [open(fd, mode, 0) for fd, mode in zip(os.pipe(), ("rb", "wb"), strict=True)]  # noqa: SIM115
        os.set_blocking(self._pipe[1].fileno(), False)
        self._selector.register(self._pipe[0], EVENT_READ)
        self._heartbeat = None
        if listener:
            listener.setblocking(False)
            self._heartbeat = heartbeat.start(
                listener, self._pipe[1].fileno(), interval, dump_after
            )
            if not self._heartbeat:
                self._selector.register(listener, EVENT_READ)
        for channel in channels:
            self._selector.register(channel.socket, EVENT_READ, channel)
            self._adopt(channel)

    def wait(self, timeout: float) -> list[tuple[selectors.SelectorKey, int]]:
        return self._selector.select(timeout)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._pipe[1].write(array("i", [_WAKE]))

    def serve(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        """Give the router what `wait` has found."""
        for key, events in ready:
            if not (channel := key.data):
                self._accept(key.fileobj)
            elif channel.socket.fileno() < 0:
                continue
            elif channel.calling:
                self._finish_call(
                    channel, channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                )
            elif channel.peer is None:
                self._read_hello(channel)
            elif events & EVENT_READ:
                self._read(channel, channel.peer)

    def _accept(self, source: object) -> None:
        if source is self._listener and self._listener:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self._welcome(self._listener.accept()[0])
            return
        for number in array("i", self._pipe[0].read(4096)):
            if number >= 0:
                self._welcome(socket.socket(fileno=number))
            elif number != _WAKE:
                raise OSError(-number, os.strerror(-number))

    def _welcome(self, connection: socket.socket) -> None:
        channel = Channel(None, connection)
        self._callers[channel] = self._router.now
        self._selector.register(connection, EVENT_READ, channel)

    def _read_hello(self, channel: Channel) -> None:
        # Only a delivery is read past its hello.
        data = channel.read(max(HELLO.size - len(channel.hello), 0) or 2**16)
        channel.hello += data or b""
        if data is not None and len(channel.hello) < HELLO.size:
            return
        hello, line = channel.hello[: HELLO.size], channel.hello[HELLO.size :]
        if data is None or (caller := caller_of(hello, self._token)) is None:
            self._drop(channel)
        elif not HELLO.unpack(hello)[2]:
            del self._callers[channel]
            channel.peer = caller
            self._adopt(channel)
        elif line.endswith(b"\n"):
            self._router.events.append(Received(caller, json.loads(line)))
            channel.write(bytearray(b"\n"))
            self._drop(channel)

    def deliver(self, peer: int, message: Message, timeout: float) -> None:
        family, place = self._place_of(peer)
        with socket.socket(family) as connection:
            connection.settimeout(timeout)
            connection.connect(place)
            hello = HELLO.pack(self._token, self._router.rank, True)
            connection.sendall(hello + json.dumps(message).encode() + b"\n")
            with connection.makefile("rb") as answer:
                if not answer.readline().endswith(b"\n"):
                    raise ConnectionError("the connection was closed")

    def _adopt(self, channel: Channel) -> None:
        assert channel.peer is not None
        self._channels.setdefault(channel.peer, []).append(channel)
        self.heard[channel.peer] = self._router.now
        self._router.link(channel.peer)
        if self._heartbeat:
            self._heartbeat.add(channel.socket.fileno())

    def _place_of(self, peer: int) -> tuple[int, str | tuple[str, int]]:
        info = self._infos[peer]
        if self._local:
            return socket.AF_UNIX, info.local_name
        return socket.AF_INET6 if ":" in info.address else socket.AF_INET, (info.address, info.port)

    def _call(self, peer: int) -> None:
        family, place = self._place_of(peer)
        connection = socket.socket(family)
        self._channels[peer] = [channel := Channel(peer, connection, calling=True)]
        self.heard.setdefault(peer, self._router.now)
        error = connection.connect_ex(place)
        self._selector.register(connection, EVENT_WRITE, channel)
        if error != errno.EINPROGRESS:
            self._finish_call(channel, error)

    def _finish_call(self, channel: Channel, error: int) -> None:
        assert channel.peer is not None
        if error in (errno.ECONNREFUSED, errno.ECONNRESET):
            self._end(channel, channel.peer)
        elif error:  # If this lasts, the peer is found to be silent.
            self._unreachable.add(channel.peer)
            self._drop(channel)
        else:
            channel.calling = False
            channel.write(bytearray(HELLO.pack(self._token, self._router.rank, False)))
            self._selector.modify(channel.socket, EVENT_READ, channel)
            if self._heartbeat:
                self._heartbeat.add(channel.socket.fileno())

    def _read(self, channel: Channel, peer: int) -> None:
        if (data := channel.read()) is None:
            return self._end(channel, peer)
        self.heard[peer] = self._router.now
        frames, dumps = channel.decode(data)
        if peer not in self._router.silenced:  # From where it is, the others are the silent ones.
            self._router.events += [GilHeld(peer, dump) for dump in dumps]
            for frame in frames:
                self._router.receive(peer, frame)

    def _end(self, channel: Channel, peer: int) -> None:
        self._drop(channel)
        if peer in self._channels:  # The other channel has yet to be read to its end.
            return
        del self._router.outboxes[peer], self.heard[peer]
        if peer not in self._router.tree.gone:
            self._router.announce("ended", [peer])

    def _drop(self, channel: Channel) -> None:
        self._callers.pop(channel, None)
        if channel.peer is not None:
            self._channels[channel.peer].remove(channel)
            if not self._channels[channel.peer]:
                del self._channels[channel.peer]
        if self._heartbeat:
            self._heartbeat.remove(channel.socket.fileno())
        self._selector.unregister(channel.socket)
        channel.socket.close()

    def flush(self) -> None:
        """Call the ranks that the router has newly linked to, and write what the sockets take."""
        router = self._router
        router.repair()
        while new := router.outboxes.keys() - self._channels.keys() - self._unreachable:
            self._call(min(new))
            router.repair()
        for peer, (channel, *_) in self._channels.items():
            if not channel.calling:
                if outbox := router.outboxes[peer]:
                    channel.write(outbox)
                self._selector.modify(
                    channel.socket, EVENT_READ | EVENT_WRITE * bool(outbox), channel
                )

    def beat(self) -> None:
        """Called several times a second."""
        for channel, since in list(self._callers.items()):
            if self._router.now - since > _HELLO_WAIT:
                self._drop(channel)
        self._unreachable &= self._router.tree.gone
        if self._heartbeat:
            return self._heartbeat.tick()
        for channel, *_ in self._channels.values():
            if not channel.calling:
                channel.write(bytearray(1))

    def is_busy(self, peer: int) -> bool:
        return peer in self._channels and all(channel.busy for channel in self._channels[peer])

    def is_flushed(self) -> bool:
        """Whether all has been sent to the living ranks that are connected."""
        return all(
            channel.calling
            or peer in self._router.tree.gone
            or (not self._router.outboxes[peer] and channel.is_flushed())
            for peer, (channel, *_) in self._channels.items()
        )

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
        os.set_blocking(self._pipe[0].fileno(), False)
        for number in array("i", self._pipe[0].read(2**16) or b""):
            if number >= 0:
                os.close(number)
        self.disown()

    def disown(self) -> None:
        for channels in (self._callers, *self._channels.values()):
            for channel in channels:
                channel.socket.close()
        for resource in (*self._pipe, self._selector, self._listener):
            if resource:
                resource.close()
