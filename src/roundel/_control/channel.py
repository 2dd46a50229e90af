"""One control connection, and how its bytes are told apart.

The caller begins with a hello. A caller that only delivers one message adds it as a line, and is
answered with an empty line. On any other connection, Python and the native heartbeat both write to
the socket, and any write may be cut short. So each has byte values of its own, and they may
interleave anywhere: frames are lines of ASCII, a heartbeat is a 0 or a 3, and a stack dump has its
high bits set (csrc/heartbeat.h).
"""

import fcntl
import socket
import struct

from roundel._rendezvous.addresses import is_loopback
from roundel._rendezvous.ranks import RankTable

HELLO = struct.Struct("<32sI?")  # The job's token, the caller's rank, and whether it only delivers.

_SIOCOUTQNSD = 0x894B  # Asks Linux how many bytes of a socket it has yet to send.
_LOW, _HIGH = bytes(range(128)), bytes(range(128, 256))
_CLEAR_HIGH_BIT = bytes.maketrans(_HIGH, _LOW)


def is_local(rank_table: RankTable) -> bool:
    """Whether the job has no need of an open port, once it has started."""
    return len(rank_table.hosts) == 1 and all(is_loopback(i.address) for i in rank_table.infos)


def caller_of(hello: bytes, token: bytes) -> int | None:
    """The rank that sent `hello`, or None for a stranger."""
    if len(hello) == HELLO.size and hello.startswith(token):
        return int(HELLO.unpack(hello)[1])
    return None


class Channel:
    """`peer` is None until the caller has said who it is."""

    def __init__(self, peer: int | None, connection: socket.socket, calling: bool = False) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer, self.socket = peer, connection
        self.calling = calling  # This end has called, and the connection is not made yet.
        self.hello = b""
        self.busy = False  # Whether the latest heartbeat said that the peer's Python cannot run.
        self._line, self._dump = bytearray(), b""  # The beginnings of those that are arriving.

    def write(self, outbox: bytearray) -> None:
        """Move as much out of `outbox` as the socket takes at once."""
        try:
            del outbox[: self.socket.send(outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # The peer is gone, and the next read will show it.
            outbox.clear()

    def read(self, most: int = 2**18) -> bytes | None:
        """What has arrived, or None at the end."""
        try:
            return self.socket.recv(most) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def is_flushed(self) -> bool:
        """Whether the kernel has sent all. It drops the rest if the peer writes after a close."""
        local = self.socket.family == socket.AF_UNIX
        return local or not any(fcntl.ioctl(self.socket, _SIOCOUTQNSD, bytes(4)))

    def decode(self, data: bytes) -> tuple[list[bytes], list[str]]:
        """The frames and the stack dumps that `data` completes."""
        if low := data.translate(None, _HIGH):
            self.busy = low.endswith(b"\3")
        *dumps, self._dump = (self._dump + data.translate(_CLEAR_HIGH_BIT, _LOW)).split(b"\2")
        whole, newline, rest = low.translate(None, b"\0\3").rpartition(b"\n")
        frames = []
        if newline:
            frames = (bytes(self._line) + whole + newline).splitlines(keepends=True)
            self._line.clear()
        self._line += rest
        return frames, [dump.rpartition(b"\1")[2].decode() for dump in dumps]
