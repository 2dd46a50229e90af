"""One reduction of all of an optimizer's gradients, and the checks that travel with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._errors import by_rank
from roundel._log import log
from roundel._training.carry import Carry
from roundel._training.checks import replicas
from roundel._training.checks.finite import Watch, overflow_together
from roundel._training.exchange import Exchange
from roundel._training.locality import locality_of
from roundel._training.options import Options
from roundel._training.plan import Bucket, Plan, Slot

_DIGIT = 2**20  # Its square, summed over a million ranks, fits in 63 bits.


@dataclass
class Ledger:
    """What outlasts a reduction. The first two fields are the same on every rank."""

    steps: int = 0
    reductions: int = 0  # In this step; or in all steps, where a skipped one is only logged.
    checked: int | None = None  # The step of the last replica check.
    suspects: list[Plan] = field(default_factory=list)  # Whose fingerprints differed in it.
    complained: bool = False
    watch: Watch = field(default_factory=Watch)
    carry: Carry | None = None


def _ballot(value: int) -> list[int]:
    """Counts whose sums tell every rank whether all had the same low 40 bits of `value`."""
    low, high = value % _DIGIT, value // _DIGIT % _DIGIT
    return [low, low**2, high, high**2]


def _unanimous(voters: int, sums: Sequence[int]) -> bool:
    return sums[0] ** 2 == voters * sums[1] and sums[2] ** 2 == voters * sums[3]


def named_weights(plan: Plan) -> replicas.Named:
    return [(slot.name, slot.parameter) for slot in plan.held]


class Reduction:
    """`plans` starts with that of the optimizer's process set; `special` have a locality."""

    def __init__(
        self, name: str, plans: list[Plan], special: list[Slot], options: Options, ledger: Ledger
    ) -> None:
        self._name, self._special, self._options, self._ledger = name, special, options, ledger
        context = {"step": ledger.steps, "backward passes reduced": ledger.reductions}
        if not options.strict:  # A skipped step() must not keep the gradients apart.
            context = {"step": ledger.reductions}
        ledger.watch.begin()
        self.exchanges = [
            Exchange(name, plan, options, context, ledger.watch, ledger.steps) for plan in plans
        ]
        self._prepared: set[Bucket] = set()
        self._checking = False

    def _prepare(self, bucket: Bucket) -> None:
        if self._ledger.carry and bucket not in self._prepared:
            self._prepared.add(bucket)
            self._ledger.carry.set_aside(bucket.parameters)

    def send_early(self, exchange: Exchange, bucket: Bucket) -> None:
        self._prepare(bucket)
        exchange.send(bucket, early=True)

    def send_rest(self, group_options: Callable[[], dict[str, Any]]) -> None:
        ledger = self._ledger
        for exchange in self.exchanges:
            for bucket in exchange.plan.buckets:
                self._prepare(bucket)
            exchange.send_rest()
        for slot in self._special:
            locality, grad = locality_of(slot.parameter), slot.parameter.grad
            if locality and not locality.replicas and grad is not None:
                values = grad._values() if grad.is_sparse else grad
                ledger.watch.scan(ledger.steps, [slot.name], [values])
        due = replicas.check_is_due(ledger.steps, self._options.check_every)
        self._checking = due and ledger.checked != ledger.steps
        for exchange in self.exchanges:
            fingerprint = 0
            if self._checking:
                fingerprint = replicas.fingerprint(named_weights(exchange.plan), group_options())
            exchange.send_tally(self._counts(fingerprint))

    def _counts(self, fingerprint: int) -> list[int]:
        ledger = self._ledger
        alarmed = ledger.watch.alarmed()
        return [alarmed, self._checking, *_ballot(ledger.steps), *_ballot(fingerprint)]

    def finish(self) -> None:
        """Wait, and leave the reduced gradients in the parameters."""
        ledger, options = self._ledger, self._options
        ledger.reductions += 1
        tallies, failure = [], None
        for exchange in self.exchanges:
            try:
                tallies.append(exchange.finish())
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure
        if self._checking:
            ledger.checked, ledger.suspects = ledger.steps, []
        for exchange, (active, counts) in zip(self.exchanges, tallies, strict=True):
            if counts[1] == active and not _unanimous(active, counts[6:]):
                ledger.suspects.append(exchange.plan)
            absent = active < exchange.plan.process_set.size()
            if options.op == "sum" or (absent and options.under_join == "all"):
                ledger.carry = ledger.carry or Carry()
            if ledger.carry:
                ledger.carry.add_back(slot.parameter for slot in exchange.plan.slots)
        active, counts = tallies[0]
        if not _unanimous(active, counts[2:6]):
            self._realign()
        ledger.watch.confer(counts[0], f"{self._name}, non-finite gradients", options.process_set)
        self._agree_on_overflow()

    def _realign(self) -> None:
        ledger, name = self._ledger, f"{self._name}, steps"
        steps = gather_objects(ledger.steps, name, self._options.process_set, skip_joined=True)
        if not ledger.complained:
            log.warning(
                "Replicas differ: a step of %s was skipped on some ranks. Steps taken:\n%s\n"
                "Call step() on every rank or on none.",
                self._name,
                by_rank(steps),
            )
        ledger.steps, ledger.checked, ledger.complained = max(steps.values()), None, True

    def _agree_on_overflow(self) -> None:
        if not self._special:
            return
        everyone = self._options.process_set
        sets: dict[ProcessSet, None] = {everyone: None}
        for slot in self._special:
            shards = (locality := locality_of(slot.parameter)) and locality.shards
            if shards and not set(shards.ranks or ()) <= set(everyone.ranks or ()):
                sets[shards] = None
        parameters = [slot.parameter for slot in self._special]
        others = [slot.parameter for slot in self.exchanges[0].plan.slots]
        for process_set in sets:
            overflow_together(parameters, others, f"{self._name}, overflow", process_set)
            parameters = [*parameters, *others] if len(sets) > 1 else parameters

    def cancel(self) -> None:
        """Backward raised, and its gradients are being thrown away."""
        if any(exchange.begun for exchange in self.exchanges):
            for exchange in self.exchanges:
                exchange.cancel(self._counts(0))
