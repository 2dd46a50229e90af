"""A store's saved optimizer state: one safetensors file, with its structure as JSON in the header.

The JSON's content is a checkpoint's tree, with `shapes` and `masters` by key, and the `state` that
the optimizer's rule gave. Version 1 has fewer kinds of value, and only the state of parameters.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from roundel.checkpoint import CheckpointError, _container, _tree
from roundel.kvstore._entry import Entry, Key
from roundel.kvstore._peers import Peers
from roundel.kvstore._rules import Rule

VERSION = 2
_FIELD = "roundel.kvstore"
File = str | os.PathLike[str]


def save(file: File, entries: Mapping[Key, Entry], rule: Rule, with_options: bool) -> None:
    content = {
        "shapes": {key: list(entry.value.shape) for key, entry in entries.items()},
        "masters": {key: entry.value for key, entry in entries.items() if entry.half_type},
        "state": rule.state("save_optimizer_states", entries, with_options),
    }
    tensors: dict[str, Tensor] = {}

    def keep(path: str, tensor: Tensor) -> str:
        name = f"{len(tensors)} {path}"
        tensors[name] = _container.stored_form(tensor)
        return name

    tree = _tree.encode(content, "store", keep)
    header = {_FIELD: _container.to_json(VERSION, tree, tensors)}
    try:
        _container.replace(Path(file).resolve(), tensors, header)
    except (OSError, LookupError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", error)
        raise CheckpointError(
            f"save_optimizer_states: {os.fspath(file)!r} cannot be written: {reason}."
        ) from error


def _read(what: str, file: File) -> bytes:
    path = Path(file)
    if not path.is_file():
        raise CheckpointError(f"{what} is not a file.")
    # Only the header is read at first, so that a large file of another kind is refused quickly.
    with (
        contextlib.suppress(safetensors.SafetensorError),
        safetensors.safe_open(path, "np") as opened,
    ):
        if _FIELD in (opened.metadata() or {}):
            return path.read_bytes()
    raise CheckpointError(
        f"{what} is cut short, or was not written by a Roundel store. (MXNet's own files are "
        "pickles, and are not read.)"
    )


def _parse(what: str, data: bytes) -> tuple[Any, Any, Any]:
    with _container.damaged_on_error(what):
        tensors = safetensors.torch.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        _, tree = _container.from_json(what, header[_FIELD], VERSION, tensors)
        content = _tree.decode(tree, tensors.__getitem__)
        return dict(content["shapes"]), dict(content["masters"]), content["state"]


def load(file: File, entries: Mapping[Key, Entry], rule: Rule, peers: Peers | None) -> None:
    what = f"load_optimizer_states: {os.fspath(file)!r}"
    data = peers.from_root(lambda: _read(what, file)) if peers else _read(what, file)
    shapes, masters, state = _parse(what, data)
    for key in [*shapes, *entries]:
        saved = tuple(shapes[key]) if key in shapes else "absent"
        own = tuple(entries[key].value.shape) if key in entries else "absent"
        if saved != own:
            raise CheckpointError(
                f"{what} does not fit: key {key!r} is {saved} in the file, and {own} in the store."
            )
    rule.restore(what, entries, state)
    for key, master in masters.items():
        entry = entries[key]
        if half := entry.half_type:
            # The weights are those given to init(). The file adds the bits that they had lost.
            master, value = master.to(entry.value.device), entry.value.detach()
            value.copy_(torch.where(master.to(half) == value.to(half), master, value))
