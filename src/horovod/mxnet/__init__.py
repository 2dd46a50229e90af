"""Horovod's interface for MXNet 1.9.1, described in docs/kvstore.md.

Importing it gives MXNet the stores `roundel_dist_sync` and `roundel_dist_sync_device`.
"""

from horovod.common import basics
from horovod.common.basics import *  # noqa: F403
from horovod.mxnet import _store, mpi_ops
from horovod.mxnet._placement import placement_report
from horovod.mxnet._training import DistributedOptimizer, DistributedTrainer, broadcast_parameters
from horovod.mxnet.compression import Compression as Compression  # type: ignore[assignment]
from horovod.mxnet.mpi_ops import *  # noqa: F403

__all__ = ["DistributedOptimizer", "DistributedTrainer", "broadcast_parameters", "placement_report"]
__all__ += [name for name in basics.__all__ if name not in mpi_ops.__all__]
__all__ += mpi_ops.__all__

_store.register()
