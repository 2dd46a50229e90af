"""One control connection, and how its bytes are told apart.

Python and the native heartbeat both write to the socket, and any write may be cut short. So each
has byte values of its own, and they may interleave anywhere: messages are lines of ASCII JSON, a
heartbeat is a zero, and a stack dump has its high bits set (csrc/heartbeat.h).
"""

import fcntl
import json
import socket
from collections.abc import Iterator

from roundel._control.plane import GilHeld, Received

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
