"""Communicators of the NCCL library that PyTorch has loaded, or of RCCL on ROCm.

`ProcessGroupNCCL` is not used. Its watchdog ends the process when a peer is lost, which an elastic
job has to outlive, and it needs the rendezvous store, which may be gone by the first operation.
The calls go through ctypes, since NVIDIA's bindings for NCCL (nccl4py) do not come with PyTorch.
"""

import contextlib
import ctypes
import functools
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from roundel._transport.cuda import driver
from roundel._transport.cuda.channels import Messages

# From nccl.h.
_IN_PROGRESS, _UNSET, _BYTE = 7, -(2**31), 1
_OPS = {"sum": 0, "product": 1, "max": 2, "min": 3}
_TYPES = {
    torch.int8: 0,
    torch.uint8: _BYTE,
    torch.int32: 2,
    torch.uint32: 3,
    torch.int64: 4,
    torch.uint64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
DTYPES = frozenset(_TYPES)
"""What NCCL can reduce."""

# Each function's arguments before the last two, which are the communicator and the stream.
_SIGNATURES = {
    "ncclSend": (c_void_p, c_size_t, c_int, c_int),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int),
    "ncclAllGather": (c_void_p, c_void_p, c_size_t, c_int),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int),
    "ncclBroadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int),
    "ncclReduceScatter": (c_void_p, c_void_p, c_size_t, c_int, c_int),
    "ncclReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_int),
}
_Call = tuple[Any, ...]  # Such a function's name, and those arguments.
_SPIN_SECONDS = 0.005
_INTERFACE = "NCCL_SOCKET_IFNAME"


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as it was in version 2.17. Later versions go by `size` and `version`."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("block_counts", c_int * 3),
        ("network", c_char_p),
    )


class ConnectTimeout(ConnectionError):
    """NCCL took too long to connect, which it does at the first use of each link."""

    def __init__(self, seconds: float) -> None:
        limit = "which is the limit that ROUNDEL_START_TIMEOUT sets"
        super().__init__(f"NCCL had not connected after {seconds:g} s, {limit}.")


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL("librccl.so" if torch.version.hip else "libnccl.so.2")
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = (*arguments, c_void_p, c_void_p)
    return library


def missing() -> str | None:
    """Why NCCL cannot be used, or None if it can."""
    try:
        _library()
    except (OSError, AttributeError) as error:
        return f"NCCL did not load: {error}"
    return None


def _check(code: int) -> None:
    if code and code != _IN_PROGRESS:
        words = [_library().ncclGetErrorString(code), _library().ncclGetLastError(None)]
        reason = ": ".join(word.decode(errors="replace").strip() for word in words if word)
        raise ConnectionError(f"NCCL: {reason}")


def _site_chose_interface() -> bool:
    name = "rccl.conf" if torch.version.hip else "nccl.conf"
    for path in (os.environ.get("NCCL_CONF_FILE") or f"~/.{name}", f"/etc/{name}"):
        with contextlib.suppress(OSError):
            text = Path(os.path.expanduser(path)).read_text(errors="replace")
            if re.search(rf"^\s*{_INTERFACE}\s*=", text, re.MULTILINE):
                return True
    return _INTERFACE in os.environ


@contextlib.contextmanager
def preferring(interface: str | None) -> Iterator[None]:
    """While NCCL starts: put its sockets on `interface`, unless the site has chosen for it."""
    if not interface or _site_chose_interface():
        yield
        return
    os.environ[_INTERFACE] = f"={interface}"
    try:
        yield
    finally:
        os.environ.pop(_INTERFACE, None)


def new_unique_id() -> str:
    """Called by one rank. The others need the result to connect."""
    _check(_library().ncclGetUniqueId(byref(unique_id := _UniqueId())))
    return bytes(unique_id).hex()


