"""Forward and backward of one batch norm layer: Roundel's, PyTorch's over Gloo, and unsynchronized.

roundel run -np 2 python benchmarks/sync_batch_norm.py
"""

import functools

import torch
from torch import nn

import roundel
from roundel._bench.timing import interleave, start_gloo


def ten_passes(layer, x):
    for _ in range(10):
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())
    if x.is_cuda:
        torch.cuda.synchronize()


def main():
    roundel.init()
    device = roundel.device()
    kinds = {"plain": nn.BatchNorm2d, "roundel": roundel.nn.SyncBatchNorm}
    if device.type == "cuda":  # PyTorch's refuses CPU tensors.
        torch.cuda.set_device(device)
        start_gloo()
        kinds["torch"] = nn.SyncBatchNorm
    for shape in [(2, 64, 8, 8), (16, 64, 56, 56)]:
        for layout in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(shape, device=device).contiguous(memory_format=layout).requires_grad_()
            contenders = {
                name: functools.partial(ten_passes, kind(shape[1]).to(device), x)
                for name, kind in kinds.items()
            }
            times = interleave(contenders, turns=7)
            if roundel.rank() == 0:
                figures = (f"{name} {seconds * 100:.3f} ms" for name, seconds in times.items())
                print(shape, str(layout).removeprefix("torch."), *figures, sep="  ")


if __name__ == "__main__":
    main()
