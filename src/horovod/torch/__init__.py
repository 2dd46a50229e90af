"""Horovod's interface for PyTorch. docs/horovod.md lists where it differs from the original."""

from horovod.common import basics
from horovod.common.basics import *  # noqa: F403
from horovod.common.exceptions import HorovodInternalError
from horovod.torch import _moving, _reducing, compression, functions, mpi_ops
from horovod.torch import elastic as elastic
from horovod.torch._handles import poll, synchronize
from horovod.torch._moving import *  # noqa: F403
from horovod.torch._reducing import *  # noqa: F403
from horovod.torch.functions import *  # noqa: F403
from horovod.torch.optimizer import DistributedOptimizer
from horovod.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "DistributedOptimizer",
    "HorovodInternalError",
    "SyncBatchNorm",
    "compression",
    "mpi_ops",
    "poll",
    "synchronize",
]
__all__ += basics.__all__
__all__ += functions.__all__
__all__ += _moving.__all__
__all__ += _reducing.__all__
