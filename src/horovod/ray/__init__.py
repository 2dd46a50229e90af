"""Starts ranks as actors on a Ray cluster. See docs/ray.md."""

from horovod.ray.runner import ElasticRayExecutor, RayExecutor
from horovod.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
