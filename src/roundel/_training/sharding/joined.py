"""What a rank in join() does for a sharded optimizer, when the active ranks call a meeting.

While any rank has joined, the active ranks keep whole gradients. In `step()` the first of them
sends those, as the script has left them, with its options. So the joined ranks need no scheduler,
no clipping and no GradScaler of their own.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._errors import MismatchError, name_ranks
from roundel._training import registry
from roundel._training.copying import share
from roundel._training.gradients.shard import GradientShard, Share
from roundel._training.rows import NO_ROWS
from roundel._training.sharding import stepping
from roundel._training.sharding.meetings import call_meeting
from roundel._training.snapshots import before_writing_weights

_FROM_SCALER = ("grad_scale", "found_inf")  # What GradScaler leaves for a fused optimizer.


class _Step(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: list[dict[str, Any]]
    attributes: dict[str, Any]
    dense: list[str]  # The names of the parameters whose gradients follow in a broadcast.
    sparse: dict[str, Tensor]


def _identity(tracker: Any) -> tuple[Any, ...]:
    return tracker.options.process_set.ranks, tracker.number


def _find(identity: tuple[Any, ...]) -> Any:
    tracker = next(each for each in registry.members() if _identity(each) == identity)
    return tracker.parameters.optimizer()


def _by_name(optimizer: Any) -> dict[str, Tensor]:
    names = optimizer._policy.current(optimizer).names
    return {names[p]: p for group in optimizer.param_groups for p in group["params"] if p in names}


def _broadcast(grads: list[Tensor], root: int, everyone: ProcessSet) -> None:
    name = "gradients for ranks in join()"
    start.broadcast(grads, root, name=name, process_set=everyone, in_place=True).wait()


def send_step(optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """On the active ranks: have the joined ones take the step that is about to be taken here."""
    options = optimizer._options
    task = functools.partial(_take_step, _identity(optimizer._tracker))
    root = call_meeting(options.process_set, task)
    grads = {name: p.grad for name, p in sorted(_by_name(optimizer).items()) if p.grad is not None}
    own = ("params", "param_names", *options.local_options)
    step = _Step(
        args,
        kwargs,
        [{k: v for k, v in group.items() if k not in own} for group in optimizer.param_groups],
        {name: value for name, value in vars(optimizer).items() if name in _FROM_SCALER},
        [name for name, grad in grads.items() if not grad.is_sparse],
        {name: grad.cpu() for name, grad in grads.items() if grad.is_sparse},
    )
    step = share(step, root, "step for ranks in join()", options.process_set)
    _broadcast([grads[name] for name in step.dense], root, options.process_set)


def _take_step(identity: tuple[Any, ...], root: int) -> None:
    optimizer = _find(identity)
    named, everyone = _by_name(optimizer), optimizer._options.process_set
    step = share(None, root, "step for ranks in join()", everyone)
    grads = {n: torch.empty_like(named[n], dtype=named[n].grad_dtype) for n in step.dense}
    _broadcast(list(grads.values()), root, everyone)
    grads |= {name: grad.to(named[name].device) for name, grad in step.sparse.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_with_gradients(optimizer, {named[n]: g for n, g in grads.items()}))
        stack.enter_context(stepping.replaced(vars(optimizer), step.attributes))
        for group, options in zip(optimizer.param_groups, step.options, strict=True):
            stack.enter_context(stepping.replaced(group, options))
        before_writing_weights()  # No step hook runs here: those have run on the active ranks.
        optimizer._policy.update_own_rows(optimizer, step.args, step.kwargs)


@contextlib.contextmanager
def _with_gradients(optimizer: Optimizer, grads: dict[Tensor, Tensor]) -> Iterator[None]:
    before = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
    try:
        for parameter in before:
            parameter.grad = grads.get(parameter)
        yield
    finally:
        for parameter, grad in before.items():
            parameter.grad = grad


def gather_gradients(optimizer: Any, shares: list[Share]) -> list[Tensor]:
    """On the active ranks: the whole gradients that were divided before a rank joined."""
    names = [each.name for each in shares]
    task = functools.partial(_give_gradients, _identity(optimizer._tracker), names)
    call_meeting(optimizer._options.process_set, task)
    return [_whole(optimizer, each) for each in shares]


def _give_gradients(identity: tuple[Any, ...], names: list[str], root: int) -> None:
    named = _by_name(optimizer := _find(identity))
    for name in names:
        grad = named[name].grad
        _whole(optimizer, grad.share if isinstance(grad, GradientShard) else None)


def _whole(optimizer: Any, own: Share | None) -> Tensor:
    piece = own and (own.rows, own.values.cpu())
    pieces = gather_objects(piece, "gradients of ranks in join()", optimizer._policy.holders())
    if cleared := [rank for rank, theirs in pieces.items() if theirs is None]:
        raise MismatchError(
            f"Gradients that the other ranks are still accumulating were cleared on "
            f'{name_ranks(cleared)} before join(), and with shard="gradients" nobody else has '
            "that part of them. Call join() before zero_grad()."
        )
    held = [values for rows, values in pieces.values() if rows != NO_ROWS]
    return torch.cat(held) if len(held) > 1 else held[0]
