"""Sharing out a data set among ranks, and bringing their results together."""

from roundel._data.loading.loader import DataLoader
from roundel._data.metrics import average_metrics
from roundel._data.sampler import ShardSampler

__all__ = ["DataLoader", "ShardSampler", "average_metrics"]
