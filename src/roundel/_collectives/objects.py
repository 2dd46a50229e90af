"""Collectives on Python objects. They are pickled, so use them only among ranks you trust."""

import pickle
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from roundel._collectives import start
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._errors import RoundelError

T = TypeVar("T")


def gather_objects(
    obj: Any,
    name: str | None,
    process_set: ProcessSet,
    *,
    root: int | None = None,
    skip_joined: bool = False,
) -> dict[int, Any]:
    """The object of each rank that sends one, by rank: `root` alone, if one is given."""
    what = "allgather_object" if root is None else "broadcast_object"
    engine = process_set._require(what)
    root = None if root is None else start.check_root(what, root, engine)
    own, data, failure = engine.ranks[engine.position], b"", None
    if root in (None, own):
        try:
            data = b"+" + cloudpickle.dumps(obj)
        except Exception as error:  # The others are waiting, so they must hear of it.
            data, failure = f"-{error!r}".encode(errors="replace"), error
    (joined,), (lengths,) = start.allgather(
        [np.frombuffer(data, np.uint8)],
        name=name,
        process_set=process_set,
        skip_joined=skip_joined,
        context={"the call": what} if root is None else {"the call": what, "root_rank": root},
        blocking=True,
    ).wait()
    objects = {}
    for rank, part in zip(engine.ranks, np.split(joined, np.cumsum(lengths)[:-1]), strict=True):
        if part[:1].tobytes() == b"-":
            reason = part[1:].tobytes().decode()
            raise RoundelError(
                f"{what}: rank {rank} cannot pickle its object: {reason}"
            ) from failure
        if len(part):
            objects[rank] = obj if rank == own == root else pickle.loads(part[1:].data)
    return objects


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Return one rank's `obj` on every rank. Every rank of `process_set` must call this.

    Args:
        obj: Anything that cloudpickle can pickle. What the other ranks pass is ignored.
        root_rank: The rank that sends. It is a rank of the job, whatever the process set.
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Raises:
        RoundelError: On every rank, if the root cannot pickle its object.

    Example:
        ```python
        run_name = roundel.broadcast_object(time.strftime("%F-%T"))
        ```
    """
    result: T = gather_objects(obj, name, process_set, root=root_rank).popitem()[1]
    return result


def allgather_object(
    obj: T, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Return a copy of every rank's `obj`, in rank order. Every rank of `process_set` must call it.

    Args:
        obj: Anything that cloudpickle can pickle.
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Raises:
        RoundelError: On every rank, if one cannot pickle its object.
    """
    return list(gather_objects(obj, name, process_set).values())
