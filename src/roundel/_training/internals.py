"""Everything that the optimizer needs from PyTorch's private interfaces."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils.hooks import RemovableHandle

graph_task: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that this thread is running, which may be a nested one."""

_queue = torch.autograd.Variable._execution_engine.queue_callback


class _Ending:
    """Lives as long as the backward pass that it waits for, since only autograd refers to it."""

    callback: Callable[[], None]

    def __call__(self) -> None:
        node = torch._C._current_autograd_node()
        if node is None:
            return self.callback()

        def resume(*_: Any) -> None:  # The pass was nested in `node`, as checkpointing does it.
            handle.remove()
            _queue(self)

        handle = node.register_hook(resume)


def after_backward(callback: Callable[[], None]) -> Callable[[], object | None]:
    """From a gradient hook: run `callback` when the outermost backward pass ends.

    It does not run if that pass raises. The function returned gives None once the pass is over.
    """
    ending = _Ending()
    ending.callback = callback
    _queue(ending)
    return weakref.ref(ending)


def before_backward_returns(callback: Callable[[], Any]) -> None:
    """If this thread is inside a backward pass, nested or not, run `callback` when that ends."""
    if graph_task() != -1:
        _queue(callback)


def called_by_ddp() -> bool:
    """Whether this function's caller was called by a gradient hook in C++, as DDP's reducer is.

    Such a hook waits for nothing until the backward pass ends, which one in Python may.
    """
    frame = sys._getframe(1).f_back
    return (
        frame is not None and frame.f_code.co_name == "_engine_run_backward" and in_gradient_hook()
    )


def in_gradient_hook() -> bool:
    """Whether this thread runs a hook that follows the accumulation of a gradient, as DDP's do."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


class LastCallback:
    """Collects what the callbacks of one backward pass leave to do, for one last callback."""

    _current = threading.local()

    def __init__(self, finish: Callable[[list[Any]], None]) -> None:
        self._finish = finish
        self._task = graph_task()
        self._items: list[Any] = []

    def __call__(self) -> None:
        self._finish(self._items)

    @classmethod
    def add(cls, item: Any, finish: Callable[[list[Any]], None]) -> None:
        last = getattr(cls._current, "last", lambda: None)()
        if last is None or last._task != graph_task():
            _queue(last := cls(finish))
            cls._current.last = weakref.ref(last)
        last._items.append(item)


def add_hook(
    parameter: Tensor, register: Callable[..., RemovableHandle], hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Hook a parameter even while it is frozen, so that unfreezing it needs no notice."""
    trainable = parameter.requires_grad
    try:
        return register(parameter.requires_grad_(), torch.utils.hooks.unserializable_hook(hook))
    finally:
        parameter.requires_grad_(trainable)


def hook_first(
    parameter: Tensor, hook: Callable[[Tensor], None], existing: RemovableHandle | None
) -> RemovableHandle:
    """See that `hook` runs once a gradient has been accumulated, before any hook of the user's."""
    if existing:
        # `torch.utils.swap_tensors`, which `to()` may use, leaves hooks listed but cut off.
        if graph_task() == -1:  # A hook must not be replaced while it runs.
            parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
        return existing
    handle = add_hook(parameter, Tensor.register_post_accumulate_grad_hook, hook)
    hooks: Any = parameter._post_accumulate_grad_hooks
    for key in list(hooks)[:-1]:  # Autograd follows the order of insertion, not `move_to_end`.
        hooks[key] = hooks.pop(key)
    return handle


def is_in_a_graph(parameter: Tensor) -> bool:
    """Whether a forward pass has used this parameter, and its graph is still alive."""
    return parameter._use_count() > 1  # type: ignore[attr-defined]


def gradient_is_returned(parameter: Tensor) -> bool:
    """During a backward pass: whether it is `torch.autograd.grad`, with respect to this leaf."""
    try:
        torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # PyTorch refuses the question in just this case.
        return True
    return False


def has_other_hooks(parameter: Tensor) -> bool:
    """Whether more than one hook looks at the gradient once it has been accumulated."""
    return len(parameter._post_accumulate_grad_hooks or ()) > 1


_storage = torch._C._storage_address  # type: ignore[attr-defined]
_users = torch._C._storage_Use_Count
_LONE_TENSOR = torch.empty(1, device="cpu")
_SOLE_USER = _users(_storage(_LONE_TENSOR))


def unshared(tensors: Iterable[Tensor]) -> bool:
    """Whether no other tensor shares the memory of any of these strided ones."""
    return max(map(_users, map(_storage, tensors))) == _SOLE_USER


def allow_in_foreach(subclass: type[Tensor]) -> None:
    """Have PyTorch's clipping pass such tensors to one `_foreach` operation, not one by one."""
    _foreach_utils._foreach_supported_types.append(subclass)


def stream_getter(device: int) -> Callable[[], object]:
    """A quick function that identifies the current stream of this GPU. The CPU, -1, has none."""
    if device < 0:
        return type(None)
    return functools.partial(torch._C._cuda_getCurrentRawStream, device)
