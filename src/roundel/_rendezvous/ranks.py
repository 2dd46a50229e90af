"""Who is in the job: what each rank says of itself at the rendezvous, and what follows."""

import math
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roundel._errors import StartupError, by_rank
from roundel._kernels import native
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings
from roundel._version import __version__


class RankInfo(NamedTuple):
    host: str
    pid: int
    worker: str
    address: str
    port: int
    local_name: str  # Of the Unix socket that takes the place of the port in a job on one host.
    token: str  # Only rank 0 has one. It greets every control connection, to turn strays away.
    cores: list[int]
    quota: float | None
    no_shared_memory: str | None  # The reason.
    shared: dict[str, object]


def own_info(
    rendezvous: Rendezvous, settings: Settings, port: int, local_name: str = ""
) -> RankInfo:
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    return RankInfo(
        host=settings.hostname or socket.gethostname(),
        pid=os.getpid(),
        worker=rendezvous.worker or str(rendezvous.rank),
        address=rendezvous.address,
        port=port,
        local_name=local_name,
        token="" if rendezvous.rank else secrets.token_hex(16),
        cores=sorted(affinity(0)),
        quota=cpu_quota(),
        no_shared_memory=native.missing if settings.shared_memory else "ROUNDEL_SHARED_MEMORY is 0",
        shared={"Roundel's version": __version__}
        | {f"ROUNDEL_{name.upper()}": value for name, value in settings.shared().items()},
    )


def cpu_quota() -> float | None:
    """The cores' worth of time that a container allows, if it sets a limit."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return None


class RankTable:
    def __init__(self, infos: Sequence[RankInfo]) -> None:
        self.infos = infos
        for name in infos[0].shared:
            values = {rank: info.shared.get(name) for rank, info in enumerate(infos)}
            if len(set(values.values())) > 1:
                raise StartupError(
                    f"{name} differs across ranks.\n{by_rank(values)}\nMake it the same on all."
                )
        self.hosts = self.by_host(range(len(infos)))
        self.host_of = {rank: number for number, host in enumerate(self.hosts) for rank in host}

    def by_host(self, ranks: Sequence[int]) -> list[list[int]]:
        """The positions in `ranks` that lie on each host, in order of first appearance."""
        hosts: dict[str, list[int]] = {}
        for position, rank in enumerate(ranks):
            hosts.setdefault(self.infos[rank].host, []).append(position)
        return list(hosts.values())

    def neighbours(self, rank: int) -> list[int]:
        """The ranks of the host that `rank` is on."""
        return self.hosts[self.host_of[rank]]

    def counterparts(self, rank: int) -> list[int]:
        """The ranks that have the same local rank as `rank`, one on each host at most."""
        index = self.neighbours(rank).index(rank)
        return [host[index] for host in self.hosts if index < len(host)]

    def crowded(self, rank: int, threads: int = 1) -> bool:
        """Whether the ranks of this rank's host, with `threads` each, outnumber their cores."""
        near = [self.infos[peer] for peer in self.neighbours(rank)]
        cores = len({core for info in near for core in info.cores})
        return len(near) * threads > min(cores, self.infos[rank].quota or math.inf)
