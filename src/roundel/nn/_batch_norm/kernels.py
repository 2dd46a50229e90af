"""The passes of batch normalization over one device's part of the batch.

Statistics are float32, or float64 for float64 inputs. CUDA has a fused kernel for each pass.
"""

import torch
from torch import Tensor


def statistics_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def per_channel(channels: Tensor, x: Tensor) -> Tensor:
    """A value for each channel, shaped to broadcast against `x`."""
    return channels.view(-1, *[1] * (x.dim() - 2))


def dense(x: Tensor) -> Tensor:
    """`x` in a layout that the kernels take, which is its own if that is channels-last."""
    return x if x.movedim(1, -1).is_contiguous() and x.dim() > 3 else x.contiguous()


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance. `x` is not empty."""
    if x.is_cuda:
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    # Some CPU kernels add up in float32, which loses a small spread about a large mean.
    pivot = x.as_strided([x.size(1)], [x.stride(1)]).to(statistics_type(x))
    mean, variance = torch.batch_norm_update_stats(x - per_channel(pivot, x), None, None, 0.0)
    return pivot.double() + mean, variance


def normalize(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    if x.is_cuda:
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, 0.0)
    centred = x - per_channel(mean, x)
    return centred.mul_(per_channel(invstd * weight, x)).add_(per_channel(bias, x)).to(x.dtype)


def gradient_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor) -> Tensor:
    """Two rows: the gradients of the bias and of the weight."""
    if not x.numel():
        return mean.new_zeros(2, len(mean))
    if x.is_cuda:
        sums = torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, False, True, True)
    else:
        sums = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, None, None, mean, invstd, True, 0.0, [False, True, True]
        )
    return torch.stack([sums[-1], sums[-2]])


def input_gradient(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, averages: Tensor
) -> Tensor:
    """`averages` is `gradient_sums` over the whole batch, divided by its count."""
    if not x.numel():
        return torch.empty_like(x)
    mean_dy, mean_product = averages
    if x.is_cuda:
        one = torch.ones(1, dtype=torch.int32, device=x.device)  # The true count may not fit.
        return torch.batch_norm_backward_elemt(
            dy, x, mean, invstd, weight, mean_dy, mean_product / invstd, one
        )
    scale = invstd * weight
    dx = (x - per_channel(mean, x)).mul_(per_channel(-mean_product * invstd * scale, x))
    return dx.sub_(per_channel(mean_dy * scale, x)).addcmul_(dy, per_channel(scale, x)).to(x.dtype)
