"""Roundel's handles as torch.distributed's `Work`, with futures for DDP."""

import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._collectives.handle import Handle
from roundel._training.internals import before_backward_returns

Started = Handle[Any] | concurrent.futures.Future[Handle[Any]] | None


class Work(dist.Work):
    """`started` is None if the operation is over, or a future if its group is still opening."""

    def __init__(self, started: Started, outputs: list[Tensor]) -> None:
        super().__init__()
        self._started = started
        self._outputs = outputs
        self._future: torch.futures.Future[list[Tensor]] | None = None

    def _handle(self) -> Handle[Any] | None:
        started = self._started
        return started.result() if isinstance(started, concurrent.futures.Future) else started

    def wait(self, timeout: object = None) -> bool:
        if self._future is not None:
            self._drive()
            self._future.wait()
        elif handle := self._handle():
            handle.wait()
        return True

    def _drive(self) -> None:
        """Wait inside the engine, where a deadlock is seen and an error is raised as it is."""
        if handle := self._handle():
            handle._engine.wait(handle._request)

    def is_completed(self) -> bool:
        if isinstance(self._started, concurrent.futures.Future) and not self._started.done():
            return False
        handle = self._handle()
        if handle and handle.done() and self._future is None:
            handle.wait()  # The caller may now read the outputs without calling `wait`.
            return True
        return self._future.done() if self._future is not None else handle is None

    def is_delivered(self) -> bool:
        """Whether the outputs have been filled, or will be without a call of `wait`."""
        handle = self._handle()
        return (
            not handle
            or not handle._finish
            or self._future is not None
            or bool(handle._request.error)
        )

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._future is None:
            gpus = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
            self._future = torch.futures.Future(devices=gpus)  # type: ignore[arg-type]
            before_backward_returns(self._drive)
            _in_background(functools.partial(self._complete, self._future, gpus))
        return self._future

    def _complete(self, future: "torch.futures.Future[Any]", gpus: list[torch.device]) -> None:
        with contextlib.ExitStack() as stack:
            for gpu in gpus:  # Not the default stream, which would stop computing to wait.
                stack.enter_context(torch.cuda.stream(_side_stream(gpu)))
            try:
                if handle := self._handle():
                    handle.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._outputs)


class HeldWork(Work):
    """Made in a backward pass and run at its end, by its thread. No other thread is woken."""

    def __init__(self, handle: Handle[Any], outputs: list[Tensor]) -> None:
        super().__init__(handle, outputs)
        self._promised: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        before_backward_returns(lambda: self._promised.set_result(self.result()))

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        return self._promised


@functools.cache
def _side_stream(gpu: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(gpu)


_idle: "queue.SimpleQueue[queue.SimpleQueue[Callable[[], None]]]" = queue.SimpleQueue()


def _in_background(task: Callable[[], None]) -> None:
    """Every task gets a thread at once, since a future's callback may wait for a later future.

    A ThreadPoolExecutor would do, but its threads are not daemons: they would hold up the exit,
    and count as threads that may yet end a deadlock.
    """
    try:
        inbox = _idle.get_nowait()
    except queue.Empty:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="roundel-future", daemon=True).start()
    inbox.put(task)


def _serve(inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        inbox.get()()
        _idle.put(inbox)


def _forget_threads() -> None:
    global _idle
    _idle = queue.SimpleQueue()


os.register_at_fork(after_in_child=_forget_threads)
