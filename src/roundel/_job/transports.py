"""Builds the CPU transport of a group: a segment for each host, and a link between them."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from roundel._errors import StartupError, name_ranks
from roundel._log import log
from roundel._rendezvous.ranks import RankTable
from roundel._rendezvous.rendezvous import PollingStore, Rendezvous, swap, watched
from roundel._settings import Settings
from roundel._transport.base import HostTransport
from roundel._transport.cpu import segment
from roundel._transport.cpu.links import GlooLink, Link, MpiLink
from roundel._transport.cpu.network import Network
from roundel._transport.cpu.shared import Local, SharedMemory, Solo


def assemble(
    rendezvous: Rendezvous,
    rank_table: RankTable,
    settings: Settings,
    number: int,
    ranks: Sequence[int],
    check: Callable[[], None],
) -> HostTransport:
    """Called by every rank of group `number`. `check` raises if one of them has been lost."""
    if len(ranks) == 1 or rendezvous.store is None:
        return Solo()
    store = dist.PrefixStore(f"group{number}", rendezvous.store)
    position = ranks.index(rendezvous.rank)
    hosts = rank_table.by_host(ranks)
    own = next(host for host in hosts if position in host)

    def tell(topic: str, value: Any) -> list[Any]:
        timeout = settings.start_timeout
        return swap(store, topic, rendezvous.rank, ranks, value, timeout, lambda _: check())

    problem = rank_table.infos[rendezvous.rank].no_shared_memory if len(own) > 1 else None
    slot_bytes = segment.slot_size(len(own), settings.slot_bytes)
    local: Local = Solo()
    fd = address = None
    try:
        if position == own[0] and len(own) > 1 and not problem:
            try:
                fd, address = segment.create(len(own), slot_bytes)
            except OSError as error:
                problem = str(error)
        address = tell("segment", address)[own[0]]
        if address and not problem:
            try:
                crowded = rank_table.crowded(rendezvous.rank)
                mapped = segment.attach(address, own.index(position), len(own), slot_bytes, crowded)
                local = SharedMemory(mapped, len(own), slot_bytes)
            except OSError as error:
                problem = str(error)
        problems = tell("mapped", problem)
    finally:
        if fd is not None:
            os.close(fd)

    nodes: list[list[int]] = []
    for host in hosts:
        reason = next((problems[peer] for peer in host if problems[peer]), None)
        nodes += [[peer] for peer in host] if reason else [host]
        if reason and host is own:
            local = Solo()
            if position == host[0] and number == 0:
                carrier = "Gloo" if rendezvous.communicator is None else "MPI"
                who = name_ranks(ranks[peer] for peer in host)
                log.warning(
                    "%s use %s, not shared memory, which is slower: %s", who, carrier, reason
                )
    if len(nodes) == 1:
        return local
    link = _connect(rendezvous, settings, store, number, ranks, check)
    return Network(position, nodes, local, link, settings, compress=len(hosts) > 1)


def _connect(
    rendezvous: Rendezvous,
    settings: Settings,
    store: dist.Store,
    number: int,
    ranks: Sequence[int],
    check: Callable[[], None],
) -> Link:
    if rendezvous.communicator is not None:
        return MpiLink(rendezvous.communicator, ranks, number)
    position = ranks.index(rendezvous.rank)

    def connect() -> Link:
        private = PollingStore(dist.PrefixStore("gloo", store), settings.start_timeout, check)
        try:
            return GlooLink(
                private, position, len(ranks), rendezvous.address, settings.start_timeout
            )
        except RuntimeError as error:
            check()
            raise StartupError(
                f"Gloo could not connect {name_ranks(ranks)} from {rendezvous.address}: {error}\n"
                "Check the firewall, or choose another interface with --network-interface."
            ) from None

    return watched(connect, check)
