"""Reads a call's keys and arrays, and refuses bad ones before anything has changed."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel._collectives import staging
from roundel.kvstore._entry import Entry, Key, rows_of
from roundel.nn._transfer import move

MAX_KEY_LENGTH = 1024


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def keys_of(what: str, key: Any) -> list[Key]:
    keys = list(key) if _is_list(key) or isinstance(key, range) else [key]
    for one in keys:
        if not isinstance(one, int | str) or isinstance(one, bool):
            raise TypeError(
                f"{what}: a key is a Python int or str, not {type(one).__name__}. Pass one key, "
                "or a list of keys."
            )
        if isinstance(one, str) and len(one) > MAX_KEY_LENGTH:
            raise ValueError(
                f"{what}: the key {one[:40]!r}... has {len(one):,} characters; the limit is "
                f"{MAX_KEY_LENGTH:,}."
            )
    return keys


def pair(what: str, key: Any, value: Any) -> list[tuple[Key, list[Any]]]:
    """Each key of the call, with its array from each device."""
    keys = keys_of(what, key)
    values = [value] if isinstance(key, int | str) else value
    if not _is_list(values) or len(values) != len(keys):
        found = f"a list of {len(values)}" if _is_list(values) else type(values).__name__
        raise ValueError(f"{what}: {len(keys)} keys need a list of as many values, not {found}.")
    pairs = [(k, list(v) if _is_list(v) else [v]) for k, v in zip(keys, values, strict=True)]
    for one, arrays in pairs:
        if not arrays or any(array is None for array in arrays):
            raise ValueError(
                f"{what}: key {one!r} needs an array, or a list with one for each device, "
                f"not {'None' if arrays else 'an empty list'}."
            )
    return pairs


def priorities(what: str, priority: Any, count: int) -> list[int]:
    each = priority if _is_list(priority) else [priority] * count
    try:
        if len(each) == count:
            return [*map(operator.index, each)]
    except TypeError:
        pass
    raise ValueError(
        f"{what}: priority is an integer, or a list with one for each key, not {priority!r:.80}."
    )


def find(what: str, entries: Mapping[Key, Entry], key: Key) -> Entry:
    if key not in entries:
        check_kind(what, next(iter(entries), key), key)
        raise KeyError(f"{what}: the store has no key {key!r}. Call init() with it first.")
    return entries[key]


def check_kind(what: str, first: Key, key: Key) -> None:
    if isinstance(first, str) != isinstance(key, str):
        raise TypeError(
            f"{what}: a store's keys are all int or all str, so {key!r} cannot be used beside "
            f"{first!r}."
        )


def is_sparse(array: Any) -> bool:
    return isinstance(array, Tensor) and array.is_sparse


def source(what: str, array: Any) -> Tensor:
    """`array` outside autograd, as a dense tensor or one that is sparse by rows."""
    if not is_sparse(array):
        return staging.as_tensor(array, what).detach()
    tensor: Tensor = array.detach()
    if tensor.sparse_dim() == 1:
        return tensor
    return tensor.to_dense().to_sparse(1) if tensor.dim() else tensor.to_dense()


def _check_shape(what: str, entry: Entry, shape: Any) -> None:
    if tuple(shape) != entry.value.shape:
        raise ValueError(
            f"{what}: key {entry.key!r} has the shape {tuple(entry.value.shape)}, and the array "
            f"has {tuple(shape)}. A key keeps the shape that init() gave it."
        )


def contribution(what: str, entry: Entry, array: Any) -> Tensor:
    tensor = source(what, array)
    _check_shape(what, entry, tensor.shape)
    if not torch.can_cast(tensor.dtype, entry.value.dtype):
        raise TypeError(
            f"{what}: key {entry.key!r} holds {entry.value.dtype}, so a push of {tensor.dtype} "
            "would be truncated. Give init() a value of the dtype that you push."
        )
    return tensor


def _check_target(what: str, entry: Entry, out: Any) -> None:
    if not is_sparse(out):
        staging.as_tensor(out, what)
        staging.check_writable([out], what)
    _check_shape(what, entry, out.shape)


def outputs(
    what: str, entries: Mapping[Key, Entry], key: Any, out: Any, priority: Any
) -> list[tuple[Entry, Any]]:
    """Each output of the call, with the entry that it is to get."""
    if out is None:
        raise ValueError(f"{what} needs `out`, the arrays to write to.")
    pairs = pair(what, key, out)
    priorities(what, priority, len(pairs))
    found = [(find(what, entries, k), a) for k, arrays in pairs for a in arrays]
    for entry, array in found:
        _check_target(what, entry, array)
    return found


def write(out: Any, value: Tensor) -> None:
    """Copy `value` to an `out` that has been checked. Either may be sparse."""
    if is_sparse(out):
        value = value if value.is_sparse else value.to_sparse(1)
        with torch.inference_mode(out.is_inference()), torch.no_grad():
            out.sparse_resize_and_clear_(value.shape, 1, value.dim() - 1)
            out.copy_(move(value, out.device).to(out.dtype))
        return
    target = staging.as_tensor(out, "pull")
    with torch.inference_mode(target.is_inference()):
        # Through detach(), autograd sees the write, and refuses a backward pass that it spoils.
        target.detach().copy_(move(value, target.device).to_dense())
    staging.write_back([out], [target])


def row_ids_for(what: str, row_ids: Any, count: int) -> list[Any]:
    """The ids for each of `count` outputs."""

    def arrays(ids: Any, depth: int) -> Iterator[Any]:
        if depth and _is_list(ids) and ids and not isinstance(ids[0], int | float | np.generic):
            for item in ids:
                yield from arrays(item, depth - 1)
        else:
            yield ids

    each = list(arrays(row_ids, 2))
    if len(each) not in (1, count):
        raise ValueError(
            f"{what}: there are {len(each)} arrays of row ids for {count} outputs. Pass one for "
            "all, or one for each."
        )
    return each * (count // len(each))


def rows(what: str, entry: Entry, ids: Any) -> Tensor:
    """`ids` sorted and distinct, on the device of the stored value."""
    if not entry.value.dim():
        raise ValueError(f"{what}: key {entry.key!r} is a scalar, which has no rows.")
    try:
        given = staging.as_tensor(ids if isinstance(ids, Tensor) else np.asarray(ids), what)
    except (TypeError, ValueError):
        raise TypeError(f"{what}: row_ids is an array of integers, not {ids!r:.80}.") from None
    # MXNet's arrays are float32 unless told otherwise, so its users pass whole floats.
    if given.dtype == torch.bool or (given.is_floating_point() and given.frac().ne(0).any()):
        raise TypeError(f"{what}: the row ids of key {entry.key!r} must be whole numbers.")
    wanted: Tensor = given.detach().to(entry.value.device, torch.int64).unique()
    if len(outside := wanted[(wanted < 0) | (wanted >= len(entry.value))]):
        raise IndexError(
            f"{what}: key {entry.key!r} has {len(entry.value)} rows, and no row {int(outside[0])}."
        )
    return wanted


def write_rows(out: Any, entry: Entry, wanted: Tensor) -> None:
    write(out, rows_of(wanted, entry.value.data[wanted], entry.value.shape))
