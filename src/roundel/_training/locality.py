"""Marks parameters that are not the same on every rank, so that nothing treats them as replicas."""

from dataclasses import dataclass

from torch import Tensor

from roundel._collectives.process_set import ProcessSet


@dataclass(frozen=True)
class Locality:
    """A parameter is averaged, broadcast and compared among its `replicas` only, if it has any.

    `shards` are the ranks that hold the other parts of it, if it is one part of a larger tensor.
    They must agree on whether a step is skipped, and their parts add up to one gradient norm.
    """

    replicas: ProcessSet | None = None
    shards: ProcessSet | None = None


def set_locality(parameter: Tensor, locality: Locality) -> None:
    parameter._roundel_locality = locality  # type: ignore[attr-defined]


def locality_of(parameter: Tensor) -> Locality | None:
    """None for an ordinary parameter, of which every rank has a replica."""
    return getattr(parameter, "_roundel_locality", None)
