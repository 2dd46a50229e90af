"""The Unix socket through which `roundel top` reaches a rank of its own user on its own host.

Its name is in Linux's abstract namespace, so a rank that is killed leaves no file behind. Such a
name has no permissions, so each end asks the kernel who the other is before it says anything.
The rank greets, the client sends one line of JSON, and the rank answers in JSON and hangs up.
"""

import contextlib
import json
import os
import re
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

_GREETING = b"roundel top 1\n"  # With the version of this protocol.
_GREETING_WAIT, _ANSWER_WAIT = 1.0, 10.0
_MOST_REQUEST_BYTES = 1024
_BACKLOG = 16
_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def _prefix() -> str:
    return f"roundel-top/{os.geteuid()}"


def _is_own_user(connection: socket.socket) -> bool:
    layout = struct.Struct("iII")  # The process, the user and the group.
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    return bool(layout.unpack(credentials)[1] == os.geteuid())


class Listener:
    """Raises OSError on a system that has no such sockets."""

    def __init__(self, job: str, rank: int, answer: Callable[[Any], object]) -> None:
        self._answer = answer
        self._socket = socket.create_server(
            f"\0{_prefix()}/{job}/{rank}",  # type: ignore[arg-type]
            family=socket.AF_UNIX,
            backlog=_BACKLOG,
        )
        self._socket.setblocking(False)
        _listeners.add(self)

    def poll(self) -> None:
        """Start a thread for each client that is waiting."""
        with contextlib.suppress(OSError, RuntimeError):  # There is no client, or no thread for it.
            for _ in range(_BACKLOG):
                connection, _ = self._socket.accept()
                if _is_own_user(connection):
                    threading.Thread(
                        None, self._serve, "roundel-top", [connection], daemon=True
                    ).start()
                else:
                    connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, RecursionError):
            connection.settimeout(_ANSWER_WAIT)
            connection.sendall(_GREETING)
            with connection.makefile("rb") as lines:
                request = json.loads(lines.readline(_MOST_REQUEST_BYTES))
            connection.sendall(json.dumps(self._answer(request)).encode())

    def close(self) -> None:
        self._socket.close()


def _after_fork() -> None:
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_after_fork)


def find_jobs() -> dict[str, list[int]]:
    """This user's jobs, each with its ranks on this host."""
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    jobs: dict[str, list[int]] = {}
    for job, rank in sorted(set(re.findall(rf"(?m) @{_prefix()}/([0-9a-f]+)/([0-9]+)$", sockets))):
        jobs.setdefault(job, []).append(int(rank))
    return {job: sorted(ranks) for job, ranks in jobs.items()}


def ask(job: str, ranks: list[int], request: object) -> Any:
    """The answer of the first of `ranks` that gives one, or None."""
    for rank in ranks:
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
            connection.settimeout(_GREETING_WAIT)
            connection.connect(f"\0{_prefix()}/{job}/{rank}")
            with connection.makefile("rb") as reply:
                if _is_own_user(connection) and reply.readline(len(_GREETING)) == _GREETING:
                    connection.settimeout(_ANSWER_WAIT)
                    connection.sendall(json.dumps(request).encode() + b"\n")
                    return json.load(reply)
    return None
