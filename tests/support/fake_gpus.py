"""Make-believe GPUs: CPU tensors that claim a device, refuse to mix, and can be copied badly.

Each GPU is a subclass of Tensor. PyTorch hands the class on to results, and raises a TypeError
for an operation on two such classes.
"""

import contextlib
import threading
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.parallel import comm

from roundel._gpus import inventory, peers
from roundel.nn import _transfer

CPU = torch.device("cpu")
GPUS = [torch.device("cuda", index) for index in range(3)]
KINDS = {CPU: Tensor} | {gpu: type(f"On{gpu.index}", (Tensor,), {"device": gpu}) for gpu in GPUS}


class _Wire(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, carry, source, target):
        ctx.back = lambda gradient: carry(gradient, target, source)
        return carry(tensor, source, target)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None, None


def _apply(module, change, recurse=True):
    """Moves a module's tensors in place, which here means changing their class."""
    for tensor in [*module.parameters(recurse), *module.buffers(recurse)]:
        moved = change(tensor)
        tensor.detach().as_subclass(Tensor).copy_(on_host(moved.detach()))
        tensor.__class__ = type(moved)
    return module


class Topology:
    def __init__(self, monkeypatch):
        self.broken = set()  # Pairs of names, whose copies deliver zeros.
        self.copies = []
        self.probes = []
        self.broadcasts = 0
        self._current = threading.local()
        real_to = Tensor.to

        def to(tensor, *args, **kwargs):
            if not (args and isinstance(args[0], str | torch.device)):
                return real_to(tensor, *args, **kwargs)
            source, target = tensor.device, torch.device(args[0])
            if source == target:
                return tensor
            return _Wire.apply(tensor, self._carry, source, target).as_subclass(KINDS[target])

        patch = monkeypatch.setattr
        patch(Tensor, "to", to, raising=False)
        patch(torch.nn.Module, "_apply", _apply)
        patch(inventory, "visible_count", lambda: len(GPUS))
        patch(inventory, "from_driver", lambda: ("1.0", self.listed))
        patch(torch.cuda, "get_device_properties", self._properties)
        patch(torch.cuda, "current_device", lambda: getattr(self._current, "index", 0))
        patch(torch.cuda, "device", self._device)
        patch(torch.cuda, "set_device", lambda device: None)
        patch(torch.cuda, "current_stream", lambda device: object())
        patch(torch.cuda, "stream", contextlib.nullcontext)
        patch(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch(comm, "broadcast_coalesced", self._broadcast)
        patch(peers, "_probe", self._probe)
        patch(peers, "_verdicts", {})
        patch(_transfer, "_trusted", {})
        self.listed = [
            inventory.Gpu(None, i, "Model", f"0000:0{i}:00.0", f"GPU-u{i}") for i in range(3)
        ]

    def _carry(self, tensor, source, target):
        self.copies.append(pair := (str(source), str(target)))
        plain = tensor.as_subclass(Tensor)
        return plain * 0 if pair in self.broken else plain.clone()

    def _properties(self, index):
        bus = 2 - index
        return SimpleNamespace(
            name="Model", uuid=f"u{bus}", pci_domain_id=0, pci_bus_id=bus, pci_device_id=0
        )

    @contextlib.contextmanager
    def _device(self, device):
        before, self._current.index = torch.cuda.current_device(), device.index
        try:
            yield
        finally:
            self._current.index = before

    def _broadcast(self, tensors, devices):
        self.broadcasts += 1
        return [[tensor.to(device) for tensor in tensors] for device in devices]

    def _probe(self, pairs):
        self.probes.append(pairs)
        return [
            peers.Verdict("bytes arrived wrong" * (p in self.broken) or None, True) for p in pairs
        ]


def on_host(tensor):
    return tensor.as_subclass(Tensor)
