"""The distributed tape and optimizer. Their devices and groups have no effect."""

from typing import Any

import tensorflow as tf

from horovod._keras.gradients import reducer_for
from horovod._keras.optimizer import distribute, weights_of
from horovod.common.basics import Average, ProcessSet, global_process_set
from horovod.tensorflow._bridge import TensorFlowBridge
from horovod.tensorflow._graph import no_autograph
from horovod.tensorflow._v1_optimizer import V1Optimizer
from horovod.tensorflow.compression import Compression
from roundel._adapter.runtime import Op


class DistributedGradientTape(tf.GradientTape):
    """Stands for `gradtape`, before or after it has recorded, and averages what `gradient` gives.

    Every rank of `process_set` must ask for the gradients of the same sources.
    """

    __slots__ = ("_local_tape", "_reducer")  # Outside the dictionary, which is shared.

    @no_autograph
    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: Op = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise ValueError(
                f"DistributedGradientTape takes a tf.GradientTape, not {type(gradtape).__name__}."
            )
        object.__setattr__(self, "__dict__", vars(gradtape))  # One recording serves both.
        self._local_tape = getattr(gradtape, "_local_tape", gradtape)
        self._reducer = reducer_for(TensorFlowBridge(), **locals())

    def register_local_source(self, source: Any) -> None:
        """Leave `source` to each rank: its gradient is not reduced."""
        self._reducer.keep_local(source)

    @no_autograph
    def gradient(self, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        local = self._local_tape.gradient(target, sources, *args, **kwargs)
        reduced = self._reducer.reduce(tf.nest.flatten(local), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(local, reduced)


@no_autograph
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """A `DistributedGradientTape` that leaves the weights of `local_layers` to each rank."""
    tape = DistributedGradientTape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """As `horovod.keras.DistributedOptimizer`, also for the optimizers of `tf.compat.v1.train`.

    Those reduce in `compute_gradients` or `minimize`. Use this or the tape: with both, gradients
    are reduced twice.
    """
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        reducer = reducer_for(TensorFlowBridge(), **locals())
        return V1Optimizer(optimizer, name, use_locking, reducer)
    return distribute(**locals())
