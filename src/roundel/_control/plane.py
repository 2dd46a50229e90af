"""The control connections: one socket between each pair of ranks, apart from the data.

They carry lines of JSON, and what the native heartbeat writes in between: a zero byte for each
beat, and Python's stacks between the bytes 1 and 2. The kernel closes them when a process dies,
however it dies, and nothing listens once they are made.
"""

import contextlib
import json
import re
import resource
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from roundel._errors import StartupError, name_ranks
from roundel._rendezvous.ranks import RankTable

Message = dict[str, Any]

_HELLO = struct.Struct("<32sI")
_FROZEN_STACKS = re.compile(rb"\x01([^\x02]*)\x02")


def listen(address: str, size: int) -> socket.socket:
    # A socket to every rank here and another in Gloo can pass the usual soft limit of 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8 * size:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(8 * size + soft, hard), hard))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, 0), family=family, backlog=size + 16)
    except OSError as error:
        raise StartupError(f"Cannot listen on {address}: {error}") from None


class ControlPlane:
    """Any thread may send. One thread receives."""

    def __init__(self) -> None:
        self.sockets: dict[int, socket.socket] = {}
        self._selector = selectors.DefaultSelector()
        self._alarm, self._bell = socket.socketpair()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._incoming: dict[int, bytes] = {}
        self._outgoing: dict[int, bytes] = {}
        self._sending = threading.Lock()

    def connect(
        self,
        rank: int,
        rank_table: RankTable,
        listener: socket.socket,
        timeout: float,
        check: Callable[[list[int]], None],
    ) -> None:
        """Call the lower ranks and answer the higher. `check(absent)` may raise to end a wait."""
        token, deadline = rank_table.infos[0].token.encode(), time.monotonic() + timeout
        advice = "Check the firewall, or choose another interface with --network-interface."
        for peer, info in enumerate(rank_table.infos[:rank]):
            try:
                self.sockets[peer] = socket.create_connection((info.address, info.port), timeout)
                self.sockets[peer].sendall(_HELLO.pack(token, rank))
            except OSError as error:
                check([peer])
                raise StartupError(
                    f"Rank {rank} cannot reach rank {peer} on {info.host} at {info.address} "
                    f"port {info.port}: {error}.\n{advice}"
                ) from None
        absent = set(range(rank + 1, len(rank_table.infos)))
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
            caller = _greeting(connection, token)
            if caller is not None and caller in absent:
                absent.remove(caller)
                self.sockets[caller] = connection
            else:
                connection.close()
        for peer, connection in self.sockets.items():
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def send(self, message: Message | None, peers: Iterable[int] | None = None) -> None:
        """Never blocks: what a peer does not take now goes with the next call. None is a beat."""
        line = b"\0" if message is None else json.dumps(message).encode() + b"\n"
        with self._sending:
            for peer in self.sockets if peers is None else peers:
                self._outgoing[peer] = self._outgoing.get(peer, b"") + line
        self.flush()

    def flush(self) -> None:
        with self._sending:
            for peer, data in list(self._outgoing.items()):
                try:
                    data = data[self.sockets[peer].send(data) :]
                except BlockingIOError:
                    continue
                except OSError:  # The peer is gone, and `receive` will say so.
                    data = b""
                if data:
                    self._outgoing[peer] = data
                else:
                    del self._outgoing[peer]

    def receive(self, timeout: float) -> Iterator[tuple[int, Message | None]]:
        """Yield what arrives within `timeout`: {} for a sign of life, None for a closed socket."""
        for key, _ in self._selector.select(timeout):
            if (peer := key.data) is None:
                self._alarm.recv(64)
                continue
            try:
                data = self.sockets[peer].recv(2**16)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            if not data:
                self._selector.unregister(key.fileobj)  # It stays open for the heartbeat's sake.
                yield peer, None
                continue
            yield peer, {}
            data = self._incoming.pop(peer, b"") + data.replace(b"\0", b"")
            for stacks in _FROZEN_STACKS.findall(data):
                yield peer, {"held": stacks.decode(errors="replace")}
            whole, mark, rest = _FROZEN_STACKS.sub(b"", data).partition(b"\x01")
            *lines, unfinished = whole.split(b"\n")
            self._incoming[peer] = unfinished + mark + rest
            for line in lines:
                with contextlib.suppress(ValueError):
                    yield peer, json.loads(line)

    def wake(self) -> None:
        """Make `receive` return now."""
        with contextlib.suppress(OSError):
            self._bell.send(b"\0")

    def close(self) -> None:
        """Close this process's descriptors. In a forked child, the parent's stay as they are."""
        for connection in (*self.sockets.values(), self._alarm, self._bell):
            connection.close()
        self._selector.close()


def _greeting(connection: socket.socket, token: bytes) -> int | None:
    connection.settimeout(5)
    try:
        given, peer = _HELLO.unpack(connection.recv(_HELLO.size, socket.MSG_WAITALL))
    except (OSError, struct.error):
        return None
    return int(peer) if given == token else None
