"""`roundel.DiLoCo`, and what it adds to a distributed optimizer."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from roundel._collectives.compression import Compression, Compressor
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._errors import PeerLostError
from roundel._job import lifecycle
from roundel._rendezvous import membership
from roundel._training import copying
from roundel._training.diloco import groups
from roundel._training.diloco.options import OuterOptions
from roundel._training.diloco.policy import OuterSteps
from roundel._training.locality import locality_of
from roundel._training.optimizer import Distributed, wrap
from roundel._training.optimizer_state import check_optimizer, with_inner
from roundel._training.options import Options, whole_number


class DiLoCoOptimizer(Distributed):
    """What `DiLoCo` returns. It has all the methods of a `DistributedOptimizer`."""

    # An overflow concerns one replica, and its step must still count. So GradScaler is asked to
    # call step() in any case, and to leave unscaling and skipping to it, as to a fused optimizer.
    _step_supports_amp_scaling = True

    @property
    def replica(self) -> ProcessSet:
        """The ranks that share this rank's gradients, for collectives that run in every step."""
        self._tracker.refresh()
        return groups.replica_set

    @eager
    @torch.inference_mode(False)
    def average_replicas(self) -> None:
        """Give every rank the same weights and buffers, to evaluate or export them.

        Every rank must call this, after the same number of steps. It waits for the fragments in
        flight, and then averages the replicas exactly, with no compression. Buffers of integers
        become the first rank's. Training can go on afterwards.

        Raises:
            MismatchError: On every rank, if they have taken different numbers of steps.
        """
        lifecycle.current_job("average_replicas()")
        self._tracker.refresh()
        with self._policy.unwrapped(self) as policy:
            cast(OuterSteps, policy).average(self._tracker)

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        flag = "_step_supports_amp_scaling"
        fused = vars(self).get(flag) or getattr(self._plain_class, flag, False)
        if fused or self._unscale():
            return super()._update(*args, **kwargs)
        return None

    @eager
    @torch.no_grad()
    def _unscale(self) -> bool:
        """Do what GradScaler has left to the optimizer, and return whether to take the step."""
        if (overflowed := getattr(self, "found_inf", None)) is None:
            return True
        scale = vars(self)["grad_scale"]
        vars(self).update(found_inf=None, grad_scale=None)  # Other optimizers refuse them.
        if overflowed:
            return False
        if scale is not None:
            inverse = scale.double().reciprocal().float()
            for grad in (p.grad for p in self._tracker.parameters.listed if p.grad is not None):
                grad.mul_(inverse.to(grad.device))
        return True


def replicas_of_job(optimizers: Iterable[Optimizer]) -> list[list[int]]:
    """The ranks of each replica, if one of these optimizers is DiLoCo's. Else there are none."""
    job = lifecycle._job
    inner = (each for optimizer in optimizers for each in with_inner(optimizer))
    if job and any(isinstance(each, DiLoCoOptimizer) for each in inner):
        return groups.replicas(job)
    return []


def DiLoCo(
    optimizer: Optimizer,
    model: nn.Module,
    every: int = 30,
    *,
    compression: Compressor = Compression.none,
    delay: int | None = None,
    outer_lr: float = 0.7,
    outer_momentum: float = 0.6,
    backward_passes_per_step: int = 1,
    master_weights: bool = False,
    bucket_bytes: int | None = None,
    overlap: bool | None = None,
    check_every: int = 100,
    local_options: Sequence[str] = (),
    buffers: str | None = None,
) -> DiLoCoOptimizer:
    """Make `optimizer` train on hosts that are joined by slow links, and return it.

    The ranks of a host form a replica, and average their gradients in every step. In a job on one
    host, each rank is a replica. Replicas train apart. Once in `every` steps they average how
    each weight has changed, and take an outer step of SGD with Nesterov momentum on that mean.
    The weights travel a fragment at a time, while training goes on.

    This is not what one process would compute. Call `average_replicas()` on the result before
    evaluating or exporting the model. Every rank must wrap the same optimizers in the same order,
    and call `step()` equally often. Each rank gets the first rank's weights.

    Args:
        every: Steps between two outer steps of a weight.
        compression: How the changes cross between hosts, as in `Compression.int4`.
        delay: Steps that a fragment may take to arrive; by default a sixth of `every`. Its outer
            step always comes this much later, so results do not depend on the network.
        outer_lr: The outer step's learning rate.
        outer_momentum: The outer step's momentum. With 0 and a rate of 1, replicas just average.
        buffers: As in `DistributedOptimizer` inside a replica, and once in `every` steps among all.
        backward_passes_per_step: This and the other options are those of `DistributedOptimizer`,
            and apply inside a replica.

    Raises:
        MismatchError: On every rank, if their models differ in names, shapes or dtypes.
        ValueError: If an option is out of range, or the model has a sharded layer.

    Example:
        >>> model = torch.nn.Linear(8, 1)
        >>> optimizer = roundel.DiLoCo(torch.optim.AdamW(model.parameters()), model)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(16, 8)).square().mean().backward()
        ...     optimizer.step()
        >>> optimizer.average_replicas()
    """
    check_optimizer("DiLoCo", optimizer)
    if not isinstance(model, nn.Module):
        raise TypeError(f"DiLoCo takes the model after the optimizer, not {model!r:.80}.")
    delay = whole_number("every", every, 1) // 6 if delay is None else delay
    outer = OuterOptions(every, delay, compression, outer_lr, outer_momentum)
    options = Options(
        process_set=groups.replica_set,
        all_replicas=global_process_set,
        enter_job=groups.enter_job,
        backward_passes_per_step=backward_passes_per_step,
        master_weights=master_weights,
        bucket_bytes=bucket_bytes,
        overlap=overlap,
        check_every=check_every,
        local_options=local_options,
        buffers=buffers,
    )
    weights = copying.weights_of(optimizer, list(model.named_parameters()), model)
    for name, weight in weights:
        if (locality := locality_of(weight)) and locality.shards:
            raise ValueError(
                f'DiLoCo needs the whole model in each rank, and "{name}" is a shard. Use plain '
                "layers, or DistributedOptimizer with Compression.int8."
            )
    lifecycle.current_job("DiLoCo()")
    # An elastic worker that comes late, or has lost a peer, is given the state in its loop.
    if not membership.awaits_state():
        with contextlib.suppress(*[PeerLostError] if membership.current() else []):
            copying.copy_tensors(weights, 0, global_process_set)
    wrap(optimizer, model, options, DiLoCoOptimizer, OuterSteps(outer))
    return optimizer  # type: ignore[return-value]
