"""Looks at this process's threads: whether all are stuck in Roundel, and where each one is."""

import enum
import gc
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection
from pathlib import Path
from types import FrameType

import torch

from roundel._health.callees import may_call_a_collective

_PACKAGE = Path(__file__).parents[1]
_OWN = (f"{_PACKAGE}{os.sep}", f"{_PACKAGE.with_name('horovod')}{os.sep}")
_LIBRARIES = (
    *_OWN,
    f"{Path(torch.__file__).parent}{os.sep}",
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)
_DAEMON_GRACE = 5.0  # Seconds for a daemon thread whose code shows no collective to make one.


class _State(enum.Enum):
    IDLE = "It is a library's helper, or a pool's thread without a task."
    PARKED = "It waits, with no time limit, for another thread of this process."
    ACTIVE = "It runs, or waits for something that may happen without the other threads."


def _top_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    Python 3.11 deadlocks if it collects garbage while it lists them (CPython's gh-106883).
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _state(stack: list[FrameType]) -> _State:
    """`stack` has the innermost frame first. Functions that are not known here count as active."""
    for frame in stack:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            break
        if _is_idle(frame, innermost=frame is stack[0]):
            return _State.IDLE
    match _place(stack[0]):
        case "threading", "Condition.wait" | "Thread.join":  # Queues, events and futures too.
            parked = stack[0].f_locals.get("timeout", 0) is None
        case "threading", "Thread._wait_for_tstate_lock":  # Where join() waits before Python 3.13.
            parked = stack[0].f_locals.get("timeout") == -1
        case _:
            parked = False
    return _State.PARKED if parked else _State.ACTIVE


def _is_idle(frame: FrameType, innermost: bool) -> bool:
    match _place(frame):
        case "concurrent.futures.thread", "_worker":
            return innermost
        case "multiprocessing.pool", "worker" | "Pool._handle_tasks":
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            return "task = get()" in line or "taskqueue.get" in line
        case "multiprocessing.pool", "Pool._handle_results":
            return not frame.f_locals.get("cache")
        case _, "_ExecutorManagerThread.run":  # Of a ProcessPoolExecutor, or of joblib's copy.
            return not getattr(frame.f_locals.get("self"), "pending_work_items", True)
        case (
            ("multiprocessing.pool", "Pool._handle_workers")
            | ("multiprocessing.queues", "Queue._feed")
            | ("multiprocessing.resource_sharer", "_ResourceSharer._serve")
            | ("torch.utils.data._utils.pin_memory", "_pin_memory_loop")
            | ("tqdm._monitor", "TMonitor.run")
        ):
            return True
    return False


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_qualname


def _is_users(stack: list[FrameType]) -> bool:
    return any(not frame.f_code.co_filename.startswith(_LIBRARIES) for frame in stack)


def _may_submit(stack: list[FrameType]) -> bool:
    return may_call_a_collective(
        stack, lambda file: file.startswith(_OWN) or not file.startswith(_LIBRARIES)
    )


def _system_name(native_id: int) -> str | None:
    try:
        return Path(f"/proc/self/task/{native_id}/comm").read_text()
    except OSError:
        return None


def all_blocked(waiting: Collection[int], submitters: dict[int, int], seconds: float) -> bool:
    """Whether no thread is left that could submit an operation, `seconds` into a stall.

    A thread could if it is no daemon, has submitted before, or runs code that leads to a
    collective. It cannot while it is idle, or is parked with no active thread left to wake it.
    Autograd's device threads only work for a thread that is inside backward(), so one that
    waits stands for that thread, and one that is idle does not count.
    """
    known = {t.ident: t for t in threading.enumerate() if type(t).__name__ != "_DummyThread"}
    able = {ident for ident, thread in known.items() if not thread.daemon}
    lent = False
    for ident, native_id in list(submitters.items()):
        if ident in known and known[ident].native_id == native_id:
            able.add(ident)
        elif (name := _system_name(native_id)) is None:
            del submitters[ident]
        elif name.startswith("pt_autograd"):
            lent |= ident in waiting
        elif ident not in waiting:
            return False
    others: dict[_State, list[tuple[int, list[FrameType]]]] = {state: [] for state in _State}
    for ident, top in _top_frames().items():
        thread = known.get(ident)
        if not thread or not thread.is_alive() or ident in waiting:
            continue
        if lent and top.f_code.co_name == "_engine_run_backward":
            continue
        stack = [frame for frame, _ in traceback.walk_stack(top)]
        if not thread.name.startswith("roundel") or _is_users(stack):
            others[_state(stack)].append((ident, stack))
    if not (active := others[_State.ACTIVE]):
        return True
    if seconds < _DAEMON_GRACE and any(_is_users(stack) for _, stack in active):
        return False
    candidates = active + others[_State.PARKED]
    if any(ident in able for ident, _ in candidates):
        return False
    return not any(_may_submit(stack) for _, stack in candidates)


def _users_frames(frame: FrameType | None) -> list[traceback.FrameSummary]:
    stack = traceback.extract_stack(frame) if frame else []
    return [f for f in stack if not f.filename.startswith(_LIBRARIES)]


def users_line(thread: int) -> str:
    """The innermost line of the user's own code that `thread` is running."""
    frames = _top_frames()
    main = frames.get(threading.main_thread().ident or 0)
    if own := _users_frames(frames.get(thread)) or _users_frames(main):
        return f"{own[-1].filename}:{own[-1].lineno}" + (f": {own[-1].line}" * bool(own[-1].line))
    return "a library's code"


def stacks() -> str:
    """The end of the stack of each thread that is not Roundel's own."""
    frames = _top_frames()
    return "".join(
        f"Thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], 12))
        for thread in threading.enumerate()
        if thread.ident in frames and not thread.name.startswith("roundel")
    )
