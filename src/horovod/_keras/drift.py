"""Gives Roundel's replica check the weights of a Keras model or of a gradient tape.

A graph cannot hand over all its weights now and then, so the check sees a sample of each.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from horovod._keras.bridge import Bridge
from roundel._adapter.runtime import (
    Options,
    ReplicaCheck,
    find_difference,
    sample_stride,
    until_join,
)

_BROADCASTS = "broadcast_variables(), or fit() with BroadcastGlobalVariablesCallback(0),"


@dataclass
class _History:
    """It is kept with the job, because a tape lasts for only one step."""

    check: ReplicaCheck = field(default_factory=lambda: ReplicaCheck(Options.check_every, False))
    steps: int = 0
    differed: bool = False  # At the last step.

    def begin_step(self) -> bool:
        """Count a step, and return whether it has a check."""
        self.steps += 1
        return self.differed or self.check.is_due(self.steps - 1)

    def record(self, difference: str | None) -> None:
        # Scripts commonly broadcast after their first step, so a difference must be seen twice.
        if difference and self.differed:
            self.check.report(difference)
        self.differed = bool(difference) and not self.differed


def checked_allreduce(
    bridge: Bridge,
    variables: Sequence[Any],
    labels: Mapping[int, str],
    values: Sequence[Any] | None,
    gradients: Sequence[Any],
    **options: Any,
) -> list[Any]:
    """Reduce `gradients`, and then log a warning if the ranks differ in their variables.

    Every member calls this once in each step. `labels` has the indices of the variables that the
    gradients belong to. `values`, if given, stand for the variables' own.
    """
    process_set = options["process_set"]
    sizes = {i: _size(variables[i]) for i in labels}
    strides = {i: sample_stride(size) for i, size in sizes.items() if size}
    model = tuple(map(_size, variables))  # Tells apart the parts of a GAN, alike on every rank.
    name = bridge.unique_name("replica check")

    def history() -> _History:
        found: _History = until_join(process_set).setdefault((name, model), _History())
        return found

    def sample() -> Any:
        tensors = [values[i] if values else bridge.value_of(variables[i]) for i in strides]
        return bridge.sample(tensors, list(strides.values()))

    def compare(joined: Any) -> None:
        lengths = [math.ceil(sizes[i] / stride) for i, stride in strides.items()]
        on_host = joined.cpu() if torch.is_tensor(joined) else torch.tensor(np.asarray(joined))
        parts = on_host.split(lengths)
        named = [(f"{labels[i]}, sampled", part) for i, part in zip(strides, parts, strict=True)]
        history().record(
            find_difference(named, {}, name=name, process_set=process_set, broadcasts=_BROADCASTS)
        )

    def in_graph(joined: Any) -> None:
        if history().begin_step():
            compare(joined)

    options["labels"] = tuple(labels.values())
    if strides and bridge.is_traced(gradients):
        return bridge.allreduce_then(in_graph, sample(), gradients, **options)
    reduced = bridge.allreduce(gradients, **options)
    if strides and history().begin_step():
        compare(sample())
    return reduced


def _size(variable: Any) -> int:
    """How many weights it has. A tape's source that is a plain tensor has none."""
    is_weight = hasattr(variable, "assign") and "float" in str(variable.dtype)
    return math.prod(int(length or 0) for length in variable.shape) if is_weight else 0
