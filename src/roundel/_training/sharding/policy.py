"""The update policy of a sharded optimizer."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._collectives.process_set import ProcessSet
from roundel._collectives.verbs.forms import eager
from roundel._job import lifecycle
from roundel._training.gradients.buckets import Bucket, Buckets
from roundel._training.gradients.tracker import Tracker
from roundel._training.locality import locality_of
from roundel._training.options import Options
from roundel._training.parameters import name_parameters
from roundel._training.rows import NO_ROWS
from roundel._training.sharding import parts, stepping
from roundel._training.sharding.holders import holder_ranks, holders_of
from roundel._training.sharding.joined import send_step
from roundel._training.sharding.packing import Packing
from roundel._training.sharding.placement import Placement
from roundel._training.sharding.traits import traits_of
from roundel._training.updates import UpdatePolicy, indexed


def listed(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_of(optimizer: Any) -> dict[Tensor, str]:
    names = name_parameters(optimizer, optimizer._tracker.parameters.known())
    return {parameter: names[id(parameter)] for parameter in listed(optimizer)}


class Sharded(UpdatePolicy):
    """Runs the `inner` policy on this rank's rows, and gathers the other ranks' weights.

    The optimizer's state stays under the parameters themselves, cut down to those rows. A parameter
    that is not the same on every rank is not placed, so each rank updates the whole of its own.
    """

    def __init__(self, options: Options, inner: UpdatePolicy, earlier: "Sharded | None") -> None:
        """`earlier` is the policy of an optimizer that is wrapped again, whose state stays."""
        holder_ranks(options)  # It raises if `shard_within` is wrong.
        self.options, self.inner, self.copies = options, inner, inner.copies
        self.keeps_masters = inner.keeps_masters
        self.placement = Placement(0, 0)  # Until `adopt`.
        self.changes = 0  # Steps and loads. Parts belong together only if this count is equal.
        # The whole `state_dict()` that this rank's part was cut from, until the next step. A script
        # may load on one rank and then call broadcast_optimizer_state().
        self.whole: dict[str, Any] | None = None
        if earlier:
            self.placement, self.changes = earlier.placement, earlier.changes
        self._left_out = False
        self._trained: dict[Tensor, object] = {}  # With what their buckets depend on.
        self._buckets: list[Bucket] = []  # In which the weights are gathered.
        self._packings: weakref.WeakKeyDictionary[Bucket, Packing] = weakref.WeakKeyDictionary()

    def check_rewrapping(self, options: Options) -> None:
        same = options.shard and holder_ranks(options) == holder_ranks(self.options)
        if self.placement.size > 1 and not same:
            raise ValueError(
                "This optimizer holds only a part of its state, so it can be wrapped again only "
                "with shard= and the same ranks. Build a new one, and load into it what this one's "
                "full_state_dict() returns."
            )

    def holders(self) -> ProcessSet:
        return holders_of(self.options)

    def tables(self, optimizer: Optimizer) -> list[dict[Tensor, Any]]:
        """All that is kept for each parameter."""
        return [optimizer.state, self.copies]

    def packing(self, bucket: Bucket) -> Packing:
        found = self._packings.get(bucket)
        if found is None or found.placement is not self.placement:
            found = self._packings[bucket] = Packing(bucket.parameters, self.placement)
        return found

    def adopt(self, optimizer: Optimizer) -> None:
        self.inner.adopt(optimizer)
        self._catch_up(optimizer)

    def _place_in_job(self) -> tuple[int, int]:
        if (ranks := holder_ranks(self.options)) is None:
            return max(self.placement.size, 1), self.placement.position
        return len(ranks), ranks.index(lifecycle.rank())

    def _catch_up(self, optimizer: Optimizer) -> bool:
        """Place new parameters. Returns False if the state is a part that suits an earlier job."""
        if (place := self._place_in_job()) != (self.placement.size, self.placement.position):
            if self.placement.size > 1 and (self.changes or self.whole):
                return False
            if any(self.tables(optimizer)):
                self.whole = optimizer.state_dict()
            self.placement = Placement(*place)
        for parameter in self._place_new(optimizer, self.placement):
            rows = self.placement.rows(parameter)
            for table in self.tables(optimizer):
                if (entry := table.pop(parameter, None)) is not None and rows != NO_ROWS:
                    table[parameter] = parts.cut(entry, rows)
        return True

    def _place_new(
        self, optimizer: Optimizer, placement: Placement, trains: Mapping[str, bool] | None = None
    ) -> list[Tensor]:
        new = []
        for parameter in dict.fromkeys(listed(optimizer)):
            if locality_of(parameter) and parameter in placement.holders:
                raise ValueError(
                    f'"{placement.names[parameter]}" became rank-local after its optimizer state '
                    "had been divided. Call keep_local() before wrapping the optimizer."
                )
            if not (
                is_lazy(parameter) or locality_of(parameter) or placement.has_placed(parameter)
            ):
                new.append(parameter)
        if new:
            names = names_of(optimizer)
            pools = {p: trains[names[p]] if trains else p.requires_grad for p in new}
            placement.add({p: names[p] for p in new}, pools, traits_of(optimizer))
        return new

    def new_placement(
        self, optimizer: Optimizer, trains: Mapping[str, bool] | None = None
    ) -> Placement:
        """One for the running job. `trains` overrides which parameters count as frozen."""
        self._place_new(optimizer, placement := Placement(*self._place_in_job()), trains)
        return placement

    def current(self, optimizer: Optimizer) -> Placement:
        """The placement of the state that this rank holds, which must suit the running job."""
        if not self._catch_up(optimizer):
            size, position = self._place_in_job()
            raise RuntimeError(
                f"This rank holds part {self.placement.position} of {self.placement.size} of a "
                f"sharded optimizer's state, and in this job it needs part {position} of {size}. "
                "Put the optimizer in the elastic state, or call roundel.checkpoint.load()."
            )
        return self.placement

    def for_loading(self, optimizer: Optimizer) -> Placement:
        """The placement that loaded state will have."""
        return self.placement if self._catch_up(optimizer) else self.new_placement(optimizer)

    @eager
    def update(self, optimizer: Optimizer, tracker: Tracker, step: Callable[[], Any]) -> Any:
        self.current(optimizer)
        if not tracker.active:
            self.changes, self.whole = self.changes + 1, None
            return self.inner.update(optimizer, tracker, step)
        assert isinstance(step, functools.partial)
        with_hooks = Optimizer.profile_hook_step(self._step)
        return with_hooks(optimizer, *step.args, **step.keywords)

    def _step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad():
            if args and callable(args[0]):
                args = stepping.Evaluated(args[0]()), *args[1:]
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = stepping.Evaluated(kwargs["closure"]())
        optimizer._tracker.release_peers()
        if optimizer._tracker.some_joined:
            send_step(optimizer, args, kwargs)
        return self.update_own_rows(optimizer, args, kwargs)

    def update_own_rows(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The step itself, which every holder takes, whether it is in join() or not."""
        placement, tracker = self.current(optimizer), optimizer._tracker
        self.inner.adopt(optimizer)  # While all parameters are listed, and whole.
        groups = stepping.Groups(optimizer)
        context = {"the optimizer's count of steps and loads": self.changes}
        gather = stepping.WeightGather(tracker.name, self.holders(), context, tracker.in_background)
        self.changes, self.whole = self.changes + 1, None

        def held(parameters: list[Tensor]) -> list[Tensor]:
            return [parameter for parameter in parameters if placement.rows(parameter) != NO_ROWS]

        def update(parameters: list[Tensor]) -> Any:
            step = functools.partial(stepping.own_step, optimizer, args, kwargs)
            own_rows = stepping.narrowed(parameters, placement, with_gradients=True)
            with groups.only(parameters), own_rows:
                return self.inner.update(optimizer, tracker, step)

        buckets = self._weight_buckets(groups.parameters)
        if repeatable := traits_of(optimizer).repeatable:
            buckets = [b for b in buckets if any(p.grad is not None for p in b.parameters)]
        first = [p for p in held(groups.parameters) if not (repeatable and p in placement.holders)]
        result = update(first)
        for bucket in buckets:
            if repeatable and (own := held(bucket.parameters)):
                update(own)
            gather.start(bucket, self.packing(bucket))
        gather.finish()
        return result

    def _weight_buckets(self, parameters: list[Tensor]) -> list[Bucket]:
        """One that is frozen again stays in its bucket, so that ranks need not freeze together."""
        placed = filter(self.placement.holders.__contains__, parameters)
        trained: dict[Tensor, object] = {
            p: (p.dtype, p.device, p.shape, p.stride())
            for p in placed
            if p.requires_grad or p.grad is not None or p in self._trained
        }
        if list(map(id, trained)) != list(map(id, self._trained)) or trained != self._trained:
            named = sorted(((self.placement.names[p], p) for p in trained), key=lambda x: x[0])
            self._trained = trained
            self._buckets = Buckets(named, Options(bucket_bytes=self.options.bucket_bytes)).all
        return self._buckets

    def realign(self) -> None:
        self._trained, self._buckets = {}, []

    def mark(self, placement: Placement, numbered: Mapping[int, Tensor]) -> dict[str, Any] | None:
        """The mark of this rank's part of a `state_dict()`, or None if it has the whole."""
        rows = {number: placement.rows(parameter) for number, parameter in numbered.items()}
        return parts.mark(placement.position, placement.size, rows) if placement.size > 1 else None

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """Meanwhile a `state_dict()` has no parameter's state, and so is the same on all ranks."""
        self._left_out = True
        try:
            yield
        finally:
            self._left_out = False

    def save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if self._left_out:
            return saved.update(state={})
        with stepping.narrowed(list(self.copies), self.placement):
            self.inner.save(optimizer, saved)
        if mark := self.mark(self.placement, {n: p for p, n in indexed(optimizer, saved)}):
            saved["param_groups"] = [*saved["param_groups"], mark]

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if self._left_out:
            yield saved
            return
        self.inner.adopt(optimizer)
        placement = self.for_loading(optimizer)
        saved, mark = parts.without_mark(saved)
        numbered = {number: parameter for parameter, number in indexed(optimizer, saved)}
        if mark and mark != (own := self.mark(placement, numbered)):
            raise parts.refusal(mark, own)
        state = saved["state"]
        if not mark:
            rows = {
                key: placement.rows(numbered[key]) if key in numbered else None for key in state
            }
            state = parts.assemble([{key: (None, entry) for key, entry in state.items()}], rows)
        held = [p for p in dict.fromkeys(listed(optimizer)) if placement.rows(p) != NO_ROWS]
        with (
            stepping.narrowed(held, placement),
            self.inner.loading(optimizer, saved | {"state": state}) as rest,
        ):
            yield rest
        self.placement, self.changes = placement, self.changes + 1
        self.whole = None if mark else saved


def sharded_policy(optimizer: object) -> Sharded | None:
    policy = getattr(optimizer, "_policy", None)
    return policy if isinstance(policy, Sharded) else None
