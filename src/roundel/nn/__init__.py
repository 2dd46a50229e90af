"""Layers and helpers for models that span devices or ranks."""

from roundel.nn._devices import (
    DataParallel,
    PlacementReport,
    SyncBatchNorm,
    data_parallel,
    device_guard,
    place,
    placement_report,
)
from roundel.nn._sharded import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedClassifier,
    clip_grad_norm_,
    copy_to_shards,
    gather_from_shards,
    reduce_from_shards,
    split_to_shards,
)

__all__ = [
    "ColumnParallelLinear",
    "DataParallel",
    "PlacementReport",
    "RowParallelLinear",
    "ShardedClassifier",
    "SyncBatchNorm",
    "clip_grad_norm_",
    "copy_to_shards",
    "data_parallel",
    "device_guard",
    "gather_from_shards",
    "place",
    "placement_report",
    "reduce_from_shards",
    "split_to_shards",
]
