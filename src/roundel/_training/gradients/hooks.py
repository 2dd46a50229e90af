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


class EarlySender:
    """Sends each bucket as soon as one backward pass has made its last gradient.

    Only the end of backward orders one device or CUDA stream after another. So the sender
    serves the device of the last layers alone, and stops if the current stream there changes.
    """

    def __init__(self, queues: Iterable[BucketQueue]) -> None:
        early = [(queue, bucket) for queue in queues for bucket in queue.buckets.early]
        self._device = min(early[0][1].devices)
        # For each parameter, by `id`: those that its bucket still lacks, and that bucket.
        self.awaited: dict[int, tuple[set[int], BucketQueue, Bucket]] = {}
        self.held: tuple[BucketQueue, Bucket] | None = None  # It leaves at the next hook.
        self.current_stream = internals.stream_getter(self._device)
        self.stream = self.current_stream()
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        for queue, bucket in early:
            if bucket.devices == {self._device} and queue.repeated.isdisjoint(bucket.unfrozen):
                entry = set(bucket.unfrozen), queue, bucket
                self.awaited.update(dict.fromkeys(bucket.unfrozen, entry))

    def catch_up(self, parameter: Tensor) -> None:
        """Send the bucket that is held, or stop if the stream has changed."""
        with self._lock:
            held, self.held = self.held, None
            if parameter.get_device() != self._device or self.current_stream() != self.stream:
                self.awaited = {}
            elif held:
                held[0].send(held[1], early=True)

    def send(self, queue: BucketQueue, bucket: Bucket, last: Tensor) -> None:
        with self._lock:
            if internals.has_other_hooks(last):  # They must find the gradient in its place.
                self.held = queue, bucket
            else:
                queue.send(bucket, early=True)


def _on_gradient(reference: "weakref.ref[BackwardHooks]", parameter: Tensor) -> None:
    """Autograd has added to this parameter's gradient. For most, this is the only Python call."""
    # Compiled autograd traces its hooks and runs no callback, so there step() does the work.
    if is_dynamo_compiling() or not (hooks := reference()):
        return
    if graph_task() != hooks._task:
        hooks._enter(parameter)
    if not (sender := hooks._sender):
        return
    if sender.held or sender.current_stream() != sender.stream:
        sender.catch_up(parameter)
    if entry := sender.awaited.pop(key := id(parameter), None):
        entry[0].remove(key)
        if not entry[0]:
            sender.send(entry[1], entry[2], parameter)


def _can_have_a_gradient(p: Tensor) -> bool:
    smooth = p.is_floating_point() or p.is_complex()
    return not is_lazy(p) and p.is_leaf and smooth and not p.is_inference()


class BackwardHooks(abc.ABC):
    """The hooks of one optimizer. They last as long as this object does."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._hooks: dict[int, RemovableHandle] = {}
        self._pass: Callable[[], object] | None = None  # Gives None once the pass is over.
        self._task = -1  # Autograd's number for the pass, or for the last one nested in it.
        self._sender: EarlySender | None = None

    @abc.abstractmethod
    def _find_owner(self, parameter: Tensor) -> "BackwardHooks | None":
        """Whose hooks speak for this parameter, since several optimizers may hold it."""

    @abc.abstractmethod
    def _begin_pass(self) -> EarlySender | None:
        """Backward has made its first gradient. Returns a sender if buckets may leave early."""

    @abc.abstractmethod
    def _end_pass(self) -> None:
        """Backward has ended without an error."""

    def _hook(self, parameters: Iterable[Tensor]) -> None:
        """Hook these parameters and no others."""
        old, self._hooks = self._hooks, {}
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for p in parameters:
            if id(p) not in self._hooks and _can_have_a_gradient(p):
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
                self._sender = self._begin_pass()
                self._pass = internals.after_backward(self._end)
            else:  # The owner's own hook may have been added too late for this gradient.
                return owner._enter(parameter) if owner else None
            self._task = graph_task()

    def _end(self) -> None:
        if self._task != -1:
            self._leave_pass()
            self._end_pass()

    def _leave_pass(self) -> None:
        self._pass, self._task, self._sender = None, -1, None
