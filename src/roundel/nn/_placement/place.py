"""Puts the parts of a model on different devices, and moves tensors as they cross between them."""

import difflib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from roundel.nn import _nested
from roundel.nn._transfer import Device, move, resolve, trusted

M = TypeVar("M", bound=nn.Module)
_Moves = tuple[torch.device | None, torch.device | None]  # Where inputs and outputs must go.


@torch.inference_mode(False)
def place(model: M, devices: Mapping[str, Device]) -> M:
    """Put each named submodule of `model` on its device, and return `model`.

    A submodule's inputs are moved to its device and its outputs back to its caller's, in backward
    too, so `forward` needs no change. Within an `nn.Sequential`, tensors go straight from one
    child to the next. A later call replaces this one. No other rank is involved.

    Args:
        model: The module to change, in place.
        devices: A device for some names of `named_modules()`. A submodule that is not named goes
            with its parent. The model itself, `""`, stays where its other weights are, or without
            any goes to the first device.

    Raises:
        ValueError: Before anything is moved, for an unknown name or device, or a weight or
            submodule that would have to be in two places.

    Example:
        ```python
        roundel.nn.place(model, {"": "cuda:0", "embedding": "cpu"})
        ```
    """
    if not isinstance(model, nn.Module) or not isinstance(devices, Mapping):
        raise TypeError('place takes a module and a mapping, as in place(model, {"head": 1}).')
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in devices:
        if name not in modules:
            near = difflib.get_close_matches(str(name)[:200], modules, 1)
            advice = f"Did you mean {near[0]!r}?" if near else "See named_modules() for the names."
            raise ValueError(
                f"place: {type(model).__name__} has no submodule {name!r:.200}. {advice}"
            )
    chosen = {
        name: resolve(value, f"place: the device of {name!r}") for name, value in devices.items()
    }
    assigned = _assign_devices(modules, chosen)
    _check_ties(modules, assigned)
    all_moves: dict[nn.Module, tuple[str, _Moves]] = {}
    for name, moves in _moves(modules, assigned):
        other, earlier = all_moves.setdefault(modules[name], (name, moves))
        if earlier != moves:
            raise ValueError(
                f"place: {other!r} and {name!r} are one module, which would run on or be called "
                "from two devices. Place both, and their parents, together."
            )
        if any(moves) and isinstance(modules[name], torch.jit.ScriptModule):
            raise ValueError(f"place: {name!r} is scripted and takes no hooks. Place its parent.")
    trusted(assigned.values())  # One subprocess for all the pairs.
    for name, module in modules.items():
        module._apply(functools.partial(move, device=assigned[name]), recurse=False)
        _remove_hooks(module)
    for module, (_, (inputs, outputs)) in all_moves.items():
        if inputs:
            module.register_forward_pre_hook(_MoveInputs(inputs), prepend=True, with_kwargs=True)
        if outputs:
            module.register_forward_hook(_MoveOutputs(outputs))
    return model


def own_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _assign_devices(
    modules: Mapping[str, nn.Module], chosen: Mapping[str, torch.device]
) -> dict[str, torch.device]:
    """The device of every module. Parents come before their children."""
    assigned: dict[str, torch.device] = {}
    for name in modules:
        if device := chosen.get(name) or assigned.get(_parent(name)):
            assigned[name] = device
    rest = [name for name in modules if name not in assigned]
    found = {weight.device: None for name in rest for _, weight in own_weights(modules[name])}
    if len(found) > 1:
        raise ValueError(
            f"place: the weights that are not placed are on {' and '.join(map(str, found))}. "
            'Give them one device, under the name "".'
        )
    return dict.fromkeys(rest, [*found, *chosen.values(), torch.device("cpu")][0]) | assigned


def _check_ties(modules: Mapping[str, nn.Module], assigned: Mapping[str, torch.device]) -> None:
    seen: dict[int, tuple[str, torch.device]] = {}
    for name, module in modules.items():
        for key, weight in own_weights(module):
            path = f"{name}.{key}".lstrip(".")
            other, device = seen.setdefault(id(weight), (path, assigned[name]))
            if device != assigned[name]:
                raise ValueError(
                    f"place: {other!r} and {path!r} are one tensor, which cannot be on both "
                    f"{device} and {assigned[name]}. Place their modules together."
                )


def _moves(
    modules: Mapping[str, nn.Module], assigned: Mapping[str, torch.device]
) -> Iterator[tuple[str, _Moves]]:
    split = {_parent(name) for name in modules if assigned[name] != assigned[_parent(name)]}
    # The device of the code that calls each module's children. None: no code of the model's
    # touches their outputs, which can therefore stay where they are.
    callers: dict[str, torch.device | None] = {}
    for name, module in modules.items():
        own, caller = assigned[name], callers[_parent(name)] if name else None
        forward = getattr(getattr(module, "forward", None), "__func__", None)
        if forward is nn.Module.forward:  # A ModuleList, say: its parent calls its children.
            callers[name] = caller
        elif forward is nn.Sequential.forward and name in split:
            callers[name] = None
            yield name, (None, caller if name else own)
        else:
            callers[name] = own
            yield name, (None, None) if caller == own else (own, caller)


@dataclass(frozen=True)
class _MoveInputs:
    device: torch.device

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _moved((args, kwargs), self.device)


@dataclass(frozen=True)
class _MoveOutputs:
    device: torch.device

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _moved(output, self.device)


def _moved(value: Any, device: torch.device) -> Any:
    done: dict[int, Tensor] = {}  # A tensor that is passed twice, as to attention, moves once.

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = move(tensor, device)
        return done[id(tensor)]

    return _nested.replace(value, once, "a placed module's tensors")


def _remove_hooks(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [k for k, hook in hooks.items() if isinstance(hook, _MoveInputs | _MoveOutputs)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
