"""Finds gradients that a script has changed since their reduction, and not alike on every rank."""

import weakref
from operator import attrgetter, call

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._training.checks.replicas import and_more, checksums_by_name, differing
from roundel._training.gradients.bucket_queue import BucketQueue
from roundel._training.gradients.shard import GradientShard

_GRAD, _VERSION = attrgetter("grad"), attrgetter("_version")


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return list(filter(torch.is_tensor, map(_GRAD, parameters)))


class Edits:
    """Gradients are compared only if one has been replaced or has a new version, or when asked.

    An edit through `.data` leaves no such trace. So once any edits have differed, all are compared.
    """

    def __init__(self) -> None:
        self.several = False  # Whether the last reduction served other optimizers too.
        self._wanted = self._habitual = self._together = False
        self._noted: tuple[list[weakref.ref[Tensor]], list[int]] | None = None

    def note(self, parameters: list[Tensor], together: bool) -> None:
        """The gradients are reduced. `together`: all ranks reduced for the same optimizers."""
        self._together, self._noted = together, None
        if self._wanted or not together:
            grads = _gradients(parameters)
            self._noted = list(map(weakref.ref, grads)), list(map(_VERSION, grads))

    def _changed(self, grads: list[Tensor]) -> bool:
        if self._noted is None:
            return True
        same = list(map(id, map(call, self._noted[0]))) == list(map(id, grads))
        return not same or self._noted[1] != list(map(_VERSION, grads))

    def find(self, queue: BucketQueue, number: int, anyway: bool) -> str | None:
        """Words for the parameters whose gradients differ, if any. Every rank must call this.

        Ranks that synchronize several optimizers in different orders meet here with different
        optimizers' `number`, and then compare nothing.
        """
        self._wanted, name = True, f"{queue.name}, synchronize()"
        compare = self._habitual or self._changed(_gradients(queue.buckets.parameters))
        # Otherwise a peer may be held in backward() until this rank has synchronized another
        # optimizer too. Then nothing may wait for it unless the script has surely made an edit.
        if self._together:
            asking = start.allreduce(
                [torch.tensor([compare or anyway, number, -number], device="cpu")],
                op="max",
                name="optimizers, synchronize()" if self.several else name,
                process_set=queue.process_set,
                blocking=True,
            )
            wanted, most, least = asking.wait()[0].tolist()
            compare = wanted and most == -least
        if not compare:
            return None
        named = ((name, parameter.grad) for name, parameter in queue.buckets.named.items())
        grads = [(n, g) for n, g in named if g is not None and not isinstance(g, GradientShard)]
        everyone = gather_objects(
            checksums_by_name(grads), name, queue.process_set, skip_joined=True
        )
        self.note(queue.buckets.parameters, self._together)
        if names := differing(everyone.values()):
            self._habitual = True
            return and_more(names)
        return None
