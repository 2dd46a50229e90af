"""Starting a thread in one call."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

__all__ = ["in_thread"]


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Start `target(*args)` on a new thread. With `silent`, what it raises is dropped."""
    if not isinstance(args, tuple):
        raise ValueError(f"in_thread: args must be a tuple, not {type(args).__name__}.")

    def call() -> None:
        with contextlib.suppress(*([Exception] if silent else [])):
            target(*args)

    thread = threading.Thread(target=call, name=name, daemon=daemon)
    thread.start()
    return thread
