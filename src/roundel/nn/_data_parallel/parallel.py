"""One process, one batch, several devices."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from roundel._gpus import inventory
from roundel._job import lifecycle
from roundel.nn import _nested
from roundel.nn._data_parallel import batches
from roundel.nn._data_parallel.replicas import replicate
from roundel.nn._data_parallel.threads import ReplicaThreads
from roundel.nn._transfer import Device, move, resolve, trusted


class DataParallel(nn.DataParallel):
    """Split each batch, run a replica of `module` on each part, and join the outputs.

    It takes the place of `torch.nn.DataParallel`, around a model or a single layer. It works within
    one process, and involves no other rank.

    Args:
        module: With one device, it is moved there. Otherwise it must be on the first device by the
            time it is called.
        device_ids: Devices, which may repeat and may be `"cpu"`. By default they are all the GPUs,
            or just `roundel.device()` if this host runs other ranks.
        output_device: Where the outputs go. By default, the first device.
        dim: The axis along which tensors are split and joined.

    Raises:
        ValueError: Before any kernel runs, if a device does not exist or a weight is misplaced.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        self._set_up(module, device_ids, output_device, dim)
        if len(self.device_ids) == 1:
            module._apply(lambda tensor: move(tensor, self.src_device_obj))

    def _set_up(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None,
        output_device: Device | None,
        dim: int,
    ) -> None:
        nn.Module.__init__(self)  # PyTorch's constructor knows only GPUs.
        if not isinstance(module, nn.Module):
            raise TypeError(f"DataParallel wraps an instance of nn.Module, not {module!r:.80}.")
        devices = _devices(_default_devices() if device_ids is None else device_ids)
        self.module, self.dim = module, dim
        self.device_ids: list[Any] = list(map(_as_id, devices))
        self.output_device: Any = self.device_ids[0]
        if output_device is not None:
            self.output_device = _as_id(resolve(output_device, "DataParallel: output_device"))
        self.src_device_obj = devices[0]

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        devices = _devices(self.device_ids)
        target = resolve(self.output_device, "DataParallel: output_device")
        _check_module(self.module, devices)
        trusted([*devices, target])  # One subprocess for all the pairs.
        calls = batches.scatter(inputs, kwargs, devices, self.dim)
        if len(calls) == 1:
            outputs = [_task(self.module, calls[0], devices[0])()]
        else:
            replicas = replicate(self.module, devices[: len(calls)])
            tasks = list(map(_task, replicas, calls, devices))
            outputs = ReplicaThreads(tasks, lambda i: f"replica {i} on {devices[i]}").run()
        if len(devices) == 1:
            return _nested.replace(outputs[0], lambda tensor: move(tensor, target), "output")
        return batches.gather(outputs, target, self.dim)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get("_modules", {}).get("module")
            if module is None or name.startswith("_") or not hasattr(module, name):
                raise
            raise AttributeError(
                f"DataParallel has no attribute {name!r}, but the {type(module).__name__} in it "
                f"has: use .module.{name}. Only forward() is split among the devices."
            ) from None


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[Device] | None = None,
    output_device: Device | None = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Make one call of `DataParallel`, whose other arguments and errors apply.

    Args:
        module: It is never moved, so it must be on the first device.
        inputs: A tuple of positional arguments for the module, or a single one.
        module_kwargs: Keyword arguments for the module.
    """
    wrapper = DataParallel.__new__(DataParallel)
    wrapper._set_up(module, device_ids, output_device, dim)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return wrapper(*inputs, **module_kwargs or {})


def _default_devices() -> Sequence[Device]:
    if lifecycle.is_initialized() and lifecycle.local_size() > 1:
        return [lifecycle.device()]
    return range(inventory.visible_count()) or ["cpu"]


def _devices(ids: Sequence[Device]) -> list[torch.device]:
    if isinstance(ids, str | int | torch.device) or not (listed := list(ids)):
        raise ValueError(
            f"DataParallel: device_ids is {ids!r:.80}, but must list devices, as in [0, 1]."
        )
    devices = [resolve(id_, f"DataParallel: device_ids[{i}]") for i, id_ in enumerate(listed)]
    for device in devices:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"DataParallel runs on CUDA devices and the CPU, not on {device}.")
    return devices


def _as_id(device: torch.device) -> Device:
    """PyTorch's attributes hold a GPU as a number."""
    return device.index if device.type == "cuda" else device


def _check_module(module: nn.Module, devices: Sequence[torch.device]) -> None:
    kind, home = type(module).__name__, devices[0]
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        holder = isinstance(module, nn.ModuleList | nn.ModuleDict)
        advice = (
            "It only holds modules: wrap each of them, or the module that calls them."
            if holder
            else "Check the spelling and indentation of `def forward`, or add one that calls "
            "the method you want to split."
        )
        raise NotImplementedError(f"DataParallel calls forward(), and {kind} has none. {advice}")
    named = [*module.named_parameters(), *module.named_buffers()]
    if misplaced := [(name, tensor.device) for name, tensor in named if tensor.device != home]:
        (name, found), more = misplaced[0], len(misplaced) - 1
        advice = f'Call .to("{home}") on the module'
        if found in devices:
            advice += f", or put {found} first in device_ids"
        raise ValueError(
            f"DataParallel needs the module on its first device, {home}, but {kind}'s {name!r} is "
            f"on {found}{f', and {more} more are misplaced' * bool(more)}. {advice}."
        )
    for name, tensor in named if len(devices) > 1 else ():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"DataParallel cannot copy {kind}'s {name!r}, which has no size yet. "
                "Run one batch through the module itself first."
            )


def _task(module: nn.Module, call: batches.Call, device: torch.device) -> Callable[[], Any]:
    """The call, in this thread's modes and streams, whichever thread makes it."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = {
        k: torch.get_autocast_dtype(k) for k in ("cpu", "cuda") if torch.is_autocast_enabled(k)
    }
    cached = torch.is_autocast_cache_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=cached))
            if stream is not None:
                stack.enter_context(torch.cuda.device(device))
                torch.cuda.set_device(device)  # Binds a new thread to the context, as cuBLAS needs.
                stack.enter_context(torch.cuda.stream(stream))
            return module(*call[0], **call[1])

    return run
