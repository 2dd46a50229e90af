"""One control connection: how it is opened, and how its bytes are told apart.

Python and the native heartbeat both write to the socket, and any write may be cut short. So each
has byte values of its own, and they may interleave anywhere: messages are lines of ASCII JSON, a
heartbeat is a zero, and a stack dump has its high bits set (csrc/heartbeat.h).
"""

import contextlib
import fcntl
import json
import resource
import socket
import struct
import time
from collections.abc import Callable, Iterator

from roundel._control.plane import GilHeld, Received
from roundel._errors import StartupError, name_ranks
from roundel._rendezvous import addresses
from roundel._rendezvous.ranks import RankTable

_HELLO = struct.Struct("<32sI")  # The job's token, and the caller's rank.
_SIOCOUTQNSD = 0x894B  # Asks Linux how many bytes of a socket it has yet to send.
_LOW, _HIGH = bytes(range(128)), bytes(range(128, 256))
_CLEAR_HIGH_BIT = bytes.maketrans(_HIGH, _LOW)


class Channel:
    def __init__(self, peer: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer, self.socket = peer, connection
        self.unsent = bytearray()
        self._line = self._dump = b""  # The beginnings of those that are still arriving.

    def flush(self) -> None:
        """Write as much of `unsent` as the socket takes at once."""
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The peer is gone, and the next read will show it.
            self.unsent.clear()

    def is_flushed(self) -> bool:
        """Whether all has been sent. The kernel drops the rest if the peer writes after a close."""
        return not self.unsent and not any(fcntl.ioctl(self.socket, _SIOCOUTQNSD, bytes(4)))

    def decode(self, data: bytes) -> Iterator[Received | GilHeld]:
        *dumps, self._dump = (self._dump + data.translate(_CLEAR_HIGH_BIT, _LOW)).split(b"\2")
        *lines, self._line = (self._line + data.translate(None, b"\0" + _HIGH)).split(b"\n")
        for dump in dumps:
            yield GilHeld(self.peer, dump.rpartition(b"\1")[2].decode())
        for line in lines:
            yield Received(self.peer, json.loads(line))


def listen(address: str, size: int) -> socket.socket:
    # A socket to every rank here and another in Gloo can pass the usual soft limit of 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8 * size:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(8 * size + soft, hard), hard))
    try:
        return addresses.listen(address)
    except OSError as error:
        raise StartupError(f"Cannot listen on {address}: {error}") from None


def connect(
    rank: int,
    peers: list[int],
    rank_table: RankTable,
    listener: socket.socket,
    timeout: float,
    check: Callable[[list[int]], None],
) -> list[Channel]:
    """Call the lower `peers` and answer the higher. `check(absent)` may raise to end a wait."""
    token, deadline = rank_table.infos[0].token.encode(), time.monotonic() + timeout
    advice = "Check the firewall, or choose another interface with --network-interface."
    channels, absent = [], {peer for peer in peers if peer > rank}
    with contextlib.ExitStack() as on_failure:
        for peer in sorted(set(peers) - absent):
            info = rank_table.infos[peer]
            try:
                connection = socket.create_connection((info.address, info.port), timeout)
                on_failure.enter_context(connection).sendall(_HELLO.pack(token, rank))
            except OSError as error:
                check([peer])
                raise StartupError(
                    f"Rank {rank} cannot reach rank {peer} on {info.host} at {info.address} "
                    f"port {info.port}: {error}.\n{advice}"
                ) from None
            channels.append(Channel(peer, connection))
        listener.settimeout(0.1)
        while absent:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"{name_ranks(absent)} did not connect to rank {rank} at "
                    f"{rank_table.infos[rank].address} within {timeout:g} s.\n{advice}"
                )
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                check(sorted(absent))
                continue
            caller = _read_hello(connection, token)
            if caller is not None and caller in absent:
                absent.remove(caller)
                channels.append(Channel(caller, on_failure.enter_context(connection)))
            else:
                connection.close()
        on_failure.pop_all()
    return channels


def _read_hello(connection: socket.socket, token: bytes) -> int | None:
    connection.settimeout(5)
    try:
        given, peer = _HELLO.unpack(connection.recv(_HELLO.size, socket.MSG_WAITALL))
    except (OSError, struct.error):
        return None
    return int(peer) if given == token else None
