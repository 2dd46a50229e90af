"""Builds the CPU transport of a group: a segment for each host, and a link between them."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from roundel._control.mailbox import Mailbox
from roundel._errors import name_ranks
from roundel._log import log
from roundel._rendezvous.ranks import RankTable
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings
from roundel._transport.base import HostTransport
from roundel._transport.cpu import segment
from roundel._transport.cpu.gloo import GlooLink
from roundel._transport.cpu.links import Link, MpiLink
from roundel._transport.cpu.network import Network
from roundel._transport.cpu.shared import Local, SharedMemory, Solo


class GroupMail:
    """The mailbox as group `number` uses it, with ranks named by their positions in the group."""

    def __init__(self, mailbox: Mailbox, number: int, ranks: Sequence[int]) -> None:
        self._mailbox, self._number, self._ranks = mailbox, number, ranks

    def post(self, topic: str, value: Any, peers: Sequence[int]) -> None:
        self._mailbox.post(f"{self._number}/{topic}", value, [self._ranks[p] for p in peers])

    def deliver(self, topic: str, value: Any, peer: int) -> None:
        self._mailbox.deliver(f"{self._number}/{topic}", value, self._ranks[peer])

    def take(self, topic: str, peer: int, check: Callable[[], None]) -> Any:
        return self._mailbox.take(f"{self._number}/{topic}", self._ranks[peer], check)


def share_problems(
    mail: GroupMail,
    position: int,
    hosts: list[list[int]],
    problem: str | None,
    check: Callable[[], None],
) -> dict[str, str]:
    """Why shared memory has failed on each host where it has, by the host's first position.

    Answers go to each host's first rank, from there to the group's, and back the same way.
    """
    own = next(host for host in hosts if position in host)
    above = own[0] if position != own[0] else 0
    below = own[1:] if position == own[0] else []
    below += [host[0] for host in hosts[1:]] if position == 0 else []
    problems = {str(own[0]): problem} if problem else {}
    for peer in below:
        problems = mail.take("problems", peer, check) | problems
    if position:
        mail.post("problems", problems, [above])
        problems = mail.take("problems", above, check)
    mail.post("problems", problems, below)
    return problems


def assemble(
    rendezvous: Rendezvous,
    rank_table: RankTable,
    settings: Settings,
    mailbox: Mailbox,
    number: int,
    ranks: Sequence[int],
    check: Callable[[], None],
) -> HostTransport:
    """Called by every rank of group `number`. `check` raises if one of them has been lost."""
    if len(ranks) == 1 or rendezvous.store is None:
        return Solo()
    mail = GroupMail(mailbox, number, ranks)
    position = ranks.index(rendezvous.rank)
    hosts = rank_table.by_host(ranks)
    own = next(host for host in hosts if position in host)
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
        if position == own[0]:
            mail.post("segment", address, own[1:])
        else:
            address = mail.take("segment", own[0], check)
        if address and not problem:
            try:
                crowded = rank_table.crowded(rendezvous.rank)
                mapped = segment.attach(address, own.index(position), len(own), slot_bytes, crowded)
                local = SharedMemory(mapped, len(own), slot_bytes)
            except OSError as error:
                problem = str(error)
        problems = share_problems(mail, position, hosts, problem, check)
    finally:
        if fd is not None:
            os.close(fd)

    nodes: list[list[int]] = []
    for host in hosts:
        reason = problems.get(str(host[0]))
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
    link: Link
    if rendezvous.communicator is not None:
        link = MpiLink(rendezvous.communicator, ranks, number)
    else:
        link = GlooLink(position, ranks, rendezvous.address, mail, settings)
    return Network(position, nodes, local, link, settings, compress=len(hosts) > 1)
