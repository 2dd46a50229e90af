"""Turns the signals that ask a job to stop into a note, which the training loop acts on."""

import atexit
import contextlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Collection
from typing import Any, NoReturn

_ECHO_SECONDS = 1.0  # One Ctrl-C may arrive twice: from the terminal, and from a launcher.
_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()
_previous: dict[int, Any] = {}  # The handlers that ours have replaced.
_exiting: list["Listener"] = []  # Keeps it listening while the stack unwinds.


class Listener:
    """Catches `signals` until it is closed or collected. Several may listen at once."""

    def __init__(self, signals: Collection[int]) -> None:
        if signals and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "Only the main thread can catch signals. Make the Checkpointer there, or pass "
                "signals=()."
            )
        self.signals = {int(signal.Signals(number)) for number in signals}
        self.received: dict[int, float] = {}
        """When each signal first came."""
        self.inbox: set[int] = set()
        """The numbers of signals are added to this set too, which the owner may replace."""
        self.speaks = False
        _listeners.difference_update(_exiting)  # The program has gone on, as a notebook does.
        _listeners.add(self)
        for number in self.signals:
            if (previous := signal.signal(number, _handle)) is not _handle:
                _previous[number] = signal.SIG_DFL if previous is None else previous

    def close(self) -> None:
        _listeners.discard(self)
        if threading.current_thread() is threading.main_thread():
            for number in self.signals.difference(*(other.signals for other in _listeners)):
                _restore(number)

    def exit(self, number: int) -> NoReturn:
        """Run the script's own handlers of the signals that came, and end the program."""
        _exiting[:] = [self]
        atexit.register(self._ignore)
        for received in list(self.received):
            handler = _previous.get(received)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(received, None)
        raise SystemExit(128 + number)

    def _ignore(self) -> None:
        """Python is about to drop our handler, and a launcher may repeat the signal."""
        for number in self.signals:
            signal.signal(number, signal.SIG_IGN)


def _restore(number: int) -> None:
    if signal.getsignal(number) is _handle:
        signal.signal(number, _previous.pop(number))


def _handle(number: int, _: Any) -> None:
    """This can interrupt any code of the main thread, so it takes no lock and does not log."""
    now = time.monotonic()
    listeners = [listener for listener in _listeners if number in listener.signals]
    if not listeners:
        _restore(number)
        return signal.raise_signal(number)
    for listener in listeners:
        first = listener.received.setdefault(number, now)
        listener.inbox.add(number)
        if number == signal.SIGINT and now - first > _ECHO_SECONDS:
            raise KeyboardInterrupt
    if number == signal.SIGINT and first == now and listener.speaks:
        with contextlib.suppress(OSError):
            os.write(2, b"roundel: Saving after this step. Press Ctrl-C again to stop at once.\n")


def _after_fork() -> None:
    """A child, such as a worker of a pool, is ended by SIGTERM. It outlives the other signals."""
    _restore(signal.SIGTERM)
    for listener in _listeners:
        listener.speaks = False


os.register_at_fork(after_in_child=_after_fork)
