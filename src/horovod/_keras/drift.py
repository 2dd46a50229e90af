"""Notices replicas that differ, most often because nothing broadcast the first weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from horovod._keras.bridge import Bridge
from roundel import ProcessSet
from roundel._adapter import log

_SAMPLED = 4
_PATIENCE = 3  # Scripts commonly broadcast after their first step.


class DriftWatch:
    """A few weights travel with each step's gradients, and their mean should be this rank's own.

    A checksum of them all would have to be computed in the graph, at every step.
    """

    _strikes = 0  # For the process, since a tape lasts only one step.

    def __init__(self, bridge: Bridge, process_set: ProcessSet, tolerance: float) -> None:
        self._bridge = bridge
        self._process_set = process_set
        self._tolerance = tolerance

    def sample(self, variables: Mapping[int, Any], values: Sequence[Any] | None) -> Any:
        """A one, to count the ranks that are not in join(), then a weight of each large variable.

        `values` stand for the variables' own, by index. None if there is nothing to sample.
        """
        sizes = {
            i: math.prod(length or 0 for length in variable.shape)
            for i, variable in variables.items()
            if hasattr(variable, "assign") and "float" in str(variable.dtype)
        }
        chosen = sorted(filter(sizes.get, sizes), key=lambda i: -sizes[i])[:_SAMPLED]
        tensors = [values[i] if values else self._bridge.value_of(variables[i]) for i in chosen]
        return self._bridge.one_and_firsts(tensors) if tensors else None

    def compare(self, given: list[Any], reduced: list[Any]) -> None:
        """The samples are last in both lists."""
        if self._strikes >= _PATIENCE or self._process_set.rank() != 0:
            return
        own, total = np.array(given[-1].tolist()), np.array(reduced[-1].tolist())
        with np.errstate(invalid="ignore"):
            gaps = abs(total / total[0] - own) > self._tolerance * (abs(own) + 0.01)
        DriftWatch._strikes = self._strikes + 1 if gaps.any() else 0
        if self._strikes == _PATIENCE:
            log.warning(
                "The ranks hold different weights, so averaging their gradients trains no one "
                "model. Pass BroadcastGlobalVariablesCallback(0) to fit(), or call "
                "broadcast_variables(), and give every rank the same learning rate."
            )
