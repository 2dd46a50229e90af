"""What checkpoints and the KVStore's files are made of: safetensors, and JSON with a checksum."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from roundel._errors import RoundelError
from roundel._transport.tensor_list import as_bytes

Tensors = Mapping[str, Tensor]
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF


class CheckpointError(RoundelError):
    """A checkpoint cannot be written, is damaged or does not fit. Every rank gets it."""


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
        raise CheckpointError(f"{what} is damaged: {error}.") from None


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


def stored_form(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()


def write(file: Path, scratch: Path, tensors: Tensors, header: dict[str, str] | None) -> None:
    """Replace `file` atomically with `tensors`, which are in their `stored_form`.

    safetensors writes to a temporary file with a random name. That happens in the folder
    `scratch`, which the caller removes, so that what a killed process leaves is known to be ours.
    """
    separate, storages = {}, set()
    for key, tensor in tensors.items():  # safetensors refuses tensors that share memory.
        address = tensor.untyped_storage().data_ptr()
        separate[key] = tensor.clone() if address in storages else tensor
        storages.add(address)
    save_file(separate, draft := scratch / "tensors", header)
    with contextlib.suppress(OSError):  # The temporary file ignored the umask.
        draft.chmod(scratch.stat().st_mode & 0o666)
    flush(draft)
    with safe_open(draft, "pt") as opened:  # Its reader refuses more than its writer does.
        for key in {tensor.dtype: key for key, tensor in tensors.items()}.values():
            opened.get_tensor(key)  # One of each dtype.
    draft.replace(file)


def replace(file: Path, tensors: Tensors, header: dict[str, str]) -> None:
    """`write` a file that stands alone. Several processes may do so at once, and all succeed."""
    prefix = f".roundel-{zlib.crc32(os.fsencode(file.name)):08x}"
    scratch = file.with_name(f"{prefix}-{secrets.token_hex(8)}.partial")
    with locked(file.with_name(f"{prefix}.lock"), patience=60):
        for leftover in file.parent.glob(f"{prefix}-{'[0-9a-f]' * 16}.partial"):
            with contextlib.suppress(OSError):
                remove(leftover.rename(scratch))
        while True:
            scratch.mkdir(exist_ok=True)
            try:
                write(file, scratch, tensors, header)
                return flush(file.parent)
            except Exception:
                if scratch.exists():  # Otherwise another writer took it for a leftover.
                    raise
            finally:
                remove(scratch)
