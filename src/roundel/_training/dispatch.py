"""Hands dense gradients to the engine, by the quickest way that they allow."""

from operator import attrgetter
from typing import Any

from torch import Tensor

from roundel._collectives import start
from roundel._collectives.compression import Cast
from roundel._collectives.handle import Handle
from roundel._collectives.persistent import PersistentOperation, plain
from roundel._collectives.process_set import ProcessSet
from roundel._kernels.flags import Flags
from roundel._kernels.reduction import FLOAT_TYPES
from roundel._training.checks.finite import Watch
from roundel._training.internals import unshared
from roundel._training.options import Options
from roundel._training.plan import Bucket, Slot

_IS_SPARSE = attrgetter("is_sparse")


def goes_in_place(slot: Slot, grad: Tensor | None) -> bool:
    # Autograd may share a gradient's memory with another, or with one that it still reads.
    if grad is None or grad.is_sparse or not unshared([grad]):
        return False
    return (grad.permute(slot.axes) if slot.axes else grad).is_contiguous()


def all_go_in_place(bucket: Bucket, grads: list[Tensor]) -> bool:
    """The usual case of `goes_in_place`, without a Python call for each gradient."""
    dense = set(map(type, grads)) == {Tensor} and not any(map(_IS_SPARSE, grads))
    return dense and unshared(grads) and bucket.laid_out_as_usual(grads)


class Dispatcher:
    """For one reduction. What it sends of a bucket, the `watch` looks at."""

    def __init__(
        self,
        name: str,
        process_set: ProcessSet,
        options: Options,
        context: dict[str, Any],
        watch: Watch,
        step: int,
    ) -> None:
        self._name, self._process_set, self._options = name, process_set, options
        self._context, self._watch, self._step = context, watch, step

    def reduce(self, tensors: list[Tensor], what: str, **more: Any) -> Handle[Any]:
        options = self._options
        return start.allreduce(
            tensors,
            op=options.op,
            name=f"{self._name}, {what}",
            prescale=1 / options.predivide,
            postscale=options.predivide,
            compression=options.compression,
            process_set=self._process_set,
            in_place=True,
            under_join=options.under_join,
            context=self._context,
            **more,
        )

    def send(self, bucket: Bucket, tensors: list[Tensor], *, blocking: bool) -> Handle[Any]:
        """Each of `tensors` must go in place."""
        watch, what = self._watch, f"bucket {bucket.number}"
        routine = self._routine(bucket, tensors, what) if plain(tensors) else None
        if routine and routine.on_one_gpu:
            flags = Flags(len(tensors)) if watch.looking else None
            handle = routine.start(tensors, self._context, blocking=blocking, flags=flags)
            if flags:
                watch.expect(self._step, bucket.labels, flags)
            return handle
        views = bucket.in_memory_order(tensors)
        watch.scan(self._step, bucket.labels, views)
        if routine:
            return routine.start(views, self._context, blocking=blocking)
        return self.reduce(views, what, labels=bucket.labels, blocking=blocking)

    def _routine(
        self, bucket: Bucket, tensors: list[Tensor], what: str
    ) -> PersistentOperation | None:
        """There is none for complex numbers, or for a compressor of the user's own."""
        name = f"{self._name}, {what}"
        if (routine := bucket.routine) and routine.name == name and routine.fits(tensors):
            return routine
        options, cast = self._options, self._options.compression
        if not isinstance(cast, Cast) or not FLOAT_TYPES.issuperset(t.dtype for t in tensors):
            return None
        bucket.routine = PersistentOperation.allreduce(
            bucket.in_memory_order(tensors),
            name,
            self._process_set,
            options.op,
            1 / options.predivide,
            options.predivide,
            wire=cast.dtype,
            under_join=options.under_join,
            labels=bucket.labels,
        )
        return bucket.routine
