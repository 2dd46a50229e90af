"""How a process ended, in words for messages, and a hook for when this one does."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil


def describe_exit(code: int) -> str:
    """Words to follow "rank 3", for a return code as `subprocess` gives it."""
    if code >= 0:
        return f"exited with status {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def at_exit(leave: Callable[[str | None], object]) -> None:
    """Call `leave` when the interpreter exits, with words for an uncaught exception if any.

    After such an exception, the call does not wait for the program's other threads to end,
    because peers are waiting. If `leave` raises, the error is printed and the exit status is 1.
    """

    def leave_or_fail() -> None:
        try:
            leave(uncaught_error())
        except Exception:
            traceback.print_exc()
            # Python ignores a failed exit handler. This has the C library call _exit(1) once
            # Python has run the other handlers and closed the program's files.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    atexit.register(leave_or_fail)
    with contextlib.suppress(RuntimeError):  # The exit has begun already.
        register: Any = getattr(threading, "_register_atexit")  # noqa: B009
        register(lambda: (how := uncaught_error()) and leave(how))


def uncaught_error() -> str | None:
    """At exit, words to follow "rank 3" for the exception that ended the program, if one did."""
    if (error := getattr(sys, "last_value", None)) is None or hasattr(sys, "ps1"):
        return None
    return describe_error(error)


def describe_error(error: BaseException) -> str:
    """Words to follow "rank 3"."""
    first_line = str(error).partition("\n")[0]
    return f"raised {type(error).__name__}: {first_line:.300}".removesuffix(": ")


def local_ending(pid: int) -> str | None:
    """How a process of this host ended, which can be read until its parent collects it."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        status = int(fields[49])
        return describe_exit(os.waitstatus_to_exitcode(status)) if status else None
    except (OSError, ValueError, IndexError):
        return None


def is_being_debugged(pid: int) -> bool:
    """Whether a native debugger has stopped a process of this host, heartbeat and all."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
