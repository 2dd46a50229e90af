"""The job behind a group and its subgroups. It is apart from that of `roundel.init()`."""

import dataclasses
import functools
import os
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch.distributed as dist

from roundel import _log
from roundel._collectives.process_set import ProcessSet
from roundel._engine.engine import Engine
from roundel._engine.request import hash64
from roundel._exits import at_exit
from roundel._job.job import Job
from roundel._rendezvous import stores
from roundel._rendezvous.rendezvous import Rendezvous, choose_address
from roundel._rendezvous.stores import Store, pytorch
from roundel._settings import Settings

# Rank 0 serves these. If one closed with its group, a peer that is already forming the next group
# at the same port could reach it just before, and lose it.
_kept_stores: dict[int, dist.Store] = {}


class Session:
    def __init__(self, options: Any) -> None:
        """Every rank of the group that PyTorch's `options` describe calls this."""
        store, rank, size = pytorch.wrap(options.store), options.group_rank, options.group_size
        timeout = options.timeout.total_seconds()
        settings = dataclasses.replace(Settings.from_environment(), start_timeout=timeout)
        _log.configure(settings)
        # A store may outlive a group, so a later one must not see this one's keys.
        store = store.under(store.add(f"generation/{rank}", 1))
        master = os.environ.get("MASTER_ADDR")
        interface = settings.gloo_iface or os.environ.get("GLOO_SOCKET_IFNAME")
        address = choose_address(store, master, rank, range(size), interface, timeout)
        is_subgroup = bool(options.global_ranks_in_group)
        endings = None if is_subgroup else _endings(options.store, rank, size, settings)
        self.job = Job(Rendezvous(rank, size, store, address, endings), settings)
        self.world = _as_set(self.job.world)
        self._opened: Counter[str] = Counter()
        at_exit(functools.partial(_close, weakref.ref(self.job)))

    def open(
        self, name: str, ranks: Sequence[int], waiters: Collection[int] | None = None
    ) -> ProcessSet:
        """Called by `ranks` alone, in any thread. No other living group of theirs has `name`."""
        self._opened[name := f"{name} {list(ranks)}"] += 1
        number = hash64(f"{name} {self._opened[name]}".encode()) >> 12 | 1 << 52
        engine = self.job.open_group(list(ranks), number=number, waiters=waiters)
        assert engine is not None
        return _as_set(engine)

    def holds_buckets(self) -> bool:
        """Whether DDP's buckets on the CPU should wait for the end of backward.

        Not once there are subgroups: a rank that waited in one would leave these undriven.
        """
        return not self._opened and not self.job.overlap_pays(self.job.world)

    def leave(self, members: ProcessSet) -> None:
        if members._engine and not self.job.closed:
            self.job.close_group(members._engine)


def _close(job: "weakref.ref[Job]", how: str | None) -> None:
    if alive := job():
        alive.close(how)


def _as_set(engine: Engine) -> ProcessSet:
    members = ProcessSet(engine.ranks)
    members.process_set_id, members._engine = engine.number, engine
    return members


def _endings(store: dist.Store, rank: int, size: int, settings: Settings) -> Store | None:
    """Where Roundel's launcher says how ranks ended, if the group's ranks are those of its job."""
    host, port = settings.gloo_rendezvous_addr, settings.gloo_rendezvous_port
    if not (host and port) or (settings.rank, settings.size) != (rank, size) or settings.elastic:
        return None
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore) and str(store.port) == os.environ.get("MASTER_PORT"):
        _kept_stores[store.port] = store
    return stores.connect(host, port, settings.start_timeout, "the launcher").under("roundel/ended")
