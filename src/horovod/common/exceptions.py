"""Horovod's exceptions."""

from roundel._errors import RoundelError

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]

# An alias, so that old handlers catch every error of Roundel's and nothing needs translating.
HorovodInternalError = RoundelError


class HostsUpdatedInterrupt(RuntimeError):
    """Hosts have come or gone. With `skip_sync`, none has come, so no state needs sending."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """For scripts that catch it. Roundel is linked to no framework, and so never raises it."""
