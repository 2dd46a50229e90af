"""Horovod's elastic training for PyTorch: the same objects as `roundel.elastic`."""

from horovod.torch.elastic import sampler, state
from roundel.elastic import ElasticSampler, TorchState, run

__all__ = ["ElasticSampler", "TorchState", "run", "sampler", "state"]
