"""How ranks find the store when their launcher serves none, and one of them must.

The first rank, the leader, serves it on a free port. It tells the others where through a locator:
sockets that close when all have asked, and whose addresses follow from the job's id. Ranks on the
leader's host ask at an abstract Unix socket. The others ask at one of a few ports, or at
MASTER_PORT, which is all that a Kubernetes Service may pass on. The locator speaks first, so
nothing is ever sent to a stranger who holds one of those ports.
"""

import contextlib
import hashlib
import json
import os
import selectors
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from roundel import _descriptors
from roundel._errors import StartupError
from roundel._log import log
from roundel._rendezvous import addresses, stores
from roundel._rendezvous.launchers import Launch
from roundel._rendezvous.polling import attempts
from roundel._settings import Settings

_PORTS = range(20000, 29000)  # Below the ephemeral ones, and below torchrun's usual 29500.
_TRIES = 4
_NUMBER = struct.Struct("<I")
_WARN_AFTER = 5.0


class StoreLocator:
    def __init__(self, launch: Launch, members: Sequence[int], settings: Settings) -> None:
        self._launch = launch
        self._members = members
        self._interface, self._timeout = settings.gloo_iface, settings.start_timeout
        identity = repr((launch.launcher, launch.job, list(members))).encode(errors="replace")
        self._greeting = hashlib.sha256(identity).digest()
        self._name = f"\0roundel-{os.getuid()}-{self._greeting.hex()[:24]}"
        numbers = struct.unpack_from(f"<{_TRIES}I", self._greeting)
        self._ports = [_PORTS[n % len(_PORTS)] for n in numbers]
        # Ranks that are no members might take the locator for torch.distributed's store.
        if launch.port and launch.port < 2**16 and len(members) == launch.size:
            self._ports.append(launch.port)

    def lead(self) -> tuple[stores.Store, str]:
        """Serve the store, and return it and its address once every member has been told.

        Ranks of this host wait for their answer until it is known whether loopback will do.
        """
        _descriptors.reserve_for_store(len(self._members))
        absent, store, waiting = set(self._members[1:]), None, []
        with contextlib.ExitStack() as opened:
            selector = opened.enter_context(selectors.DefaultSelector())
            for listener in self._listen():
                selector.register(opened.enter_context(listener), selectors.EVENT_READ, listener)
            for _ in attempts(self._timeout, longest_pause=0):
                for key, _ in selector.select(0.05):
                    caller = opened.enter_context(key.data.accept()[0])
                    if (rank := self._greet(caller)) is None:
                        continue
                    absent.discard(rank)
                    waiting.append(caller)
                    reached = [] if caller.family == socket.AF_UNIX else caller.getsockname()[:1]
                    if store is None and (reached or not absent):
                        address = addresses.choose(reached, self._interface)
                        store, port = stores.serve(address)
                if store is not None:
                    _answer(waiting, [address, port])
                    if not absent:
                        return store, address
            _answer(waiting, str(error := self._late(absent)))
            raise error

    def _listen(self) -> list[socket.socket]:
        try:
            listeners = [
                socket.create_server(self._name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)  # type: ignore[arg-type]
            ]
        except OSError:
            raise StartupError(
                f"Another process is already rank {self._launch.rank} of this job. If two jobs "
                "share this host, give each its own MASTER_PORT."
            ) from None
        if self._launch.one_host:
            return listeners
        # Where the others look. If this host's name does not tell, that may be any address.
        hosts, short = self._launch.hosts, socket.gethostname().partition(".")[0]
        own = [name for name in hosts if name.partition(".")[0] == short]
        route = addresses.outward_route([*own, *hosts[:2]])
        for address in [route] if route else addresses.own_addresses():
            for port in self._ports:
                with contextlib.suppress(OSError):  # The others try every port.
                    listeners.append(addresses.listen(address, port))
        return listeners

    def _greet(self, caller: socket.socket) -> int | None:
        """The caller's rank, or None for a stranger."""
        with contextlib.suppress(OSError, struct.error):
            caller.settimeout(2)
            caller.sendall(self._greeting)
            if (rank := int(_NUMBER.unpack(_receive(caller, _NUMBER.size))[0])) in self._members:
                return rank
        caller.close()
        return None

    def follow(self) -> tuple[stores.Store, str]:
        """Wait for the leader, and return its store and the store's address."""
        launch, leader, warned = self._launch, self._members[0], False
        names = launch.hosts[:1] if launch.ordered and leader == 0 else launch.hosts
        for waited in attempts(self._timeout, longest_pause=0.2):
            # Kubernetes publishes a pod's name only some time after the pod has started.
            found = list(addresses.resolve([addresses.LOOPBACK] if launch.one_host else names))
            for address in found:
                if answer := self._ask(address, patience=min(0.25 + waited / 8, 2)):
                    if isinstance(answer, str):
                        raise StartupError(answer)
                    host, port = answer
                    return stores.connect(host, port, self._timeout, f"rank {leader}"), host
            if not found and (waited > self._timeout or (waited > _WARN_AFTER and not warned)):
                text = f"Cannot resolve {names[0]}, the host of rank {leader}, on "
                text += f"{socket.gethostname()}. Check the name, the DNS or /etc/hosts."
                if waited > self._timeout:
                    raise StartupError(text)
                log.warning("%s Trying for up to %g s.", text, self._timeout)
                warned = True
        raise self._late([leader])

    def _ask(self, address: str, patience: float) -> Any:
        """The answer of a locator on the host that has `address`, or None if there is none."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        places: list[Any] = [(address, port) for port in self._ports]
        if addresses.is_loopback(address):
            family, places = socket.AF_UNIX, [self._name]
        for place in places:
            with contextlib.suppress(OSError, ValueError), socket.socket(family) as leader:
                leader.settimeout(patience)
                leader.connect(place)
                if _receive(leader, len(self._greeting)) == self._greeting:
                    leader.settimeout(self._timeout + 1)  # The leader gives up first.
                    leader.sendall(_NUMBER.pack(self._launch.rank))
                    return json.loads(_receive(leader, 2**20))
        return None

    def _late(self, ranks: Iterable[int]) -> StartupError:
        text = str(stores.late(ranks, self._timeout))
        if not self._launch.one_host:
            text += (
                f"\nOr a firewall is in the way. Rank {self._members[0]} must be reached on one of "
                f"the ports {', '.join(map(str, self._ports))} that nothing else uses. "
                + stores.ALL_PORTS
            )
        return StartupError(text)


def _answer(callers: list[socket.socket], answer: object) -> None:
    """Send the store's address and port, or an error's text, and forget the callers."""
    while callers:
        with callers.pop() as caller, contextlib.suppress(OSError):
            caller.sendall(json.dumps(answer).encode())


def _receive(connection: socket.socket, size: int) -> bytes:
    with connection.makefile("rb") as file:
        return file.read(size)
