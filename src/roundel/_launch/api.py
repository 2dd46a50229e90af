"""Launching from Python: a command, or a function whose results come back."""

import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from roundel._errors import name_ranks
from roundel._launch import signed, task
from roundel._launch.elastic import driver
from roundel._launch.options import LaunchError, Options
from roundel._launch.supervisor import supervise
from roundel._launch.workers import WorkerPool

T = TypeVar("T")


def _run(
    pool: WorkerPool, command: Sequence[str], prepare: Callable[[], Mapping[str, str]]
) -> list[int]:
    return (driver.drive if pool.options.elasticity else supervise)(pool, command, prepare)


def run_command(command: Sequence[str], options: Options) -> None:
    """Run `command` on every rank. A failure is a `LaunchError` that tells the first cause."""
    with WorkerPool(options) as pool:
        _run(pool, command, dict)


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
        signed.put(pool.store, task.TASK_KEY, signed.dumps((path, call)), pool.secret)
        return {task.STORE_VARIABLE: json.dumps([pool.address, pool.port])}

    command = [executable or sys.executable, "-c", f"import {task.__name__} as t; t.main()"]
    try:
        with WorkerPool(options) as pool:
            keys = [task.result_key(worker) for worker in _run(pool, command, publish)]
            if absent := [rank for rank, key in enumerate(keys) if not pool.store.get(key)]:
                raise LaunchError(
                    f"The function did not return on {name_ranks(absent)}: it exited."
                )
            return [signed.get(pool.store, key, pool.secret) for key in keys]
    except LaunchError as error:
        if error.interrupted_by in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(error.interrupted_by)  # It was meant for the caller too.
        raise
