"""Horovod's exceptions."""

from roundel import RoundelError
from roundel.elastic import HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]

# An alias, so that old handlers catch every error of Roundel's and nothing needs translating.
HorovodInternalError = RoundelError


class HorovodVersionMismatchError(ImportError):
    """For scripts that catch it. Roundel is linked to no framework, and so never raises it."""
