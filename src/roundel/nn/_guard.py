"""Checks around an autograd.Function that launches kernels of its own."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from roundel._job import lifecycle
from roundel._settings import Settings
from roundel.nn import _nested

F = TypeVar("F", bound=type[torch.autograd.Function])


@overload
def device_guard(function: F, /) -> F: ...
@overload
def device_guard(
    *,
    device_type: str | None = ...,
    strided: Collection[str] = ...,
    anywhere: Collection[str] = ...,
) -> Callable[[F], F]: ...
def device_guard(
    function: Any = None,
    /,
    *,
    device_type: str | None = None,
    strided: Collection[str] = (),
    anywhere: Collection[str] = (),
) -> Any:
    """Decorate a `torch.autograd.Function` whose kernels take raw pointers.

    The inputs' device is current in forward and backward, and backward gets contiguous gradients.
    A call is refused unless its tensor arguments are contiguous and on one device.

    With ROUNDEL_DEBUG=1 each pass waits for the GPU, so that a faulty kernel raises a
    RuntimeError there, which names the function, the pass, the rank and the device.

    Args:
        function: The class to decorate.
        device_type: The kind of device that the arguments must be on, such as "cuda".
        strided: Names of arguments that need not be contiguous.
        anywhere: Names of arguments that may be on another device.
    """
    if function is None:
        return lambda f: _decorate(f, device_type, strided, anywhere)
    return _decorate(function, device_type, strided, anywhere)


@dataclass(frozen=True)
class _Rules:
    name: str
    signature: inspect.Signature
    device_type: str | None
    strided: frozenset[str]
    anywhere: frozenset[str]

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
        """The arguments' one device."""
        holders: dict[torch.device, str] = {}
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            for path, tensor in _nested.tensors(value, name):
                if name not in self.anywhere:
                    holders.setdefault(tensor.device, path)
                if name not in self.strided and (fault := _layout_fault(tensor)):
                    raise ValueError(
                        f"{self.name}: argument {path} {fault}, or list {name!r} in "
                        "device_guard(strided=...) if the kernel allows for that."
                    )
        if len(holders) > 1:
            places = ", ".join(f"{path} is on {device}" for device, path in holders.items())
            raise ValueError(
                f"{self.name}: the arguments are on different devices: {places}. Move them to one."
            )
        for device, path in holders.items():
            if self.device_type not in (None, device.type):
                raise ValueError(
                    f"{self.name}: argument {path} is on {device}, but the kernel needs a "
                    f"{self.device_type} tensor. Move it there."
                )
        return next(iter(holders), None)


def _layout_fault(tensor: Tensor) -> str | None:
    """Why the tensor's memory is not simply its elements in order, and what to do."""
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}. Pass a dense tensor"
    if not tensor.is_contiguous():
        return (
            f"is not contiguous: it has shape {tuple(tensor.shape)} and strides "
            f"{tensor.stride()}. Call .contiguous() on it"
        )
    if tensor.is_conj() or tensor.is_neg():
        return "is a conjugated or negated view. Call .resolve_conj().resolve_neg() on it"
    return None


def _decorate(
    function: Any, device_type: str | None, strided: Collection[str], anywhere: Collection[str]
) -> Any:
    base = torch.autograd.Function
    if not (isinstance(function, type) and issubclass(function, base)):
        raise TypeError(
            f"device_guard decorates a subclass of torch.autograd.Function, not {function!r:.80}."
        )
    if device_type not in (None, "cpu", "cuda"):
        raise ValueError(f'device_guard: device_type is {device_type!r:.80}, not "cuda" or "cpu".')
    forward, setup = function.forward, function.setup_context
    takes_ctx = setup is base.setup_context
    parameters = list(inspect.signature(forward).parameters.values())
    if takes_ctx and parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    signature = inspect.Signature(parameters)
    exempt = [frozenset([n] if isinstance(n, str) else n) for n in (strided, anywhere)]
    if unknown := (exempt[0] | exempt[1]) - signature.parameters.keys():
        raise ValueError(
            f"device_guard: {function.__name__}.forward has no argument {min(unknown)!r}. "
            f"It has {', '.join(signature.parameters)}."
        )
    rules = _Rules(function.__name__, signature, device_type, *exempt)

    @functools.wraps(forward)
    def guarded_forward(*args: Any, **kwargs: Any) -> Any:
        device = rules.check(args[takes_ctx:], kwargs)
        if takes_ctx:
            args[0]._guarded_device = device
        with _running(rules.name, "forward", device):
            return forward(*args, **kwargs)

    @functools.wraps(setup)
    def guarded_setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        ctx._guarded_device = rules.check(inputs, {})
        return setup(ctx, inputs, output)

    backward_name = "backward" if function.vjp is base.vjp else "vjp"
    backward = getattr(function, backward_name)

    @functools.wraps(backward)
    def guarded_backward(ctx: Any, *gradients: Any) -> Any:
        # Autograd chooses their layout, not the caller: that of a sum() has strides of zero.
        dense = [
            g.resolve_conj().resolve_neg().contiguous()
            if isinstance(g, Tensor) and g.layout == torch.strided
            else g
            for g in gradients
        ]
        with _running(rules.name, "backward", ctx._guarded_device):
            return backward(ctx, *dense)

    function.forward = staticmethod(guarded_forward)  # type: ignore[method-assign]
    setattr(function, backward_name, staticmethod(guarded_backward))
    if not takes_ctx:
        function.setup_context = staticmethod(guarded_setup)  # type: ignore[method-assign]
    return function


@functools.cache
def _settings_without_a_job() -> Settings:
    return Settings.from_environment()


def _debugging() -> tuple[bool, int]:
    """Whether ROUNDEL_DEBUG is set, and this process's rank."""
    if lifecycle.is_initialized():
        job = lifecycle.current_job("device_guard")
        return job.settings.debug, job.rank
    settings = _settings_without_a_job()
    return settings.debug, settings.rank or 0


@contextlib.contextmanager
def _running(name: str, pass_: str, device: torch.device | None) -> Iterator[None]:
    if device is None or device.type != "cuda":
        yield
        return
    debug, rank = _debugging()
    with torch.cuda.device(device):
        if not debug or torch.cuda.is_current_stream_capturing():  # A capture forbids waiting.
            yield
            return
        where = f"the {pass_} pass of {name}, on rank {rank}, {device}"
        _wait(
            device,
            f"before {where}",
            "An earlier kernel is at fault. Put device_guard on other custom functions, or run "
            "with CUDA_LAUNCH_BLOCKING=1.",
        )
        try:
            yield
        finally:  # The fault may have surfaced as an error of an unrelated call after the kernel.
            _wait(
                device,
                f"in {where}",
                "Check its kernels' bounds, dtypes and launch sizes. To find the line, run under "
                "compute-sanitizer with PYTORCH_NO_CUDA_MEMORY_CACHING=1.",
            )


def _wait(device: torch.device, where: str, advice: str) -> None:
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(f"A kernel failed {where}: {cause}.\n{advice}") from error
