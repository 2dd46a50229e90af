"""The optimizer wrapper, and what keeps replicas of a model equal."""

from roundel._collectives.start import join

__all__ = ["join"]
