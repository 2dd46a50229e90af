"""PyTorch's stores, behind the interface of Roundel's."""

import contextlib
import ctypes
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from roundel._rendezvous.stores import Store, client

_WARNING, _ERROR = 1, 2  # Levels of PyTorch's C++ log.


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Report a lost store as Roundel's does, and keep quiet when a wait runs out.

    TCPStore would also warn whenever an address has no name in the DNS.
    """
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        level = ctypes.c_int()
    before = level.value
    level.value = _ERROR if before == _WARNING else before
    try:
        yield
    except dist.DistError as error:
        raise ConnectionError(str(error).splitlines()[0]) from None
    finally:
        level.value = before


class _Table:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def request(self, method: str, *arguments: Any) -> Any:
        with _translated():
            return getattr(self, method)(*arguments)

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def set_default(self, key: str, value: str) -> None:
        self._store.compare_set(key, "", value)

    def get(self, key: str, wait: float) -> str | None:
        if wait:
            try:
                self._store.wait([key], timedelta(seconds=wait))
            except dist.DistNetworkError:
                raise
            except RuntimeError:  # Each kind of store has its own error for a timeout.
                return None
        return self._store.get(key).decode() if wait or self._store.check([key]) else None

    def get_many(self, keys: list[str]) -> list[str]:
        return [value.decode() for value in self._store.multi_get(keys)]


def wrap(store: dist.Store) -> Store:
    return Store(_Table(store).request)


def connect(host: str, port: int, timeout: float, owner: str) -> Store:
    """Reach the TCPStore that `owner` serves."""
    # TCPStore would retry until the timeout, printing a C++ stack each time and deaf to Ctrl-C.
    with client.reach(host, port, timeout, owner) as probe:
        address = probe.getpeername()[0]
    with _translated():
        return wrap(dist.TCPStore(address, port, timeout=timedelta(seconds=timeout)))
