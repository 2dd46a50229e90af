"""Saving a training run, and resuming it on any number of ranks."""

from roundel.checkpoint._background import SaveHandle
from roundel.checkpoint._checkpointer.checkpointer import Checkpointer
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._loading import load
from roundel.checkpoint._saving import save
from roundel.checkpoint._tree import PerRank

__all__ = ["CheckpointError", "Checkpointer", "PerRank", "SaveHandle", "load", "save"]
