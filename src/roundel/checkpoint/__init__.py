"""Checkpoints of a model and its optimizer that load on any number of ranks."""

from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._loading import load
from roundel.checkpoint._saving import save

__all__ = ["CheckpointError", "load", "save"]
