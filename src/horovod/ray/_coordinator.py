"""Numbers the ranks on each node, and serves the store through which they find each other."""

from typing import Any

import ray

from horovod.ray.utils import detect_nics
from roundel._adapter.launcher import RendezvousServer


class Coordinator:
    """Lives in the driver, which the ranks must be able to reach. Ray Train uses it too."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self._names: dict[str, str] = {}
        self._ranks: dict[str, list[int]] = {}
        self._servers: list[RendezvousServer] = []  # Ranks may still be using the earlier ones.

    @property
    def world_size(self) -> int:
        return sum(map(len, self._ranks.values()))

    @property
    def hostnames(self) -> list[str]:
        """A different name for each node."""
        return list(self._names.values())

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        if node_id not in self._names:
            taken = hostname in self._names.values()
            self._names[node_id] = f"{hostname}-{node_id[:8]}" if taken else hostname
        self._ranks.setdefault(node_id, []).append(world_rank)

    def finalize_registration(self) -> dict[int, dict[str, str]]:
        """The variables that tell each rank its place."""
        places = {}
        for node, ranks in self._ranks.items():
            for local, rank in enumerate(sorted(ranks)):
                across = sorted(sorted(r)[local] for r in self._ranks.values() if local < len(r))
                place = {
                    "RANK": rank,
                    "SIZE": self.world_size,
                    "HOSTNAME": self._names[node],
                    "LOCAL_RANK": local,
                    "LOCAL_SIZE": len(ranks),
                    "CROSS_RANK": across.index(rank),
                    "CROSS_SIZE": len(across),
                }
                places[rank] = {f"HOROVOD_{name}": str(value) for name, value in place.items()}
        return places

    def establish_rendezvous(self) -> dict[str, str]:
        """Serve a new store, and return the variables that lead to it."""
        nics = ",".join(detect_nics(self.settings))
        alone = set(self._ranks) == {ray.get_runtime_context().get_node_id()}
        server = RendezvousServer(
            None if alone else ray.util.get_node_ip_address(), nics, self.world_size
        )
        self._servers.append(server)
        return {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": server.address,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.port),
        }

    def _report_ended(self, rank: int, how: str) -> None:
        self._servers[-1].report_ended(rank, how)
