"""Follows backward passes and steps, and decides when an optimizer's gradients are reduced.

Each parameter is reduced by one reducer, that of the latest optimizer to be wrapped around it.
An earlier optimizer that shares the parameter goes through that reducer too.
"""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from roundel._collectives.process_set import ProcessSet
from roundel._errors import MismatchError
from roundel._job import lifecycle
from roundel._job.job import Job
from roundel._log import log
from roundel._training import internals, locality
from roundel._training.checks import replicas
from roundel._training.countdown import Countdown
from roundel._training.internals import graph_task
from roundel._training.options import Options
from roundel._training.plan import Plan, Slot, make_plans, overlap_pays
from roundel._training.reduction import Ledger, Reduction, named_weights

REDUCE_ALONE = False
"""For measurements: set it before wrapping, and a job of one does all the work of a larger one."""

_TRAITS = Tensor.data_ptr, attrgetter("requires_grad"), attrgetter("dtype")
_serials = itertools.count()
_reducers: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()
_owners: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()  # By id().
_numbered: "weakref.WeakKeyDictionary[Job, Counter[ProcessSet]]" = weakref.WeakKeyDictionary()


def _no_pass() -> None:
    return None


def _on_gradient(reference: "weakref.ref[Reducer]", parameter: Tensor) -> None:
    """Autograd has added to this parameter's gradient. For most, this is the only Python call."""
    # Compiled autograd traces its hooks and runs no callback, so there step() does the work.
    if is_dynamo_compiling() or not (reducer := reference()):
        return
    if graph_task() != reducer._task:
        with reducer._lock:
            if graph_task() != reducer._task:
                reducer._enter()
    if (countdown := reducer._countdown) and (id(parameter) in countdown.awaited or countdown.full):
        with reducer._lock:
            countdown.arrive(parameter)


def reducers_in_job() -> list["Reducer"]:
    """All that are alive, oldest first, after bringing them into the current job."""
    job = lifecycle._job
    if job and job not in _numbered and any(r.number is not None for r in _reducers.values()):
        gc.collect()  # Survivors must not count optimizers that a new worker never made.
    alive = [reducer for _, reducer in sorted(_reducers.items())]
    for reducer in alive:
        reducer.bind(job)
    return alive


