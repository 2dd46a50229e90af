"""Finds this process's rank and its job's store, whichever launcher started it."""

import functools
import hashlib
import operator
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from roundel._rendezvous import addresses, launchers, over_mpi, stores
from roundel._rendezvous.launchers import Launch
from roundel._rendezvous.locator import StoreLocator
from roundel._rendezvous.polling import attempts
from roundel._rendezvous.rendezvous import Rendezvous, choose_address
from roundel._rendezvous.stores import Store, pytorch
from roundel._settings import Settings


@dataclass(frozen=True)
class _Connection:
    """A store at which some ranks meet at each `init()`, and the address that this rank uses."""

    store: Store
    address: str
    communicator: Any = None
    endings: Store | None = None


# Kept until the process ends, since a rank that serves a store may shut down before its peers.
_connections: dict[object, _Connection] = {}


def find_ranks(settings: Settings) -> Rendezvous:
    """All the ranks that the launcher started, or this one alone if there is no launcher."""
    launch = _claim(settings)
    return _find(settings, launch, range(launch.size)) if launch else Rendezvous(0, 1)


def find_ranks_among(settings: Settings, comm_or_ranks: Any) -> Rendezvous:
    """The ranks of an mpi4py communicator, or some of the launcher's, numbered in that order.

    Only they call this. Other ranks may form jobs of their own meanwhile, or none.

    Raises:
        ValueError: If a rank is repeated or out of range, or this one is not among them.
    """
    launch = _claim(settings)
    if hasattr(comm_or_ranks, "Get_rank"):
        return _find_through(settings, comm_or_ranks)
    members = [operator.index(rank) for rank in comm_or_ranks]
    rank, size = (launch.rank, launch.size) if launch else (0, 1)
    if len(set(members)) < len(members) or not all(0 <= member < size for member in members):
        raise ValueError(f"init: {members} must be distinct ranks from 0 to {size - 1}.")
    if rank not in members:
        raise ValueError(
            f"init: rank {rank} is not among the ranks {members}. Only those may pass this list; "
            "give the others a list of their own, or have them skip init()."
        )
    return _find(settings, launch, members) if launch else Rendezvous(0, 1)


def _claim(settings: Settings) -> Launch | None:
    launch = launchers.claim(settings)
    if launch and launch.size == launchers.UNKNOWN:
        world = over_mpi.world(launch, "A launcher that gives the rank but not the job's size")
        return replace(launch, size=world.size)
    return launch


def _find(settings: Settings, launch: Launch, members: Sequence[int]) -> Rendezvous:
    if len(members) == 1:
        return Rendezvous(0, 1)
    position = members.index(launch.rank)
    name = hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16]
    with stores.in_use():
        if launch.launcher == "roundel" and settings.controller != "mpi":
            connection = _to_launcher(
                launch, settings.gloo_iface, settings.start_timeout, os.getpid()
            )
        elif (key := (launch, name, settings.controller, settings.gloo_iface)) in _connections:
            connection = _connections[key]
        else:
            connection = _connections[key] = _open(settings, launch, members, name)
        # Counted in the store, since a rank may be one process after another: `a.py && b.py`.
        number = connection.store.add(f"{name}/inits/{position}", 1)
    return Rendezvous(
        position,
        len(members),
        connection.store.under(f"{name}/{number}"),
        connection.address,
        connection.endings,
        worker=None if list(members) == list(range(len(members))) else str(launch.rank),
        communicator=connection.communicator,
    )


def _find_through(settings: Settings, comm: Any) -> Rendezvous:
    if not comm:
        raise ValueError("init: this rank was given MPI.COMM_NULL. Have it skip init().")
    if comm.size == 1:
        return Rendezvous(0, 1)
    if settings.controller == "mpi":
        over_mpi.require_threads()
    store, address = over_mpi.share_store(comm, settings)
    interface, timeout = settings.gloo_iface, settings.start_timeout
    address = choose_address(store, address, comm.rank, range(comm.size), interface, timeout)
    _connections["communicator"] = _Connection(store, address)
    data_comm = comm if settings.controller == "mpi" else None
    return Rendezvous(comm.rank, comm.size, store, address, communicator=data_comm)


@functools.lru_cache(maxsize=1)
def _to_launcher(launch: Launch, interface: str | None, timeout: float, pid: int) -> _Connection:
    assert launch.store
    host, port = launch.store
    store = stores.connect(host, port, timeout, "the launcher")
    return _Connection(
        store.under("roundel"),
        addresses.towards(host, interface),
        endings=store.under("roundel/ended"),
    )


def _open(settings: Settings, launch: Launch, members: Sequence[int], name: str) -> _Connection:
    data_comm, timeout = None, settings.start_timeout
    if settings.controller == "mpi":
        data_comm = over_mpi.communicator(launch, members, "Sending data over MPI")
        over_mpi.require_threads()
        store, host = over_mpi.share_store(data_comm, settings)
    elif launch.store:
        host, port = launch.store
        shared = pytorch.connect(host, port, timeout, launch.launcher).under(f"roundel/{name}")
        store = _unused_part(shared, launch.rank, members, timeout)
    elif launch.one_host or launch.hosts:
        locator = StoreLocator(launch, members, settings)
        store, host = locator.lead() if launch.rank == members[0] else locator.follow()
    else:
        comm = over_mpi.communicator(launch, members, "A job that MPI may have spread over hosts")
        store, host = over_mpi.share_store(comm, settings)
    address = choose_address(store, host, launch.rank, members, settings.gloo_iface, timeout)
    return _Connection(store, address, data_comm)


def _unused_part(store: Store, rank: int, members: Sequence[int], timeout: float) -> Store:
    """A part of torchrun's store that no earlier attempt at this job has written to.

    The store outlives restarts, and hosts count those differently. So each rank publishes a new
    random token, and the first member answers each with its own, which becomes the prefix.
    """
    token, leader, absent = secrets.token_hex(8), members[0], list(members[1:])
    store.set(f"token/{rank}", token)
    for waited in attempts(timeout):
        if rank == leader:
            absent = [peer for peer in absent if not store.get(f"{token}/here/{peer}")]
            if not absent:
                return store.under(token)
            for peer in absent:
                if theirs := store.get(f"token/{peer}"):
                    store.set(f"answer/{theirs}", token)
        elif answer := stores.wait(store, f"answer/{token}", waited, timeout):
            store.set(f"{answer}/here/{rank}", "yes")
            return store.under(answer)
    raise stores.late(absent if rank == leader else [leader], timeout)


os.register_at_fork(after_in_child=_connections.clear)
