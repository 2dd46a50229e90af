"""Hooks that follow backward passes: when one begins, when a bucket is full, and when it ends."""

import abc
import functools
import threading
import weakref
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from roundel._training import internals
from roundel._training.gradients.bucket_queue import BucketQueue
from roundel._training.gradients.buckets import Bucket
from roundel._training.internals import graph_task


class Countdown:
    """Sends each bucket as soon as one backward pass has made its last gradient.

    It needs to hear only of the parameters in `awaited`, and of the next one while it holds a
    `full` bucket.
    """

    def __init__(self, queues: Iterable[BucketQueue]) -> None:
        self.awaited: dict[int, tuple[set[int], BucketQueue, Bucket]] = {}
        self.full: tuple[BucketQueue, Bucket] | None = None
        self._stream: tuple[int, int] | None = None
        for queue in queues:
            for bucket in queue.buckets.early:
                if queue.repeated.isdisjoint(bucket.unfrozen):
                    entry = set(bucket.unfrozen), queue, bucket
                    self.awaited.update(dict.fromkeys(bucket.unfrozen, entry))

    def arrive(self, parameter: Tensor) -> None:
        device = parameter.get_device()
        if self._stream != (stream := (device, 0 if device < 0 else internals.raw_stream(device))):
            if self._stream:  # Only the end of backward orders one stream after another.
                self.awaited, self.full = {}, None
            self._stream = stream
        if full := self.full:
            self.full = None
            full[0].send(full[1], early=True)
        if entry := self.awaited.pop(key := id(parameter), None):
            missing, queue, bucket = entry
            missing.remove(key)
            if missing:
                return
            if internals.has_other_hooks(parameter):  # They must find the gradient in its place.
                self.full = queue, bucket
            else:
                queue.send(bucket, early=True)


def _on_gradient(reference: "weakref.ref[BackwardHooks]", parameter: Tensor) -> None:
    """Autograd has added to this parameter's gradient. For most, this is the only Python call."""
    # Compiled autograd traces its hooks and runs no callback, so there step() does the work.
    if is_dynamo_compiling() or not (hooks := reference()):
        return
    if graph_task() != hooks._task:
        hooks._enter(parameter)
    if (countdown := hooks._countdown) and (id(parameter) in countdown.awaited or countdown.full):
        with hooks._lock:
            countdown.arrive(parameter)


class BackwardHooks(abc.ABC):
    """The hooks of one optimizer. They last as long as this object does."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._hooks: dict[int, RemovableHandle] = {}
        self._pass: Callable[[], object] | None = None  # Gives None once the pass is over.
        self._task = -1  # Autograd's number for the pass, or for the last one nested in it.
        self._countdown: Countdown | None = None

    @abc.abstractmethod
    def _find_owner(self, parameter: Tensor) -> "BackwardHooks | None":
        """Whose hooks speak for this parameter, since several optimizers may hold it."""

    @abc.abstractmethod
    def _begin_pass(self) -> Countdown | None:
        """Backward has made its first gradient. Returns a countdown if buckets may leave early."""

    @abc.abstractmethod
    def _end_pass(self) -> None:
        """Backward has ended without an error."""

    def _hook(self, parameters: Iterable[Tensor]) -> None:
        """Hook these parameters and no others."""
        old, self._hooks = self._hooks, {}
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for p in parameters:
            if is_lazy(p) or not p.is_leaf or not (p.is_floating_point() or p.is_complex()):
                continue
            if id(p) not in self._hooks:
                self._hooks[id(p)] = internals.hook_first(p, hook, old.pop(id(p), None))
        for handle in old.values():
            handle.remove()

    def _enter(self, parameter: Tensor) -> None:
        """The first gradient of a backward pass, which may be nested in one already seen."""
        with self._lock:
            if graph_task() == self._task:
                return
            if self._pass and self._pass():
                internals.after_backward(self._end)  # In case the pass that was seen has raised.
            elif (owner := self._find_owner(parameter)) is self:
                self._countdown = self._begin_pass()
                self._pass = internals.after_backward(self._end)
            else:  # The owner's own hook may have been added too late for this gradient.
                return owner._enter(parameter) if owner else None
            self._task = graph_task()

    def _end(self) -> None:
        if self._task != -1:
            self._leave_pass()
            self._end_pass()

    def _leave_pass(self) -> None:
        self._pass, self._task, self._countdown = None, -1, None
