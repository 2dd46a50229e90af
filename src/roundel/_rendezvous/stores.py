"""Serves and reaches a TCPStore, on one address only and with errors that can be read."""

import contextlib
import ctypes
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta

import torch.distributed as dist

from roundel import _descriptors
from roundel._errors import StartupError, name_ranks
from roundel._rendezvous import addresses
from roundel._rendezvous.polling import attempts

ALL_PORTS = (
    "Hosts must reach each other on every TCP port that the system may choose (32768 to 60999, "
    "or as net.ipv4.ip_local_port_range says); MASTER_PORT alone is not enough."
)

_LONGEST_WAIT = 1.0
_REFUSED_FOR = 2.0
_UNANSWERED_FOR = 20.0  # A port that is open is answered by the kernel, however busy its owner.
_WARNING, _ERROR = 1, 2  # Levels of PyTorch's C++ log.


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """TCPStore warns whenever an address has no name in the DNS, or a wait runs out."""
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        level = ctypes.c_int()
    before = level.value
    level.value = _ERROR if before == _WARNING else before
    try:
        yield
    finally:
        level.value = before


def serve(address: str, ranks: int = 0) -> tuple[dist.Store, int]:
    """A new store, and its port. Left to itself, TCPStore would listen on every interface."""
    _descriptors.reserve_for_store(ranks)
    try:
        listener = addresses.listen(address)
    except OSError as error:
        raise _descriptors.cannot(f"listen on {address}", error) from None
    port = listener.getsockname()[1]
    fd = listener.detach()
    with _quiet():
        store = dist.TCPStore(
            address, port, None, True, wait_for_workers=False, master_listen_fd=fd
        )
    return store, port


def connect(host: str, port: int, timeout: float, owner: str) -> dist.Store:
    """Reach the store that `owner` serves. It was there before this process, or never will be."""
    # TCPStore would retry until the timeout, printing a C++ stack each time and deaf to Ctrl-C.
    for _ in attempts(min(_REFUSED_FOR, timeout)):
        try:
            with socket.create_connection((host, port), min(_UNANSWERED_FOR, timeout)) as probe:
                address = probe.getpeername()[0]
            with _quiet():
                return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
        except (OSError, UnicodeError, dist.DistError) as error:
            if _descriptors.ran_out(error):
                raise _descriptors.cannot("reach the rendezvous", error) from None
            reason = str(error).splitlines()[0]
    raise StartupError(
        f"Cannot reach the rendezvous at {host} port {port}: {reason}.\nCheck that {owner} is "
        f"still running, and the firewall. {ALL_PORTS} --network-interface chooses another "
        "interface."
    )


def wait(store: dist.Store, key: str, waited: float, timeout: float) -> bool:
    """Wait a while for `key`, in one request. The while grows with the time `waited` so far.

    It is never long, since the call is deaf to Ctrl-C.
    """
    seconds = max(min(0.25 + waited, _LONGEST_WAIT, timeout - waited), 0.05)
    try:
        with _quiet():
            store.wait([key], timedelta(seconds=seconds))
    except dist.DistNetworkError:
        raise
    except RuntimeError:  # Each kind of store has its own error for a timeout.
        return False
    return True


@contextlib.contextmanager
def in_use(what: str = "The rendezvous store") -> Iterator[None]:
    """Turn the failure of a store's request into a `StartupError` that says `what` was lost."""
    try:
        yield
    except dist.DistError as error:
        raise StartupError(f"{what} was lost: {str(error).splitlines()[0]}") from None


def late(ranks: Iterable[int], timeout: float) -> StartupError:
    return StartupError(
        f"{name_ranks(ranks)} did not reach init() within {timeout:g} s.\n"
        "Look at the output from there. If start-up is only slow, raise --start-timeout or "
        "ROUNDEL_START_TIMEOUT."
    )
