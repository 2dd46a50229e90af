"""Makes the control plane of ranks that have met at a rendezvous."""

import contextlib
import resource
import socket
import struct
import time
from collections.abc import Callable

from roundel._control.all_pairs import AllPairs
from roundel._control.channel import Channel
from roundel._control.plane import ControlPlane
from roundel._errors import PeerLostError, StartupError, name_ranks
from roundel._rendezvous import addresses
from roundel._rendezvous.ranks import RankInfo, RankTable, own_info
from roundel._rendezvous.rendezvous import Rendezvous, swap
from roundel._settings import Settings

_HELLO = struct.Struct("<32sI")  # The job's token, and the caller's rank.


def connect(rendezvous: Rendezvous, settings: Settings) -> tuple[RankTable, ControlPlane]:
    """Learn who the other ranks are, and connect the control plane."""
    rank, ranks, timeout = rendezvous.rank, range(rendezvous.size), settings.start_timeout
    if rendezvous.store is None or len(ranks) == 1:
        rank_table = RankTable([own_info(rendezvous, settings, 0)])
        return rank_table, AllPairs(rank, rank_table, [], settings)
    workers = {} if rendezvous.worker else {peer: str(peer) for peer in ranks}

    def check(absent: list[int]) -> None:
        for peer in absent:
            if (ended := rendezvous.endings) and peer in workers and ended.check([workers[peer]]):
                how = ended.get(workers[peer]).decode(errors="replace")
                raise PeerLostError(f"init() cannot complete: rank {peer} {how} before it.")

    with _listen(rendezvous.address, len(ranks)) as listener:
        info = own_info(rendezvous, settings, listener.getsockname()[1])
        infos = swap(rendezvous.store, "info", rank, ranks, info, timeout, check)
        rank_table = RankTable([RankInfo(*info) for info in infos])
        workers = {peer: info.worker for peer, info in enumerate(rank_table.infos)}
        channels = _open_channels(rank, rank_table, listener, timeout, check)
    return rank_table, AllPairs(rank, rank_table, channels, settings)


def _listen(address: str, size: int) -> socket.socket:
    # A socket to every rank here and another in Gloo can pass the usual soft limit of 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8 * size:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(8 * size + soft, hard), hard))
    try:
        return addresses.listen(address)
    except OSError as error:
        raise StartupError(f"Cannot listen on {address}: {error}") from None


def _open_channels(
    rank: int,
    rank_table: RankTable,
    listener: socket.socket,
    timeout: float,
    check: Callable[[list[int]], None],
) -> list[Channel]:
    """Call the lower ranks and answer the higher. `check(absent)` may raise to end a wait."""
    token, deadline = rank_table.infos[0].token.encode(), time.monotonic() + timeout
    advice = "Check the firewall, or choose another interface with --network-interface."
    channels, absent = [], set(range(rank + 1, len(rank_table.infos)))
    with contextlib.ExitStack() as on_failure:
        for peer, info in enumerate(rank_table.infos[:rank]):
            try:
                connection = socket.create_connection((info.address, info.port), timeout)
                on_failure.enter_context(connection).sendall(_HELLO.pack(token, rank))
            except OSError as error:
                check([peer])
                raise StartupError(
                    f"Rank {rank} cannot reach rank {peer} on {info.host} at {info.address} "
                    f"port {info.port}: {error}.\n{advice}"
                ) from None
            channels.append(Channel(peer, connection))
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
                check(sorted(absent))
                continue
            caller = _read_hello(connection, token)
            if caller is not None and caller in absent:
                absent.remove(caller)
                channels.append(Channel(caller, on_failure.enter_context(connection)))
            else:
                connection.close()
        on_failure.pop_all()
    return channels


def _read_hello(connection: socket.socket, token: bytes) -> int | None:
    connection.settimeout(5)
    try:
        given, peer = _HELLO.unpack(connection.recv(_HELLO.size, socket.MSG_WAITALL))
    except (OSError, struct.error):
        return None
    return int(peer) if given == token else None
