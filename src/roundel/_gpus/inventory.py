"""Each GPU under the two numberings that users meet: CUDA's and nvidia-smi's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Gpu:
    cuda_index: int | None  # None if this process cannot use it.
    smi_index: int | None  # None if the driver's library does not list it, as for a MIG slice.
    name: str
    pci_address: str
    uuid: str

    def __str__(self) -> str:
        smi = "" if self.smi_index is None else f"GPU {self.smi_index} in nvidia-smi, "
        return f"cuda:{self.cuda_index} is {self.name} ({smi}{self.pci_address}, {self.uuid})"


def from_driver() -> tuple[str | None, list[Gpu]]:
    """The driver's version and its GPUs, as nvidia-smi shows them, if it can be asked."""
    try:
        import pynvml
    except ImportError:
        return None, []
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None, []
    try:
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                pci = pynvml.nvmlDeviceGetPciInfo(handle)
                name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
            except pynvml.NVMLError:  # Kept from this container, or off the bus.
                continue
            address = _address(pci.domain, pci.bus, pci.device)
            gpus.append(Gpu(None, index, name, address, uuid))
        return pynvml.nvmlSystemGetDriverVersion(), gpus
    except pynvml.NVMLError:
        return None, []
    finally:
        pynvml.nvmlShutdown()


def _address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def visible_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def inventory() -> list[Gpu]:
    """The GPUs of this process in CUDA's order, then the host's others. It makes no context."""
    unmatched = {gpu.uuid: gpu for gpu in from_driver()[1]}
    gpus = []
    for index in range(visible_count()):
        properties: Any = torch.cuda.get_device_properties(index)
        uuid = f"GPU-{properties.uuid}"
        smi_index = unmatched.pop(uuid).smi_index if uuid in unmatched else None
        address = _address(
            properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id
        )
        gpus.append(Gpu(index, smi_index, properties.name, address, uuid))
    return gpus + list(unmatched.values())


def visibility() -> str:
    """The state of CUDA_VISIBLE_DEVICES, as a clause."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "CUDA_VISIBLE_DEVICES is " + ("not set" if value is None else f"{value!r:.200}")


def describe(gpus: Sequence[Gpu]) -> str:
    """For an error about a GPU that is not there: which ones are, and why."""
    if lines := [f"  {gpu}" for gpu in gpus if gpu.cuda_index is not None]:
        count = "1 GPU" if len(lines) == 1 else f"{len(lines)} GPUs"
        return "\n".join([f"this process sees {count}, numbered from 0 ({visibility()}).", *lines])
    why = visibility() if torch.version.cuda else "this PyTorch was built without CUDA"
    return f"this process sees no GPU ({why})."
