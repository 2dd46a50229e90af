"""Follows an optimizer's backward passes and steps, and decides when its gradients are reduced."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._engine.request import hash64
from roundel._errors import DeadlockError, MismatchError, PeerLostError, by_rank
from roundel._health.monitoring.steps import Phase, StepTimer
from roundel._job import lifecycle
from roundel._training import internals, registry
from roundel._training.checks import final
from roundel._training.checks.drift import DriftCheck
from roundel._training.checks.finite import FiniteCheck, overflow_together
from roundel._training.gradients.accumulation import Accumulation
from roundel._training.gradients.bucket_queue import BucketQueue
from roundel._training.gradients.buckets import Buckets
from roundel._training.gradients.edits import Edits
from roundel._training.gradients.feedback import ErrorFeedback
from roundel._training.gradients.hooks import BackwardHooks, EarlySender
from roundel._training.gradients.second_order import SecondOrder
from roundel._training.gradients.summary import Report
from roundel._training.locality import locality_of, replicas_of
from roundel._training.options import Options
from roundel._training.parameters import Parameters

_GRAD, _IS_SET = attrgetter("grad"), functools.partial(is_not, None)
_NO_SYNC_ADVICE = (
    "If this backward() is not a part of training, as in an evaluation, put it inside "
    "`with optimizer.no_sync():`."
)


class Tracker(BackwardHooks, registry.Member):
    """There is a queue and a drift check for each set of replicas, the optimizer's own first.

    Unless it `reduces`, the tracker only counts steps and checks the replicas. `own_queue` makes
    the first queue.
    """

    def __init__(
        self,
        parameters: Parameters,
        options: Options,
        reduces: bool,
        own_queue: Callable[..., BucketQueue] = BucketQueue,
    ) -> None:
        self.reduces, self._own_queue = reduces, own_queue
        self.in_background = False  # Whether it pays to communicate while computing.
        self.paused = 0  # The depth of no_sync().
        self.queues: list[BucketQueue] = []
        self.checks: dict[ProcessSet, DriftCheck] = {}
        self.edits = Edits()
        self.feedback = ErrorFeedback()
        self._accumulation = Accumulation()
        self._second_order = SecondOrder(options)
        self._repeated: set[int] = set()
        self._local: list[tuple[str, Tensor]] = []  # Shards and rank-local parameters that train.
        self._overlap = self._on_gpu = self._capturing = self._create_graph = False
        BackwardHooks.__init__(self)
        registry.Member.__init__(self, parameters, options)
        self.refresh()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # The modules may be gone already, and the job has ended.
            return
        self._hook(())
        self.registry.stale = True
        for check in self.checks.values() if self.registry.is_current() else ():
            final.record(check, self.steps)

    def _enter_job(self) -> None:
        self.options.enter_job()
        job = lifecycle._job
        if job:
            final.arrange(job)
        self.finite = FiniteCheck()
        self.feedback.discard()
        self._timer = StepTimer()
        self.queues, self.checks = [], {}
        self._passes = 0  # Since the last reduction.
        self._open = False  # Whether a reduction has begun.
        self._reduced = False  # Whether the gradients are reduced, and no step has used them.
        self._had_gradients = False
        self._leave_pass()
        self.realign(0, 0)

    def realign(self, steps: int, reductions: int) -> None:
        """Take these counts, and drop what one rank may know and another not. All ranks do this."""
        self.steps = steps
        # In this step; or in all, where a skipped step is only logged.
        self.reductions = reductions
        self.some_joined = False  # Whether a rank was in join() during the last reduction, ...
        self._in_unison = True  # ... and whether all ranks reduced for the same optimizers then.
        self._trained: set[int] = set()
        self.parameters.forget_added()
        self.parameters.changed = True
        for check in self.checks.values():
            check.restart(steps)

    def refresh(self, *, closely: bool = True) -> None:
        """Catch up with the job, and with parameters that were added, unfrozen, moved or cast."""
        if (current := registry.current()) is not self.registry:
            current.refresh(current.members())
        else:
            current.refresh([self, *self.partners], closely=closely)

    def catch_up(self) -> None:
        """`refresh`, unless the backward pass that has just ended did it."""
        if not (self._reduced and self.registry.is_current()) or self.registry.stale:
            self.refresh()

    def _rebuild(self) -> bool:
        if self._open:
            return False
        job, parameters, options = lifecycle._job, self.parameters, self.options
        self.active = bool(job and job.size > 1 and options.process_set._engine)
        hooked = self.reduces and (self.active or not job or job.settings.elastic)
        self._hook(parameters.listed if hooked else ())
        self.token = hash64(self.name.encode())
        listed = dict(zip(parameters.ids, parameters.listed, strict=True))
        self._accumulation.keep(self.owned)
        # One that is frozen again stays in its bucket, so that ranks need not freeze together.
        self._trained &= self.owned
        self._repeated &= self.owned
        held: dict[ProcessSet, list[tuple[str, Tensor]]] = {options.process_set: []}
        self._local = []
        for key, name in parameters.names.items():
            if key not in self.owned or is_lazy(parameter := listed[key]):
                continue
            if parameter.requires_grad or parameter.grad is not None:
                self._trained.add(key)
            if replicas := replicas_of(locality := locality_of(parameter), options.process_set):
                held.setdefault(replicas, []).append((name, parameter))
            if locality and key in self._trained:
                self._local.append((name, parameter))
        self.queues = [self._make_queue(*pair) for pair in held.items()] if self.active else []
        self.checks = {q.process_set: self.checks[q.process_set] for q in self.queues}
        if options.quantized:
            self.feedback.follow([bucket for q in self.queues for bucket in q.buckets.all])
        self._on_gpu = any(parameter.is_cuda for parameter in parameters.listed)
        if job and (engine := options.process_set._engine):
            self._timer = job.watchdog.monitoring.timer(engine)
            self._timer.gpu = next((p.device for p in parameters.listed if p.is_cuda), None)
        overlap = options.overlap
        if overlap is None:
            engines = filter(None, (queue.process_set._engine for queue in self.queues))
            overlap = self._on_gpu or bool(job and any(map(job.overlap_pays, engines)))
        for queue in self.queues:
            queue.in_background = self.in_background = overlap
        overlap |= options.overlap is None and any(queue.frees_gradients for queue in self.queues)
        self._overlap = overlap and any(queue.buckets.early for queue in self.queues)
        return True

    def _make_queue(self, process_set: ProcessSet, held: list[tuple[str, Tensor]]) -> BucketQueue:
        options, own = self.options, process_set is self.options.process_set
        name = self.name if own else f"{self.name}, replicas"
        buckets = Buckets([pair for pair in held if id(pair[1]) in self._trained], options)
        if process_set not in self.checks:
            self.checks[process_set] = DriftCheck(process_set, self.parameters, options)
        self.checks[process_set].watch(name, held, buckets.digest, self.steps)
        shared = self.finite, self._accumulation, self.feedback
        queue = (self._own_queue if own else BucketQueue)(
            name, process_set, buckets, options, *shared
        )
        queue.repeated = self._repeated
        return queue

    def all_do(self, what: str, able: bool) -> bool:
        """Whether all ranks are `able` to do `what`. One that does not ask gets an error."""
        if self._open:
            return False
        queue = self.queues[0]
        queue.open({"step": self.steps, "backward passes reduced": self.reductions})
        totals = queue.announce(what, Report(alarmed=not able))
        return not totals.alarmed and totals.active == queue.process_set.size()

    def _find_owner(self, parameter: Tensor) -> BackwardHooks | None:
        if self._open:
            self.abandon()
            self.refresh()
        owner: BackwardHooks | None = registry.current().owner_in_backward(parameter)
        return owner

    def _begin_pass(self) -> EarlySender | None:
        self._timer.marks.append((Phase.BACKWARD, self._timer.read()))
        self._reduced = False
        if not self.active or self.paused:
            return None
        self._passes += 1
        if self._passes < self.options.backward_passes_per_step:
            return None
        self._begin_reduction()
        self._create_graph = torch.is_grad_enabled()
        self.registry.in_pass += self.token
        return EarlySender(self.queues) if self._overlap else None

    def _begin_reduction(self) -> None:
        self._open, self._create_graph = True, False
        self._capturing = self._on_gpu and torch.cuda.is_current_stream_capturing()
        context: dict[str, Any] = {"step": self.steps, "backward passes reduced": self.reductions}
        if not self.options.strict:  # A skipped step() must not keep the gradients apart.
            context = {"step": self.reductions}
        if self.options.shard:
            context["shard"] = self.options.shard
        self.finite.begin(self.steps, self._capturing)
        if self.options.quantized:
            self.feedback.notice_clearing()
        self._accumulation.aside.clear()
        for queue in self.queues:
            queue.open(context)

    def _end_pass(self) -> None:
        if not self._open:
            return self._timer.marks.append((Phase.BEFORE, self._timer.read()))
        self._send_rest(self.registry.in_pass)
        if self.registry.count == 1:
            self._finish()
        else:  # Another optimizer's peers may be waiting for it, so all send before any waits.
            internals.LastCallback.add(self, _finish_all)

    def _send_rest(self, optimizers: int) -> None:
        self._timer.marks.append((Phase.WAITING, self._timer.read()))
        self.edits.several = optimizers != self.token
        try:
            for queue in self.queues:
                queue.send_rest()
            for name, parameter in self._local:
                locality, grad = locality_of(parameter), parameter.grad
                if locality and not locality.replicas and grad is not None:
                    self.finite.scan([name], [grad._values() if grad.is_sparse else grad])
            alarmed = not self._capturing and self.finite.alarmed()
            for queue in self.queues:
                check = self.checks[queue.process_set]
                fingerprint = 0 if self._capturing else check.fingerprint(self.steps)
                queue.send_summary(Report(alarmed, optimizers, self.steps, fingerprint))
        except BaseException:
            self._open = False
            raise

    def _finish(self) -> None:
        """Wait, and leave the reduced gradients in the parameters."""
        options, results, failure = self.options, [], None
        self._open, self._passes = False, 0
        self.reductions += 1
        for queue in self.queues:  # Each is finished, even if an earlier one raises.
            try:
                results.append(queue.finish())
            except Exception as error:
                failure = failure or error
        if failure:
            for check in self.checks.values():  # The end of the job need not say it again.
                check.unverified = False
            self.feedback.discard()
            raise _with_advice(failure)
        if options.quantized:
            self.feedback.reduced()
        for queue, totals in zip(self.queues, results, strict=True):
            check, buckets = self.checks[queue.process_set], queue.buckets
            if not totals.replicas_agree or check.suspect:
                check.doubt()
            if not self.steps:  # A script may update the weights without ever calling step().
                check.after_update()
            absent = options.under_join == "all" and totals.active < queue.process_set.size()
            if options.op == "sum" or absent or self._accumulation.in_use:
                self._accumulation.add_back(buckets.parameters)
            if self._create_graph:
                self._second_order.attach(queue.name, queue.process_set, buckets.parameters)
        totals, parameters = results[0], self.queues[0].buckets.parameters
        self.some_joined = totals.active < len(options.process_set.ranks or ())
        self._in_unison = totals.optimizers_agree
        if not totals.steps_agree:
            self._report_skipped_step()
        if totals.alarmed:
            self.finite.find_origin(f"{self.name}, non-finite gradients", options.process_set)
        else:
            self.finite.warning = None
        if self._local:
            self._agree_on_overflow()
        self._reduced, self.parameters.added = True, []
        self._had_gradients = any(map(_IS_SET, map(_GRAD, parameters)))
        self.edits.note(parameters, totals.optimizers_agree)
        self._timer.marks.append((Phase.AFTER, self._timer.read()))

    def _report_skipped_step(self) -> None:
        process_set = self.options.process_set
        steps = gather_objects(self.steps, f"{self.name}, steps", process_set, skip_joined=True)
        self.steps = max(steps.values())
        self.checks[process_set].report(
            f"Replicas differ: a step of {self.name} was skipped on some ranks. Steps taken:\n"
            f"{by_rank(steps)}\nCall step() on every rank or on none. {_NO_SYNC_ADVICE}"
        )
        for check in self.checks.values():
            check.every = 0

    def _agree_on_overflow(self) -> None:
        everyone = self.options.process_set
        parameters = [parameter for _, parameter in self._local]
        sets: dict[ProcessSet, None] = {everyone: None}
        for parameter in parameters:
            shards = (locality := locality_of(parameter)) and locality.shards
            if shards and not set(shards.ranks or ()) <= set(everyone.ranks or ()):
                sets[shards] = None
        others = self.queues[0].buckets.parameters
        for process_set in sets:
            overflow_together(parameters, others, f"{self.name}, overflow", process_set)
            parameters = [*parameters, *others] if len(sets) > 1 else parameters

    def abandon(self) -> None:
        """Drop the reduction of a backward pass that raised, if there is one."""
        was_open, self._open = self._open, False
        self._leave_pass()
        engine = self.options.process_set._engine
        if was_open and self.registry.is_current() and engine and not engine.fault:
            self._passes = 0
            self.finite.discard()
            if any(queue.sent for queue in self.queues):
                for queue in self.queues:
                    queue.announce("raised an exception", Report())
        if was_open:
            self.feedback.discard()

    def expect_gradients(self) -> None:
        """Parameters have been added, which may bring gradients of this rank's own."""
        self._reduced = False

    def needs_reduction(self) -> bool:
        if not self.active or not self.reduces:
            return False
        if not self._reduced:
            return True
        # The model's zero_grad() goes unseen, but it shows.
        grads = map(_GRAD, self.queues[0].buckets.parameters)
        return self._had_gradients and not any(map(_IS_SET, grads))

    def release_peers(self) -> None:
        """Before a step that waits for the other ranks. If their backward pass has reached more
        optimizers than this rank's, they are held in it until this rank reduces for those too.
        """
        if not self._in_unison:
            own = self.options.process_set, self.steps
            members = self.registry.members()
            synchronize([x for x in members if (x.options.process_set, x.steps) == own], True)

    def reduce_edits(self) -> None:
        """Reduce again if the script has changed the gradients since, and not alike everywhere."""
        if not self.active or not self.reduces or self._capturing:
            return
        queue, check = self.queues[0], self.checks[self.options.process_set]
        if not (names := self.edits.find(queue, self.number or 0, check.is_full(self.steps))):
            return
        if self.options.op == "sum":
            return check.report(
                f"{self.name}, step {self.steps}: the gradient of {names} was changed after it "
                "had been summed, and not alike on all ranks, so a second sum would count it twice."
                "\nRun backward() inside `with optimizer.no_sync():`, and then change it."
            )
        self._reduced = False
        synchronize([self])

    def gradients_cleared(self, parameters: Sequence[Tensor]) -> None:
        self.abandon()
        self._passes, self._reduced = 0, False
        self.finite.discard()
        self.feedback.discard()
        if self._accumulation.in_use:
            self._accumulation.forget(parameters)

    def check_replicas(self) -> None:
        """In a step, when the weights are as the update will find them."""
        if not (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            for check in self.checks.values():
                if not self.reduces:  # There was no summary for the fingerprints to travel in.
                    check.compare(check.fingerprint(self.steps))
                check.before_update(self.steps)

    def merge_tables(self) -> None:
        for check in self.checks.values():
            check.merge_tables()

    def is_unverified(self) -> bool:
        """Whether the weights have been updated since the last full check."""
        return any(check.unverified for check in self.checks.values())

    def check_now(self, when: str, with_options: bool = True) -> None:
        """Compare the replicas in full, outside the steps. Every rank must call this."""
        for check in self.checks.values():
            check.check_now(when, with_options)

    def step_taken(self) -> None:
        self.steps += 1
        if self.options.strict:
            self.reductions = 0
        self._reduced = False
        if self._accumulation.in_use:
            self._accumulation.after_step()
        for check in self.checks.values():
            check.after_update()
        self._timer.step(self.serial)


def _with_advice(error: Exception) -> Exception:
    """Ranks that are out of step may be so because only some have run a backward pass."""
    text = str(error)
    left = isinstance(error, PeerLostError) and "shut down without" in text
    behind = isinstance(error, MismatchError) and "skipped or repeated" in text
    if (left or behind or isinstance(error, DeadlockError)) and "no_sync" not in text:
        error.args = (f"{text}\n{_NO_SYNC_ADVICE}",)
    return error


def _finish_all(trackers: list[Tracker]) -> None:
    with contextlib.ExitStack() as stack:  # Each is finished, even if an earlier one raises.
        for tracker in sorted(trackers, key=lambda tracker: -tracker.serial):
            if tracker._open:
                stack.callback(tracker._finish)


def synchronize(trackers: Sequence[Tracker], in_step: bool = False) -> None:
    """Reduce whatever these have not reduced yet.

    A rank that is `in_step` says so, since its peers must not wait for it to look for edits.
    """
    if needy := [tracker for tracker in trackers if tracker.needs_reduction()]:
        for tracker in needy:
            tracker._leave_pass()
            if not tracker._open:
                tracker._begin_reduction()
            tracker._send_rest(sum(each.token for each in needy) + in_step)
        _finish_all(needy)
