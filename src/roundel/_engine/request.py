"""What a rank asks the engine for, and the part of it on which all ranks must agree."""

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from roundel._kernels.flags import Flags
    from roundel._kernels.packing import Layout
    from roundel._kernels.residual import Residual

# Operations pair up by a 64-bit key: one of these three, a count of unnamed calls, or a name's
# hash with the top bit set.
JOIN_KEY, LEAVE_KEY, RECALL_KEY, FIRST_UNNAMED_KEY = 1, 2, 3, 16
MAX_NAME_LENGTH = 4096

Form = tuple[tuple[int | None, ...], torch.dtype, str]
"""A tensor's shape (None where ranks may differ), dtype and kind of device."""

Context = dict[str, int | str] | None

# Modes: the state of the submitting thread, where ranks must agree on it too.
DETERMINISTIC, CAPTURING = "deterministic", "capturing"


class Spec(NamedTuple):
    """Everything about an operation that must be equal on all ranks."""

    kind: str
    forms: tuple[Form, ...] = ()
    op: str | None = None  # average, sum, adasum, min, max or product
    prescale: float = 1.0
    postscale: float = 1.0
    root: int | None = None  # A rank of the job, not a position in the group.
    wire: torch.dtype | None = None  # The compression: a half type, int8 or int4.
    result: torch.dtype | None = None  # The dtype of a reduction's outputs, if not the inputs'.
    rows: tuple[int, ...] | None = None  # Each rank's share of axis 0, if not an even one.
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


def key_of(kind: str, name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"{kind}: a name must be a string, not {type(name).__name__}.")
    return _key_of_text(kind, name)


@functools.lru_cache(maxsize=1024)
def _key_of_text(kind: str, name: str) -> int:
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

    held: tuple[Sequence[Tensor], ...]  # Its tensors, until a stream has been put behind it.

    def follow(self, request: "Request") -> None:
        """Put the current stream behind the request."""


class Request:
    """One rank's part in one operation.

    `inputs` and `outputs` are contiguous and outside autograd. The engine allocates the outputs
    whose sizes only it can learn: those of alltoall, and of an allgather whose rows may differ.
    `context` holds further values that ranks must agree on but that change from call to call,
    such as a step's number.
    """

    # What the submitter may add.
    direct: bytes | None = None  # The operation as one call of the native core: see `direct`.
    # For an allreduce on one GPU, the places of its tensors in the packer's buffer. With it, a
    # tensor's axes may be stored in any order, and `flags` can note those that are not finite.
    layout: "Layout | None" = None
    flags: "Flags | None" = None
    residual: "Residual | None" = None  # A reduction at 8 or 4 bits needs one.
    splits: Sequence[int] = ()  # alltoall: the rows to send to each rank.
    launch: Callable[[], None]  # graph_replay: launches the graph.
    on_done: Callable[[], None] | None = None  # See `Engine.when_done`.

    # What the engine adds.
    modes: tuple[str, ...] = ()
    fence: Ordering | None = None  # If it has CUDA tensors; then `done` means queued.
    keeps_name = False  # Its name stays in use until the caller has seen it finish.
    done = False
    error: BaseException | None = None
    absent: Sequence[int] = ()  # Positions of the ranks that were in join().
    # allgather: each tensor's rows by rank. alltoall: rows received from each rank.
    # join: the rank that joined last.
    answer: Any = None

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        inputs: Sequence[Tensor] = (),
        outputs: Sequence[Tensor] = (),
        context: Context = None,
    ) -> None:
        self.spec, self.name, self.context = spec, name, context
        self.inputs, self.outputs = inputs, outputs
        self.key = 0 if name is None else key_of(spec.kind, name)  # The engine numbers the rest.
        self.digest = digest_of(spec) ^ (hash64(repr(context).encode()) if context else 0)
        self.on_gpu = "cuda" in map(operator.itemgetter(2), spec.forms)

    def again(
        self,
        name: str | None,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        context: Context,
    ) -> "Request":
        """A copy of a pattern: a request with no context, and with this name or none."""
        copy = object.__new__(Request)
        copy.spec, copy.name, copy.context = self.spec, name, context
        copy.inputs, copy.outputs = inputs, outputs
        copy.key = 0 if name is None else self.key or key_of(self.spec.kind, name)
        copy.digest = self.digest ^ hash64(repr(context).encode()) if context else self.digest
        copy.on_gpu, copy.direct, copy.layout = self.on_gpu, self.direct, self.layout
        return copy

    def set_done(self) -> None:
        self.done = True
        if callback := self.on_done:
            self.on_done = None  # It may refer to this request, and would keep its tensors alive.
            callback()

    def add_mode(self, mode: str) -> None:
        self.modes += (mode,)
        self.digest ^= hash64(mode.encode())

    @property
    def label(self) -> str:
        return label_of(self.spec.kind, self.name, self.key)
