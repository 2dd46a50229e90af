"""Horovod's handles are integers. This is the table that they index."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from roundel import Handle
from roundel._adapter.runtime import eager, job_token

_numbers = itertools.count(1)
_open: dict[int, tuple[Handle[Any], Callable[[Any], Any]]] = {}
_job: object = None  # The job that the open handles belong to.
_lock = threading.Lock()


@eager
def register(handle: Handle[Any], convert: Callable[[Any], Any] = lambda result: result) -> int:
    """Return an integer for `handle`. `synchronize` passes the result through `convert`."""
    global _job
    with _lock:
        # An elastic job abandons whatever was in flight at each reset, tensors and all.
        if _job is not (job := job_token("An _async call")):
            _job = job
            _open.clear()
        key = next(_numbers)
        _open[key] = handle, convert
    return key


@eager
def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return or raise at once."""
    if (found := _open.get(handle)) is None:
        raise ValueError(
            f"poll: {handle!r:.80} is not the handle of an _async call, or has been synchronized."
        )
    return found[0].done()


@eager
def synchronize(handle: int) -> Any:
    """Wait for an `_async` call, and return its result. A second call returns None."""
    if (found := _open.pop(handle, None)) is None:
        return None
    started, convert = found
    return convert(started.wait())
