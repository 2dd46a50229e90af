"""What saving and loading share: their arguments, and steps that fail on all ranks or on none."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from roundel._collectives.objects import allgather_object
from roundel._errors import by_rank
from roundel._job import lifecycle
from roundel.checkpoint._container import CheckpointError

T = TypeVar("T")
Optimizers = Optimizer | Sequence[Optimizer] | None


class Session:
    """One save or load, by all ranks of the job; or by this process, if there is no job."""

    def __init__(self, verb: str, path: str | os.PathLike[str]) -> None:
        self.verb, self.path = verb, Path(path).expanduser()
        running = lifecycle.is_initialized()
        self.rank, self.size = (lifecycle.rank(), lifecycle.size()) if running else (0, 1)
        if len(set(paths := self.step(lambda: str(self.path)))) > 1:
            raise self.error(
                f"All ranks must give the same path.\n{by_rank(dict(enumerate(paths)))}"
            )

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"Cannot {self.verb} the checkpoint {self.path}. {reason}")

    def step(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` fails on one rank, all raise."""
        cause = None
        try:
            outcome: tuple[Any, str | None] = work(), None
        except Exception as error:
            cause = None if isinstance(error, CheckpointError) else error
            outcome = None, f"{type(error).__name__}: {error}" if cause else str(error)
        outcomes = [outcome]
        if self.size > 1:
            outcomes = allgather_object(outcome, name=f"checkpoint.{self.verb}")
        if faults := {rank: fault for rank, (_, fault) in enumerate(outcomes) if fault}:
            alike = len(faults) == self.size and len(set(faults.values())) == 1
            raise self.error(faults[0] if alike else f"\n{by_rank(faults)}") from cause
        return [result for result, _ in outcomes]

    def on_rank_0(self, work: Callable[[], T]) -> Any:
        """`step`, where only rank 0 works."""
        return self.step(work if self.rank == 0 else lambda: None)[0]


def listed(model: nn.Module, optimizers: Optimizers) -> list[Optimizer]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"A checkpoint takes the model itself, not a {type(model).__name__}. Put several "
            "modules in an nn.ModuleDict."
        )
    given = optimizers if isinstance(optimizers, Sequence) else [optimizers]
    for optimizer in given:
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(
                f"A checkpoint takes optimizers, not a {type(optimizer).__name__}. The "
                "state_dict() of a scheduler or a scaler goes in `extra`."
            )
    return [optimizer for optimizer in given if optimizer is not None]


def some_of(names: Collection[str]) -> str:
    first = ", ".join(f'"{name}"' for name in sorted(names)[:5])
    return first if len(names) <= 5 else f"{first} and {len(names) - 5} more"


def differences(what: str, ours: Collection[str], saved: Collection[str]) -> str:
    """Empty if `what` has the names that the checkpoint has."""
    faults = []
    if absent := set(ours) - set(saved):
        faults.append(f"It lacks {some_of(absent)}, which {what} has.")
    if surplus := set(saved) - set(ours):
        faults.append(f"It has {some_of(surplus)}, which {what} lacks.")
    return " ".join(faults)
