"""Makes a PyTorch optimizer distributed, by giving it a subclass of its own class."""

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.compression import Compression, Compressor
from roundel._collectives.ops import Average, Op
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs.forms import eager
from roundel._job import lifecycle
from roundel._rendezvous import membership
from roundel._training import copying
from roundel._training.adasum import combining_changes
from roundel._training.master import Masters
from roundel._training.options import Options
from roundel._training.reducer import Reducer, synchronize

_OWN_ATTRIBUTES = ("_reducer", "_masters", "_model", "_patched_step")


def _plain(cls: type[Optimizer]) -> Optimizer:
    return cls.__new__(cls)


class Distributed(Optimizer):
    """What a wrapped optimizer gains. It stands before the optimizer's own class."""

    _plain_class: type[Optimizer]
    _reducer: Reducer
    _masters: Masters | None
    _model: "weakref.ref[nn.Module] | None"
    _patched_step: Callable[..., Any] | None  # What a scheduler had put in the place of step().

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Build a plain optimizer, and pass it to DistributedOptimizer().")

    def _reducers(self) -> list[Reducer]:
        """Its own, and those of later optimizers that share parameters with it."""
        self._reducer.catch_up()
        for partner in self._reducer.partners:
            partner.catch_up()
        return [self._reducer, *self._reducer.partners]

    def synchronize(self) -> None:
        """Reduce the gradients that `backward()` has not. Every rank must call this.

        It is needed only before clipping after fewer than `backward_passes_per_step` passes, or
        where some rank's backward pass may not reach this optimizer's parameters.
        """
        lifecycle.current_job("synchronize()")
        self._synchronize()

    def _synchronize(self) -> list[Reducer]:
        own, *partners = reducers = self._reducers()
        own.options.process_set.included()  # Raises if the set is not in use.
        for partner in partners:
            ours, theirs = own.options, partner.options
            if ours.op != theirs.op or ours.process_set is not theirs.process_set:
                raise ValueError(
                    f"{own.name} shares parameters with {partner.name}, which was wrapped later "
                    "with another op or process set. A gradient can be reduced in one way only."
                )
        synchronize(reducers)
        return reducers

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block stay local; the next reduction includes them."""
        reducers = self._reducers()
        for reducer in reducers:
            reducer.paused += 1
        try:
            yield
        finally:
            for reducer in reducers:
                reducer.paused -= 1

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce what is left, and update the parameters. Every rank must call this.

        The gradients and the loss of a closure are reduced each time that it runs.

        Raises:
            MismatchError: If the replica check finds that the ranks' weights or options differ.
        """
        self._opt_called = True  # Tells schedulers that the calls come in the right order.
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure):
            self._before_update()
        elif args:
            args = (functools.partial(self._evaluate, closure), *args[1:])
        else:
            kwargs["closure"] = functools.partial(self._evaluate, closure)
        if self._masters is None and self._reducer.options.op != "adasum":
            result = self._update(*args, **kwargs)
        else:
            with self._around_update():
                result = self._update(*args, **kwargs)
        self._after_update()
        return result

    # Neither PyTorch's step hooks nor a scheduler should wrap it: the first surround the update
    # already, and the second is served above.
    step.hooked = step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        if self._patched_step:
            return self._patched_step(*args, **kwargs)
        return super().step(*args, **kwargs)

    @eager
    def _before_update(self) -> None:
        lifecycle.current_job("step()")
        for reducer in self._synchronize():
            reducer.check_suspects()
            if hasattr(self, "found_inf"):  # GradScaler leaves the skipping to a fused optimizer.
                reducer.ledger.watch.discard()
            else:
                reducer.ledger.watch.apply()

    @eager
    def _after_update(self) -> None:
        for reducer in (self._reducer, *self._reducer.partners):
            reducer.step_taken()

    @contextlib.contextmanager
    def _around_update(self) -> Iterator[None]:
        self._reducer.refresh()
        with contextlib.ExitStack() as stack:
            if self._masters:
                stack.callback(self._masters.swap_out)
                self._masters.swap_in(self)
            if self._reducer.active and self._reducer.options.op == "adasum":
                stack.enter_context(combining_changes(self._reducer))
            yield

    @eager
    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        if self._masters:
            self._masters.swap_out()
        loss = closure()
        self._before_update()
        if self._masters:
            self._masters.swap_in(self)
        reducer = self._reducer
        return (
            self._reduce_loss(loss) if reducer.active and reducer.options.op != "adasum" else loss
        )

    def _reduce_loss(self, loss: Any) -> Any:
        """A line search must see the same loss on every rank, as it sees the same gradients."""
        reducer, options = self._reducer, self._reducer.options
        value = torch.zeros((), dtype=torch.float64, device=reducer.parameters[0].device)
        if is_tensor := isinstance(loss, Tensor) and loss.numel() == 1 and not loss.is_complex():
            value += loss.detach().reshape(()).to(value.device)
        elif isinstance(loss, numbers.Real):
            value += float(loss)
        start.allreduce(
            [value],
            op=options.op,
            name=f"{reducer.name}, loss",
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
        own = self._reducer
        if own.outdated():
            own.refresh()
        for reducer in (own, *own.partners):
            reducer.gradients_cleared(own.parameters)
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, on every rank. They are not broadcast."""
        super().add_param_group(param_group)
        if self._masters:
            self._masters.adopt(self)
        self._reducer.refresh()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if self._masters:
            self._masters.save(self, saved)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._masters:
            return super().load_state_dict(state_dict)
        with self._masters.loading(self, state_dict) as rest:
            super().load_state_dict(rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, pickled or deep, is the plain optimizer."""
        state = {k: v for k, v in self.__getstate__().items() if k not in _OWN_ATTRIBUTES}
        return _plain, (self._plain_class,), state


@functools.cache
def _subclass(mixin: type, plain: type) -> type:
    members = {"__module__": mixin.__module__, "_plain_class": plain}
    return type(plain)(plain.__name__, (mixin, plain), members)


def wrap(
    optimizer: Any,
    named: Sequence[tuple[str, Tensor]],
    options: Options,
    mixin: type = Distributed,
    model: nn.Module | None = None,
) -> None:
    """Turn `optimizer` itself into a distributed one. No rank waits for another."""
    reducer = Reducer(optimizer, named, options)
    if not isinstance(optimizer, Distributed):
        optimizer._patched_step = vars(optimizer).pop("step", None)
        optimizer._masters = None
    plain: type = getattr(optimizer, "_plain_class", type(optimizer))
    optimizer.__class__ = _subclass(mixin, plain)
    optimizer._reducer = reducer
    optimizer._model = None if model is None else weakref.ref(model)
    if options.master_weights:
        optimizer._masters = optimizer._masters or Masters()
        optimizer._masters.adopt(optimizer)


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
) -> Distributed:
    """Make `optimizer` train on the gradients of all ranks, and return it.

    Every rank of `process_set` must wrap the same optimizers in the same order. Each gets the
    first rank's weights: those of `model`, with its buffers, and those of the optimizer. (An
    elastic job leaves that to its state.) From then on every `backward_passes_per_step`-th
    `backward()` returns with its gradients reduced.

    Args:
        model: Also gives the parameters their names, and their order in the forward pass.
        op: Average or Sum of the gradients, or Adasum of the ranks' updates.
        master_weights: Update float32 copies of half parameters, from float32 gradients.
        bucket_bytes: How much travels together; by default 4 MiB on CPUs and 64 MiB on GPUs.
        overlap: Whether buckets leave during backward. By default they do unless that is slower:
            over shared memory, with no core to spare.
        check_every: Steps between comparisons of the ranks' weights and options; 0 for none.
        local_options: Keys of the parameter groups that are neither compared nor broadcast.

    Raises:
        MismatchError: On every rank, if their models differ in names, shapes or dtypes.
    """
    copying.check_optimizer("DistributedOptimizer", optimizer)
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
    )
    # A worker that enters a running job gets here alone, and is given the state by its sync().
    lifecycle.current_job("DistributedOptimizer()")
    if process_set.included() and not membership.awaits_state():
        assert process_set.ranks is not None
        copying.copy_tensors(
            copying.weights_of(optimizer, model), process_set.ranks[0], process_set
        )
    named = [] if model is None else list(model.named_parameters())
    wrap(optimizer, named, options, model=model)
    return optimizer  # type: ignore[return-value]
