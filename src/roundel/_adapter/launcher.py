"""For starting ranks: with another command's flags, or through another system such as Ray."""

from roundel._launch.api import run_function
from roundel._launch.arguments import add_shared, launch, number, to_options
from roundel._launch.elastic.discovery import Discovery
from roundel._launch.hosts import read_text
from roundel._launch.mpirun import missing as why_no_mpi
from roundel._launch.options import Options, UsageError
from roundel._rendezvous import addresses, stores
from roundel._settings import LOG_LEVELS, SWITCH_WORDS

__all__ = [  # noqa: RUF022
    # From a command line or a file to the `Options` of a job.
    "add_shared", "number", "to_options", "Options", "UsageError", "read_text", "LOG_LEVELS",
    "SWITCH_WORDS", "why_no_mpi", "Discovery",
    # Running that job.
    "launch", "run_function",
    # For ranks that another system starts.
    "RendezvousServer",
]  # fmt: skip


class RendezvousServer:
    """Serves the store through which the ranks of one job find each other.

    `route` is an address on the ranks' network, or None if all are on this host. `interfaces`,
    a comma-separated list, wins over it.
    """

    def __init__(self, route: str | None, interfaces: str, ranks: int) -> None:
        self.address = addresses.LOOPBACK if route is None else addresses.towards(route, interfaces)
        self._store, self.port = stores.serve(self.address, ranks)

    def report_ended(self, rank: int, how: str) -> None:
        """Make the ranks in `init()` stop waiting for `rank`. `how` is as from `describe_error`."""
        self._store.set(f"roundel/ended/{rank}", how)
