"""Finds this process's rank and its job's store, from what the launcher put in the environment."""

import functools
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from roundel._engine.meeting import Meeting
from roundel._settings import Settings


def meet(settings: Settings) -> Meeting:
    host, port = settings.gloo_rendezvous_addr, settings.gloo_rendezvous_port
    if settings.rank is None or not settings.size or not host or not port:
        return Meeting(0, 1)
    store, generations = _connect(host, port, settings.start_timeout, os.getpid())
    return Meeting(
        settings.rank,
        settings.size,
        dist.PrefixStore(f"roundel/{next(generations)}", store),
        _route_to(host, port),
        endings=dist.PrefixStore("roundel/ended", store),
    )


@functools.lru_cache(maxsize=1)
def _connect(host: str, port: int, timeout: float, pid: int) -> tuple[dist.Store, Iterator[int]]:
    """The store, and a count that gives each init() a part of it to itself."""
    return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout)), itertools.count()


def _route_to(host: str, port: int) -> str:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # Sends nothing.
        return str(ipaddress.ip_address(probe.getsockname()[0]))
