"""Makes a PyTorch optimizer distributed, by giving it a subclass of its own class."""

import contextlib
import functools
import numbers
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.compression import Compression, Compressor
from roundel._collectives.objects import gather_objects
from roundel._collectives.ops import Average, Op
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._errors import PeerLostError
from roundel._job import lifecycle
from roundel._log import log
from roundel._rendezvous import membership
from roundel._training import copying, internals, registry
from roundel._training.buffers import equalize
from roundel._training.gradients.bucket_queue import BucketQueue
from roundel._training.gradients.tracker import Tracker, synchronize
from roundel._training.optimizer_state import check_optimizer, with_inner
from roundel._training.options import Options
from roundel._training.parameters import Named, Parameters
from roundel._training.sharding import parts, whole
from roundel._training.sharding.policy import Sharded, sharded_policy
from roundel._training.sharding.scattering import ScatterQueue
from roundel._training.sharding.traits import check_divisible
from roundel._training.updates import PER_RANK, UpdatePolicy, policy_for

_OWN_ATTRIBUTES = ("_tracker", "_policy", "_patched_step")
_RESIDUALS = "residuals"  # Their key in a rank's own part of `state_dict()`.


def _plain(cls: type[Optimizer]) -> Optimizer:
    """Starts the copy of a wrapped optimizer. Users' pickles name this function."""
    optimizer = cls.__new__(cls)
    optimizer._optimizer_step_pre_hooks = OrderedDict({-1: _warn_of_a_copy})
    return optimizer


def _warn_of_a_copy(optimizer: Optimizer, *_: Any) -> None:
    job = lifecycle._job
    if not job or job.size == 1 or _warn_of_a_copy in job.attachments:
        return
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if isinstance(optimizer, Distributed) or all(map(registry.current().has_owner, parameters)):
        return
    job.attachments[_warn_of_a_copy] = True
    log.warning(
        "A pickled or deep copy of a distributed optimizer is a plain one, and this copy steps on "
        "rank %d's own gradients. To train together, pass it to DistributedOptimizer() again. "
        "This is logged only once.",
        job.rank,
    )


