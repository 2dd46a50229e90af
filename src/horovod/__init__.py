"""Horovod's interface, served by Roundel."""

from horovod.runner import run
from horovod.runner._installation import HOROVOD_VERSION as __version__
from horovod.runner._installation import warn_of_real_horovod as _warn_of_real_horovod

__all__ = ["__version__", "run"]

_warn_of_real_horovod()
