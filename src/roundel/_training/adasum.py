"""With Adasum each rank steps on its own gradients, and the changes of the weights are combined."""

import contextlib
from collections.abc import Iterator

import torch

from roundel._collectives import start
from roundel._training.checks import replicas
from roundel._training.reducer import Reducer


@contextlib.contextmanager
def combining_changes(reducer: Reducer) -> Iterator[None]:
    """Surrounds the local update."""
    options, steps = reducer.options, reducer.ledger.steps
    if replicas.check_is_due(steps, options.check_every):
        reducer.suspect_all()
        reducer.check_suspects()
    plans = [plan for plan in reducer.plans if plan.slots]
    before = [[slot.parameter.detach().clone() for slot in plan.slots] for plan in plans]
    yield
    with torch.no_grad():
        for plan, weights in zip(plans, before, strict=True):
            parameters = [slot.parameter for slot in plan.slots]
            changes = start.allreduce(
                torch._foreach_sub(parameters, weights),
                op="adasum",
                name=f"{reducer.name}, changes",
                compression=options.compression,
                process_set=plan.process_set,
                in_place=True,
                under_join=options.under_join,
                labels=tuple(slot.name for slot in plan.slots),
                context={"step": steps} if options.strict else None,
                blocking=True,
            ).wait()
            torch._foreach_add_(weights, changes)
            torch._foreach_copy_(parameters, weights)
