"""Finds and replaces the tensors in tuples, lists, mappings and dataclasses, at any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_MAX_DEPTH = 100


def parts(value: Any) -> dict[Any, Any]:
    """What `value` holds, by index, key or field. Empty for anything that is not a container."""
    if isinstance(value, PackedSequence):  # Its batch sizes stay on the host, wherever it is.
        return {index: part for index, part in enumerate(value) if part is not value.batch_sizes}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {}


def rebuild(like: Any, new: dict[Any, Any]) -> Any:
    """A container of the type of `like`, with `new` for its parts."""
    if isinstance(like, tuple):
        return getattr(like, "_make", type(like))([new.get(i, old) for i, old in enumerate(like)])
    result = copy.copy(like)
    assign = (
        type(like).__setitem__ if isinstance(like, list | MutableMapping) else object.__setattr__
    )
    for key, part in new.items():
        assign(result, key, part)
    return result


def deeper(path: str, container: Any, key: Any, depth: int) -> str:
    """The path of one part, as Python would spell it."""
    if depth >= _MAX_DEPTH:
        raise ValueError(f"{path:.60}... contains itself, or is nested over {_MAX_DEPTH} deep.")
    indexed = isinstance(container, tuple | list | MutableMapping)
    return f"{path}[{key!r}]" if indexed else f"{path}.{key}"


def tensors(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its path."""
    if isinstance(value, Tensor):
        yield path, value
    else:
        for key, part in parts(value).items():
            yield from tensors(part, deeper(path, value, key, depth), depth + 1)


def replace(
    value: Any, change: Callable[[Tensor], Tensor], path: str, fresh: bool = False, depth: int = 0
) -> Any:
    """`value` with each tensor changed. Containers are copied where they change, or if `fresh`."""
    if isinstance(value, Tensor):
        return change(value)
    old = parts(value)
    new = {
        key: replace(part, change, deeper(path, value, key, depth), fresh, depth + 1)
        for key, part in old.items()
    }
    return rebuild(value, new) if any(fresh or new[k] is not old[k] for k in old) else value
