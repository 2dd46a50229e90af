"""The choice of network interfaces, as Ray Train asks for it."""

from collections.abc import Iterable
from typing import Any

__all__ = ["detect_nics", "nics_to_env_var"]


def detect_nics(settings: Any, all_host_names: Any = None, node_workers: Any = None) -> list[str]:
    """Those that the settings name. Without any, each rank uses its route to the rendezvous."""
    nics = settings.nics or ()
    if isinstance(nics, str):
        return nics.replace(",", " ").split()
    return sorted(nics) if isinstance(nics, set | frozenset) else list(nics)


def nics_to_env_var(nics: Iterable[str]) -> dict[str, str]:
    names = ",".join(nics)
    return {"HOROVOD_GLOO_IFACE": names, "NCCL_SOCKET_IFNAME": names} if names else {}
