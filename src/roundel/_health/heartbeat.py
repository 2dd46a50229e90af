"""Heartbeats: the signs of life that this process sends over its control connections."""

import faulthandler
import os
import signal
from array import array

from roundel import _memfd
from roundel._control.plane import ControlPlane
from roundel._kernels import native


class Heartbeat:
    """Beats from a native thread, so that a call which holds the GIL is not taken for death.

    After `patience` seconds without a `tick`, the peers are also sent Python's stacks. Without
    the core, `tick` itself beats.
    """

    def __init__(self, control: ControlPlane, interval: float, patience: float) -> None:
        self._control = control
        self._native = None
        if not native.missing:
            self._signal = signal.SIGRTMIN + 7
            sockets = array("i", [s.fileno() for s in control.sockets.values()]).tobytes()
            beats = max(int(patience / interval), 2)
            self._native = native.core.Heartbeat(
                sockets, int(interval * 1000), beats, self._signal, _stack_file(self._signal)
            )

    def tick(self) -> None:
        if self._native:
            self._native.tick()
        else:
            self._control.send(None)

    def stop(self) -> None:
        if self._native:
            self._native.stop()


_stack_files: dict[int, int] = {}


def _stack_file(number: int) -> int:
    """The file to which signal `number` dumps this process's stacks."""
    if (pid := os.getpid()) not in _stack_files:
        _stack_files[pid] = _memfd.create_or_temporary("stacks")
        faulthandler.register(number, _stack_files[pid], all_threads=True)
    return _stack_files[pid]
