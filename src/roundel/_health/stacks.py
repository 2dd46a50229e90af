"""Looks at this process's threads: whether all are stuck in Roundel, and where each one is."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection
from pathlib import Path
from types import FrameType

import torch

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (
        _PACKAGE,
        _PACKAGE.with_name("horovod"),
        Path(torch.__file__).parent,
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    )
)


def _system_name(native_id: int) -> str | None:
    try:
        return Path(f"/proc/self/task/{native_id}/comm").read_text()
    except OSError:
        return None


def all_blocked(waiting: Collection[int], submitters: dict[int, int]) -> bool:
    """Whether no thread is left that could submit an operation.

    Those that could are the non-daemon threads and the live ones that have submitted before.
    Autograd's device threads only work for a thread that is inside backward(), so one that
    waits stands for that thread, and one that is idle does not count.
    """
    known = {t.ident: t for t in threading.enumerate() if type(t).__name__ != "_DummyThread"}
    able = {ident for ident, thread in known.items() if not thread.daemon and thread.is_alive()}
    lent = False
    for ident, native_id in list(submitters.items()):
        if ident in known and known[ident].native_id == native_id:
            able |= {ident} if known[ident].is_alive() else set()
        elif (name := _system_name(native_id)) is None:
            del submitters[ident]
        elif name.startswith("pt_autograd"):
            lent |= ident in waiting
        else:
            able.add(ident)
    frames = sys._current_frames()
    return all(
        ident in waiting
        or (lent and ident in frames and frames[ident].f_code.co_name == "_engine_run_backward")
        for ident in able
    )


def _users_frames(frame: FrameType | None) -> list[traceback.FrameSummary]:
    stack = traceback.extract_stack(frame) if frame else []
    return [f for f in stack if not f.filename.startswith((*_LIBRARIES, "<frozen"))]


def users_line(thread: int) -> str:
    """The innermost line of the user's own code that `thread` is running."""
    frames = sys._current_frames()
    main = frames.get(threading.main_thread().ident or 0)
    if own := _users_frames(frames.get(thread)) or _users_frames(main):
        return f"{own[-1].filename}:{own[-1].lineno}" + (f": {own[-1].line}" * bool(own[-1].line))
    return "a library's code"


def stacks() -> str:
    """The end of the stack of each thread that is not Roundel's own."""
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], 12))
        for thread in threading.enumerate()
        if thread.ident in frames and not thread.name.startswith("roundel")
    )
