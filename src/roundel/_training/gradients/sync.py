"""A gradient sync is the collective that turns a bucket of one rank's gradients into the result."""

from typing import Any, Protocol

from torch import Tensor

from roundel._collectives import start
from roundel._collectives.compression import Cast
from roundel._collectives.handle import Handle
from roundel._collectives.persistent import PersistentOperation, plain
from roundel._collectives.process_set import ProcessSet
from roundel._collectives.start import Context
from roundel._kernels.reduction import FLOAT_TYPES
from roundel._training.checks.finite import FiniteCheck
from roundel._training.gradients.buckets import Bucket
from roundel._training.gradients.feedback import ErrorFeedback
from roundel._training.options import Options


class GradientSync(Protocol):
    def start(
        self, name: str, bucket: Bucket, grads: list[Tensor], context: Context, blocking: bool
    ) -> Handle[Any]:
        """Start to overwrite `grads`, which are dense and laid out as the bucket's parameters are.

        `context` holds what the ranks must agree on for their gradients to belong together. With
        `blocking`, the caller will wait at once.
        """


class AllreduceSync:
    """Every rank gets the whole sum or average. `finite` sees the gradients as they leave."""

    def __init__(
        self,
        process_set: ProcessSet,
        options: Options,
        finite: FiniteCheck,
        feedback: ErrorFeedback,
    ) -> None:
        self._options = options
        self._finite = finite
        self._feedback = feedback
        self._operations: dict[str, tuple[tuple[str, ...], PersistentOperation]] = {}
        self._arguments: dict[str, Any] = {
            "process_set": process_set,
            "op": options.op,
            "prescale": 1 / options.predivide,
            "postscale": options.predivide,
            "under_join": options.under_join,
        }

    def start(
        self, name: str, bucket: Bucket, grads: list[Tensor], context: Context, blocking: bool
    ) -> Handle[Any]:
        labels, operation = self._operations.get(name, ((), None))
        if operation is None or labels is not bucket.labels or not operation.fits(grads):
            operation = self._prepare(name, bucket, grads)
        residual = self._feedback.residual(bucket) if self._options.quantized else None
        if operation and operation.on_one_gpu:  # The kernel that packs them checks them too.
            flags = self._finite.flags_for(bucket.labels)
            return operation.start(
                grads, context, blocking=blocking, flags=flags, residual=residual
            )
        views = bucket.in_memory_order(grads) if bucket.axes else grads
        self._finite.scan(bucket.labels, views)
        if operation:
            return operation.start(views, context, blocking=blocking, residual=residual)
        return start.allreduce(
            views,
            name=name,
            compression=self._options.compression,
            residual=residual,
            in_place=True,
            labels=bucket.labels,
            context=context,
            blocking=blocking,
            **self._arguments,
        )

    def _prepare(
        self, name: str, bucket: Bucket, grads: list[Tensor]
    ) -> PersistentOperation | None:
        """There is none for complex numbers, or for a compressor of the user's own."""
        cast = self._options.compression
        real = FLOAT_TYPES.issuperset(grad.dtype for grad in grads)
        if not (isinstance(cast, Cast) and real and plain(grads)):
            return None
        views, labels = bucket.in_memory_order(grads), bucket.labels
        operation = PersistentOperation.allreduce(
            views, name, wire=cast.dtype, labels=labels, **self._arguments
        )
        self._operations[name] = labels, operation
        return operation
