"""Nested values as JSON, so that loading them runs no code.

None, booleans, numbers, strings and lists stand for themselves. Anything else is an object with
one key that names its kind: "tensor" and "array" hold a key among the stored tensors, "tuple" a
list, and "dict" and "counter" a list of pairs.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel.checkpoint._format import CheckpointError

_DEEPEST = 64


def encode(value: Any, path: str, store: Callable[[str, Tensor], str], depth: int = 0) -> Any:
    """`store` takes a tensor with its path, and returns its key."""

    def child(item: Any, name: object) -> Any:
        return encode(item, f"{path}/{name}", store, depth + 1)

    if depth > _DEEPEST:
        raise CheckpointError(f'"{path:.80}..." is nested more than {_DEEPEST} deep.')
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(path, value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": store(path, torch.from_numpy(value.copy()))}
    if isinstance(value, list | tuple):
        items = [child(item, index) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, collections.Counter) else "dict"
        return {kind: [[child(key, key), child(item, key)] for key, item in value.items()]}
    raise CheckpointError(
        f'"{path}" is a {type(value).__name__}. A checkpoint holds tensors, arrays, numbers, '
        "strings, None, and lists, tuples and dicts of them: pass its state_dict(), if it has one."
    )


def decode(tree: Any, fetch: Callable[[str], Tensor]) -> Any:
    match tree:
        case {"tensor": key}:
            return fetch(key)
        case {"array": key}:
            return fetch(key).numpy()
        case {"tuple": items}:
            return tuple(decode(items, fetch))
        case {"dict": pairs}:
            return dict(decode(pairs, fetch))
        case {"counter": pairs}:
            return collections.Counter(dict(decode(pairs, fetch)))
        case list():
            return [decode(item, fetch) for item in tree]
    return tree
