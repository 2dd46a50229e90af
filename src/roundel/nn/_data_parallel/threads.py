"""The threads of one DataParallel call, and the barriers at which they combine tensors.

Replicas only hand in their tensors. The caller's thread does the combined work, as one autograd
node. So backward needs no barrier, which on a shared autograd thread could never take place, and
collectives come from a thread that the engine's deadlock check already watches.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

from torch import Tensor

from roundel._engine.cuda import device
from roundel._errors import MismatchError

_local = threading.local()


class _Waiting(NamedTuple):
    key: object
    label: Callable[[], str]
    work: Callable[[list[Any], "ReplicaThreads"], Sequence[Any]]
    value: Any


class _Ended(NamedTuple):
    value: Any
    error: BaseException | None


class _Cancelled(BaseException):
    """Unwinds a replica whose barrier the others will not reach."""


def in_replica() -> bool:
    """Whether this thread runs a replica."""
    return hasattr(_local, "replica")


def synchronize(
    key: object,
    label: Callable[[], str],
    work: Callable[[list[Any], "ReplicaThreads"], Sequence[Any]],
    value: Any,
) -> Any:
    """Wait until all replicas call this with `key`, and return this one's result from `work`.

    `work` runs once, on all replicas' values. `label` describes the barrier in an error.
    """
    threads, index = _local.replica
    if not threads.cancelled:
        threads.reports.put((index, _Waiting(key, label, work, value)))
        answer = threads.answers[index].get()
        if answer is not _Cancelled:
            return answer
    raise _Cancelled


class ReplicaThreads:
    def __init__(self, tasks: Sequence[Callable[[], Any]], label: Callable[[int], str]) -> None:
        self.reports: SimpleQueue[tuple[int, _Waiting | _Ended]] = SimpleQueue()
        self.answers: list[SimpleQueue[Any]] = [SimpleQueue() for _ in tasks]
        self.cancelled = False
        self.dependency: Tensor | None = None  # Orders the backward passes of the barriers.
        self._tasks = tasks
        self._label = label
        self._callers_gpu = device.current_index()

    def run(self) -> list[Any]:
        """Run each task on a thread of its own. The first failure is raised when all have ended."""
        threads = []
        try:
            for index in range(len(self._tasks)):
                thread = threading.Thread(
                    target=self._serve, args=[index], name=f"replica {index}", daemon=True
                )
                thread.start()
                threads.append(thread)
            return self._coordinate()
        finally:
            self.cancelled = True
            for answers in self.answers:
                answers.put(_Cancelled)
            for thread in threads:
                thread.join()

    def _serve(self, index: int) -> None:
        _local.replica = self, index
        device.work_for(self._callers_gpu)
        try:
            self.reports.put((index, _Ended(self._tasks[index](), None)))
        except BaseException as error:
            self.reports.put((index, _Ended(None, error)))

    def _coordinate(self) -> list[Any]:
        while True:
            arrived = dict(self.reports.get() for _ in self._tasks)
            states = [arrived[index] for index in range(len(arrived))]
            for index, state in enumerate(states):
                if isinstance(state, _Ended) and state.error:
                    state.error.add_note(f"Raised in {self._label(index)}.")
                    raise state.error
            waiting = [state for state in states if isinstance(state, _Waiting)]
            if not waiting:
                return [state.value for state in states]
            if len(waiting) < len(states) or any(o.key != waiting[0].key for o in waiting):
                raise self._diverged(states)
            results = waiting[0].work([each.value for each in waiting], self)
            for answers, result in zip(self.answers, results, strict=True):
                answers.put(result)

    def _diverged(self, states: Sequence[_Waiting | _Ended]) -> MismatchError:
        rows = "\n".join(
            f"  {self._label(index)}: "
            + (f"waits in {state.label()}" if isinstance(state, _Waiting) else "has returned")
            for index, state in enumerate(states)
        )
        return MismatchError(
            f"DataParallel: the replicas took different branches.\n{rows}\n"
            "Every replica must call the same SyncBatchNorm layers in the same order. One that "
            "has no samples for a branch can pass an empty batch through it."
        )
