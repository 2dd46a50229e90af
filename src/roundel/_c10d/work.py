"""Roundel's handles as torch.distributed's `Work`, with futures for DDP."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._collectives.handle import Handle
from roundel._errors import RoundelError
from roundel._rendezvous.polling import attempts
from roundel._training.internals import before_backward_returns

Started = Handle[Any] | Future[Handle[Any]]
"""An operation. It is a future while the group of its two ranks is still being formed."""


class Work(dist.Work):
    """Stands for the `parts` that fill `outputs`."""

    sender: int  # Only a message has one.

    def __init__(self, parts: "Sequence[Started | Work]", outputs: list[Tensor]) -> None:
        super().__init__()
        self._parts, self._outputs = parts, outputs
        self._future: torch.futures.Future[list[Tensor]] | None = None
        self._finished = not parts
        self.listed_in: dict[Work, None] = {}  # It removes itself on finishing.

    def _started(self) -> "list[Handle[Any] | Work]":
        return [part.result() if isinstance(part, Future) else part for part in self._parts]

    def _finish(self) -> None:
        try:
            for part in self._started():
                part.wait()
            self._finished = True
        finally:
            self.listed_in.pop(self, None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a timeout the operation goes on, and can be waited for again. Zero is no limit."""
        if not self._parts:
            return True
        limit = timeout.total_seconds() if timeout else 0
        if limit > 0 and not any(self.is_completed() for _ in attempts(limit, 0.01)):
            raise RoundelError(
                f"Operation timed out: not every rank took part within {limit:g} s. It goes on, "
                "so leave its tensors alone until a later wait() returns."
            )
        if self._future is None:
            self._finish()
        else:
            self._drive()
            self._future.wait()
        return True

    synchronize = block_current_stream = wait  # type: ignore[assignment]

    def _drive(self) -> None:
        """Wait inside the engine, where a deadlock is seen and an error is raised as it is."""
        for part in self._started():
            if isinstance(part, Handle):
                part._engine.wait(part._request)

    def is_completed(self) -> bool:
        """Whether it has succeeded or failed. The outputs can then be read without `wait`."""
        if self._future is not None:
            return self._future.done()
        with contextlib.suppress(Exception):  # `wait` will raise it.
            if not all(x.done() for x in self._parts) or not all(x.done() for x in self._started()):
                return False
            self._finish()
        return True

    done = is_completed

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def source_rank(self) -> int:
        return self.sender

    _source_rank = source_rank

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._future is None:
            gpus = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
            self._future = torch.futures.Future(devices=gpus)  # type: ignore[arg-type]
            if self._finished:  # DDP reads the future's value at once, without waiting for it.
                self._complete(self._future, [])
            else:
                before_backward_returns(self._drive)
                _in_background(functools.partial(self._complete, self._future, gpus))
        return self._future

    def _complete(self, future: "torch.futures.Future[Any]", gpus: list[torch.device]) -> None:
        with contextlib.ExitStack() as stack:
            for gpu in gpus:  # Not the default stream, which would stop computing to wait.
                stack.enter_context(torch.cuda.stream(_side_stream(gpu)))
            try:
                self._finish()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._outputs)


class HeldWork(Work):
    """Made in a backward pass and run at its end, by its thread. No other thread is woken."""

    def __init__(self, handle: Handle[Any], outputs: list[Tensor]) -> None:
        super().__init__([handle], outputs)
        self._promised: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        before_backward_returns(lambda: self._promised.set_result(self.result()))

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        return self._promised


_side_stream = functools.cache(torch.cuda.Stream)
_idle: "list[queue.SimpleQueue[Callable[[], None]]]" = []  # The inboxes of threads without a task.
os.register_at_fork(after_in_child=_idle.clear)


def _in_background(task: Callable[[], None]) -> None:
    """Every task gets a thread at once, since a future's callback may wait for a later future.

    A ThreadPoolExecutor would do, but its threads are not daemons: they would hold up the exit,
    and count as threads that may yet end a deadlock.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="roundel-future", daemon=True).start()
    inbox.put(task)


def _serve(inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
