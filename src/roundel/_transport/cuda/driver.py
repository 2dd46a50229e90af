"""Calls into the GPU's driver, for the few things that PyTorch does not offer.

CUDA is reached through NVIDIA's bindings, which PyTorch's CUDA wheels install. Its ROCm wheels
install none for HIP, so there the same calls go through ctypes. That has not run on an AMD GPU.
"""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p
from typing import Any

import torch

_RELAXED = 2  # A mode of stream capture. Such constants are the same in CUDA and HIP.
_MemoryHandle = ctypes.c_ubyte * 64

# HIP's name for each call, and the type of the result that it writes through its first argument.
HIP_CALLS: dict[str, tuple[str, Any]] = {
    "cuMemAlloc": ("hipMalloc", c_void_p),
    "cuMemFree": ("hipFree", None),
    "cuIpcGetMemHandle": ("hipIpcGetMemHandle", _MemoryHandle),
    "cuIpcOpenMemHandle": ("hipIpcOpenMemHandle", c_void_p),
    "cuIpcCloseMemHandle": ("hipIpcCloseMemHandle", None),
    "cuMemHostRegister": ("hipHostRegister", None),
    "cuMemHostUnregister": ("hipHostUnregister", None),
    "cuMemHostGetDevicePointer": ("hipHostGetDevicePointer", c_void_p),
    "cuStreamWriteValue32": ("hipStreamWriteValue32", None),
    "cuStreamWaitValue32": ("hipStreamWaitValue32", None),
}


class _HandleByValue(ctypes.Structure):
    _fields_ = (("data", _MemoryHandle),)


@functools.cache
def _api() -> Any:
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so")
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise OSError(f"{error}. Install the package cuda-bindings") from error


def missing() -> str | None:
    """Why the driver cannot be called, or None if it can."""
    try:
        _api()
    except OSError as error:
        return f"the driver's bindings did not load: {error}"
    return None


def call(name: str, *arguments: Any) -> Any:
    """The result of the function that CUDA calls `name`, if it has one. Raises OSError."""
    try:
        status, *results = (_call_hip if torch.version.hip else _call_cuda)(name, *arguments)
    except (AttributeError, RuntimeError) as error:  # An old driver lacks some functions.
        raise OSError(f"{name}: {error}") from error
    if status:
        raise OSError(f"{name}: {status!r}")
    return results[0] if results else None


def _call_cuda(name: str, *arguments: Any) -> Any:
    return getattr(_api(), name)(*arguments)


def _call_hip(name: str, *arguments: Any) -> tuple[int, Any]:
    function, result_type = HIP_CALLS[name]
    words = [c_void_p(a) if isinstance(a, int) else a for a in arguments]
    if name == "cuStreamWaitValue32":
        words.append(c_void_p(0xFFFFFFFF))  # The bits to compare.
    if result_type is None:
        return getattr(_api(), function)(*words), None
    status = getattr(_api(), function)(byref(result := result_type()), *words)
    return status, getattr(result, "value", result)


def use_device_of(stream: torch.cuda.Stream) -> None:
    """Let this thread make calls. PyTorch sets a thread's context only when it needs it itself."""
    if not torch.version.hip:
        call("cuCtxSetCurrent", call("cuStreamGetCtx", stream.cuda_stream))


def export_memory(address: Any) -> bytes:
    handle = call("cuIpcGetMemHandle", address)
    return bytes(handle if torch.version.hip else handle.reserved)


def import_memory(exported: bytes) -> Any:
    if torch.version.hip:
        handle = _HandleByValue.from_buffer_copy(exported)
    else:
        handle = _api().CUipcMemHandle()
        handle.reserved = exported
    return call("cuIpcOpenMemHandle", handle, 1)  # With peer access.


def _swap_capture_mode(mode: int) -> int:
    if torch.version.hip:
        _api().hipThreadExchangeStreamCaptureMode(byref(swapped := c_int(mode)))
        return swapped.value
    return int(call("cuThreadExchangeStreamCaptureMode", _api().CUstreamCaptureMode(mode)))


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread allocate and ask about other streams while a CUDA graph is being captured.

    Otherwise such a call, from any thread, spoils the capture.
    """
    previous = _swap_capture_mode(_RELAXED)
    try:
        yield
    finally:
        _swap_capture_mode(previous)


def ignore_captures() -> None:
    """As `beside_capture`, for the rest of the life of one of Roundel's own threads."""
    _swap_capture_mode(_RELAXED)