class Distributed(Optimizer):
    """What a wrapped optimizer gains. It stands before the optimizer's own class."""

    _plain_class: type[Optimizer]
    _tracker: Tracker
    _policy: UpdatePolicy
    _patched_step: Callable[..., Any] | None  # What a scheduler had put in the place of step().

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Build a plain optimizer, and pass it to DistributedOptimizer().")

    @property
    def _options(self) -> Options:
        """For adapters, as `_names` is."""
        return self._tracker.options

    def _names(self) -> dict[Tensor, str]:
        self._tracker.refresh()
        return {p: self._tracker.parameters.names[id(p)] for p in self._tracker.parameters.listed}

    def _trackers(self) -> list[Tracker]:
        """Its own, and those of later optimizers that own some of its parameters."""
        self._tracker.catch_up()
        return [self._tracker, *self._tracker.partners]

    @eager
    def synchronize(self) -> None:
        """Reduce the gradients that `backward()` has not. Every rank must call this.

        Call it before clipping after fewer than `backward_passes_per_step` passes, or where some
        rank's backward pass may not reach this optimizer's parameters. Call it also after changing
        the gradients differently on different ranks.
        """
        for tracker in self._reduce("synchronize()"):
            tracker.reduce_edits()

    def _reduce(self, what: str) -> list[Tracker]:
        lifecycle.current_job(what)
        own, *_ = trackers = self._trackers()
        own.options.process_set.included()  # Raises if the set is not in use.
        if own.conflict:
            raise ValueError(
                f"{own.name} shares parameters with {own.conflict}, which was wrapped later "
                "with another op or process set. A gradient can be reduced in one way only."
            )
        synchronize(trackers, in_step=what == "step()")
        return trackers

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block stay local; the next reduction includes them."""
        trackers = self._trackers()
        for tracker in trackers:
            tracker.paused += 1
        try:
            yield
        finally:
            for tracker in trackers:
                tracker.paused -= 1

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce what is left, and update the parameters. Every rank must call this.

        The gradients and the loss of a closure are reduced each time that it runs.

        Raises:
            MismatchError: If the replica check finds that the ranks' weights or options differ.
        """
        self._opt_called = True  # Tells schedulers that the calls come in the right order.
        closure = args[0] if args else kwargs.get("closure")
        if callable(closure) and args:
            args = (functools.partial(self._evaluate, closure), *args[1:])
        elif callable(closure):
            kwargs["closure"] = functools.partial(self._evaluate, closure)
        self._before_update(callable(closure))
        update = functools.partial(self._update, *args, **kwargs)
        result = self._policy.update(self, self._tracker, update)
        self._after_update(callable(closure))
        return result

    # Neither PyTorch's step hooks nor a scheduler should wrap it: the first surround the update
    # already, and the second is served above.
    step.hooked = step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's own step."""
        return (self._patched_step or super().step)(*args, **kwargs)

    @eager
    def _before_update(self, has_closure: bool) -> None:
        if has_closure:
            return self._tracker.catch_up()
        for tracker in self._use_gradients():
            tracker.check_replicas()

    def _use_gradients(self) -> list[Tracker]:
        for tracker in (trackers := self._reduce("step()")):
            if hasattr(self, "found_inf"):  # GradScaler leaves the skipping to a fused optimizer.
                tracker.finite.discard()
            else:
                tracker.finite.apply()
            tracker.feedback.commit(getattr(self, "found_inf", None))
        return trackers

    @eager
    def _after_update(self, has_closure: bool) -> None:
        own = self._tracker
        for tracker in (own, *own.partners):
            if has_closure:  # An optimizer may run its closure on weights that it has nudged.
                tracker.check_replicas()
            tracker.step_taken()
        if own.active and own.options.buffers and own.parameters.model is not None:
            name = f"{own.name}, buffers"
            equalize(own.parameters.model, own.options.buffers, name, own.options.process_set)

    @eager
    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with self._policy.in_closure(self):
            loss = closure()
            for tracker in self._use_gradients():
                tracker.merge_tables()
        return self._reduce_loss(loss) if self._tracker.active and self._tracker.reduces else loss

    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must see the same loss on every rank, as it sees the same gradients."""
        tracker, options = self._tracker, self._tracker.options
        value = torch.zeros((), dtype=torch.float64, device=tracker.parameters.listed[0].device)
        if is_tensor := isinstance(loss, Tensor) and loss.numel() == 1 and not loss.is_complex():
            value += loss.detach().reshape(()).to(value.device)
        elif isinstance(loss, numbers.Real):
            value += float(loss)
        start.allreduce(
            [value],
            op=options.op,
            name=f"{tracker.name}, loss",
            process_set=options.process_set,
            in_place=True,
            under_join=options.under_join,
            blocking=True,
        ).wait()
        if is_tensor:
            return value.to(loss).reshape(loss.shape)
        return value.item() if isinstance(loss, numbers.Real) else loss

    @eager
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, and start counting backward passes afresh."""
        own = self._tracker
        own.refresh(closely=False)
        for tracker in (own, *own.partners):
            tracker.gradients_cleared(own.parameters.listed)
        if own.parameters.added:
            self._adopt(after_forward=any(map(internals.is_in_a_graph, own.parameters.added)))
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, which get the first rank's values. Every rank must call this."""
        self._tracker.refresh()
        super().add_param_group(param_group)
        registry.members()
        self._adopt(after_forward=False)

    def _adopt(self, after_forward: bool) -> None:
        """Take in new parameters. Once a forward pass has used them, it is too late to copy."""
        self._policy.adopt(self)
        tracker, parameters = self._tracker, self._tracker.parameters
        named = [pair for pair in parameters.take_added() if not is_lazy(pair[1])]
        tracker.expect_gradients()
        if tracker.active and tracker.options.strict and not membership.awaits_state():
            process_set = tracker.options.everyone
            if tracker.all_do(
                "not begun: add_param_group() or zero_grad() copies new parameters",
                able=not after_forward,
            ):
                copying.copy_tensors(named, copying.root_of(process_set), process_set)

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state. It never communicates, so one rank may call it alone.

        With `shard=` it is this rank's part, which only the same rank of as many can load.
        """
        self._policy.save(self, saved := super().state_dict())
        if self._options.quantized:
            saved.setdefault(PER_RANK, {})[_RESIDUALS] = self._tracker.feedback.state_dict()
        return saved

    def full_state_dict(self, root_rank: int | None = None) -> dict[str, Any] | None:
        """Gather the whole state of a sharded optimizer. Every rank must call this.

        The result is what an unsharded optimizer's `state_dict()` would be, with the parameters'
        state on the CPU. It loads on any number of ranks, sharded or not, and into a plain
        optimizer. `roundel.checkpoint.save` needs no such gather.

        Args:
            root_rank: The only rank that needs room for the whole. The others return None. By
                default every rank gets it.

        Raises:
            ValueError: If `root_rank` is not one of the optimizer's ranks.

        Example:
            >>> state = optimizer.full_state_dict(root_rank=0)
            >>> if roundel.rank() == 0:
            ...     torch.save(state, "optimizer.pt")
        """
        if root_rank is not None:
            engine = self._options.everyone._require("full_state_dict")
            root_rank = start.check_root("full_state_dict", root_rank, engine)
        keep = root_rank is None or root_rank == lifecycle.rank()
        saved = whole.gather(self, keep)
        saved.pop(PER_RANK, None)
        return saved if keep else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a `state_dict()`. A sharded optimizer takes its own part from a whole one.

        Raises:
            ValueError: If it is a part of a sharded optimizer's state, and not this rank's.
        """
        if not sharded_policy(self) and (mark := parts.without_mark(state_dict)[1]):
            raise parts.refusal(mark, None)
        if self._options.quantized:
            self._tracker.feedback.load_state_dict(state_dict.get(PER_RANK, {}).get(_RESIDUALS, {}))
        with self._policy.loading(self, state_dict) as rest:
            super().load_state_dict(rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, pickled or deep, is the plain optimizer."""
        if (policy := sharded_policy(self)) and policy.placement.size > 1:
            raise TypeError(
                "A sharded optimizer cannot be pickled or copied, since this rank has only a part "
                "of its state. Use roundel.checkpoint.save() or optimizer.full_state_dict()."
            )
        state = {k: v for k, v in self.__getstate__().items() if k not in _OWN_ATTRIBUTES}
        return _plain, (self._plain_class,), state


@functools.cache
def _subclass(mixin: type, plain: type) -> type:
    members = {"__module__": mixin.__module__, "_plain_class": plain}
    return type(plain)(plain.__name__, (mixin, plain), members)


def wrap(
    optimizer: Any,
    names: nn.Module | Named,
    options: Options,
    mixin: type = Distributed,
    policy: UpdatePolicy | None = None,
) -> None:
    """Turn `optimizer` itself into a distributed one. No rank waits for another."""
    earlier, parameters = getattr(optimizer, "_policy", None), Parameters(optimizer, names)
    if isinstance(earlier, Sharded):
        earlier.check_rewrapping(options)
    policy = policy_for(options, getattr(earlier, "inner", earlier), policy)
    queue: Callable[..., BucketQueue] = BucketQueue
    if options.shard:
        check_divisible(optimizer, holds_others=len(with_inner(optimizer)) > 1)
        policy = Sharded(options, policy, sharded_policy(optimizer))
        if options.shard == "gradients":
            queue = functools.partial(ScatterQueue, policy, parameters)
    tracker = Tracker(parameters, options, policy.reduces_gradients, queue)
    if not isinstance(optimizer, Distributed):
        optimizer._patched_step = vars(optimizer).pop("step", None)
    plain: type = getattr(optimizer, "_plain_class", type(optimizer))
    optimizer.__class__ = _subclass(mixin, plain)
    optimizer._tracker, optimizer._policy = tracker, policy
    policy.adopt(optimizer)


def check_before_saving(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Compare the replicas of what is about to be saved. Every rank of the job must call this."""
    if not lifecycle.is_initialized():
        return
    saved = set(map(id, model.parameters()))
    saved.update(id(p) for each in optimizers for g in each.param_groups for p in g["params"])
    trackers = [t for t in registry.members() if t.active and not saved.isdisjoint(t.owned)]
    keys = {(tuple(t.options.process_set.ranks), t.number): t for t in trackers}
    everyone = gather_objects(set(keys), "optimizers before a save", global_process_set)
    for key, tracker in sorted(keys.items()):
        if all(key in everyone[rank] for rank in key[0]):  # Some may have let go of it.
            tracker.check_now("before a save", with_options=bool(optimizers))


def DistributedOptimizer(
    optimizer: Optimizer,
    model: nn.Module | None = None,
    *,
    op: Op = Average,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    process_set: ProcessSet = global_process_set,
    master_weights: bool = False,
    bucket_bytes: int | None = None,
    overlap: bool | None = None,
    check_every: int = 100,
    local_options: Sequence[str] = (),
    buffers: str | None = None,
    shard: str | None = None,
    shard_within: ProcessSet | str | None = None,
) -> Distributed:
    """Make `optimizer` train on the gradients of all ranks, and return it.

    Every rank of `process_set` must wrap the same optimizers in the same order. Each gets the
    first rank's weights: those of `model`, with its buffers, and those of the optimizer. (An
    elastic job leaves that to its state.) From then on every `backward_passes_per_step`-th
    `backward()` returns with its gradients reduced.

    Args:
        model: Also gives the parameters their names, and their order in the forward pass.
        op: Average or Sum of the gradients, or Adasum of the ranks' updates.
        compression: One of `Compression`, to send fewer bytes over a slow network.
        master_weights: Update float32 copies of half parameters, from float32 gradients.
        bucket_bytes: How much travels together; by default 4 MiB on CPUs and 64 MiB on GPUs.
        overlap: Whether buckets leave during backward. By default they do unless that is slower:
            over shared memory, with no core to spare.
        check_every: Steps between full comparisons of the ranks' weights and options. Samples are
            compared more often. With 0, nothing is.
        local_options: Keys of the parameter groups that are neither compared nor broadcast.
        buffers: After each step, give every rank the first rank's buffers of `model`
            ("broadcast"), or the ranks' mean of the floating-point ones ("average").
        shard: With "state", each rank keeps and updates only its share of the optimizer's state
            and of the master weights. With "gradients", it keeps only that share of the reduced
            gradients too.
        shard_within: Divide the state among the ranks of each "host", or of the process set that
            includes this rank, instead of among all. Each such group then holds one whole copy.

    Raises:
        ValueError: If an option is not valid, or if the optimizer cannot be sharded.
        MismatchError: On every rank, if their models differ in names, shapes or dtypes.
    """
    check_optimizer("DistributedOptimizer", optimizer)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"DistributedOptimizer takes the model itself, not {model!r:.80}. (It is "
            "horovod.torch.DistributedOptimizer that takes named_parameters.)"
        )
    options = Options(
        op=op,
        compression=compression,
        backward_passes_per_step=backward_passes_per_step,
        process_set=process_set,
        master_weights=master_weights,
        bucket_bytes=bucket_bytes,
        overlap=overlap,
        check_every=check_every,
        local_options=local_options,
        buffers=buffers,
        shard=shard,
        shard_within=shard_within,
    )
    if buffers and model is None:
        raise ValueError("DistributedOptimizer: to keep buffers equal, pass the model as well.")
    # A worker that enters a running job gets here alone, and is given the state by its sync().
    lifecycle.current_job("DistributedOptimizer()")
    if process_set.included() and not membership.awaits_state():
        known = [] if model is None else list(model.named_parameters())
        weights = copying.weights_of(optimizer, known, model)
        # An elastic job meets the loss again in its loop, which then regroups and copies the state.
        with contextlib.suppress(*[PeerLostError] if membership.current() else []):
            copying.copy_tensors(weights, copying.root_of(process_set), process_set)
    wrap(optimizer, () if model is None else model, options)
    return optimizer  # type: ignore[return-value]
