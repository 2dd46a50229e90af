"""Heartbeats: the signs of life that this process sends over its control connections."""

import faulthandler
import functools
import os
import signal
from array import array
from collections.abc import Iterable

from roundel import _memfd
from roundel._control.channel import Channel
from roundel._kernels import native


def start(
    channels: Iterable[Channel], interval: float, patience: float
) -> "native.core.Heartbeat | None":
    """Beat from a native thread, so that a call which holds the GIL is not taken for death.

    After `patience` seconds without a call of its `tick`, the thread also sends Python's stacks.
    """
    if native.missing:
        return None
    sockets = array("i", [channel.socket.fileno() for channel in channels]).tobytes()
    number, beats = signal.SIGRTMIN + 7, max(int(patience / interval), 2)
    stack_file = _stack_file(os.getpid(), number)
    return native.core.Heartbeat(sockets, int(interval * 1000), beats, number, stack_file)


@functools.cache
def _stack_file(pid: int, number: int) -> int:
    """The file to which signal `number` dumps the stacks. A forked child gets its own."""
    file = _memfd.create_or_temporary("stacks")
    faulthandler.register(number, file, all_threads=True)
    return file
