"""What saving and loading share: their arguments, and steps that fail on all ranks or on none."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.optim import Optimizer

from roundel._collectives.objects import allgather_object
from roundel._collectives.process_set import ProcessSet
from roundel._errors import by_rank
from roundel._job import lifecycle
from roundel.checkpoint import _background
from roundel.checkpoint._container import CheckpointError, DamagedError

T = TypeVar("T")
Optimizers = Optimizer | Sequence[Optimizer] | None


class Outcome(NamedTuple):
    """How one rank's work ended."""

    result: Any = None
    fault: str | None = None
    damaged: bool = False


def attempt(work: Callable[[], Any]) -> tuple[Outcome, Exception | None]:
    """How `work` ends, and its exception if that was unexpected."""
    try:
        return Outcome(work()), None
    except CheckpointError as error:
        return Outcome(None, str(error), isinstance(error, DamagedError)), None
    except Exception as error:
        return Outcome(None, f"{type(error).__name__}: {error}"), error


def describe_faults(outcomes: Sequence[Outcome]) -> str | None:
    """What went wrong, with the ranks unless it is the same on all."""
    faults = {rank: outcome.fault for rank, outcome in enumerate(outcomes) if outcome.fault}
    alike = len(faults) == len(outcomes) and len(set(faults.values())) == 1
    return faults[0] if alike else f"\n{by_rank(faults)}" if faults else None


class Session:
    """One save or load, by all ranks of the job; or by this process, if there is no job.

    It begins when the save that is in the background has ended, and raises that one's failure.
    """

    def __init__(self, verb: str, path: str | os.PathLike[str]) -> None:
        self.verb, self.path = verb, Path(path).expanduser()
        self.job = job = lifecycle.any_job()
        self.rank, self.size = (job.rank, job.size) if job else (0, 1)
        self._everyone = ProcessSet(range(self.size))
        if job:
            self._everyone.process_set_id, self._everyone._engine = 0, job.world
        earlier = _background.take_failure()
        paths, failures = zip(*self.step(lambda: (str(self.path), earlier)), strict=True)
        if failure := next(filter(None, failures), None):
            raise CheckpointError(failure)
        if len(set(paths)) > 1:
            raise self.error(
                f"All ranks must give the same path.\n{by_rank(dict(enumerate(paths)))}"
            )

    def error(self, reason: str, kind: type[CheckpointError] = CheckpointError) -> CheckpointError:
        return kind(f"Cannot {self.verb} the checkpoint {self.path}. {reason}")

    def step(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` fails on one rank, all raise."""
        outcome, cause = attempt(work)
        outcomes, name = [outcome], f"checkpoint.{self.verb}"
        if self.size > 1:
            outcomes = allgather_object(outcome, name=name, process_set=self._everyone)
        if faults := describe_faults(outcomes):
            damaged = any(outcome.damaged for outcome in outcomes)
            raise self.error(faults, DamagedError if damaged else CheckpointError) from cause
        return [outcome.result for outcome in outcomes]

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
