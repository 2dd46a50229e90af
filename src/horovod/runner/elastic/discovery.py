"""Ways to list the hosts that an elastic job may use."""

import os
from collections.abc import Mapping

__all__ = ["FixedHosts", "HostDiscovery", "HostDiscoveryScript"]


class HostDiscovery:
    """A subclass defines `find_available_hosts_and_slots`."""

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """The number of slots on each host that is available now."""
        raise NotImplementedError(
            f"{type(self).__name__} must define find_available_hosts_and_slots()."
        )


class HostDiscoveryScript(HostDiscovery):
    """Asks a script, in the way of `horovodrun --host-discovery-script`.

    Args:
        discovery_script: A file or a shell command, which prints `host` or `host:slots` per line.
        slots: The number of slots of a host that is printed without one. The default is 1.
    """

    def __init__(self, discovery_script: str, slots: int | None = None) -> None:
        self._script, self._slots = discovery_script, slots

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Run the script.

        Raises:
            RuntimeError: If it fails, or prints something other than hosts.
        """
        from roundel._adapter import launcher  # A rank that imports this module needs no launcher.

        return launcher.Discovery(os.fspath(self._script), self._slots or 1, print).offered


class FixedHosts(HostDiscovery):
    """Gives `host_slots`, the number of slots on each host, until `set` replaces that."""

    def __init__(self, host_slots: Mapping[str, int]) -> None:
        self.set(host_slots)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return dict(self._host_slots)

    def set(self, host_slots: Mapping[str, int]) -> None:
        self._host_slots = host_slots
