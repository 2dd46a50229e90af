"""What a rank asks the engine for, and the part of it on which all ranks must agree."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from roundel._kernels.flags import Flags
    from roundel._kernels.packing import PaddedList

# Operations pair up by a 64-bit key: one of these two, a count of unnamed calls, or a name's
# hash with the top bit set.
JOIN_KEY, LEAVE_KEY, FIRST_UNNAMED_KEY = 1, 2, 16
MAX_NAME_LENGTH = 4096

Form = tuple[tuple[int | None, ...], torch.dtype, str]
"""A tensor's shape (None where ranks may differ), dtype and kind of device."""


class Spec(NamedTuple):
    """Everything about an operation that must be equal on all ranks."""

    kind: str
    forms: tuple[Form, ...] = ()
    op: str | None = None  # average, sum, adasum, min, max or product
    prescale: float = 1.0
    postscale: float = 1.0
    root: int | None = None  # A rank of the job, not a position in the group.
    wire: torch.dtype | None = None  # The compression.
    result: torch.dtype | None = None  # The dtype of a reduction's outputs, if not the inputs'.
    rows: tuple[int, ...] | None = None  # Each rank's share of a reducescatter, if not even.
    # While ranks are in join(): an average is over the "active" ranks or over "all"; an
    # allgather with either value gets no rows from them. None makes the operation an error.
    under_join: str | None = None
    labels: tuple[str, ...] = ()  # A name for each tensor, for messages.


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


@functools.lru_cache(maxsize=1024)
def digest_of(spec: Spec) -> int:
    """The number that stands for a spec, so that it is spelled out only when ranks differ."""
    return hash64(repr(spec).encode())


def _digest_of_context(context: dict[str, int | str] | None) -> int:
    return hash64(repr(context).encode()) if context else 0


def key_of(kind: str, name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"{kind}: a name must be a string, not {type(name).__name__}.")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{kind}: the name {name[:40]!r}... has {len(name):,} characters; "
            f"the limit is {MAX_NAME_LENGTH:,}."
        )
    return hash64(f"{kind}:{name}".encode(errors="surrogatepass")) | 1 << 63


def label_of(kind: str, name: str | None, key: int) -> str:
    """How messages refer to an operation."""
    if name is not None:
        return f'{kind} "{name}"'
    return kind if key < FIRST_UNNAMED_KEY else f"{kind} (unnamed call {key - FIRST_UNNAMED_KEY})"


class Ordering(Protocol):
    """Orders a request on CUDA tensors against the caller's streams."""

    def follow(self, request: "Request") -> None:
        """Put the current stream behind the request."""


class Request:
    """One rank's part in one operation.

    `inputs` and `outputs` are contiguous and outside autograd. The engine allocates the outputs
    of allgather and alltoall, whose sizes only it can learn. `context` holds further values
    that ranks must agree on but that change from call to call, such as a step's number.
    """

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        inputs: Sequence[Tensor] = (),
        outputs: Sequence[Tensor] = (),
        *,
        splits: Sequence[int] = (),
        context: dict[str, int | str] | None = None,
    ) -> None:
        self.spec = spec
        self.name = name
        self.key = 0 if name is None else key_of(spec.kind, name)  # The engine numbers the rest.
        self.inputs = inputs
        self.outputs = outputs
        self.splits = splits
        self.context = context or {}
        self.digest = digest_of(spec) ^ _digest_of_context(context)

        # For an allreduce in place on one GPU: its tensors as the packer takes them, and where to
        # note those that are not finite. In a bundle, a tensor's axes may be stored in any order.
        self.bundle: PaddedList | None = None
        self.flags: Flags | None = None
        self.fence: Ordering | None = None  # If it has CUDA tensors; then `done` means queued.
        self.done = False
        self.error: BaseException | None = None
        self.absent: Sequence[int] = ()  # Positions of the ranks that were in join().
        # allgather: each tensor's rows by rank. alltoall: rows received from each rank.
        # join: the rank that joined last.
        self.answer: Any = None

    def again(self, tensors: Sequence[Tensor], context: dict[str, int | str] | None) -> "Request":
        """A copy, in place on `tensors`, of a request that has no context and is not submitted."""
        request = object.__new__(Request)
        vars(request).update(vars(self))
        request.inputs = request.outputs = tensors
        request.context = context or {}
        request.digest ^= _digest_of_context(context)
        return request

    def unbundle(self) -> None:
        """Make it a request like any other."""
        if self.bundle:
            self.inputs = self.outputs = [
                t if t.is_contiguous() else t.as_strided((t.numel(),), (1,)) for t in self.inputs
            ]
            self.bundle = None

    @property
    def on_gpu(self) -> bool:
        return self.fence is not None or "cuda" in map(operator.itemgetter(2), self.spec.forms)

    @property
    def label(self) -> str:
        return label_of(self.spec.kind, self.name, self.key)
