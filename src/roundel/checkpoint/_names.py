"""A *stored name* is a key of `state_dict()` as it would be without PyTorch's wrappers."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

COMPILED, RECOMPUTED = "_orig_mod", "_checkpoint_wrapped_module"
_MAIN, FURTHER = "_roundel_model", "@"


class Bundle(nn.Module):
    """A model and further modules. The model's stored names stay, and the others' begin with @."""

    def __init__(self, model: nn.Module, further: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.add_module(_MAIN, model)
        for name, module in further.items():
            self.add_module(FURTHER + name, module)


def wrapped_child(module: nn.Module | None) -> str | None:
    """The name of the only child of `module`, if that is one of PyTorch's wrappers."""
    if module is None or len(module._modules) != 1 or module._parameters or module._buffers:
        return None
    ((name, _),) = module._modules.items()
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return name if parallel or name in (COMPILED, RECOMPUTED) else None


def _child(module: nn.Module | None, name: str) -> nn.Module | None:
    return module._modules[name] if module is not None and name in module._modules else None


def stored_name(model: nn.Module | None, key: str) -> str:
    """For a key of `state_dict()`, `named_parameters()` or `named_modules()`."""
    module, parts = model, []
    for part in key.split("."):
        while part != RECOMPUTED and wrapped_child(module) == RECOMPUTED:
            module = _child(module, RECOMPUTED)  # This wrapper hides itself in some keys.
        if part not in (wrapped_child(module), COMPILED, RECOMPUTED, _MAIN):
            parts.append(part)
        module = _child(module, part)
    return ".".join(parts)


def state_dict_key(model: nn.Module, name: str) -> str:
    """The reverse of `stored_name`, also for a name that only a load hook of `model` knows."""
    module: nn.Module | None = model
    parts = []
    in_main = isinstance(model, Bundle) and not name.startswith(FURTHER)
    for part in [_MAIN] * in_main + name.split("."):
        while child := wrapped_child(module):
            parts.append(child)
            module = _child(module, child)
        parts.append(part)
        module = _child(module, part)
    return ".".join(part for part in parts if part != RECOMPUTED)


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """By stored name. A tied parameter is there under each of its names."""
    named = model.named_parameters(remove_duplicate=False)
    return {stored_name(model, key): parameter for key, parameter in named}


def from_version_1(model: nn.Module, saved: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    """Stored names for the `saved` ones, in which a wrapper's `module.` looks like a user's.

    They pair with the model's `keys` that are equal but for such parts, the shortest first.
    """
    alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((saved, keys)):
        for _, bare, name in sorted((len(b := stored_name(None, n)), b, n) for n in names):
            alike[".".join(p for p in bare.split(".") if p != "module")][side].append(name)
    pairs = (zip(*both, strict=True) for both in alike.values() if len(both[0]) == len(both[1]))
    return {name: stored_name(model, key) for paired in pairs for name, key in paired}


def find_by_value(model: nn.Module, saved: Mapping[str, object]) -> dict[str, Tensor]:
    """The parameter that each `saved` tensor was loaded into, if just one has its values."""
    found: dict[str, Tensor] = {}
    own = list(model.parameters())
    for name, value in saved.items():
        if isinstance(value, Tensor):
            copy_like = functools.cache(value.to)  # One copy for each device and dtype.
            equal = [p for p in own if torch.equal(p, copy_like(p.device, p.dtype))]
            if len(equal) == 1:
                found[name] = equal[0]
    return found
