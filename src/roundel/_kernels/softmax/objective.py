"""The loss of one row, and its gradient, from a few numbers that sum up the row's logits."""

from typing import NamedTuple

import torch
from torch import Tensor


class Objective(NamedTuple):
    """The options of the loss. `softcap` is applied to the logits before they are summed up."""

    smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None

    def of_rows(
        self, peak: Tensor, others: Tensor, total: Tensor, target: Tensor, classes: Tensor | int
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and the terms of its gradient: peak, share, floor and exact.

        `peak` is a row's largest logit, `total` is the sum of its logits, and `others` is the sum
        of exp(logit - peak) without the target's. Subtracting the target's part afterwards would
        cancel catastrophically once the model has learnt.

        A logit's gradient is exp(logit - peak) * share - floor, and the target's is `exact`.
        """
        own = (target - peak).exp()
        mass = others + own
        losses, share, exact = mass.log() + (peak - target), 1 / mass, -others / mass
        floor = torch.zeros_like(losses)
        if self.smoothing:
            losses += self.smoothing * (target - total / classes)
            floor += self.smoothing / classes
            exact += self.smoothing - floor
        if self.z_loss:
            log_sum = peak + mass.log()
            losses += self.z_loss * log_sum.square()
            pull = 2 * self.z_loss * log_sum / mass
            share += pull
            exact += pull * own
        return losses, torch.stack([peak, share, floor, exact])


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def cap_(logits: Tensor, softcap: float | None) -> Tensor:
    """`capped`, in place."""
    return logits if softcap is None else logits.div_(softcap).tanh_().mul_(softcap)


def cap_slope(logits: Tensor, softcap: float | None) -> Tensor | None:
    """The derivative of the cap, from `logits` that have been capped."""
    return None if softcap is None else (logits / softcap).square_().neg_().add_(1)
