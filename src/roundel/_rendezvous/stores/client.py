"""A connection to Roundel's store."""

import json
import socket
import threading
import weakref
from typing import Any

from roundel import _descriptors
from roundel._errors import StartupError
from roundel._rendezvous.polling import attempts

ALL_PORTS = (
    "Hosts must reach each other on every TCP port that the system may choose (32768 to 60999, "
    "or as net.ipv4.ip_local_port_range says); MASTER_PORT alone is not enough."
)

_REFUSED_FOR = 2.0
_UNANSWERED_FOR = 20.0  # A port that is open is answered by the kernel, however busy its owner.


def reach(host: str, port: int, timeout: float, owner: str) -> socket.socket:
    """Connect to the store that `owner` serves, or say what may be in the way."""
    for _ in attempts(min(_REFUSED_FOR, timeout)):
        try:
            return socket.create_connection((host, port), min(_UNANSWERED_FOR, timeout))
        except (OSError, UnicodeError) as error:
            if _descriptors.ran_out(error):
                raise _descriptors.cannot("reach the rendezvous", error) from None
            reason = str(error)
    raise StartupError(
        f"Cannot reach the rendezvous at {host} port {port}: {reason}.\nCheck that {owner} is "
        f"still running, and the firewall. {ALL_PORTS} --network-interface chooses another "
        "interface."
    )


class Client:
    """Any thread may make requests. One that has no answer within `timeout` seconds fails."""

    def __init__(self, host: str, port: int, timeout: float, owner: str) -> None:
        self._lock = threading.Lock()
        self._asked = 0
        with reach(host, port, timeout, owner) as connection:
            connection.settimeout(timeout)
            self._file = connection.makefile("rwb")  # It keeps the socket open.
        weakref.finalize(self, self._file.close).atexit = False

    def request(self, *words: Any) -> Any:
        with self._lock:
            self._asked += 1
            try:
                self._file.write(json.dumps([self._asked, *words]).encode() + b"\n")
                self._file.flush()
                # A signal handler may have raised in an earlier request, whose answer comes first.
                number = b"%d " % self._asked
                for line in self._file:
                    if line.startswith(number) and line.endswith(b"\n"):
                        return json.loads(line[len(number) :])
            except OSError as error:
                raise ConnectionError(str(error)) from None
            raise ConnectionError("it closed the connection.")
