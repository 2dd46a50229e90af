"""What checkpoints and the KVStore's files are made of: safetensors, and JSON with a checksum."""

import contextlib
import errno
import fcntl
import functools
import json
import os
import secrets
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from roundel._errors import RoundelError
from roundel._transport.tensor_list import as_bytes

Tensors = Mapping[str, Tensor]
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF
_CHUNK_BYTES = 8 << 20


class CheckpointError(RoundelError):
    """A checkpoint cannot be written, is damaged or does not fit. Every rank gets it."""


class DamagedError(CheckpointError):
    """Its files are not as they were written, so an older checkpoint may serve instead."""


def _checksum(content: Any, tensors: Tensors) -> int:
    crc = zlib.crc32(json.dumps(content).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(as_bytes(tensors[name]).numpy().data, crc)
    return crc


def to_json(version: int, content: Any, tensors: Tensors) -> str:
    """The text {"version", "crc32", "content"}. The checksum covers `tensors` too."""
    crc = _checksum(content, tensors)
    return json.dumps({"version": version, "crc32": crc, "content": content})


def from_json(what: str, text: str | bytes, newest: int, tensors: Tensors) -> tuple[int, Any]:
    """The version and the content that `to_json` was given."""
    with damaged_on_error(what):
        stored = json.loads(text)
        if (version := stored["version"]) not in range(1, newest + 1):
            raise CheckpointError(
                f"{what} has format version {version!r:.40}, and this release reads up to "
                f"{newest}. Upgrade Roundel."
            )
        if _checksum(stored["content"], tensors) != stored["crc32"]:
            raise ValueError("its checksum is wrong")
        return version, stored["content"]


@contextlib.contextmanager
def damaged_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamagedError(f"{what} is damaged: {error}.") from None


def flush(path: Path) -> None:
    """Wait until a file or a folder is on disk. Some file systems cannot do that for a folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextlib.contextmanager
def locked(file: Path, patience: float = 0) -> Iterator[bool]:
    """Lock `file`, and remove it afterwards. Yields false if another process keeps the lock.

    The kernel releases a killed process's lock. Some file systems have no locks, or keep them
    within a host, so a lock only saves room and work: correctness must not depend on it.
    """
    deadline = time.monotonic() + patience
    while True:
        with contextlib.ExitStack() as stack:
            try:
                fcntl.flock(stack.enter_context(file.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = True
            except OSError as error:
                free = not isinstance(error, BlockingIOError)
            if free:
                stack.callback(remove, file)
            if free or time.monotonic() >= deadline:
                yield free
                return
        time.sleep(0.01)


def remove(path: Path) -> None:
    """Delete a file or a folder of ours, if that is possible."""
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().resolve_conj().resolve_neg()


def stored_form(tensor: Tensor) -> Tensor:
    return dense(tensor).cpu().contiguous()


@functools.cache
def _stored_type(dtype: torch.dtype) -> tuple[str, int]:
    """The name that safetensors has for `dtype`, and how many numbers one element holds."""
    sample = safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")})
    entry = json.loads(sample[8 : -dtype.itemsize])[""]
    return entry["dtype"], entry["shape"][0]


def _chunks(tensors: Tensors, header: dict[str, str] | None) -> Iterator[Any]:
    """The bytes of a safetensors file. Only the chunk at hand is copied from a GPU."""
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())  # So all are aligned.
    entries: dict[str, Any] = {"__metadata__": header} if header else {}
    end = 0
    for key in keys:
        (name, packed), shape = _stored_type(tensors[key].dtype), list(tensors[key].shape)
        shape[-1:] = [packed * length for length in shape[-1:]]
        offsets = end, (end := end + tensors[key].nbytes)
        entries[key] = {"dtype": name, "shape": shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in keys:
        for chunk in as_bytes(tensors[key].contiguous()).split(_CHUNK_BYTES):
            yield chunk.cpu().numpy()


def write(file: Path, tensors: Tensors, header: dict[str, str] | None = None) -> int:
    """Write `dense` tensors as a safetensors file, wait until it is on disk, and return its CRC-32.

    The library's writer needs all of them on the host at once. Here the checksum, the writing and
    the disk's own work overlap.
    """
    # A background save leaves the other cores to training. At exit no thread can be started.
    main = threading.main_thread()
    in_parallel = main is threading.current_thread() and main.is_alive()
    crc = flushed = 0
    with file.open("wb") as stream, ThreadPoolExecutor(1, "roundel-checksum") as helper:
        for chunk in _chunks(tensors, header):
            large = in_parallel and len(chunk) >= _CHUNK_BYTES // 8
            summing = helper.submit(zlib.crc32, chunk, crc) if large else None
            stream.write(chunk)
            crc = summing.result() if summing else zlib.crc32(chunk, crc)
            if (written := stream.tell()) - flushed >= _CHUNK_BYTES and sys.platform == "linux":
                # This starts the write-back, and does not wait for it.
                os.posix_fadvise(stream.fileno(), flushed, 0, os.POSIX_FADV_DONTNEED)
                flushed = written
    flush(file)
    with safe_open(file, "pt") as opened:  # The reader has limits of its own.
        for key in {tensor.dtype: key for key, tensor in tensors.items()}.values():
            opened.get_tensor(key)  # One of each dtype.
    return crc


def replace(file: Path, tensors: Tensors, header: dict[str, str]) -> None:
    """Replace `file` atomically. Several processes may do so at once, and all succeed."""
    prefix = f".roundel-{zlib.crc32(os.fsencode(file.name)):08x}"
    scratch = file.with_name(f"{prefix}-{secrets.token_hex(8)}.partial")
    with locked(file.with_name(f"{prefix}.lock"), patience=60):
        for leftover in file.parent.glob(f"{prefix}-{'[0-9a-f]' * 16}.partial"):
            with contextlib.suppress(OSError):
                remove(leftover.rename(scratch))
        while True:
            scratch.mkdir(exist_ok=True)
            try:
                write(scratch / "tensors", tensors, header)
                (scratch / "tensors").replace(file)
                return flush(file.parent)
            except Exception:
                if scratch.exists():  # Otherwise another writer took it for a leftover.
                    raise
            finally:
                remove(scratch)
