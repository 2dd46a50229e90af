"""Checks of the GPUs: how they are numbered, and whether data reaches them intact."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from roundel._doctor.findings import Finding
from roundel._gpus import inventory, peers


def numbering() -> Iterator[Finding]:
    gpus = inventory.inventory()
    driver, _ = inventory.from_driver()
    usable = [gpu for gpu in gpus if gpu.cuda_index is not None]
    if driver:
        yield Finding("ok", f"Driver {driver}; {inventory.visibility()}.", facts={"driver": driver})
    for index, gpu in enumerate(usable):
        users = f"local ranks {index}, {index + len(usable)}, ..."
        yield Finding("ok", f"{gpu}, for {users}", facts=dataclasses.asdict(gpu))
    for gpu in gpus[len(usable) :]:
        text = f"GPU {gpu.smi_index} in nvidia-smi ({gpu.pci_address}, {gpu.uuid}) is out of reach."
        yield Finding("note" if usable else "warning", text, _remedy(), dataclasses.asdict(gpu))
    if not gpus:
        advice = "If it should have one, check nvidia-smi; a container needs `--gpus all`."
        yield Finding("note", "This host has no NVIDIA GPU in reach. Ranks use the CPU.", advice)
    if moved := [gpu for gpu in usable if gpu.smi_index not in (None, gpu.cuda_index)]:
        pairs = ", ".join(f"cuda:{gpu.cuda_index} is its GPU {gpu.smi_index}" for gpu in moved)
        yield Finding(
            "warning",
            f"CUDA numbers the GPUs differently from nvidia-smi: {pairs}.",
            "Use CUDA's numbers in code. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to get nvidia-smi's "
            "order; those in CUDA_VISIBLE_DEVICES are still numbered again from 0.",
        )
    if usable and not driver:
        advice = "Install nvidia-ml-py, and check that nvidia-smi runs."
        yield Finding("note", "The numbers that nvidia-smi uses are unknown.", advice)


def _remedy() -> str:
    if not torch.version.cuda:
        return "Install a build of PyTorch that has CUDA."
    return (
        f"To use it, check that it is visible ({inventory.visibility()}) and that the driver "
        f"supports CUDA {torch.version.cuda}."
    )


def copies() -> Iterator[Finding]:
    names = [f"cuda:{index}" for index in range(inventory.visible_count())]
    verdicts = peers.check([*(("cpu", name) for name in names), *itertools.permutations(names, 2)])
    for (source, target), verdict in verdicts.items():
        facts = {"source": source, "target": target, **dataclasses.asdict(verdict)}
        route = f"{source} to {target}"
        if not verdict.problem:
            how = (
                ", directly" if verdict.direct else "" if source == "cpu" else ", through the host"
            )
            yield Finding("ok", f"{route}: the data arrived intact{how}.", facts=facts)
        elif source == "cpu":
            advice = (
                "See in nvidia-smi whether it is full, exclusive to another process, or faulty."
            )
            yield Finding("error", f"{route}: {verdict.problem}.", advice, facts)
        else:
            advice = (
                "Set NCCL_P2P_DISABLE=1 for now; DataParallel and place() go through the host by "
                "themselves. The usual cause is the IOMMU or PCIe ACS: see the firmware's settings."
            )
            yield Finding("error", f"{route}: {verdict.problem}.", advice, facts)
