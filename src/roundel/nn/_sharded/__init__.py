"""Layers that are too large to replicate, so that each rank holds a part."""

from roundel.nn._sharded.classifier import ShardedClassifier
from roundel.nn._sharded.clipping import clip_grad_norm_
from roundel.nn._sharded.linear import ColumnParallelLinear, RowParallelLinear
from roundel.nn._sharded.pairs import (
    copy_to_shards,
    gather_from_shards,
    reduce_from_shards,
    split_to_shards,
)

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ShardedClassifier",
    "clip_grad_norm_",
    "copy_to_shards",
    "gather_from_shards",
    "reduce_from_shards",
    "split_to_shards",
]
