"""Cuts optimizer state into the parts that ranks hold, and puts parts together again.

An *entry* is one parameter's state: tensors and other values, in dicts and lists. If only some
rows of it are held, then each of its tensors but the scalars has just those rows.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from roundel._training.rows import NO_ROWS, Rows, take_rows

Key = TypeVar("Key")
Part = dict[Key, tuple[Rows, Any]]
"""The rows and the entry that one rank holds of each parameter."""

VERSION = 1
_MARK = "shard"


def map_tensors(function: Callable[..., Tensor], entry: Any, *others: Any) -> Any:
    """`entry`, with each tensor replaced by a function of it and its counterparts in `others`."""
    if isinstance(entry, Tensor):
        return function(entry, *others)
    if type(entry) is dict:
        return {k: map_tensors(function, v, *(x[k] for x in others)) for k, v in entry.items()}
    if type(entry) in (list, tuple):
        return type(entry)(map_tensors(function, *row) for row in zip(entry, *others, strict=True))
    return entry


def cut(entry: Any, rows: Rows) -> Any:
    """These rows of an entry, in memory of their own."""
    if rows is None:
        return entry
    return map_tensors(lambda x: (take_rows(x, rows) if x.dim() else x).clone(), entry)


def _concatenate(first: Tensor, *rest: Tensor) -> Tensor:
    return torch.cat([first, *rest]) if rest and first.dim() else first


def assemble(parts: Iterable[Part[Key]], wanted: Mapping[Key, Rows]) -> dict[Key, Any]:
    """The `wanted` rows of each entry, from `parts` in rank order. It keeps no more than those."""
    pieces: dict[Key, list[Any]] = {}
    for part in parts:
        for key, (held, entry) in part.items():
            rows = wanted.get(key, NO_ROWS)
            if rows and held:  # Count from the start of what is held.
                first, last = max(rows.start, held.start), min(rows.stop, held.stop)
                rows = range(first - held.start, last - held.start)
            if rows != NO_ROWS:
                pieces.setdefault(key, []).append(cut(entry, rows))
    return {key: map_tensors(_concatenate, *pieces.pop(key)) for key in list(pieces)}


def mark(position: int, size: int, rows: Mapping[int, Rows]) -> dict[str, Any]:
    """What says that a `state_dict()` is a part. `rows` are by the parameters' numbers in it.

    It is added as one more parameter group, so that even a plain optimizer refuses the part.
    """
    held = {n: span and [span.start, span.stop] for n, span in rows.items() if span != NO_ROWS}
    about = {"version": VERSION, "rank": position, "ranks": size, "rows": held}
    return {"params": [], _MARK: about}


def without_mark(saved: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """A `state_dict()` without its mark, and that mark, which is None if it is no part."""
    groups = saved.get("param_groups")
    if groups and _MARK in groups[-1] and not groups[-1]["params"]:
        return saved | {"param_groups": groups[:-1]}, groups[-1]
    return saved, None


def refusal(found: dict[str, Any], own: dict[str, Any] | None) -> ValueError:
    """The error for loading the part with the mark `found` where the `own` mark is needed."""
    theirs = found[_MARK]
    if theirs["version"] > VERSION:
        return ValueError("load_state_dict: this part is from a newer Roundel. Upgrade to load it.")
    if own is None:
        fault = "this optimizer needs the whole"
    elif (ours := own[_MARK]) | {"rows": None} == theirs | {"rows": None}:
        fault = "this optimizer divides the parameters otherwise, as when others are frozen"
    else:
        fault = f"this optimizer holds part {ours['rank']} of {ours['ranks']}"
    return ValueError(
        f"load_state_dict: this is only part {theirs['rank']} of {theirs['ranks']} of a sharded "
        f"optimizer's state, and {fault}. Save with roundel.checkpoint.save(), or save what "
        "optimizer.full_state_dict() returns. Either loads on any number of ranks."
    )
