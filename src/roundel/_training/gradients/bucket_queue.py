"""The buckets of one process set on their way, from the first to leave until the results are in.

Buckets leave as they fill, in any order. When backward is over the summary follows, from which all
ranks learn who has no gradient for what, and which gradients need a second collective.
"""

import contextlib
from collections.abc import Sequence
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._errors import MismatchError, RoundelError, by_rank
from roundel._training.checks.finite import FiniteCheck
from roundel._training.checks.replicas import differing
from roundel._training.gradients.accumulation import Accumulation
from roundel._training.gradients.buckets import Bucket, Buckets, Entry
from roundel._training.gradients.feedback import ErrorFeedback
from roundel._training.gradients.shard import GradientShard
from roundel._training.gradients.sparse import reduce_sparse
from roundel._training.gradients.summary import Mark, Report, Summary, Totals
from roundel._training.gradients.sync import AllreduceSync, GradientSync
from roundel._training.options import Options

_GRAD = attrgetter("grad")


class _Sent(NamedTuple):
    handle: Handle[Any]
    grads: Sequence[Tensor | None]  # As they were found.
    copies: dict[int, Tensor]  # What is reduced in the place of some of them, by position.
    taken: bool  # Whether they were taken from their parameters.


def _dense_copy(parameter: Tensor, grad: Tensor | None) -> Tensor:
    """`grad`, or zeros, laid out as `parameter` is."""
    with torch.inference_mode(False):
        zeros = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        return zeros if grad is None else zeros.add_(grad.detach())


def _add(grad: Tensor | None, more: Tensor) -> Tensor:
    if grad is None:
        return more
    return more + grad if grad.is_sparse else grad.add_(more)


