"""Layers and guards for models that run on several devices."""

from roundel.nn._devices.batch_norm import SyncBatchNorm
from roundel.nn._devices.guard import device_guard
from roundel.nn._devices.parallel import DataParallel, data_parallel
from roundel.nn._devices.placement import place
from roundel.nn._devices.report import PlacementReport
from roundel.nn._devices.survey import placement_report

__all__ = [
    "DataParallel",
    "PlacementReport",
    "SyncBatchNorm",
    "data_parallel",
    "device_guard",
    "place",
    "placement_report",
]
