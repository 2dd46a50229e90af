"""Checks a layer that sees part of a batch against PyTorch's batch norm on all of it."""

import math

import torch
from torch import nn

import roundel


def randomized(layer, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator))
    return layer


def plain_norm(channels, trailing, **options):
    kind = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(trailing)]
    return randomized(kind(channels, **options))


def close(actual, expected, tolerance):
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), rtol=tolerance, atol=tolerance
    )


def check_split(
    rows,
    trailing=(),
    *,
    dtype=torch.float32,
    device="cpu",
    layout=torch.contiguous_format,
    offset=0.0,
    tolerance=1e-4,
    wrap=lambda layer: layer,
    **options,
):
    """Two training steps, with `rows[rank]` samples here, against float64 on the joined batch."""
    channels = 5
    reference = plain_norm(channels, trailing, **options).double()
    layer = roundel.nn.SyncBatchNorm.convert_sync_batchnorm(
        plain_norm(channels, trailing, **options)
    ).to(device, torch.promote_types(dtype, torch.float32))
    model = wrap(layer)
    generator = torch.Generator().manual_seed(sum(rows))
    for _ in range(2):
        whole, slope = torch.randn(2, sum(rows), channels, *trailing, generator=generator)
        whole, slope = (whole * 2 + offset).to(dtype), slope.to(dtype)
        joined = whole.double().clone().requires_grad_()
        expected = reference(joined)
        expected.backward(slope.double())

        def mine(tensor):
            return tensor.split(rows)[roundel.rank()]

        x = mine(whole).to(device).clone(memory_format=layout).requires_grad_()
        y = model(x)
        y.backward(mine(slope).to(device))
        assert y.dtype == dtype and y.is_contiguous(memory_format=layout)
        close(y, mine(expected), tolerance)
        close(x.grad, mine(joined.grad), tolerance)
    # A mean of 1e4 is known to 1e-3 in float32, and a weight's gradient has that in every term.
    summed = tolerance * (math.sqrt(whole.numel()) if offset else 10)
    for ours, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
        close(roundel.allreduce(ours.grad.cpu(), op=roundel.Sum), theirs.grad, summed)
    for ours, theirs in zip(layer.buffers(), reference.buffers(), strict=True):
        close(ours, theirs, 1e-3 if offset else 1e-5)
    return [buffer.tolist() for buffer in layer.buffers()]