class BucketQueue:
    """For each reduction: `open`, `send` for any bucket that is full, `send_rest`, and `finish`."""

    frees_gradients = False  # Whether it saves memory to send buckets during backward.

    def __init__(
        self,
        name: str,
        process_set: ProcessSet,
        buckets: Buckets,
        options: Options,
        finite: FiniteCheck,
        accumulation: Accumulation,
        feedback: ErrorFeedback,
    ) -> None:
        self.name = name
        self.process_set = process_set
        self.buckets = buckets
        self.repeated: set[int] = set()  # Parameters that have had several gradients in a pass.
        self.sent: dict[Bucket, _Sent] = {}
        self.in_background = False  # Whether it pays to communicate while computing.
        self._options = options
        self._finite = finite
        self._accumulation = accumulation
        self._feedback = feedback
        self._sync: GradientSync = AllreduceSync(process_set, options, finite, feedback)
        self._summary = Summary(name, process_set, len(buckets.entries))
        self._marks: dict[int, int] = {}
        self._context: dict[str, Any] = {}
        self._report = Report()

    def open(self, context: dict[str, Any]) -> None:
        """`context` holds what the ranks must agree on for their gradients to belong together."""
        self._context = context | {"the parameters": self.buckets.digest}
        self.sent, self._marks = {}, {}

    def send(self, bucket: Bucket, *, early: bool = False, needed: bool = False) -> None:
        """Start to reduce `bucket`. Unless it is `needed`, one with no gradient is held back.

        If it leaves `early`, its gradients are taken from their parameters until the end, so that
        autograd cannot add to one that is in flight.
        """
        if self._accumulation.in_use:
            self._accumulation.set_aside(bucket.parameters)
        tensors = grads = list(map(_GRAD, bucket.parameters))
        copies: dict[int, Tensor] = {}
        if irregular := bucket.irregular(grads):
            empty = {i for i in irregular if not self._mark(bucket.entries[i], grads[i])}
            if len(empty) == len(grads) and not needed:
                return
            for i in irregular:
                copies[i] = _dense_copy(bucket.parameters[i], None if i in empty else grads[i])
            tensors = [copies.get(i, grad) for i, grad in enumerate(grads)]
        name = f"{self.name}, bucket {bucket.number}"
        handle = self._start(name, bucket, tensors, not early)
        self.sent[bucket] = _Sent(handle, grads, copies, early)
        if early:
            for parameter in bucket.parameters:
                parameter.grad = None

    def _start(self, name: str, bucket: Bucket, grads: list[Tensor], blocking: bool) -> Handle[Any]:
        return self._sync.start(name, bucket, grads, self._context, blocking)

    def _mark(self, entry: Entry, grad: Tensor | None) -> bool:
        """Note an irregular gradient for the summary. Returns whether it travels in its bucket."""
        dense = grad is not None and (not grad.is_sparse or self._options.sparse_as_dense)
        self._marks[entry.index] = 0 if dense else Mark.MISSING
        if grad is not None and grad.is_sparse:
            self._marks[entry.index] += Mark.SPARSE
            if not dense:
                self._finite.scan([entry.name], [grad._values()])
        return dense

    def send_rest(self) -> None:
        """Backward is over: start the buckets that have not left yet."""
        for bucket in self.buckets.all:
            if (sent := self.sent.get(bucket)) is None:
                for entry in bucket.entries if self._marks else ():
                    self._marks.pop(entry.index, None)  # From an attempt that was held back.
                self.send(bucket)
            elif sent.taken and set(map(type, map(_GRAD, bucket.parameters))) != {NoneType}:
                for entry in bucket.entries:
                    if (grad := entry.parameter.grad) is not None:
                        self._marks[entry.index] = self._marks.get(entry.index, 0) + Mark.LATE
                        self._finite.scan([entry.name], [grad.to_dense()])

    def send_summary(self, report: Report, backward: str = "ended") -> None:
        self._report = report
        self._summary.start(report, self._marks, self._context | {"backward": backward})

    def finish(self) -> Totals:
        """Wait, and leave the results in the parameters."""
        try:
            totals = self._summary.wait()
            if len(self.sent) < len(self.buckets.all):
                unused = _unused(totals)
                for bucket in self.buckets.all:
                    if bucket not in self.sent and any(
                        e.index not in unused for e in bucket.entries
                    ):
                        self.send(bucket, needed=True)
            self._wait_for_buckets()
        except MismatchError as error:
            if self._resolve(error):
                return self._send_again()
            raise
        except RoundelError:
            self._give_back()
            raise
        if totals.marks or self._marks:
            with torch.no_grad():
                self._place_irregular(totals)
        else:
            self._give_back(wait=False)
        return totals

    def _wait_for_buckets(self) -> None:
        for sent in self.sent.values():
            sent.handle.wait()

    def _give_back(self, *, wait: bool = True) -> None:
        """Return the gradients that were taken, once nothing is in flight."""
        for bucket, sent in self.sent.items():
            if wait:
                with contextlib.suppress(RoundelError):
                    sent.handle.wait()
            if sent.taken:
                for parameter, grad in zip(bucket.parameters, sent.grads, strict=True):
                    parameter.grad = grad
        self.sent = {}

    def _place_irregular(self, totals: Totals) -> None:
        """Some gradients were missing, sparse, late, or reduced in a copy."""
        entries, as_dense = self.buckets.entries, self._options.sparse_as_dense
        unused = _unused(totals)
        own_late = {entries[i] for i, word in self._marks.items() if Mark.LATE.count(word)}
        late: dict[Entry, Tensor | None] = {}
        sparse: dict[Entry, Tensor | None] = {}
        for index, word in totals.marks.items():
            entry, grad = entries[index], entries[index].parameter.grad
            if Mark.LATE.count(word):
                late[entry] = grad if entry in own_late else None
            if Mark.SPARSE.count(word):
                sparse[entry] = None
                if grad is not None and grad.is_sparse and not as_dense and entry not in own_late:
                    sparse[entry], entry.parameter.grad = grad, None
        everything = self.sent
        self._give_back(wait=False)
        for bucket, sent in everything.items():
            for i, result in sent.copies.items():
                entry, grad = bucket.entries[i], sent.grads[i]
                if grad is not None and not grad.is_sparse:
                    grad.copy_(result)  # It may be a view of a buffer that the user keeps.
                    continue
                entry.parameter.grad = None if entry.index in unused else result
                if grad is not None:
                    sparse[entry] = grad
        for entry, grad in sparse.items():
            parameter = entry.parameter
            if as_dense:
                if parameter.grad is not None and not isinstance(parameter.grad, GradientShard):
                    parameter.grad = parameter.grad.to_sparse(1)
            else:
                name = f"{self.name}, {entry.name}"
                total = reduce_sparse(grad, parameter, name, self.process_set, self._options)
                parameter.grad = _add(parameter.grad, total)
        if late:
            self._add_late(late)

    def _add_late(self, late: dict[Entry, Tensor | None]) -> None:
        """Reduce what arrived after its bucket had left. Next time, that bucket will wait."""
        self.repeated.update(id(entry.parameter) for entry in late)
        sums = [_dense_copy(entry.parameter, grad) for entry, grad in late.items()]
        name = f"{self.name}, late gradients"
        self._sync.start(name, Bucket(-1, list(late)), sums, self._context, True).wait()
        for entry, total in zip(late, sums, strict=True):
            before = entry.parameter.grad
            if before is not None and before.is_sparse:
                total = total.to_sparse(before.sparse_dim())
            entry.parameter.grad = _add(before, total)

    def announce(self, what: str, report: Report) -> Totals:
        """Send a summary that says `what` has happened, and drop any buckets that are in flight.

        A rank that is reducing gradients meanwhile gets an error, as this one does.
        """
        self.sent = {bucket: sent._replace(taken=False) for bucket, sent in self.sent.items()}
        self.send_summary(report, what)
        try:
            totals = self._summary.wait()
        except MismatchError as error:
            if self._resolve(error):
                self.open(self._context)
                return self.announce(what, report)
            raise
        self._drain()
        return totals

    def _drain(self) -> dict[int, tuple[set[int], list[str], dict[str, str]]]:
        """End the buckets that only some ranks have sent. Returns what each rank holds."""
        sent = {bucket.number for bucket in self.sent}
        own = sent, list(self.buckets.named), self.buckets.description
        everyone = gather_objects(own, self.name, self.process_set, skip_joined=True)
        for number in sorted(set().union(*(theirs[0] for theirs in everyone.values())) - sent):
            with contextlib.suppress(MismatchError):
                self._cancel(f"{self.name}, bucket {number}")
        self._give_back()
        return everyone

    def _cancel(self, name: str) -> None:
        """Answer a bucket with an operation that does not match it, so that it fails everywhere."""
        nothing = [torch.empty(0, device="cpu")]
        start.allreduce(nothing, name=name, process_set=self.process_set).wait()

    def _resolve(self, error: MismatchError) -> bool:
        """Name a parameter that differs, or else settle on one order. Returns whether it did."""
        everyone = self._drain()
        described = {rank: theirs[2] for rank, theirs in everyone.items()}
        if names := differing(described.values()):
            values = {r: table.get(names[0], "frozen or absent") for r, table in described.items()}
            raise MismatchError(
                f'{self.name}: the parameter "{names[0]}" differs across ranks.\n'
                f"{by_rank(values)}\n"
                "Build the same model on every rank, and unfreeze or add parameters on all."
            ) from None
        first, *others = (theirs[1] for theirs in everyone.values())
        if all(order == first for order in others):
            return False
        self.buckets = Buckets([(name, self.buckets.named[name]) for name in first], self._options)
        return True

    def _send_again(self) -> Totals:
        """No bucket was reduced, since the ranks had listed their parameters in other orders."""
        self.open(self._context)
        self.send_rest()
        self.send_summary(self._report)
        return self.finish()


def _unused(totals: Totals) -> set[int]:
    """The indices of the parameters for which no rank has a dense gradient."""
    return {i for i, word in totals.marks.items() if Mark.MISSING.count(word) == totals.active}
