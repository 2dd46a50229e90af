"""The optimizer wrapper, and what keeps replicas of a model equal."""

from roundel._training.copying import broadcast_parameters
from roundel._training.diloco import DiLoCo
from roundel._training.joining import join
from roundel._training.locality import keep_local
from roundel._training.optimizer import DistributedOptimizer
from roundel._training.optimizer_state import broadcast_optimizer_state
from roundel._training.weighting import loss_weight

__all__ = [
    "DiLoCo",
    "DistributedOptimizer",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "join",
    "keep_local",
    "loss_weight",
]
