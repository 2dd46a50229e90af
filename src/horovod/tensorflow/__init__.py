"""Horovod's interface for TensorFlow. See docs/tensorflow.md."""

from horovod._keras import versions as _versions  # noqa: F401  First, to check the versions.
from horovod.common import basics
from horovod.common.basics import *  # noqa: F403
from horovod.common.basics import is_homogeneous
from horovod.tensorflow import elastic, functions, mpi_ops
from horovod.tensorflow._training import (
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
)
from horovod.tensorflow.compression import Compression  # type: ignore[assignment]
from horovod.tensorflow.functions import *  # noqa: F403
from horovod.tensorflow.mpi_ops import *  # noqa: F403
from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization
from horovod.tensorflow.util import _executing_eagerly as _executing_eagerly

__all__ = [
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "elastic",
    "is_homogeneous",
]
__all__ += [name for name in basics.__all__ if name != "Compression"]
__all__ += functions.__all__
__all__ += mpi_ops.__all__
