"""Watches one forward pass, to fill in a placement report."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from roundel.nn import _nested
from roundel.nn._placement.place import own_weights
from roundel.nn._placement.report import Copy, ModulePlacement, PlacementReport

_HOST = torch.device("cpu")


def placement_report(model: nn.Module, /, *args: Any, **kwargs: Any) -> PlacementReport:
    """Call `model(*args, **kwargs)` without gradients, and report where everything was.

    Print the result to see the devices of each module's weights, inputs and outputs, and each
    copy between devices, `.item()` included. This is a real call: in training mode it updates
    running statistics, and with `SyncBatchNorm` every rank must make it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"placement_report takes a module and its inputs, not {model!r:.80}.")
    recording = _Recording()
    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                recording.watch(name, module, stack)
        model(*args, **kwargs)
    for name, module in model.named_modules():  # Others may use its weights without calling it.
        if name not in recording.rows and (weights := [w for _, w in own_weights(module)]):
            recording.note(name, module, "weights", weights)
    rows = (
        ModulePlacement(name, kind, **{column: tuple(found) for column, found in columns.items()})
        for name, (kind, columns) in recording.rows.items()
    )
    return PlacementReport(tuple(rows), tuple(recording.copies))


class _Recording:
    def __init__(self) -> None:
        self.rows: dict[str, tuple[str, dict[str, list[str]]]] = {}
        self.copies: list[Copy] = []
        self._watchers: dict[int, _Watcher] = {}  # A mode is per thread, and replicas have theirs.
        self._lock = threading.Lock()

    def note(self, name: str, module: nn.Module, column: str, value: Any) -> None:
        devices = {str(tensor.device) for _, tensor in _nested.tensors(value, column)}
        with self._lock:
            _, columns = self.rows.setdefault(name, (type(module).__name__, {}))
            columns[column] = sorted(devices.union(columns.get(column, ())))

    def watch(self, name: str, module: nn.Module, stack: contextlib.ExitStack) -> None:
        """Copies are counted outside the module's other hooks, and tensors are seen inside them."""

        def enter(*_: Any) -> None:
            watcher = self._watchers.setdefault(threading.get_ident(), _Watcher(self.copies))
            if not watcher.running:
                watcher.__enter__()
            watcher.running.append(name)

        def before(called: nn.Module, args: Any, kwargs: Any) -> None:
            self.note(name, called, "weights", [weight for _, weight in own_weights(called)])
            self.note(name, called, "inputs", (args, kwargs))

        def after(called: nn.Module, args: Any, output: Any) -> None:
            self.note(name, called, "outputs", output)

        def leave(*_: Any) -> None:
            watcher = self._watchers[threading.get_ident()]
            watcher.running.pop()
            if not watcher.running:
                watcher.__exit__(None, None, None)

        stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
        stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(after, prepend=True))
        stack.enter_context(module.register_forward_hook(leave, always_call=True))


class _Watcher(TorchDispatchMode):
    def __init__(self, copies: list[Copy]) -> None:
        super().__init__()
        self.running: list[str] = []
        self._copies = copies

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for source, target, nbytes in _transfers(func.overloadpacket.__name__, args, result):
            if source != target:
                self._copies.append(Copy(self.running[-1], str(source), str(target), nbytes))
        return result


def _transfers(op: str, args: Any, result: Any) -> Iterator[tuple[torch.device, torch.device, int]]:
    """What an operator moves, if its operands are on different devices."""
    moved: Iterable[Tensor] = ()
    if op in ("_to_copy", "to", "type_as"):
        moved = args[:1]
    elif op == "copy_":
        moved = args[1:2]
    elif op in ("index", "index_put", "index_put_"):
        moved = [index for index in args[1] if index is not None]
    elif op in ("_local_scalar_dense", "item", "is_nonzero"):
        yield args[0].device, _HOST, args[0].element_size()
    elif op == "lift_fresh":  # torch.tensor(data, device=...)
        yield _HOST, result.device, result.nbytes
    for tensor in moved:
        if isinstance(tensor, Tensor):
            yield tensor.device, result.device, tensor.numel() * tensor.element_size()
