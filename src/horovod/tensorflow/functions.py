"""Sending variables and Python objects. Objects are pickled, so trust the ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

import roundel
from horovod.common.basics import ProcessSet, global_process_set
from horovod.tensorflow._graph import for_session, no_autograph
from horovod.tensorflow.mpi_ops import broadcast_

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Assign the root's values to `variables`, which every rank lists in the same order.

    In a session's graph, it returns the operation that does so.
    """
    assigned = broadcast_(variables, root_rank, process_set=process_set)
    return tf.group(*(value.op for value in assigned)) if for_session() else None


def broadcast_global_variables(root_rank: int) -> Any:
    """An operation that gives every rank the root's `tf.compat.v1.global_variables()`.

    Every rank must run it, once the variables are initialized.

    Args:
        root_rank: The rank whose values are sent.

    Raises:
        RuntimeError: Under eager execution, where TensorFlow keeps no list of all variables.

    Example:
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(hvd.broadcast_global_variables(0))
    """
    if not for_session():
        raise RuntimeError(
            "broadcast_global_variables() is for sessions: under eager execution, TensorFlow keeps "
            "no list of all variables. Call broadcast_variables(model.variables, 0), or pass "
            "callbacks.BroadcastGlobalVariablesCallback(0) to fit()."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Runs `broadcast_global_variables` whenever a monitored session or an Estimator starts.

    Every rank must have it. The root alone may then restore a checkpoint.

    Args:
        root_rank: The rank whose values are sent.
        device: Has no effect.

    Example:
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        with tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            session.run(train_op)
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Any = None

    def begin(self) -> None:
        """Add the broadcast to the graph. An Estimator makes a new graph for each `train`."""
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Run it, now that the variables are initialized or restored."""
        session.run(self.bcast_op)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank. It adds nothing to a graph, and needs no `session`."""
    return roundel.broadcast_object(obj, root_rank, name=name, process_set=process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    return lambda obj: broadcast_object(obj, root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return every rank's `obj`, in rank order. It needs no `session`."""
    return roundel.allgather_object(obj, name=name, process_set=process_set)
