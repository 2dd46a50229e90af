"""Names devices, and moves tensors between them by a route that is known to work."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from roundel._gpus import inventory, peers
from roundel._log import log

Device = torch.device | str | int

_trusted: dict[tuple[torch.device, torch.device], bool] = {}


def resolve(value: Any, what: str) -> torch.device:
    """The device that `value` names, spelled as its tensors spell it. A number is a GPU."""
    try:
        if isinstance(value, bool):
            raise TypeError
        if isinstance(value, str | torch.device):
            device = torch.device(value)
            kind, index = device.type, device.index
            if isinstance(value, str) and ":" in value:  # PyTorch would wrap cuda:256 to cuda:0.
                index = int(value.partition(":")[2])
        else:
            kind, index = "cuda", operator.index(value)
    except (TypeError, RuntimeError):
        raise ValueError(
            f'{what} is {value!r:.80}, but must be a device such as 0, "cuda:0" or "cpu".'
        ) from None
    if kind != "cuda":
        return torch.empty(0, device=kind if kind == "cpu" else value).device
    if not 0 <= (index or 0) < inventory.visible_count():
        raise ValueError(
            f"{what} is {value!r}, but {inventory.describe(inventory.inventory())}\n"
            'Choose a device that exists, or "cpu". `roundel doctor` lists the GPUs of this host.'
        )
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def trusted(devices: Iterable[torch.device]) -> bool:
    """Whether direct copies work among all these GPUs. The first question about a pair is slow."""
    gpus = dict.fromkeys(device for device in devices if device.type == "cuda")
    pairs = list(itertools.permutations(gpus, 2))
    if new := [pair for pair in pairs if pair not in _trusted]:
        verdicts = peers.check((str(a), str(b)) for a, b in new)
        for a, b in new:
            # Backward copies the other way, so both directions must work.
            there, back = verdicts[str(a), str(b)], verdicts[str(b), str(a)]
            _trusted[a, b] = not (there.problem or back.problem)
        if failed := [f"  {a} to {b}: {v.problem}" for (a, b), v in verdicts.items() if v.problem]:
            log.warning(
                "Some direct copies between GPUs failed their check, so they go through the host, "
                "which is slower.\n%s\nRun `roundel doctor` for advice.",
                "\n".join(failed),
            )
    return all(_trusted[pair] for pair in pairs)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, by way of the host, in backward too, if the direct route is broken."""
    if tensor.device == device:
        return tensor
    if not trusted([tensor.device, device]):
        tensor = tensor.to("cpu")
    return tensor.to(device)


def add_up(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The sum of one or more tensors on any devices, formed in order on `device`."""
    return functools.reduce(operator.add, (move(tensor, device) for tensor in tensors))
