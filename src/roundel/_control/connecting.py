"""Makes the control plane of ranks that have met at a rendezvous."""

import contextlib
import socket
import time
from collections.abc import Callable

from roundel import _descriptors
from roundel._control.channel import HELLO, Channel, caller_of, is_local
from roundel._control.plane import ControlPlane
from roundel._control.tree import Tree
from roundel._control.tree_plane import TreePlane
from roundel._errors import PeerLostError, StartupError, name_ranks
from roundel._rendezvous import addresses, stores
from roundel._rendezvous.ranks import RankInfo, RankTable, own_info
from roundel._rendezvous.rendezvous import Rendezvous, swap
from roundel._settings import Settings


def connect(rendezvous: Rendezvous, settings: Settings) -> tuple[RankTable, ControlPlane]:
    """Learn who the other ranks are, and connect the control plane."""
    rank, timeout = rendezvous.rank, settings.start_timeout
    if rendezvous.store is None or rendezvous.size == 1:
        rank_table = RankTable([own_info(rendezvous, settings, 0)])
        return rank_table, TreePlane(rank, rank_table, None, [], settings)
    _descriptors.raise_limit(rendezvous.size)
    with contextlib.ExitStack() as on_failure:
        try:
            listener = on_failure.enter_context(addresses.listen(rendezvous.address))
            local = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            local.bind("")  # Linux chooses an abstract name that is free.
            local.listen(socket.SOMAXCONN)
            port, name = listener.getsockname()[1], local.getsockname().decode()
            own = own_info(rendezvous, settings, port, name)
        except OSError as error:
            raise _descriptors.cannot(f"listen on {rendezvous.address}", error) from None
        rank_table = meet(rendezvous, own, timeout)

        def has_ended(peer: int) -> bool:
            with stores.in_use():
                return bool(rendezvous.ending_of(rank_table.infos[peer].worker))

        try:
            channels = _open_channels(rank, rank_table, listener, timeout, has_ended, on_failure)
            # Ranks go on listening, since a loss gives them new neighbours.
            kept, spare = (local, listener) if is_local(rank_table) else (listener, local)
            spare.close()
            plane = TreePlane(rank, rank_table, kept, channels, settings)
        except OSError as error:
            raise _descriptors.cannot(f"connect rank {rank} to its peers", error) from None
        on_failure.pop_all()
    return rank_table, plane


def meet(rendezvous: Rendezvous, own: RankInfo, timeout: float) -> RankTable:
    def check(peer: int) -> None:
        if not rendezvous.worker and (how := rendezvous.ending_of(str(peer))):
            raise PeerLostError(f"init() cannot complete: rank {peer} {how} before it.")

    assert rendezvous.store
    ranks = range(rendezvous.size)
    infos = swap(rendezvous.store, "info", rendezvous.rank, ranks, own, timeout, check)
    return RankTable([RankInfo(*info) for info in infos])


def _open_channels(
    rank: int,
    rank_table: RankTable,
    listener: socket.socket,
    timeout: float,
    has_ended: Callable[[int], bool],
    on_failure: contextlib.ExitStack,
) -> list[Channel]:
    """Call the parent and answer the children. One that has ended is left for the plane to find."""
    token, deadline = rank_table.infos[0].token.encode(), time.monotonic() + timeout
    advice = "Check the firewall, or choose another interface with --network-interface."
    tree, channels = Tree(rank_table), []
    absent = tree.neighbours(rank)
    if (parent := tree.parent(rank)) is not None:
        absent.remove(parent)
        info = rank_table.infos[parent]
        try:
            connection = socket.create_connection((info.address, info.port), timeout)
            on_failure.enter_context(connection).sendall(HELLO.pack(token, rank, False))
            channels.append(Channel(parent, connection))
        except OSError as error:
            if _descriptors.ran_out(error):
                raise
            if not has_ended(parent):
                raise StartupError(
                    f"Rank {rank} cannot reach rank {parent} on {info.host} at {info.address} "
                    f"port {info.port}: {error}.\n{advice}"
                ) from None
    listener.settimeout(0.1)
    while absent:
        if time.monotonic() > deadline:
            raise StartupError(
                f"{name_ranks(absent)} did not connect to rank {rank} at "
                f"{rank_table.infos[rank].address} within {timeout:g} s.\n{advice}"
            )
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            absent = {peer for peer in absent if not has_ended(peer)}
            continue
        if (caller := _read_hello(connection, token)) is None:
            connection.close()
        else:
            absent.discard(caller)
            channels.append(Channel(caller, on_failure.enter_context(connection)))
    return channels


def _read_hello(connection: socket.socket, token: bytes) -> int | None:
    connection.settimeout(5)
    try:
        return caller_of(connection.recv(HELLO.size, socket.MSG_WAITALL), token)
    except OSError:
        return None
