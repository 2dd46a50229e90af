"""Horovod's handles are integers. This is the table that they index."""

import itertools
import threading
from typing import Any

from roundel._collectives.handle import Handle
from roundel._collectives.process_set import global_process_set
from roundel._collectives.verbs.forms import eager

_numbers = itertools.count(1)
_open: dict[int, Handle[Any]] = {}
_world: object = None  # The engine of the job that the open handles belong to.
_lock = threading.Lock()


@eager
def number(handle: Handle[Any]) -> int:
    """Keep `handle` until it is synchronized, or a later job starts an operation."""
    global _world
    with _lock:
        # An elastic job abandons whatever was in flight at each reset, tensors and all.
        if _world is not global_process_set._engine:
            _world = global_process_set._engine
            _open.clear()
        key = next(_numbers)
        _open[key] = handle
    return key


@eager
def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return or raise at once."""
    if (found := _open.get(handle)) is None:
        raise ValueError(
            f"poll: {handle!r:.80} is not the handle of an _async call, or has been synchronized."
        )
    return found.done()


@eager
def synchronize(handle: int) -> Any:
    """Wait for an `_async` call, and return its result. A second call returns None."""
    found = _open.pop(handle, None)
    return None if found is None else found.wait()
