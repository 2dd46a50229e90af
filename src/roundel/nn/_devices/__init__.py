"""Layers and guards for models that run on several devices."""

from roundel.nn._devices.batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
