"""Heartbeats: the signs of life that this process sends over its control connections."""

import faulthandler
import functools
import math
import os
import signal
import socket

from roundel import _memfd
from roundel._kernels import native

_BUSY_AFTER = 1.0


def start(
    listener: socket.socket, accepted: int, interval: float, dump_after: float
) -> "native.core.Heartbeat | None":
    """Beat from a native thread, so that a call which holds the GIL is not taken for death.

    The thread accepts the connections of `listener`, and writes them to the pipe `accepted`. After
    a second without a call of its `tick`, the beats say that this rank is busy. After `dump_after`
    seconds it also sends Python's stacks.
    """
    if native.missing:
        return None
    number = signal.SIGRTMIN + 7
    return native.core.Heartbeat(
        listener.fileno(),
        accepted,
        max(int(interval * 1000), 1),
        math.ceil(_BUSY_AFTER / interval),
        max(int(dump_after / interval), 2),
        number,
        _stack_file(os.getpid(), number),
    )


@functools.cache
def _stack_file(pid: int, number: int) -> int:
    """The file to which signal `number` dumps the stacks. A forked child gets its own."""
    file = _memfd.create_or_temporary("stacks")
    faulthandler.register(number, file, all_threads=True)
    return file