class Reducer:
    def __init__(
        self, optimizer: Optimizer, named: Sequence[tuple[str, Tensor]], options: Options
    ) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.options = options
        self.number: int | None = None  # Among the optimizers of its process set, in this job.
        self.active = False  # Whether there are ranks to reduce with.
        self.ledger = Ledger()
        self.paused = 0  # The depth of no_sync().
        self.partners: list[Reducer] = []  # The later ones that reduce some of its parameters.
        self.parameters: list[Tensor] = []
        self.names: dict[int, str] = {}
        self._given = {id(p): (place, name, p) for place, (name, p) in enumerate(named)}
        self._serial = next(_serials)
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._job: weakref.ref[Job] | None = None  # Weak, or its ports would outlive shutdown().
        self._hooks: dict[int, RemovableHandle] = {}
        self._key: object = None
        self._trained: set[int] = set()
        self.plans: list[Plan] = []
        self._special: list[Slot] = []
        self._repeated: set[int] = set()  # Have had several gradients in one pass.
        self._overlap = False
        self._passes = 0
        self._settled = False  # Whether the gradients are reduced, and no step has used them.
        self._had_gradients = False
        self._reduction: Reduction | None = None
        self._forget_pass()
        _reducers[self._serial] = self
        reducers_in_job()
        self.refresh()

    @property
    def name(self) -> str:
        return f"optimizer {self.number}"

    def _unhook(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks = {}

    __del__ = _unhook

    def bind(self, job: Job | None) -> None:
        """Start afresh if `job` is a new one, in which some ranks may be new too."""
        if not self.outdated():
            return
        self._job, self.active = weakref.ref(job) if job else None, False
        self.ledger, self._reduction = Ledger(carry=self.ledger.carry), None
        self._passes, self._settled = 0, False
        self._forget_pass()
        self.realign(0, 0)
        if job:
            numbers = _numbered.setdefault(job, Counter())
            self.number = numbers[self.options.process_set]
            numbers[self.options.process_set] += 1
            self.refresh()

    def realign(self, steps: int, reductions: int) -> None:
        """Take these counts, and drop what one rank may know and another not. All ranks do this."""
        ledger = self.ledger
        ledger.steps, ledger.reductions = steps, reductions
        ledger.checked, ledger.suspects = None, []
        self._trained, self._key = set(), None

    def _forget_pass(self) -> None:
        self._pass: Callable[[], object | None] = _no_pass
        self._task = -1
        self._countdown: Countdown | None = None

    def renumber(self, number: int) -> None:
        """Take the number that this optimizer has on another rank, whatever came before it here."""
        process_set = self.options.process_set
        for other in _reducers.values():
            if other.number == number and other.options.process_set is process_set:
                other.number = self.number
        self.number = number
        counts = _numbered[lifecycle.current_job("broadcast_optimizer_state")]
        counts[process_set] = max(counts[process_set], number + 1)

    def outdated(self) -> bool:
        job = lifecycle._job
        return self._job != (job and weakref.ref(job))

    def catch_up(self) -> None:
        """`refresh`, unless the backward pass that has just ended did it."""
        if not self._settled or self._key is None or self.outdated():
            self.refresh()

    def refresh(self) -> None:
        """Catch up with the job, and with parameters that were added, unfrozen, moved or cast."""
        if self.outdated():
            reducers_in_job()
        if self._reduction:
            return
        job, member = lifecycle._job, self.options.process_set._engine is not None
        self.active = bool(job and member and (job.size > 1 or REDUCE_ALONE))
        if optimizer := self.optimizer():
            listed = [p for group in optimizer.param_groups for p in group["params"]]
        else:
            listed = self.parameters
        hooked = self.active or not job or job.settings.elastic
        key: object = (hooked, list(map(id, listed)))
        if self.active:
            try:
                key = key, locality.changes, [[*map(trait, listed)] for trait in _TRAITS]
            except ValueError:  # A lazy module has not run yet.
                key = object()
        if key != self._key:
            self._replan(listed, hooked and self.options.op != "adasum")
            self._key = key

    def _replan(self, listed: list[Tensor], hooked: bool) -> None:
        self.parameters = listed
        self._name_parameters()
        partners, owned = set(), {}
        for parameter in listed:
            owner = _owners.get(key := id(parameter))
            if owner and owner._serial > self._serial:
                partners.add(owner)
            elif not is_lazy(parameter):
                owned[key], _owners[key] = parameter, self
                if owner and owner is not self:
                    owner._cede(key, self)
        self.partners = sorted(partners, key=lambda partner: partner._serial)
        for key in [key for key in self._hooks if key not in owned or not hooked]:
            self._hooks.pop(key).remove()
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for key, p in owned.items():
            if key in self._hooks:
                internals.renew_hooks(p)
            elif hooked and p.is_leaf and _differentiable(p):
                self._hooks[key] = internals.add_hook(
                    p, Tensor.register_post_accumulate_grad_hook, hook
                )
        # One that is frozen again stays in the plan, so that ranks need not freeze together.
        self._trained |= {k for k, p in owned.items() if p.requires_grad or p.grad is not None}
        last = len(self._given), "", None
        ordered = sorted(owned, key=lambda key: self._given.get(key, last)[0])
        named = [(self.names[key], owned[key]) for key in ordered]
        self.plans, self._special = make_plans(named, self._trained, self.options)
        job, wish = lifecycle._job, self.options.overlap
        self._overlap = (
            any(job and overlap_pays(p, job) for p in self.plans) if wish is None else wish
        )

    def _name_parameters(self) -> None:
        optimizer = self.optimizer()
        for number, group in enumerate(optimizer.param_groups if optimizer else ()):
            own = group.get("param_names", ())
            for place, parameter in enumerate(group["params"]):
                name = own[place] if place < len(own) else f"group {number}, parameter {place}"
                self.names[id(parameter)] = self._given.get(id(parameter), (0, name))[1]

    def _cede(self, key: int, successor: "Reducer") -> None:
        if hook := self._hooks.pop(key, None):
            hook.remove()
        self._key = None
        for reducer in list(_reducers.values()):
            if reducer is self or self in reducer.partners:
                reducer._key = None
                if successor not in (reducer, *reducer.partners) and reducer.optimizer():
                    reducer.partners.append(successor)  # Keeps it alive until the next plan.

    def _enter(self) -> None:
        """The first gradient of a backward pass, which may be nested in one already seen."""
        if self._pass() is None:
            self.abandon()
            self.refresh()
            self._settled = False
            if self.active and not self.paused:
                self._passes += 1
                if self._passes >= self.options.backward_passes_per_step:
                    reduction = self._open()
                    if self._overlap:
                        self._countdown = Countdown(reduction, self._repeated)
            self._pass = internals.after_backward(self._end)
        else:
            internals.after_backward(self._end)  # In case the pass that was seen has raised.
        self._task = graph_task()

    def _open(self) -> Reduction:
        if not self._reduction:
            self._reduction = Reduction(
                self.name, self.plans, self._special, self.options, self.ledger
            )
        return self._reduction

    def _end(self) -> None:
        if self._task != -1:
            self._forget_pass()
            if self._reduction:
                self._send_rest()
                # Another optimizer's peers may be waiting for it, so all send before any waits.
                internals.Finale.add(self, _finish_all)

    def _send_rest(self) -> None:
        self._forget_pass()
        try:
            self._open().send_rest(self._group_options)
        except BaseException:
            self._reduction = None
            raise

    def _finish(self) -> None:
        reduction, self._reduction, self._passes = self._reduction, None, 0
        assert reduction is not None
        reduction.finish()
        self._settled, self._had_gradients = True, self._has_gradients()
        for exchange in reduction.exchanges:
            self._repeated.update(id(slot.parameter) for slot in exchange.late)
        if not self.options.strict:
            self.check_suspects()

    def abandon(self) -> None:
        """Drop the reduction of a backward pass that raised, if there is one."""
        reduction, self._reduction = self._reduction, None
        self._forget_pass()
        engine = self.options.process_set._engine
        if reduction and not self.outdated() and engine and not engine.fault:
            self._passes = 0
            reduction.cancel()

    def _group_options(self) -> dict[str, Any]:
        optimizer = self.optimizer()
        return {
            f'the option "{key}" of parameter group {number}': value
            for number, group in enumerate(optimizer.param_groups if optimizer else ())
            for key, value in group.items()
            if key not in ("params", "param_names", *self.options.local_options)
        }

    def suspect_all(self) -> None:
        self.ledger.suspects = list(self.plans)

    def check_suspects(self) -> None:
        """Name what made the fingerprints differ, if it still does."""
        ledger = self.ledger
        suspects, ledger.suspects = ledger.suspects, []
        for plan in suspects:
            difference = replicas.find_difference(
                named_weights(plan),
                self._group_options(),
                name=f"{self.name}, replica check",
                process_set=plan.process_set,
            )
            if difference and self.options.strict:
                raise MismatchError(f"{self.name}, step {ledger.steps}: {difference}")
            if difference and not ledger.complained:
                ledger.complained = True
                log.warning("%s, step %d: %s", self.name, ledger.steps, difference)

    def needs_reduction(self) -> bool:
        if not self.active or self.options.op == "adasum":
            return False
        # The model's zero_grad() goes unseen, but it shows.
        return not self._settled or (self._had_gradients and not self._has_gradients())

    def _has_gradients(self) -> bool:
        return any(slot.parameter.grad is not None for slot in self.plans[0].slots)

    def gradients_cleared(self, parameters: Iterable[Tensor]) -> None:
        self.abandon()
        self._passes, self._settled = 0, False
        self.ledger.watch.discard()
        if self.ledger.carry:
            self.ledger.carry.forget(parameters)

    def step_taken(self) -> None:
        ledger = self.ledger
        ledger.steps += 1
        if self.options.strict:
            ledger.reductions = 0
        self._settled = False
        if ledger.carry:
            ledger.carry.after_step()


def _differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _finish_all(reducers: list[Reducer]) -> None:
    if len(reducers) == 1:
        return reducers[0]._finish()
    with contextlib.ExitStack() as stack:  # Each is finished, even if an earlier one raises.
        for reducer in sorted(reducers, key=lambda reducer: -reducer._serial):
            stack.callback(reducer._finish)


def synchronize(reducers: Sequence[Reducer]) -> None:
    """Reduce whatever these have not reduced yet."""
    needy = [reducer for reducer in reducers if reducer.needs_reduction()]
    for reducer in needy:
        reducer._send_rest()
    if needy:
        _finish_all(needy)
