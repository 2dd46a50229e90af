"""Layers and helpers for models that span devices or ranks."""

from roundel.nn._batch_norm.layer import SyncBatchNorm
from roundel.nn._data_parallel.parallel import DataParallel, data_parallel
from roundel.nn._guard import device_guard
from roundel.nn._placement.place import place
from roundel.nn._placement.recording import placement_report
from roundel.nn._placement.report import PlacementReport
from roundel.nn._sharded.classifier import ShardedClassifier
from roundel.nn._sharded.clipping import clip_grad_norm_
from roundel.nn._sharded.embedding import ShardedEmbedding
from roundel.nn._sharded.linear import ColumnParallelLinear, RowParallelLinear
from roundel.nn._sharded.pairs import (
    copy_to_shards,
    gather_from_shards,
    reduce_from_shards,
    split_to_shards,
)
from roundel.nn._sharded.vocabulary.convert import shard_vocabulary, unshard_vocabulary

__all__ = [
    "ColumnParallelLinear",
    "DataParallel",
    "PlacementReport",
    "RowParallelLinear",
    "ShardedClassifier",
    "ShardedEmbedding",
    "SyncBatchNorm",
    "clip_grad_norm_",
    "copy_to_shards",
    "data_parallel",
    "device_guard",
    "gather_from_shards",
    "place",
    "placement_report",
    "reduce_from_shards",
    "shard_vocabulary",
    "split_to_shards",
    "unshard_vocabulary",
]
