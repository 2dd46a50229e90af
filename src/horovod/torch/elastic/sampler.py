"""Where Horovod keeps its sampler."""

from roundel.elastic import ElasticSampler

__all__ = ["ElasticSampler"]
