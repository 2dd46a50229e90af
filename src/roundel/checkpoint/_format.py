"""A checkpoint on disk: safetensors files, and a manifest that says what is in them.

Every save writes files with new names and then replaces the manifest, so the one rename commits
it. The manifest is {"version", "crc32", "content"}, and in version 1 the content has:

    files       {file name: {"bytes", "crc32"}}
    tensors     {key: {"shape", "dtype", "dim", "pieces": [[file name, start, stop], ...]}}
                The pieces, stored under `key` in their files, join along `dim`; or there is one.
    shared      {"model": {name: tree}, "states": [{parameter's name: tree} for each optimizer]}
    local       Like `shared`, for each rank: what has no meaning on another number of ranks.
    optimizers  [{"class", "groups": [{"parameters": [name, ...], "options": tree}]}]
    extra       A tree. See `_tree` for those.
"""

import json
import os
import re
import secrets
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from roundel._errors import RoundelError

VERSION = 1
MANIFEST = "roundel-checkpoint.json"
_LARGEST_MANIFEST = 256 << 20
_OURS = re.compile(r"[0-9a-f]{16}-(\d+\.safetensors|manifest)")

Json = dict[str, Any]


class CheckpointError(RoundelError):
    """A checkpoint cannot be written, is damaged or does not fit. Every rank gets it."""


def new_generation() -> str:
    """What the names of one save's files start with."""
    return secrets.token_hex(8)


def _describe(file: Path) -> Json:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return {"bytes": stream.tell(), "crc32": crc}


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> Json:
    """Returns the file's entry in the manifest."""
    stored, storages = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
        if (address := tensor.untyped_storage().data_ptr()) in storages:
            tensor = tensor.clone()  # safetensors refuses views of one another.
        storages.add(address)
        stored[key] = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    file.touch()
    mode = file.stat().st_mode  # safetensors may replace the file with one that ignores the umask.
    save_file(stored, file)
    file.chmod(mode)
    flush(file)
    return _describe(file)


def _crc_of(content: Json) -> int:
    return zlib.crc32(json.dumps(content).encode())


def commit(folder: Path, generation: str, content: Json) -> None:
    """Make `content` the folder's checkpoint, and remove what earlier saves left."""
    draft = folder / f"{generation}-manifest"
    draft.write_text(
        json.dumps({"version": VERSION, "crc32": _crc_of(content), "content": content})
    )
    flush(draft)
    flush(folder)
    draft.replace(folder / MANIFEST)
    flush(folder)
    for file in folder.iterdir():
        if _OURS.fullmatch(file.name) and file.name not in content["files"]:
            file.unlink(missing_ok=True)


def read_manifest(folder: Path) -> Json:
    file = folder / MANIFEST
    if not file.is_file():
        raise CheckpointError(
            f"It has no {MANIFEST}, so it is incomplete, or not from roundel.checkpoint.save()."
        )
    if file.stat().st_size > _LARGEST_MANIFEST:
        raise CheckpointError(f"{MANIFEST} is over the limit of {_LARGEST_MANIFEST >> 20} MiB.")
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["version"] != VERSION:
            raise CheckpointError(
                f"It has format version {manifest['version']!r:.40}, and this release reads "
                f"version {VERSION}. Upgrade Roundel."
            )
        content: Json = manifest["content"]
        if _crc_of(content) != manifest["crc32"]:
            raise ValueError("its checksum is wrong")
        if not all(map(_OURS.fullmatch, content["files"])):
            raise ValueError("it names files that no save writes")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{MANIFEST} is damaged: {error}.") from None
    return content


def check_size(folder: Path, name: str, entry: Json) -> None:
    if not (folder / name).is_file():
        raise CheckpointError(
            f"The file {name} is missing. All ranks must see the same folder, with all its files."
        )
    if (size := (folder / name).stat().st_size) != entry["bytes"]:
        raise CheckpointError(
            f"The file {name} is truncated or damaged: {size:,} bytes, not {entry['bytes']:,}."
        )


def check_contents(folder: Path, name: str, entry: Json) -> None:
    if _describe(folder / name) != entry:
        raise CheckpointError(f"The file {name} is damaged: its checksum is wrong.")


class Reader:
    """Reads tensors, or slices of them, and touches only the bytes that it needs."""

    def __init__(self, folder: Path, content: Json) -> None:
        self._folder, self._files, self.tensors = folder, content["files"], content["tensors"]
        self._opened: dict[str, Any] = {}

    def _piece(self, name: str, key: str) -> Tensor:
        if name not in self._opened:
            check_size(self._folder, name, self._files[name])
            self._opened[name] = safe_open(self._folder / name, "pt")
        piece: Tensor = self._opened[name].get_tensor(key)  # A view of the mapped file.
        return torch.view_as_complex(piece) if "complex" in self.tensors[key]["dtype"] else piece

    def read(self, key: str, dim: int | None = None, span: range | None = None) -> Tensor:
        """A new tensor with `span` of axis `dim`, or with everything."""
        entry, parts = self.tensors[key], []
        for name, begin, end in entry["pieces"]:
            piece = self._piece(name, key)
            if dim is not None and span is not None:
                low, high = span.start, span.stop
                if dim == entry["dim"]:
                    low, high = (min(max(edge, begin), end) - begin for edge in (low, high))
                piece = piece.narrow(dim, low, high - low)
            parts.append(piece)
        return parts[0].clone() if entry["dim"] is None else torch.cat(parts, entry["dim"])
