"""Runs the optimizer's own step on this rank's rows, and gathers the weights that it changed."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._collectives.process_set import ProcessSet
from roundel._training.gradients.buckets import Bucket
from roundel._training.gradients.shard import GradientShard, reduced_values
from roundel._training.rows import Rows, take_rows
from roundel._training.sharding.packing import Packing
from roundel._training.sharding.placement import Placement
from roundel._training.sharding.tiles import tiled
from roundel._training.sharding.traits import patched_step, plain_class, traits_of

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class Evaluated:
    """Stands for a closure that has run already, since it needs the whole model."""

    def __init__(self, loss: Any) -> None:
        self.loss, self._used = loss, False

    def __call__(self) -> Any:
        if self._used:
            raise RuntimeError(
                "An optimizer that calls its closure twice in one step cannot be sharded, because "
                "it needs all parameters at once. Leave out shard=."
            )
        self._used = True
        return self.loss


def own_step(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The optimizer's own step without its hooks, which should run once and see whole weights."""

    def fresh(value: Any) -> Any:
        return copy.copy(value) if isinstance(value, Evaluated) else value

    args, kwargs = list(map(fresh, args)), {key: fresh(value) for key, value in kwargs.items()}
    tiles = tiled(optimizer) if traits_of(optimizer).elementwise else contextlib.nullcontext()
    with replaced(vars(optimizer), {key: {} for key in _HOOKS}), tiles:
        if patched := patched_step(optimizer):
            return patched(*args, **kwargs)
        step: Any = plain_class(optimizer).step
        return (step.__wrapped__ if hasattr(step, "hooked") else step)(optimizer, *args, **kwargs)


@contextlib.contextmanager
def replaced(table: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    """Meanwhile `table` has these values."""
    before = {key: table[key] for key in values if key in table}
    table.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            table.pop(key, None)
        table.update(before)


def _own_gradient(grad: Tensor | None, rows: Rows) -> Tensor | None:
    if not isinstance(grad, GradientShard):
        return None if grad is None else take_rows(grad, rows)
    if grad.share.rows != rows:
        raise ValueError(
            f'The gradient of "{grad.share.name}" was divided for another optimizer. If two '
            'optimizers hold one parameter, wrap them with shard="state".'
        )
    return reduced_values(grad)


@contextlib.contextmanager
def narrowed(
    parameters: Iterable[Tensor], placement: Placement, *, with_gradients: bool = False
) -> Iterator[None]:
    """Meanwhile each of these parameters is just the rows that this rank holds."""
    wholes: list[tuple[Tensor, Tensor, Tensor | None, Tensor]] = []
    try:
        for parameter in parameters:
            rows, whole, grad = placement.rows(parameter), parameter.data, parameter.grad
            if rows or isinstance(grad, GradientShard):
                wholes.append((parameter, whole, grad, piece := take_rows(whole, rows)))
                parameter.grad, parameter.data = None, piece
                parameter.grad = _own_gradient(grad, rows) if with_gradients else None
        yield
    finally:
        for parameter, whole, grad, piece in wholes:
            if parameter.data_ptr() != piece.data_ptr():  # The optimizer has assigned to `.data`.
                piece.copy_(parameter.data)
            parameter.grad, parameter.data = None, whole
            parameter.grad = grad


class Groups:
    """Shows an optimizer only some of its parameters, each in its own group."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._groups = optimizer.param_groups
        self._places: dict[Tensor, list[tuple[int, int]]] = {}
        for number, group in enumerate(self._groups):
            for place, parameter in enumerate(group["params"]):
                self._places.setdefault(parameter, []).append((number, place))
        self.parameters = list(self._places)

    @contextlib.contextmanager
    def only(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        kept: list[list[int]] = [[] for _ in self._groups]
        for parameter in parameters:
            for number, place in self._places[parameter]:
                kept[number].append(place)
        with contextlib.ExitStack() as stack:
            for group, places in zip(self._groups, kept, strict=True):
                named = len(group.get("param_names", ())) == len(group["params"]) > 0
                keys = ["params", "param_names"] if named else ["params"]
                fewer = {key: [group[key][place] for place in places] for key in keys}
                stack.enter_context(replaced(group, fewer))
            yield


class WeightGather:
    """Sends every rank the new weights, a bucket at a time, while later buckets are updated."""

    def __init__(
        self, name: str, holders: ProcessSet, context: dict[str, Any], in_background: bool
    ) -> None:
        self._name, self._holders, self._context = name, holders, context
        self._in_background = in_background
        # Each with the flat buffer that has to be unpacked, unless the weights arrive in place.
        self._pending: deque[tuple[Handle[Any], Bucket, Packing, Tensor | None]] = deque()

    def start(self, bucket: Bucket, packing: Packing) -> None:
        if not (in_place := packing.is_in_place(bucket.parameters)):
            while sum(flat is not None for *_, flat in self._pending) > 1:  # Two buffers at most.
                self._finish_oldest()
        flat = packing.pack(bucket.parameters, only_own=True)
        handle = start.allgather(
            [packing.own_part(flat)],
            name=f"{self._name}, weights {bucket.number}",
            process_set=self._holders,
            outputs=[flat],
            rows=packing.counts,
            context=self._context | packing.context,
            blocking=not self._in_background,
        )
        self._pending.append((handle, bucket, packing, None if in_place else flat))

    def _finish_oldest(self) -> None:
        handle, bucket, packing, flat = self._pending.popleft()
        handle.wait()
        if flat is not None:
            packing.unpack(flat, bucket.parameters, skip_own=True)

    def finish(self) -> None:
        while self._pending:
            self._finish_oldest()
