"""A store's saved optimizer state: one safetensors file, with its structure as JSON in the header.

The header's entry is {"version", "crc32", "content"}. In version 1 the content is a checkpoint's
tree, with `shapes` and `masters` by key, and the `state` that the optimizer's rule gave.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from roundel._transport.tensor_list import as_bytes
from roundel.checkpoint import _tree
from roundel.checkpoint._format import CheckpointError, flush, new_generation
from roundel.kvstore._entry import Entry, Key
from roundel.kvstore._peers import Peers
from roundel.kvstore._rules import Rule

VERSION = 1
_FIELD = "roundel.kvstore"
File = str | os.PathLike[str]


def _checksum(tree: Any, tensors: Mapping[str, Tensor]) -> int:
    crc = zlib.crc32(json.dumps(tree).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(as_bytes(tensors[name]).numpy().data, crc)
    return crc


def save(file: File, entries: Mapping[Key, Entry], rule: Rule, with_options: bool) -> None:
    content = {
        "shapes": {key: list(entry.value.shape) for key, entry in entries.items()},
        "masters": {key: entry.value for key, entry in entries.items() if entry.half_type},
        "state": rule.state("save_optimizer_states", entries, with_options),
    }
    tensors: dict[str, Tensor] = {}

    def keep(path: str, tensor: Tensor) -> str:
        name = f"{len(tensors)} {path}"
        tensors[name] = tensor.detach().to("cpu", copy=True).to_dense().contiguous()
        return name

    tree = _tree.encode(content, "store", keep)
    header = {"version": VERSION, "crc32": _checksum(tree, tensors), "content": tree}
    data = safetensors.torch.save(tensors, {_FIELD: json.dumps(header)})
    path = Path(file).resolve()
    draft = path.with_name(f".{new_generation()}.partial")  # Several ranks may write at once.
    try:
        draft.write_bytes(data)
        flush(draft)
        draft.replace(path)
        flush(path.parent)
    except OSError as error:
        raise CheckpointError(
            f"save_optimizer_states: {os.fspath(file)!r} cannot be written: {error.strerror}."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _read(what: str, file: File) -> bytes:
    path = Path(file)
    if not path.is_file():
        raise CheckpointError(f"{what} is not a file.")
    try:
        with safetensors.safe_open(path, "pt") as opened:  # Refuses a large stranger unread.
            ours = _FIELD in (opened.metadata() or {})
    except safetensors.SafetensorError:
        ours = False
    if not ours:
        raise CheckpointError(
            f"{what} is cut short, or was not written by a Roundel store. (MXNet's own files are "
            "pickles, and are not read.)"
        )
    return path.read_bytes()


def _parse(what: str, data: bytes) -> tuple[Any, Any, Any]:
    try:
        tensors = safetensors.torch.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        header = json.loads(metadata[_FIELD])
        if (version := header["version"]) == VERSION:
            if _checksum(header["content"], tensors) != header["crc32"]:
                raise ValueError("its checksum is wrong")
            content = _tree.decode(header["content"], tensors.__getitem__)
            return dict(content["shapes"]), dict(content["masters"]), content["state"]
    except (safetensors.SafetensorError, LookupError, RecursionError, TypeError, ValueError) as e:
        raise CheckpointError(f"{what} is damaged: {e}.") from None
    raise CheckpointError(
        f"{what} has the format version {version!r:.20}, and this release reads up to {VERSION}. "
        "Upgrade Roundel."
    )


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
            master, value = master.to(entry.value.device), entry.value.data
            value.copy_(torch.where(master.to(half) == value.to(half), master, value))
