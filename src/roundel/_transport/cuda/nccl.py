"""Messages between GPUs, through the NCCL library that PyTorch has loaded.

`ProcessGroupNCCL` is not used. Its watchdog ends the process when a peer is lost, which an elastic
job has to outlive, and it needs the rendezvous store, which may be gone by the first operation.
The calls go through ctypes, since NVIDIA's bindings for NCCL (nccl4py) do not come with PyTorch.
"""

import ctypes
import functools
import os
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import psutil
import torch

from roundel._transport.cuda.channels import Messages

_BYTE, _IN_PROGRESS = 1, 7  # ncclUint8, ncclInProgress
_FLUSH_SECONDS = 5.0


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    message = (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    library.ncclSend.argtypes = library.ncclRecv.argtypes = message
    return library


def missing() -> str | None:
    """Why NCCL cannot be used, or None if it can."""
    try:
        _library()
    except (OSError, AttributeError) as error:
        return f"NCCL did not load: {error}"
    return None


def _describe(code: int) -> str:
    words = [_library().ncclGetErrorString(code), _library().ncclGetLastError(None)]
    return "NCCL: " + ": ".join(word.decode(errors="replace").strip() for word in words if word)


def _check(code: int) -> None:
    if code:
        raise ConnectionError(_describe(code))


def listen_at(address: str) -> None:
    """Keep NCCL's sockets on the interface that the job uses, unless the user chose one."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def new_unique_id() -> str:
    """Called by one rank. The others need the result to connect."""
    _check(_library().ncclGetUniqueId(byref(unique_id := _UniqueId())))
    return bytes(unique_id).hex()


class Communicator:
    """Made by all of its ranks together, each on its own GPU. That cannot be interrupted."""

    def __init__(self, unique_id: str, rank: int, size: int, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._lock = threading.Lock()  # Keeps the handle from being freed during a call.
        self._handle: c_void_p | None = c_void_p()
        torch.cuda.set_device(stream.device)
        unique = _UniqueId.from_buffer_copy(bytes.fromhex(unique_id))
        _check(_library().ncclCommInitRank(byref(self._handle), size, unique, rank))

    def send_recv(self, sends: Messages, receives: Messages) -> None:
        """Queue the messages on the stream."""
        nccl, stream = _library(), self._stream.cuda_stream
        with self._lock:
            if (handle := self._handle) is None:
                raise ConnectionError("NCCL was aborted")
            _check(nccl.ncclGroupStart())
            try:
                for call, messages in ((nccl.ncclSend, sends), (nccl.ncclRecv, receives)):
                    for data, peer in messages:
                        _check(call(data.data_ptr(), data.numel(), _BYTE, peer, handle, stream))
            finally:
                _check(nccl.ncclGroupEnd())

    def trouble(self) -> str | None:
        """What has gone wrong in the background, such as a link that broke."""
        code = c_int()
        if self._handle is not None:
            _library().ncclCommGetAsyncError(self._handle, byref(code))
        return None if code.value in (0, _IN_PROGRESS) else _describe(code.value)

    def abort(self) -> None:
        """End the kernels that wait for a peer. What they were to receive is undefined."""
        # A call that keeps the lock is waiting for that peer too, and only this can end it.
        locked = self._lock.acquire(timeout=1)
        handle, self._handle = self._handle, None
        if locked:
            self._lock.release()
        if handle is not None:
            torch.cuda.set_device(self._stream.device)
            _library().ncclCommAbort(handle)

    def close(self) -> None:
        """With the stream idle: send what is still in NCCL's buffers, and free them."""
        handle, self._handle = self._handle, None

        def destroy() -> None:
            torch.cuda.set_device(self._stream.device)
            _library().ncclCommDestroy(handle)

        if handle is not None:
            # It goes on to wait for the other ranks of the host, which may be far from done.
            thread = threading.Thread(target=destroy, name="roundel-nccl-close", daemon=True)
            thread.start()
            thread.join(_FLUSH_SECONDS)
