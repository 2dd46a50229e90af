"""How ranks find the store when their launcher serves none, and one of them must.

The leader serves it on a free port, and tells each other rank where through a locator: a socket
that closes when all have asked. The locator's address follows from the job's id. It is an abstract
Unix socket on one host, and otherwise the first free of a few ports. The locator speaks first, so
nothing is ever sent to a stranger who holds one of those.
"""

import contextlib
import errno
import hashlib
import json
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from roundel._errors import StartupError
from roundel._rendezvous import addresses, stores
from roundel._rendezvous.launchers import Launch
from roundel._rendezvous.polling import attempts
from roundel._settings import Settings

_PORTS = range(20000, 29000)  # Below the ephemeral ones, and below torchrun's usual 29500.
_TRIES = 4
_NUMBER = struct.Struct("<I")


class StoreLocator:
    def __init__(self, launch: Launch, members: Sequence[int], settings: Settings) -> None:
        self._launch = launch
        self._members = members
        self._settings = settings
        self._deadline = time.monotonic() + settings.start_timeout
        identity = repr((launch.launcher, launch.job, list(members))).encode(errors="replace")
        self._word = hashlib.sha256(identity).digest()
        self._name = f"\0roundel-{os.getuid()}-{self._word.hex()[:24]}"
        self._ports = [
            _PORTS[n % len(_PORTS)] for n in struct.unpack_from(f"<{_TRIES}I", self._word)
        ]

    def lead(self) -> tuple[dist.Store, str]:
        """Serve the store, and return it and its address once every member has been told."""
        names = () if self._launch.one_host else self._launch.hosts
        address = addresses.choose(_towards(names), self._settings.gloo_iface)
        store, port = stores.serve(address)
        absent = set(self._members[1:])
        with self._listen() as listener:
            while absent:
                try:
                    listener.settimeout(max(self._deadline - time.monotonic(), 0.001))
                    caller, _ = listener.accept()
                except TimeoutError:
                    raise stores.late(absent, self._settings.start_timeout) from None
                with caller, contextlib.suppress(OSError, struct.error):
                    caller.settimeout(2)
                    caller.sendall(self._word)
                    (rank,) = _NUMBER.unpack(_receive(caller, _NUMBER.size))
                    caller.sendall(json.dumps([address, port]).encode().ljust(128))
                    absent.discard(rank)
        return store, address

    def _listen(self) -> socket.socket:
        if self._launch.one_host:
            listener = socket.socket(socket.AF_UNIX)
            try:
                listener.bind(self._name)
            except OSError:
                listener.close()
                raise StartupError(
                    f"Another process is already rank {self._launch.rank} of this job. If two jobs "
                    "share this host, give each its own MASTER_PORT."
                ) from None
            listener.listen(socket.SOMAXCONN)
            return listener
        # Where the others look, which need not be the interface that was chosen for the job.
        address = addresses.choose(_towards(self._launch.hosts), None)
        for port in self._ports:
            try:
                return addresses.listen(address, port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise StartupError(f"Cannot listen on {address}: {error}") from None
        raise StartupError(f"Cannot listen on {address}: the ports {self._ports} are all in use.")

    def follow(self) -> tuple[dist.Store, str]:
        """Wait for the leader, and return its store and the store's address."""
        places = list(self._places())
        for _ in attempts(self._settings.start_timeout, longest_pause=0.2):
            for family, place in places:
                with contextlib.suppress(OSError, ValueError), socket.socket(family) as leader:
                    leader.settimeout(min(2, self._settings.start_timeout))
                    leader.connect(place)
                    if _receive(leader, len(self._word)) == self._word:
                        leader.settimeout(self._settings.start_timeout)
                        leader.sendall(_NUMBER.pack(self._launch.rank))
                        address, port = json.loads(_receive(leader, 128))
                        timeout, owner = self._settings.start_timeout, f"rank {self._members[0]}"
                        return stores.connect(address, port, timeout, owner), address
        error = stores.late(self._members[:1], self._settings.start_timeout)
        if not self._launch.one_host:
            ports = ", ".join(map(str, self._ports))
            raise StartupError(f"{error}\nOr a firewall hides {places[0][1][0]}, ports {ports}.")
        raise error

    def _places(self) -> Iterator[tuple[int, str | tuple[str, int]]]:
        launch = self._launch
        if launch.one_host:
            yield socket.AF_UNIX, self._name
            return
        names = launch.hosts[:1] if launch.ordered and self._members[0] == 0 else launch.hosts
        found = [a for name in names for a in addresses.resolve(name)]
        if not found:
            raise StartupError(
                f"Cannot resolve {names[0]}, the host of rank {self._members[0]}, on "
                f"{socket.gethostname()}. Add it to the DNS or to /etc/hosts."
            )
        for address in found:
            for real in addresses.own_addresses() if addresses.is_loopback(address) else [address]:
                for port in self._ports:
                    yield socket.AF_INET6 if ":" in real else socket.AF_INET, (real, port)


def _towards(hosts: Sequence[str]) -> list[str]:
    """A few hosts to route to: this one, as the others will resolve it, and then another."""
    own = [name for name in hosts if name.partition(".")[0] == socket.gethostname().split(".")[0]]
    return [*own, *hosts[:2]]


def _receive(connection: socket.socket, size: int) -> bytes:
    with connection.makefile("rb") as file:
        return file.read(size)
