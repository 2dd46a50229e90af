"""Chooses the one address on which a process listens."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from roundel._errors import StartupError

LOOPBACK = "127.0.0.1"


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, IPv4 first, without link-local IPv6 ones."""
    states, found = psutil.net_if_stats(), {}
    for name, entries in psutil.net_if_addrs().items():
        own = [e.address for e in entries if e.family == socket.AF_INET]
        own += [e.address for e in entries if e.family == socket.AF_INET6 and "%" not in e.address]
        if own and (name not in states or states[name].isup):
            found[name] = own
    return found


def own_addresses() -> list[str]:
    """Those by which another host might reach this one."""
    return [a for addresses in interfaces().values() for a in addresses if not is_loopback(a)]


def resolve(names: Iterable[str]) -> Iterator[str]:
    """The addresses of each host in turn, IPv4 first. A name that is unknown has none."""
    for name in names:
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            yield from sorted(dict.fromkeys(str(e[4][0]) for e in found), key=lambda a: ":" in a)


def is_loopback(address: str) -> bool:
    """Whether `address` means "this host" wherever it is read. A name is no address."""
    try:
        return (parsed := ipaddress.ip_address(address)).is_loopback or parsed.is_unspecified
    except ValueError:
        return False


def is_this_host(name: str) -> bool:
    if name in ("localhost", socket.gethostname()):
        return True
    found = [] if "@" in name else list(resolve([name]))
    return any(map(is_loopback, found)) or bool(set(found) & set(own_addresses()))


def route_to(address: str) -> str | None:
    """The address that packets from here to `address` come from."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Sends nothing.
        return str(probe.getsockname()[0])
    return None


def outward_route(others: Iterable[str]) -> str | None:
    # Debian resolves a host's own name to 127.0.1.1, which is of no use to any other host.
    routes = map(route_to, resolve(others))
    return next((route for route in routes if route and not is_loopback(route)), None)


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return next((route[0] for route in routes if route[1] == route[7] == "00000000"), None)
    return None


def choose(others: Iterable[str], wanted: str | None) -> str:
    """Where to listen for `others`, which are names or addresses of other hosts.

    That is loopback if there are none; else the first of the `wanted` interfaces that this host
    has; else the one that routes to them; else the only one, or that of the default route.
    """
    others = list(others)
    named = of_interface(wanted) if wanted else None
    if not others:
        return LOOPBACK
    if named:
        return named
    if route := outward_route(others):
        return route
    candidates = {name: own[0] for name, own in interfaces().items() if not is_loopback(own[0])}
    if len(candidates) == 1:
        return candidates.popitem()[1]
    if (default := _default_interface()) in candidates:
        return candidates[default]
    raise StartupError(
        f"Cannot tell which network interface of {socket.gethostname()} leads to {others[0]}.\n"
        + _advice()
    )


def towards(host: str, wanted: str | None) -> str:
    """Where to listen in a job whose launcher is at `host`, which is loopback if all are here."""
    return choose([] if host == "localhost" or is_loopback(host) else [host], wanted)


class HostInfo(NamedTuple):
    """What a rank tells its peers, so that each can choose an address that the others reach."""

    machine: str  # Equal in the processes that share a loopback interface.
    names: list[str]  # The host's name and addresses, those most likely to be reached first.

    @classmethod
    def own(cls, store_host: str | None = None) -> "HostInfo":
        machine = name = socket.gethostname()
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            machine = f"{name} {boot} {os.readlink('/proc/self/ns/net')}"
        route = outward_route([store_host]) if store_host else None
        return cls(machine, [route] if route else [name, *own_addresses()])

    def choose(
        self, peers: Sequence["HostInfo"], store_host: str | None, wanted: str | None
    ) -> str:
        """Loopback if all share this machine; else the way to the store, or to a distant peer."""
        distant = next((peer.names for peer in peers if peer.machine != self.machine), None)
        if distant is None:
            return choose([], wanted)
        # An address that both hosts have, such as Docker's 172.17.0.1, leads nowhere.
        usable = [name for name in distant if name not in self.names]
        return choose([store_host, *usable] if store_host else usable or distant, wanted)


def interface_of(address: str) -> str:
    return next(name for name, own in interfaces().items() if address in own)


def of_interface(wanted: str) -> str:
    """The address of the first interface that this host has, of a comma-separated list."""
    available = interfaces()
    for name in wanted.replace(",", " ").split():
        if name in available:
            return available[name][0]
    raise StartupError(
        f"{socket.gethostname()} has no network interface {wanted} that is up.\n{_advice()}"
    )


def _advice() -> str:
    rows = "".join(f"\n  {name}: {', '.join(found)}" for name, found in interfaces().items())
    return f"Choose one with --network-interface or ROUNDEL_GLOO_IFACE:{rows}"


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
