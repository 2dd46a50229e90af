"""The choices that an optimizer is wrapped with."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from roundel._collectives.compression import Compression, Compressor, Quantized, check_compressor
from roundel._collectives.ops import Average, Op, op_name
from roundel._collectives.process_set import ProcessSet, global_process_set


def whole_number(name: str, value: int, least: int) -> int:
    try:
        if operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r:.80}.")


@dataclass
class Options:
    """The first fields are those of `roundel.DistributedOptimizer`; the rest are for adapters."""

    op: Op = Average
    compression: Compressor = Compression.none
    backward_passes_per_step: int = 1
    process_set: ProcessSet = global_process_set
    master_weights: bool = False
    bucket_bytes: int | None = None
    overlap: bool | None = None
    check_every: int = 100
    local_options: Sequence[str] = ()
    buffers: str | None = None
    shard: str | None = None
    shard_within: ProcessSet | str | None = None

    predivide: float = 1.0
    sparse_as_dense: bool = False
    groups: int | Sequence[Sequence[Tensor]] | None = None  # How many buckets, or some of them.
    under_join: str | None = "active"
    strict: bool = True  # Whether replicas that differ are an error, or only logged.
    # If replicas train apart, `process_set` is one replica's ranks, and these are those of all.
    all_replicas: ProcessSet | None = None
    enter_job: Callable[[], object] = lambda: None  # Called as the optimizer enters a new job.

    @property
    def everyone(self) -> ProcessSet:
        """The ranks that are given the root's weights and state."""
        return self.all_replicas or self.process_set

    @functools.cached_property
    def quantized(self) -> bool:
        """Whether the compression has residuals."""
        return isinstance(self.compression, Quantized)

    def __post_init__(self) -> None:
        self.op = op_name(self.op)
        if self.op not in ("average", "sum", "adasum"):
            raise ValueError(f"An optimizer's op must be Average, Sum or Adasum, not {self.op}.")
        check_compressor(self.compression)
        if self.op == "adasum" and self.quantized:
            raise ValueError(f"{self.compression} needs op=Average or op=Sum, not Adasum.")
        whole_number("backward_passes_per_step", self.backward_passes_per_step, 1)
        whole_number("check_every", self.check_every, 0)
        if self.bucket_bytes is not None:
            whole_number("bucket_bytes", self.bucket_bytes, 1)
        if not isinstance(self.process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {self.process_set!r:.80}.")
        if self.buffers not in (None, "broadcast", "average"):
            raise ValueError(f'buffers must be "broadcast" or "average", not {self.buffers!r:.80}.')
        self._check_sharding()
        names = self.local_options
        self.local_options = (names,) if isinstance(names, str) else tuple(names)
        if not 0 < self.predivide < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {self.predivide}.")
        if self.predivide != 1 and self.op != "average":
            raise ValueError("gradient_predivide_factor needs op=Average.")

    def _check_sharding(self) -> None:
        if self.shard not in (None, "state", "gradients"):
            raise ValueError(f'shard must be "state" or "gradients", not {self.shard!r:.80}.')
        within = self.shard_within
        if not (within is None or isinstance(within, ProcessSet) or within == "host"):
            raise ValueError(f'shard_within must be a ProcessSet or "host", not {within!r:.80}.')
        if within and not self.shard:
            raise ValueError('shard_within needs shard="state" or shard="gradients" as well.')
        if self.shard and self.op == "adasum":
            raise ValueError(
                "Adasum cannot be sharded, because each rank takes a whole step of its own. "
                "Leave out shard=, or use op=Average."
            )
