"""One reduction of a plan's gradients among its ranks.

Buckets leave as they fill, in any order. When backward is over a small tally follows, from which
all ranks learn the same facts: who has no gradient for what, and what needs a second look. Every
entry is a count, so the zeros of a rank in join() change nothing.
"""

import contextlib
import enum
from collections.abc import Sequence
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from roundel._collectives.handle import Handle
from roundel._collectives.objects import gather_objects
from roundel._collectives.persistent import PersistentOperation
from roundel._collectives.start import Context
from roundel._errors import MismatchError, RoundelError, by_rank
from roundel._training.checks.finite import Watch
from roundel._training.dispatch import Dispatcher, all_go_in_place, goes_in_place
from roundel._training.options import Options
from roundel._training.plan import Bucket, Plan, Slot
from roundel._training.sparse import reduce_sparse

_GRAD = attrgetter("grad")


class _Mark(enum.IntEnum):
    """Each parameter has one word in the tally, with a 20-bit count of ranks for each of these."""

    MISSING = 1  # Its bucket carries zeros for it.
    SPARSE = 1 << 20
    LATE = 1 << 40  # More arrived after its bucket had left.

    def count(self, word: int) -> int:
        return word // self % (1 << 20)


class _Flight(NamedTuple):
    handle: Handle[Any]
    grads: Sequence[Tensor | None]  # As found.
    staged: dict[int, Tensor]  # What is reduced instead of some of them, by position.
    taken: bool  # Whether they were taken from their parameters.


