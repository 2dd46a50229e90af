"""The one signature in which horovod.tensorflow.keras differs from horovod.keras."""

from typing import Any

from horovod._keras.optimizer import distribute
from horovod.common.basics import Average, Compression, ProcessSet, global_process_set
from roundel._adapter.runtime import Op


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """As `horovod.keras.DistributedOptimizer`."""
    return distribute(**locals())
