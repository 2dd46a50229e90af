"""Horovod's signatures for the Keras optimizer."""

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
    num_groups: int = 0,
    groups: Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """An optimizer that shares its state with `optimizer`, and first averages the gradients.

    Every rank of `process_set` must take the same steps, on the same variables. Clipping and
    loss scaling see the reduced gradients. docs/keras.md describes the other arguments.

    Args:
        optimizer: An optimizer of Keras 2, `legacy` or not, or of Keras 3.

    Raises:
        ValueError: If `optimizer` is not one of those, or the arguments contradict each other.
    """
    return distribute(**locals())


def PartialDistributedOptimizer(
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
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedOptimizer` that leaves the weights of `local_layers` to each rank."""
    return distribute(**locals())
