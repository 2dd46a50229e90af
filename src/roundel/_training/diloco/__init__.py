"""DiLoCo: hosts train apart, and now and then average how their weights have changed."""

from roundel._training.diloco.optimizer import DiLoCo, DiLoCoOptimizer, replicas_of_job

__all__ = ["DiLoCo", "DiLoCoOptimizer", "replicas_of_job"]
