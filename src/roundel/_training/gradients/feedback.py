"""The residuals of an optimizer that compresses to 8 or 4 bits, and when they count.

A reduction's rounding error is owed to the weights only if an update uses that reduction. So it is
pending until `step()`, and is forgotten if the gradients are cleared first. Backward passes that
accumulate build on each other's residuals.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from roundel._engine.request import hash64
from roundel._kernels.residual import Residual
from roundel._training.gradients.accumulation import is_cleared
from roundel._training.gradients.buckets import Bucket
from roundel._training.internals import add_hook


def _before_accumulating(reference: "weakref.ref[ErrorFeedback]", _: Tensor) -> None:
    if not is_dynamo_compiling() and (feedback := reference()):
        feedback.notice_clearing()


@functools.lru_cache(maxsize=1024)
def _key(labels: tuple[str, ...]) -> str:
    """A bucket is known by its parameters' names, which last longer than its number does."""
    return f"{hash64(repr(labels).encode()):016x}"


class ErrorFeedback:
    def __init__(self) -> None:
        self._residuals: dict[str, Residual] = {}
        self._followed: set[str] = set()
        self._parameters: list[Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self._awaits_step = False  # Whether the parameters hold results that no step has used.

    def follow(self, buckets: Sequence[Bucket]) -> None:
        """Watch the gradients of these buckets. The next step forgets any others' residuals."""
        self._followed = {_key(bucket.labels) for bucket in buckets}
        self._parameters = [p for bucket in buckets for p in bucket.parameters]
        for handle in self._hooks:
            handle.remove()
        hook = functools.partial(_before_accumulating, weakref.ref(self))
        self._hooks = [add_hook(p, Tensor.register_hook, hook) for p in self._parameters]

    def __del__(self) -> None:
        for handle in self._hooks:
            handle.remove()

    def residual(self, bucket: Bucket) -> Residual:
        return self._residuals.setdefault(_key(bucket.labels), Residual())

    def reduced(self) -> None:
        """A reduction has ended, and its results are in the parameters."""
        self._awaits_step = True

    def notice_clearing(self) -> None:
        """More gradients are coming. The model's `zero_grad()` goes unseen, but it shows."""
        awaited, self._awaits_step = self._awaits_step, False
        if awaited and all(is_cleared(parameter.grad) for parameter in self._parameters):
            self.discard()

    def commit(self, skipped: Tensor | None = None) -> None:
        """An update uses the gradients, unless GradScaler's flag `skipped` is set."""
        self._awaits_step = False
        for key, residual in list(self._residuals.items()):
            if residual.is_pending:
                residual.commit(skipped)
            elif key not in self._followed:
                del self._residuals[key]

    def discard(self) -> None:
        """The gradients will not be used."""
        self._awaits_step = False
        for residual in self._residuals.values():
            residual.discard()

    def state_dict(self) -> dict[str, Any]:
        """This rank's own. Each residual carries the format's version."""
        return {key: residual.state_dict() for key, residual in self._residuals.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        residuals = {key: Residual() for key in state}
        for key, residual in residuals.items():
            residual.load_state_dict(state[key])
        self._residuals, self._awaits_step = residuals, False
