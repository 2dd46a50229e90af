"""A store is a small key-value server, at which the ranks of a job leave text for each other.

Roundel has its own, so that the launcher need not import PyTorch. Under torchrun and in
`init_process_group`, PyTorch's store serves behind the same interface.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from roundel import _descriptors
from roundel._errors import StartupError, name_ranks
from roundel._rendezvous import addresses
from roundel._rendezvous.stores.client import ALL_PORTS, Client

__all__ = ["ALL_PORTS", "Store", "connect", "in_use", "late", "serve", "wait"]

_LONGEST_WAIT = 1.0
_OWN_TIMEOUT = 1e8  # A process that serves a store may be suspended for days.


@dataclass(frozen=True)
class Store:
    """The keys that begin with `prefix`. A lost server is a ConnectionError.

    `request(method, key, *arguments)` calls a method of the server's `Table`.
    """

    request: Callable[..., Any]
    prefix: str = ""

    def under(self, name: object) -> "Store":
        return Store(self.request, f"{self.prefix}{name}/")

    def set(self, key: str, value: str) -> None:
        self.request("set", self.prefix + key, value)

    def set_default(self, key: str, value: str) -> None:
        """Set `key`, unless it has a value."""
        self.request("set_default", self.prefix + key, value)

    def add(self, key: str, amount: int) -> int:
        """Add to a counter that starts at 0, and return its new value."""
        return self.request("add", self.prefix + key, amount)

    def get(self, key: str, wait: float = 0) -> str | None:
        """The value of `key`, or None if it has none within `wait` seconds."""
        return self.request("get", self.prefix + key, wait)

    def get_many(self, keys: Sequence[str]) -> list[str]:
        """The values of `keys`, which must all be set."""
        return self.request("get_many", [self.prefix + key for key in keys])


def serve(address: str, ranks: int = 0) -> tuple[Store, int]:
    """A new store for `ranks` clients, and its port. It is served until it is let go of."""
    from roundel._rendezvous.stores.server import Server  # Most ranks never need asyncio.

    _descriptors.reserve_for_store(ranks)
    try:
        listener = addresses.listen(address)
        port = listener.getsockname()[1]
        server = Server(listener)
    except OSError as error:
        raise _descriptors.cannot(f"listen on {address}", error) from None
    client = Client(address, port, _OWN_TIMEOUT, "this process")
    weakref.finalize(client, server.close).atexit = False
    return Store(client.request), port


def connect(host: str, port: int, timeout: float, owner: str) -> Store:
    """Reach the store that `owner` serves. It was there before this process, or never will be."""
    return Store(Client(host, port, timeout + _LONGEST_WAIT, owner).request)


def wait(store: Store, key: str, waited: float, timeout: float) -> str | None:
    """Wait a while for the value of `key`. The while grows with the time `waited` so far.

    It is never long, so that the caller can look for lost ranks in between.
    """
    return store.get(key, wait=max(min(0.25 + waited, _LONGEST_WAIT, timeout - waited), 0.05))


@contextlib.contextmanager
def in_use(what: str = "The rendezvous store") -> Iterator[None]:
    """Turn the failure of a store's request into a `StartupError` that says `what` was lost."""
    try:
        yield
    except ConnectionError as error:
        raise StartupError(f"{what} was lost: {error}") from None


def late(ranks: Iterable[int], timeout: float) -> StartupError:
    return StartupError(
        f"{name_ranks(ranks)} did not reach init() within {timeout:g} s.\n"
        "Look at the output from there. If start-up is only slow, raise --start-timeout or "
        "ROUNDEL_START_TIMEOUT."
    )
