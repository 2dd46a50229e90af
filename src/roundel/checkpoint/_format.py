"""A checkpoint's folder: safetensors files, and a manifest that says what is in them.

The manifest's content has these entries. A tree is a nested value as `_tree` stores it.

    files       {file name: {"bytes", "crc32"}}
    tensors     {key: {"shape", "dtype", "boxes": [[file name, first index on each axis], ...]}}
                The boxes are stored under `key` in their files, and together fill the shape.
    shared      {"model": {name: tree}, "states": [{name: tree} for each optimizer]}
                See `_names` for the names, and `_optimizers` for an optimizer's entries.
    replicas    Like `shared`, for each of DiLoCo's replicas but the first, which `shared` is.
    local       Like `shared`, for each rank: what has no meaning on another number of ranks.
    per_rank    {label: [tree for each rank]}, or one tree if all are equal. Trees name labels.
    frozen      {name: a checksum of some elements, or None}: the parameters that were left out.
    optimizers  [{"class"}]
    versions    {module's name: its `_version`}
    extra       A tree.

Version 1 has no `versions`, `replicas`, `per_rank` or `frozen`, and keeps `module.` in names. In
the place of boxes it has "pieces": [[file name, start, stop], ...] along one axis, "dim". An
optimizer's entries are just its parameters' states, with "groups": [{"parameters": [name, ...],
"options": tree}].

The names of one save's files start with a random *generation*. A save first creates an empty
*draft* of the manifest, and commits by filling and renaming it. Whoever wants to delete a
generation deletes its draft first, so that it can no longer commit, and then looks whether it has
committed already. So a whole checkpoint remains even if two jobs save at once, without locks.
"""

import contextlib
import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from roundel.checkpoint import _container
from roundel.checkpoint._boxes import Box, copy_overlap
from roundel.checkpoint._container import CheckpointError, DamagedError, flush, remove

VERSION = 2
MANIFEST = "roundel-checkpoint.json"
_LOCK = ".roundel-lock"
_LARGEST_MANIFEST = 256 << 20
_OURS = re.compile(r"([0-9a-f]{16})-(\d+\.safetensors|\d+\.partial|manifest)")
_OTHER_JOB = "Another job is saving to it. Give each job a folder of its own."

Json = dict[str, Any]


