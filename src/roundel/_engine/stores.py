"""Serves and reaches a TCPStore, on one address only and with errors that can be read."""

import socket
import time
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from roundel._engine import addresses
from roundel._errors import StartupError, name_ranks

_REFUSED_FOR = 2.0


def serve(address: str) -> tuple[dist.Store, int]:
    """A new store, and its port. Left to itself, TCPStore would listen on every interface."""
    try:
        listener = addresses.listen(address)
    except OSError as error:
        raise StartupError(f"Cannot listen on {address}: {error}") from None
    port = listener.getsockname()[1]
    fd = listener.detach()
    return dist.TCPStore(
        address, port, None, True, wait_for_workers=False, master_listen_fd=fd
    ), port


def connect(host: str, port: int, timeout: float, owner: str) -> dist.Store:
    """Reach the store that `owner` serves. It was there before this process, or never will be."""
    # TCPStore would retry until the timeout, printing a C++ stack each time and deaf to Ctrl-C.
    began = time.monotonic()
    while True:
        try:
            with socket.create_connection((host, port), timeout) as probe:
                address = probe.getpeername()[0]
            return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
        except (OSError, UnicodeError, dist.DistError) as error:
            if time.monotonic() - began > min(_REFUSED_FOR, timeout):
                raise StartupError(
                    f"Cannot reach the rendezvous at {host} port {port}: "
                    f"{str(error).splitlines()[0]}.\nCheck that {owner} is still running, and the "
                    "firewall. --network-interface chooses another interface."
                ) from None
        time.sleep(0.1)


def late(ranks: Iterable[int], timeout: float) -> StartupError:
    return StartupError(
        f"{name_ranks(ranks)} did not reach init() within {timeout:g} s.\n"
        "Look at the output from there. If start-up is only slow, raise --start-timeout or "
        "ROUNDEL_START_TIMEOUT."
    )
