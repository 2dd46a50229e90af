"""Sending variables and Python objects. Objects are pickled, so trust the ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import roundel
from horovod.common.basics import ProcessSet, global_process_set
from horovod.tensorflow._graph import no_autograph, refuse_session
from horovod.tensorflow.mpi_ops import broadcast_

__all__ = ["allgather_object", "broadcast_object", "broadcast_object_fn", "broadcast_variables"]


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Assign the root's values to `variables`, which every rank lists in the same order."""
    broadcast_(variables, root_rank, process_set=process_set)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank."""
    if session is not None:
        raise refuse_session("broadcast_object")
    return roundel.broadcast_object(obj, root_rank, name=name, process_set=process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    if session is not None:
        raise refuse_session("broadcast_object_fn")
    return lambda obj: broadcast_object(obj, root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: Any,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return every rank's `obj`, in rank order."""
    if session is not None:
        raise refuse_session("allgather_object")
    return roundel.allgather_object(obj, name=name, process_set=process_set)


class BroadcastGlobalVariablesHook:
    """Refused: hooks belong to TensorFlow 1 sessions."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        raise refuse_session("BroadcastGlobalVariablesHook")