class Communicator:
    """Made by all of its ranks, each with its own GPU current. It is ready after `wait`.

    It is nonblocking, and a lock keeps other threads out of NCCL during `abort`: NCCL's two
    conditions for an abort at any moment. The methods queue their work on the current stream, and
    counts are in elements.
    """

    def __init__(self, unique_id: str, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._device = torch.cuda.current_device()
        self._lock = threading.Lock()
        self._handle, self._state = c_void_p(), c_int()
        self._ending: threading.Thread | None = None
        unique = _UniqueId.from_buffer_copy(bytes.fromhex(unique_id))
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21700, 0, (_UNSET,) * 3)
        start = _library().ncclCommInitRankConfig
        _check(start(byref(self._handle), size, unique, rank, byref(config)))

    def poll(self) -> bool:
        """Whether NCCL has finished the last call. Raises what has gone wrong in the background."""
        with self._lock:
            self._require_open()
            _check(_library().ncclCommGetAsyncError(self._handle, byref(self._state)))
            _check(state := self._state.value)
        return state != _IN_PROGRESS

    def _require_open(self) -> None:
        if self._ending:
            raise ConnectionError("NCCL was aborted")

    def wait(self) -> None:
        """Until NCCL has finished the last call, nothing else may be put on its stream."""
        began = time.monotonic()
        while not self.poll():
            if (waited := time.monotonic() - began) > self._timeout:
                raise ConnectTimeout(self._timeout)
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 8, 0.01))

    def _launch(self, calls: list[_Call]) -> None:
        """Several calls form a group, which NCCL runs as one."""
        nccl, stream = _library(), torch._C._cuda_getCurrentRawStream(self._device)
        with self._lock:
            self._require_open()
            if grouped := len(calls) > 1:
                _check(nccl.ncclGroupStart())
            try:
                for name, *arguments in calls:
                    _check(getattr(nccl, name)(*arguments, self._handle, stream))
            finally:
                if grouped:
                    _check(nccl.ncclGroupEnd())
        self.wait()

    def send_recv(self, sends: Messages, receives: Messages) -> None:
        self._launch(
            [
                (name, data.data_ptr(), data.nbytes, _BYTE, peer)
                for name, messages in (("ncclSend", sends), ("ncclRecv", receives))
                for data, peer in messages
            ]
        )

    def allreduce(self, source: Tensor, target: Tensor, op: str) -> None:
        places = source.data_ptr(), target.data_ptr()
        self._launch([("ncclAllReduce", *places, source.numel(), _TYPES[source.dtype], _OPS[op])])

    def reducescatter(
        self, sources: list[Tensor], counts: Sequence[Sequence[int]], targets: list[Tensor], op: str
    ) -> None:
        """NCCL's own needs equal shards. Otherwise each shard is reduced to its rank."""
        calls: list[_Call] = []
        for whole, row, own in zip(sources, counts, targets, strict=True):
            how = _TYPES[whole.dtype], _OPS[op]
            if min(row) == max(row) > 0:
                calls.append(("ncclReduceScatter", whole.data_ptr(), own.data_ptr(), row[0], *how))
                continue
            for root, at, count in _shards(whole, row):
                result = own.data_ptr() if root == self.rank else at
                calls.append(("ncclReduce", at, result, count, *how, root))
        self._launch(calls)

    def allgather(
        self, sources: list[Tensor], counts: Sequence[Sequence[int]], targets: list[Tensor]
    ) -> None:
        """NCCL's own needs equal shards. Otherwise each rank broadcasts its own."""
        calls: list[_Call] = []
        for own, row, whole in zip(sources, counts, targets, strict=True):
            if min(row) == max(row) > 0:
                calls.append(("ncclAllGather", own.data_ptr(), whole.data_ptr(), own.nbytes, _BYTE))
                continue
            for root, at, count in _shards(whole, row):
                source = own.data_ptr() if root == self.rank else at
                calls.append(("ncclBroadcast", source, at, count * whole.itemsize, _BYTE, root))
        self._launch(calls)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        at = tensor.data_ptr()
        self._launch([("ncclBroadcast", at, at, tensor.nbytes, _BYTE, root)])

    def abort(self) -> None:
        """End the kernels that wait for a peer. What they were to receive is undefined."""
        self._end("ncclCommAbort")

    def close(self) -> None:
        """With the stream idle: send what is still in NCCL's buffers, and free them.

        It does nothing after `abort`.
        """
        self._end("ncclCommDestroy")

    def _end(self, function: str) -> None:
        """On a thread, since both go on to wait: for the GPU's other work, for the CUDA graphs
        that use the communicator to be freed, and for the host's other ranks.
        """

        def end() -> None:
            torch.cuda.set_device(self._device)
            with contextlib.suppress(OSError):
                driver.ignore_captures()
            getattr(_library(), function)(self._handle)

        with self._lock:
            if not self._ending:
                self._ending = threading.Thread(target=end, name="roundel-nccl-end", daemon=True)
                self._ending.start()

    def join(self, timeout: float) -> None:
        """Wait for `abort` or `close` to finish."""
        if self._ending:
            self._ending.join(timeout)


def _shards(whole: Tensor, counts: Sequence[int]) -> list[tuple[int, int, int]]:
    """The rank, the address and the count of each shard that is not empty."""
    starts = accumulate((count * whole.itemsize for count in counts), initial=whole.data_ptr())
    return [(r, at, n) for r, (at, n) in enumerate(zip(starts, counts, strict=False)) if n]
