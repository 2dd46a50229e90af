"""Launching from Python: a command, or a function whose results come back."""

import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from roundel._launch import signed, task
from roundel._launch.crew import Crew
from roundel._launch.options import LaunchError, Options
from roundel._launch.supervisor import supervise

T = TypeVar("T")


def run_command(command: Sequence[str], options: Options) -> None:
    """Run `command` on every rank. A failure is a `LaunchError` that tells the first cause."""
    with Crew(options) as crew:
        supervise(crew, command)


def run_function(
    function: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Options,
    executable: str | None = None,
) -> list[T]:
    """Call `function` in a new process for every rank, and return the results by rank.

    The function calls `init()` itself. It travels by cloudpickle, so it may be a closure.

    Raises:
        LaunchError: With the first cause and its traceback, if a rank fails.
    """
    if not callable(function):
        raise TypeError(f"The ranks need a function to run, not {type(function).__name__}.")
    call = signed.dumps((function, tuple(args), dict(kwargs or {})))
    path = [os.path.abspath(folder) for folder in sys.path]

    def publish() -> dict[str, str]:
        signed.put(crew.store, task.TASK_KEY, signed.dumps((path, call)), crew.secret)
        return {task.STORE_VARIABLE: json.dumps([crew.address, crew.port])}

    command = [executable or sys.executable, "-c", f"import {task.__name__} as t; t.main()"]
    try:
        with Crew(options) as crew:
            size = supervise(crew, command, publish)
    except LaunchError as error:
        if error.interrupted_by in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(error.interrupted_by)  # It was meant for the caller too.
        raise
    for rank in range(size):
        if not crew.store.check([task.result_key(rank)]):
            raise LaunchError(f"Rank {rank} exited before its function returned.")
    return [signed.get(crew.store, task.result_key(rank), crew.secret) for rank in range(size)]