class Draft:
    """A save that has not been committed. Rank 0 begins and commits it, and every rank writes."""

    def __init__(self, path: Path) -> None:
        self.path, self.generation = path, secrets.token_hex(8)
        # A first save goes to a folder beside `path`, so that a `path` that exists can be loaded.
        self._first = path.parent / f".{path.name}.partial"
        self.folder = path if path.exists() else self._first
        self._manifest = self.folder / f"{self.generation}-manifest"

    @contextlib.contextmanager
    def begun(self) -> Iterator["Draft"]:
        """Keep other jobs out, and make room by deleting what killed saves have left."""
        if self.folder.is_file():
            raise CheckpointError("It is a file, and a checkpoint is a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with _container.locked(self.folder / _LOCK) as free:
                if not free:
                    raise CheckpointError(_OTHER_JOB)
                if self.folder != self._first and self._first.is_dir():
                    delete(self._first)
                _delete_unused(self.folder)
                self._manifest.touch()
                yield self
        finally:
            with contextlib.suppress(OSError):
                self._first.rmdir()

    def file_of(self, rank: int) -> str:
        return f"{self.generation}-{rank}.safetensors"

    def write(self, rank: int, tensors: dict[str, Tensor]) -> Json:
        """Write a rank's file, and return its entry in `files`."""
        if not self.folder.is_dir():
            raise CheckpointError(f"{self.folder} is missing. All ranks must see the same folder.")
        crc = _container.write(file := self.folder / self.file_of(rank), tensors)
        return {file.name: {"bytes": file.stat().st_size, "crc32": crc}}

    def commit(self, content: Json) -> None:
        """Make `content` the folder's checkpoint, unless it could not be loaded."""
        text = _container.to_json(VERSION, content, {}).encode()
        _parse(text)
        for name, entry in content["files"].items():
            _check_size(self.folder / name, entry)
        with self._manifest.open("r+b") as stream:  # This must not create it again.
            stream.write(text)
        flush(self._manifest)
        flush(self.folder)
        self._manifest.replace(self.folder / MANIFEST)
        flush(self.folder)
        with contextlib.suppress(OSError):  # The next save tries again.
            _delete_unused(self.folder)
        if self.folder != self.path:
            self.folder.rename(self.path)
            remove(self.path / _LOCK)
            flush(self.path.parent)

    def check_not_deleted(self) -> None:
        """After a failure, give the true reason if another job has deleted this save."""
        if not self._manifest.exists() and self.generation.encode() not in _committed(self.folder):
            raise CheckpointError(_OTHER_JOB)

    def discard(self) -> None:
        """Delete this save's files, unless it has been committed."""
        with contextlib.suppress(OSError):
            _delete_unused(self.folder, self.generation)


def delete(folder: Path) -> None:
    """Delete a checkpoint or the remains of one, and its folder if nothing else is in it."""
    remove(folder / MANIFEST)
    remove(folder / _LOCK)
    with contextlib.suppress(OSError):
        _delete_unused(folder)
        folder.rmdir()


def _delete_unused(folder: Path, only: str = "") -> None:
    """Delete every generation but the manifest's, or `only` one."""
    generations: dict[str, list[Path]] = {}
    for file in folder.glob(f"{only}*"):
        if match := _OURS.fullmatch(file.name):
            generations.setdefault(match[1], []).append(file)
        elif _is_old_temporary(file):
            remove(file)
    for generation in generations:
        (folder / f"{generation}-manifest").unlink(missing_ok=True)
    manifest = _committed(folder)  # Not parsed, since it may be damaged or newer.
    for generation, files in generations.items():
        if generation.encode() not in manifest:
            for file in files:
                remove(file)


def _is_old_temporary(file: Path) -> bool:
    """Whether safetensors left `file` in a killed save of version 1. Its first key tells."""
    if not re.fullmatch(r"\.tmp\w{6}", file.name) or not file.is_file():
        return False
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return bool(re.match(rb'\{"(model/|(optimizer|rank) \d+/|extra[/"])', stream.read(40)[8:]))
    return False


def _committed(folder: Path) -> bytes:
    """The manifest's text, which is empty if there is none."""
    with contextlib.suppress(FileNotFoundError), (folder / MANIFEST).open("rb") as stream:
        return stream.read(_LARGEST_MANIFEST + 1)
    return b""


def _parse(text: bytes) -> Json:
    if len(text) > _LARGEST_MANIFEST:
        raise CheckpointError(
            f"{MANIFEST} is over the limit of {_LARGEST_MANIFEST >> 20} MiB. Keep large values "
            "in tensors or arrays, which are stored outside it."
        )
    version, content = _container.from_json(MANIFEST, text, VERSION, {})
    if not all(map(_OURS.fullmatch, content["files"])):
        raise DamagedError(f"{MANIFEST} is damaged: it names files that no save writes.")
    return {"version": version, **content}


def read_manifest(folder: Path) -> Json:
    """Its content, with its "version"."""
    if not (folder / MANIFEST).is_file():
        raise DamagedError(
            f"It has no {MANIFEST}, so it is incomplete, or not from roundel.checkpoint.save()."
        )
    return _parse(_committed(folder))


def _check_size(file: Path, entry: Json) -> None:
    if not file.is_file():
        raise DamagedError(
            f"The file {file.name} is missing. All ranks must see the same folder, with all its "
            "files."
        )
    if (size := file.stat().st_size) != entry["bytes"]:
        raise DamagedError(
            f"The file {file.name} is truncated or damaged: {size:,} bytes, not {entry['bytes']:,}."
        )


def _mapped(file: Path) -> Any:
    size = file.stat().st_size
    return torch.from_file(str(file), False, size, dtype=torch.uint8, device="cpu").numpy()


class Reader:
    """Reads tensors, or slices of them, and touches only the bytes that it needs."""

    def __init__(self, folder: Path, content: Json) -> None:
        self._folder, self.content, self.tensors = folder, content, content["tensors"]
        self._opened: dict[str, Any] = {}
        self._unverified: dict[str, Any] = {}

    def open(self, rank: int, size: int) -> None:
        """Map all files into memory, where they stay readable if a later save deletes them."""
        for number, (name, entry) in enumerate(self.content["files"].items()):
            _check_size(file := self._folder / name, entry)
            with _container.damaged_on_error(f"The file {name}"):
                self._opened[name] = safe_open(file, "pt")
            if number % size == rank:  # The ranks share the work of verifying.
                self._unverified[name] = _mapped(file)

    def verify(self) -> None:
        for name in list(self._unverified):
            if zlib.crc32(self._unverified.pop(name)) != self.content["files"][name]["crc32"]:
                raise DamagedError(f"The file {name} is damaged: its checksum is wrong.")

    def read(self, key: str, box: Box | None = None) -> Tensor:
        """A new tensor with the elements in `box`, or with all."""
        entry = self.tensors[key]
        box, result = box or Box.all_of(entry["shape"]), None
        for name, starts in _boxes_of(entry):
            piece: Tensor = self._opened[name].get_tensor(key)  # A view of the mapped file.
            piece = torch.view_as_complex(piece) if "complex" in entry["dtype"] else piece
            result = piece.new_empty(box.shape) if result is None else result
            copy_overlap(result, box.starts, piece, starts)
        assert result is not None
        return result


def _boxes_of(entry: Json) -> list[tuple[str, list[int]]]:
    axes = range(len(entry["shape"]))
    return entry.get("boxes") or [
        (name, [start * (axis == entry["dim"]) for axis in axes])
        for name, start, _ in entry["pieces"]
    ]
