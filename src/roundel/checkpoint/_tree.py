"""Nested values as JSON, so that loading them runs no code.

None, booleans, numbers, strings and lists stand for themselves. Anything else is an object with
one key that names its kind. "tensor" and "array" hold a key among the stored tensors, and
"per_rank" a label among the ranks' own values. The other kinds hold a list, from which `_BUILDERS`
makes the value.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel.checkpoint._container import CheckpointError

DEEPEST = 64
_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_CONSTANTS = {str(x): x for x in vars(torch).values() if type(x) in (torch.dtype, torch.layout)}
_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "dict": dict,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
    # Version 2 added the rest.
    "set": set,
    "deque": lambda parts: collections.deque(*parts),
    "complex": lambda parts: complex(*parts),
    "bytes": lambda parts: parts[0].tobytes(),
    "constant": lambda parts: _CONSTANTS[parts[0]],
    "device": lambda parts: torch.device(*parts),
    "sparse": lambda parts: parts[0].to_sparse(layout=parts[1], dense_dim=parts[2]),
}


@dataclasses.dataclass(frozen=True)
class PerRank:
    """Marks a value in `extra` of which every rank saves its own. Every rank must pass one.

    `load` returns the rank's own value in its place. If the number of ranks has changed and the
    values were not all equal, it returns a `PerRank` whose `value` is the sequence of all of them.

    Example:
        >>> save(path, model, extra={"epoch": 3, "random": PerRank(torch.get_rng_state())})
        >>> torch.set_rng_state(load(path, model)["random"])
    """

    value: Any


def encode(
    value: Any,
    path: str,
    store: Callable[[str, Tensor], str],
    store_own: Callable[[str, Any], str] | None = None,
    depth: int = 0,
) -> Any:
    """`store` takes a path and a tensor, and returns its key. `store_own` does so for `PerRank`."""

    def child(item: Any, name: object) -> Any:
        return encode(item, f"{path}/{name}", store, store_own, depth + 1)

    def children(*items: Any) -> list[Any]:
        return [child(item, index) for index, item in enumerate(items)]

    if depth > DEEPEST:
        raise CheckpointError(f'"{path:.80}..." is nested more than {DEEPEST} deep.')
    match value.item() if isinstance(value, np.number | np.bool_) else value:
        case None | bool() | int() | float() | str() as plain:
            return plain
        case Tensor() if value.layout in _SPARSE:
            return {
                "sparse": [
                    {"tensor": store(path, value)},
                    *children(value.layout, value.dense_dim()),
                ]
            }
        case Tensor():
            return {"tensor": store(path, value)}
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"array": store(path, torch.from_numpy(value.copy()))}
        case PerRank() if store_own:
            return {"per_rank": store_own(path, value.value)}
        case list():
            return children(*value)
        case tuple() | set():
            return {"set" if isinstance(value, set) else "tuple": children(*value)}
        case Mapping():
            kind = "counter" if isinstance(value, collections.Counter) else "dict"
            return {kind: [[child(key, key), child(item, key)] for key, item in value.items()]}
        case collections.deque():
            return {"deque": [children(*value), value.maxlen]}
        case complex():
            return {"complex": children(value.real, value.imag)}
        case bytes():
            return {"bytes": children(np.frombuffer(value, np.uint8))}
        case torch.dtype() | torch.layout() if str(value) in _CONSTANTS:
            return {"constant": [str(value)]}
        case torch.device():
            return {"device": [str(value)]}
    raise CheckpointError(
        f'"{path}" is a {type(value).__name__}. A checkpoint holds tensors, arrays, numbers, '
        "strings, None, and lists, tuples and dicts of them: pass its state_dict(), if it has one."
    )


def decode(
    tree: Any, fetch: Callable[[str], Tensor], fetch_own: Callable[[str], Any] | None = None
) -> Any:
    match tree:
        case {"tensor": key}:
            return fetch(key)
        case {"array": key}:
            return fetch(key).numpy()
        case {"per_rank": label} if fetch_own:
            return fetch_own(label)
        case dict():
            ((kind, parts),) = tree.items()
            return _BUILDERS[kind](decode(parts, fetch, fetch_own))
        case list():
            return [decode(item, fetch, fetch_own) for item in tree]
    return tree
