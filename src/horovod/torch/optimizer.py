"""Horovod's optimizer wrapper."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from roundel import Adasum, Average, Compression, ProcessSet, ReduceOp, global_process_set
from roundel._adapter.runtime import (
    Compressor,
    Distributed,
    Op,
    Options,
    check_optimizer,
    whole_number,
    wrap,
)

__all__ = ["DistributedOptimizer"]


class _DistributedOptimizer(Distributed):
    _synchronized = False  # Whether the script has called synchronize() since the last step.
    _should_synchronize = True

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        return self._names()

    @property
    def backward_passes_per_step(self) -> int:
        return self._options.backward_passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        passes = whole_number("backward_passes_per_step", passes, 1)
        self._options.backward_passes_per_step = passes

    @property
    def op(self) -> Op:
        return ReduceOp[str(self._options.op).capitalize()]

    @property
    def process_set(self) -> ProcessSet:
        return self._options.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce at every `passes`-th backward pass from now on."""
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Reduce the gradients that `backward()` has not. Every rank must call this."""
        super().synchronize()
        self._synchronized = self.op != Adasum

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Surrounds a `step()` that follows `synchronize()`."""
        if self.op == Adasum:
            raise AssertionError(
                "skip_synchronize() has no meaning with Adasum, which communicates in step()."
            )
        before, self._should_synchronize = self._should_synchronize, False
        try:
            yield
        finally:
            self._should_synchronize = before

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce what is left, and update the parameters. Every rank must call this."""
        if self._synchronized and self._should_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). That does no harm: gradients are reduced only once.",
                stacklevel=2,
            )
        try:
            return super().step(*args, **kwargs)
        finally:
            self._synchronized = False

    vars(step).update(vars(Distributed.step))


def _check_names(optimizer: Optimizer, named_parameters: Iterable[Any]) -> list[tuple[str, Tensor]]:
    named = list(named_parameters)
    if not all(isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], Tensor) for x in named):
        raise ValueError(
            "named_parameters should be a sequence of (name, parameter) tuples, such as "
            "model.named_parameters() gives."
        )
    if repeated := [name for name, n in Counter(name for name, _ in named).items() if n > 1]:
        raise ValueError(
            f"Parameter names in named_parameters must be unique, but these repeat: "
            f"{', '.join(map(str, repeated)):.500}"
        )
    known = {id(parameter) for _, parameter in named}
    for number, group in enumerate(optimizer.param_groups if named else ()):
        for place, parameter in enumerate(group["params"]):
            if id(parameter) not in known:
                raise ValueError(
                    f"named_parameters was specified, but parameter {place} of group {number}, of "
                    f"shape {tuple(parameter.shape)}, is not named in it. Name all, or none."
                )
    return [(str(name), parameter) for name, parameter in named]


def _check_groups(groups: Any, num_groups: int) -> int | Sequence[Sequence[Tensor]] | None:
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups.", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if not isinstance(groups, Iterable):
        return groups if groups is None else whole_number("groups", groups, 0) or None
    lists = [
        list(g) if isinstance(g, Iterable) and not isinstance(g, Tensor) else [0] for g in groups
    ]
    if not all(isinstance(parameter, Tensor) for group in lists for parameter in group):
        raise ValueError("groups must be a number, or a list of lists of parameters.")
    return lists  # type: ignore[return-value]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Iterable[Iterable[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    master_weights: bool = False,
    shard: str | None = None,
    shard_within: ProcessSet | str | None = None,
) -> _DistributedOptimizer:
    """Make `optimizer` train on the gradients of all ranks, and return it.

    Unlike `roundel.DistributedOptimizer` it copies no weights, divides by all ranks while some
    are in `join()`, and logs replicas that differ instead of raising. Outside `process_set`, it
    steps on this rank's own gradients. `master_weights`, `shard` and `shard_within` are Roundel's
    additions, and mean what they do there.
    """
    check_optimizer("DistributedOptimizer", optimizer)
    named = [] if named_parameters is None else _check_names(optimizer, named_parameters)
    options = Options(
        op=op,
        compression=compression,
        backward_passes_per_step=backward_passes_per_step,
        process_set=process_set,
        master_weights=master_weights,
        shard=shard,
        shard_within=shard_within,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        groups=_check_groups(groups, num_groups),
        under_join="all",
        strict=False,
    )
    wrap(optimizer, named, options, _DistributedOptimizer)
    return optimizer  # type: ignore[return-value]