def _zeros(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def _add(grad: Tensor | None, more: Tensor) -> Tensor:
    if grad is None:
        return more
    return more + grad if grad.is_sparse else grad.add_(more)


class Exchange:
    """`context` is what the ranks must agree on for their gradients to belong together."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        options: Options,
        context: dict[str, Any],
        watch: Watch,
        step: int,
    ) -> None:
        self.plan = plan
        self.late: list[Slot] = []
        self._name = name if plan.process_set is options.process_set else f"{name}, replicas"
        self._options = options
        self._context = context
        self._watch, self._step = watch, step
        self._dispatcher = Dispatcher(self._name, plan.process_set, options, context, watch, step)
        self._flights: dict[Bucket, _Flight] = {}
        self._marks: dict[int, int] = {}
        self._tally: tuple[Handle[None], NDArray[np.int64]] | None = None

    @property
    def begun(self) -> bool:
        return bool(self._flights)

    def send(self, bucket: Bucket, *, early: bool = False, needed: bool = False) -> None:
        """Start to reduce `bucket`. Unless it is `needed`, one with no gradient is held back.

        If it leaves `early`, its gradients are taken from their parameters until the end, so that
        autograd cannot add to one that is in flight.
        """
        tensors = grads = list(map(_GRAD, bucket.parameters))
        staged: dict[int, Tensor] = {}
        if not all_go_in_place(bucket, grads):
            irregular = [i for i, s in enumerate(bucket.slots) if not goes_in_place(s, grads[i])]
            empty = {i for i in irregular if not self._travels_dense(bucket.slots[i], grads[i])}
            if len(empty) == len(grads) and not needed:
                return
            for i in irregular:
                staged[i] = _zeros(bucket.parameters[i])
                if i not in empty:
                    staged[i].add_(grads[i].detach())
            tensors = [staged.get(i, grad) for i, grad in enumerate(grads)]
        handle = self._dispatcher.send(bucket, tensors, blocking=not early)
        self._flights[bucket] = _Flight(handle, grads, staged, early)
        if early:
            for parameter in bucket.parameters:
                parameter.grad = None

    def _travels_dense(self, slot: Slot, grad: Tensor | None) -> bool:
        dense = grad is not None and (not grad.is_sparse or self._options.sparse_as_dense)
        self._marks[slot.index] = 0 if dense else _Mark.MISSING
        if grad is not None and not dense:
            self._marks[slot.index] += _Mark.SPARSE
            self._watch.scan(self._step, [slot.name], [grad._values()])
        elif grad is not None and grad.is_sparse:
            self._marks[slot.index] += _Mark.SPARSE
        return dense

    def send_rest(self) -> None:
        """Backward is over: start what has not left yet."""
        for bucket in self.plan.buckets:
            if (flight := self._flights.get(bucket)) is None:
                for slot in bucket.slots if self._marks else ():
                    self._marks.pop(slot.index, None)  # From an attempt that was held back.
                self.send(bucket)
            elif flight.taken and set(map(type, map(_GRAD, bucket.parameters))) != {NoneType}:
                for slot in bucket.slots:
                    if (grad := slot.parameter.grad) is not None:
                        self._marks[slot.index] = self._marks.get(slot.index, 0) + _Mark.LATE
                        self._watch.scan(self._step, [slot.name], [grad.to_dense()])

    def send_tally(self, counts: Sequence[int], *, backward: str = "ended") -> None:
        """Start the tally. The caller's `counts` are summed along with it."""
        plan = self.plan
        words = np.zeros(len(plan.slots) + 1 + len(counts), np.int64)
        words[len(plan.slots) :] = 1, *counts
        if self._marks:
            words[list(self._marks)] = list(self._marks.values())
        tensors = [torch.from_numpy(words)]
        if not plan.tally or plan.tally.name != self._name:
            plan.tally = PersistentOperation.allreduce(
                tensors, self._name, plan.process_set, "sum", under_join="active"
            )
        context: Context = self._context | {"backward": backward, "the parameters": plan.digest}
        self._tally = plan.tally.start(tensors, context, blocking=True), words

    def finish(self) -> tuple[int, list[int]]:
        """Leave the results in the parameters. Returns the active ranks and the summed counts."""
        assert self._tally is not None
        try:
            handle, tally = self._tally
            handle.wait()
            slots = self.plan.slots
            active, *counts = tally[len(slots) :].tolist()
            marks = {int(i): int(tally[i]) for i in tally[: len(slots)].nonzero()[0]}
            unused = {i for i, word in marks.items() if _Mark.MISSING.count(word) == active}
            for bucket in self.plan.buckets:
                if bucket not in self._flights and any(s.index not in unused for s in bucket.slots):
                    self.send(bucket, needed=True)
            for flight in self._flights.values():
                flight.handle.wait()
        except MismatchError as error:
            raise self._explain(error) from None
        except RoundelError:
            self._give_back()
            raise
        with torch.no_grad():
            self._land(marks, unused)
        return active, counts

    def _land(self, marks: dict[int, int], unused: set[int]) -> None:
        slots, as_dense = self.plan.slots, self._options.sparse_as_dense
        self.late = [slots[i] for i, word in marks.items() if _Mark.LATE.count(word)]
        extras = {slot: slot.parameter.grad if self._is_late(slot) else None for slot in self.late}
        sparse: dict[Slot, Tensor | None] = {
            slots[i]: None for i, word in marks.items() if _Mark.SPARSE.count(word)
        }
        for slot in sparse:
            grad = slot.parameter.grad
            if grad is not None and grad.is_sparse and not as_dense and not self._is_late(slot):
                sparse[slot], slot.parameter.grad = grad, None
        for bucket, (_, grads, staged, taken) in self._flights.items():
            if taken:
                for parameter, grad in zip(bucket.parameters, grads, strict=True):
                    parameter.grad = grad
            for i, result in staged.items():
                slot, grad = bucket.slots[i], grads[i]
                if grad is not None and not grad.is_sparse:
                    grad.copy_(result)  # It may be a view of a buffer that the user keeps.
                    continue
                slot.parameter.grad = None if slot.index in unused else result
                if grad is not None:
                    sparse[slot] = grad
        for slot, grad in sparse.items():
            parameter = slot.parameter
            if as_dense:
                assert parameter.grad is not None
                parameter.grad = parameter.grad.to_sparse(1)
            else:
                name = f"{self._name}, {slot.name}"
                total = reduce_sparse(grad, parameter, name, self.plan.process_set, self._options)
                parameter.grad = _add(parameter.grad, total)
        if extras:
            totals = [_zeros(slot.parameter) for slot in extras]
            for total, extra in zip(totals, extras.values(), strict=True):
                if extra is not None:
                    total.add_(extra)
            self._dispatcher.reduce(totals, "late gradients", blocking=True).wait()
            for slot, total in zip(extras, totals, strict=True):
                before = slot.parameter.grad
                if before is not None and before.is_sparse:
                    total = total.to_sparse(before.sparse_dim())
                slot.parameter.grad = _add(before, total)

    def _is_late(self, slot: Slot) -> bool:
        return bool(_Mark.LATE.count(self._marks.get(slot.index, 0)))

    def _give_back(self) -> None:
        """After a failure: wait until nothing is in flight, and return what was taken."""
        for bucket, flight in self._flights.items():
            with contextlib.suppress(RoundelError):
                flight.handle.wait()
            if flight.taken:
                for parameter, grad in zip(bucket.parameters, flight.grads, strict=True):
                    parameter.grad = grad

    def _drain(self) -> dict[int, dict[str, str]]:
        """End the buckets that only some ranks have sent. Returns each rank's parameters."""
        sent = {bucket.number for bucket in self._flights}
        everyone = gather_objects(
            (sent, self.plan.description), self._name, self.plan.process_set, skip_joined=True
        )
        unanswered = set().union(*(numbers for numbers, _ in everyone.values())) - sent
        for number in sorted(unanswered):
            with contextlib.suppress(MismatchError):
                self._dispatcher.reduce([torch.empty(0)], f"bucket {number}", blocking=True).wait()
        self._give_back()
        return {rank: description for rank, (_, description) in everyone.items()}

    def _explain(self, error: MismatchError) -> MismatchError:
        described = self._drain()
        for name in dict.fromkeys(name for table in described.values() for name in table):
            values = {
                rank: table.get(name, "frozen or absent") for rank, table in described.items()
            }
            if len(set(values.values())) > 1:
                return MismatchError(
                    f'{self._name}: the parameter "{name}" differs across ranks.\n'
                    f"{by_rank(values)}\n"
                    "Build the same model on every rank, and unfreeze or add parameters on all."
                )
        return error

    def cancel(self, counts: Sequence[int]) -> None:
        """Backward raised: drop what is in flight. It is an error unless all ranks do this."""
        self.send_tally(counts, backward="raised an exception")
        assert self._tally is not None
        self._flights = {b: flight._replace(taken=False) for b, flight in self._flights.items()}
        try:
            self._tally[0].wait()
        finally:
            self._drain()
