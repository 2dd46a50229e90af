"""Lets pdb read the launcher's input on every rank of the launcher's host, one rank at a time."""

import contextlib
import fcntl
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

INPUT_VARIABLE = "ROUNDEL_DEBUGGER_INPUT"  # A path that opens the launcher's stdin.


class _Lines:
    """Reads no further than a line's end, since the next line may be for another rank."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOCTTY)
        self.file = os.fdopen(descriptor, "rb", buffering=0)

    def readline(self) -> str:
        return os.fsdecode(self.file.readline())

    def isatty(self) -> bool:
        return False


@functools.cache
def _launchers_input(pid: int) -> _Lines | None:
    try:
        return _Lines(os.environ[INPUT_VARIABLE])
    except (KeyError, OSError):
        return None


@contextlib.contextmanager
def _turn_at_the_prompt() -> Iterator[None]:
    """A turn ends with any command that runs code, since that code may wait for another rank."""
    if not (lines := _launchers_input(os.getpid())):
        yield
        return
    fcntl.flock(lines.file, fcntl.LOCK_EX)
    before = sys.stdin
    if not lines.file.isatty():  # A terminal is every rank's stdin already, with line editing.
        sys.stdin = lines  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.stdin = before
        fcntl.flock(lines.file, fcntl.LOCK_UN)


def share_input(pdb: Any) -> None:
    """This serves `breakpoint()`, `torch.distributed.breakpoint` and post-mortems alike."""
    if INPUT_VARIABLE in os.environ:
        pdb.Pdb.interaction = _turn_at_the_prompt()(pdb.Pdb.interaction)
