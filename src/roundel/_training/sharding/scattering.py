"""With shard="gradients": reduces each bucket during backward, and keeps only this rank's rows.

A bucket is reduce-scattered where that is possible. Otherwise, as when other hosts need the same
rows, it is allreduced and then cut. Either way backward waits until the bucket before has arrived,
since its memory is freed only then.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.compression import Cast
from roundel._collectives.handle import Handle
from roundel._errors import MismatchError
from roundel._training import internals
from roundel._training.gradients.bucket_queue import BucketQueue
from roundel._training.gradients.buckets import Bucket
from roundel._training.gradients.shard import GradientShard, Share
from roundel._training.gradients.summary import Report, Totals
from roundel._training.gradients.sync import AllreduceSync
from roundel._training.parameters import Parameters
from roundel._training.rows import take_rows
from roundel._training.sharding.joined import gather_gradients
from roundel._training.sharding.policy import Sharded


class _Arrived:
    """Takes the place of a handle, which would keep the whole gradients alive."""

    def wait(self) -> None:
        pass


def _is_uniform(bucket: Bucket) -> bool:
    return len({(p.dtype, p.grad_dtype, p.device) for p in bucket.parameters}) == 1


class ScatterQueue(BucketQueue):
    """A reduction leaves whole gradients after all if a rank is in join(), or with create_graph."""

    frees_gradients = True

    def __init__(self, policy: Sharded, parameters: Parameters, *args: Any) -> None:
        super().__init__(*args)
        self._policy, self._optimizer = policy, parameters.optimizer
        # A rank in join() would lose its rows, so this fails then, as a reduce-scatter does.
        options = dataclasses.replace(self._options, under_join=None)
        self._allreduce = AllreduceSync(self.process_set, options, self._finite, self._feedback)
        self._some_joined = self._divides = self._scatters = False
        # Each bucket that is on its way, with the buffer that is being scattered, if there is one.
        self._in_flight: dict[Bucket, Tensor | None] = {}
        self._shards: dict[Bucket, list[Tensor]] = {}  # Where such a buffer's results will be.
        self._earlier: dict[Tensor, GradientShard] = {}  # The results that this reduction adds to.

    def open(self, context: dict[str, Any]) -> None:
        super().open(context)
        self._in_flight, self._shards = {}, {}
        create_graph = internals.graph_task() != -1 and torch.is_grad_enabled()
        optimizer = self._optimizer()
        placement = self._policy.current(optimizer) if optimizer else self._policy.placement
        self._divides = not (self._some_joined or create_graph)
        self._scatters = (
            self._divides
            and placement.size == self.process_set.size()
            and isinstance(self._options.compression, Cast)
            and all(map(placement.holders.__contains__, self.buckets.parameters))
            and all(map(_is_uniform, self.buckets.all))
        )

    def send(self, bucket: Bucket, *, early: bool = False, needed: bool = False) -> None:
        for parameter in bucket.parameters:
            if isinstance(grad := parameter.grad, GradientShard):
                self._earlier[parameter] = grad
                parameter.grad, grad.share.unreduced = grad.share.unreduced, None
        if not self._divides:
            return super().send(bucket, early=early, needed=needed)
        self._await_buckets()
        super().send(bucket, early=True, needed=needed)
        if bucket in self._shards:  # The buffer has all that is needed of the gradients.
            self._substitute(bucket, self._shards[bucket])
        if not self.in_background:
            self._await_buckets()

    def _start(self, name: str, bucket: Bucket, grads: list[Tensor], blocking: bool) -> Handle[Any]:
        if not self._divides:
            return super()._start(name, bucket, grads, blocking)
        options, blocking = self._options, not self.in_background
        if not self._scatters:
            self._in_flight[bucket] = None
            return self._allreduce.start(name, bucket, grads, self._context, blocking)
        self._finite.scan(bucket.labels, bucket.in_memory_order(grads))
        packing = self._policy.packing(bucket)
        with torch.inference_mode(False):
            flat = self._in_flight[bucket] = packing.pack(grads)
            pieces = packing.own_pieces(own := torch.empty_like(packing.own_part(flat)))
            self._shards[bucket] = list(map(self._shard, bucket.parameters, pieces))
        return start.reducescatter(
            [flat],
            op=options.op,
            name=name,
            prescale=1 / options.predivide,
            postscale=options.predivide,
            compression=options.compression,
            residual=self._feedback.residual(bucket) if options.quantized else None,
            process_set=self.process_set,
            rows=packing.counts,
            outputs=[own],
            context=self._context | packing.context,
            blocking=blocking,
        )

    def _shard(self, parameter: Tensor, values: Tensor) -> Tensor:
        placement = self._policy.placement
        name, rows = placement.names[parameter], placement.rows(parameter)
        share = Share(name, values, rows, self._policy.holders, self.process_set)
        return GradientShard(share, parameter.shape)

    def _substitute(self, bucket: Bucket, results: Sequence[Tensor]) -> None:
        """Let go of the gradients that were sent. These will be put in their parameters instead."""
        sent = self.sent[bucket]
        grads, copies = list(sent.grads), {}
        for i, result in enumerate(results):
            if (grad := grads[i]) is None or grad.is_sparse:
                copies[i] = result
            else:
                grads[i] = result
        self.sent[bucket] = sent._replace(grads=grads, copies=copies)

    def _await_buckets(self) -> None:
        """Ranks whose models took different paths may send their buckets in different orders, or
        meet in another collective first. Then this rank goes on, and needs more memory for a while.
        """
        for bucket in list(self._in_flight):
            with contextlib.suppress(MismatchError):  # `finish` will meet it again.
                if self.sent[bucket].handle._wait_unless_awaited():
                    self._keep_own_rows(bucket)

    def _wait_for_buckets(self) -> None:
        super()._wait_for_buckets()
        for bucket in list(self._in_flight):
            self._keep_own_rows(bucket)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _keep_own_rows(self, bucket: Bucket) -> None:
        """The bucket has arrived."""
        del self._in_flight[bucket]
        sent, placement = self.sent[bucket], self._policy.placement
        results = self._shards.pop(bucket, [])
        for i, parameter in enumerate(() if results else bucket.parameters):
            whole = sent.copies[i] if i in sent.copies else cast(Tensor, sent.grads[i])
            placed = parameter in placement.holders
            own = take_rows(whole.detach(), placement.rows(parameter))
            results.append(self._shard(parameter, own.clone()) if placed else whole)
        for i, parameter in enumerate(bucket.parameters):
            if (earlier := self._earlier.get(parameter)) is not None:
                earlier.share.values.add_(cast(GradientShard, results[i]).share.values)
                earlier.share.zeroed, results[i] = False, earlier
        self._substitute(bucket, results)
        self.sent[bucket] = self.sent[bucket]._replace(handle=cast(Handle[Any], _Arrived()))

    def finish(self) -> Totals:
        try:
            totals = super().finish()
            self._some_joined = totals.active < self.process_set.size()
            with torch.no_grad():
                self._add_earlier()
            return totals
        finally:
            self._earlier = {}

    def _add_earlier(self) -> None:
        """Deal with the earlier results to which no bucket has added."""
        left = {p: shard for p, shard in self._earlier.items() if p.grad is not shard}
        totals: dict[Tensor, Tensor] = dict(left)
        if self._some_joined:
            totals = {p: torch.zeros_like(p, dtype=shard.dtype) for p, shard in left.items()}
            order = sorted(left, key=lambda parameter: left[parameter].share.name)
            if needed := [parameter for parameter in order if not left[parameter].share.zeroed]:
                wholes = gather_gradients(self._optimizer(), [left[p].share for p in needed])
                for parameter, whole in zip(needed, wholes, strict=True):
                    totals[parameter].copy_(whole)
        for parameter, total in totals.items():
            parameter.grad = total if parameter.grad is None else total.add_(parameter.grad)

    def _give_back(self, *, wait: bool = True) -> None:
        for bucket, flat in self._in_flight.items():  # These have failed.
            if flat is not None:
                grads = [torch.empty_like(p, dtype=flat.dtype) for p in bucket.parameters]
                self._policy.packing(bucket).unpack(flat, grads)
                self._substitute(bucket, grads)
        self._in_flight, self._shards = {}, {}
        super()._give_back(wait=wait)

    def announce(self, what: str, report: Report) -> Totals:
        self._in_flight, self._shards, self._earlier = {}, {}, {}
        return super().announce(what, report)

    def _cancel(self, name: str) -> None:
        if not self._scatters:
            return super()._cancel(name)
        nothing = [torch.empty(0, device="cpu")]
        start.reducescatter(nothing, name=name, process_set=self.process_set).wait()

    def _resolve(self, error: MismatchError) -> bool:
        """The buckets may also have failed because a rank has joined."""
        resolved = super()._resolve(error)
        with contextlib.suppress(MismatchError):
            self._some_joined = self._summary.wait().active < self.process_set.size()
        return resolved or (self._divides and self._some_joined)
