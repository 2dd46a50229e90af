"""The wrapped optimizers of one job: their numbers, and which of them owns each parameter.

A gradient is reduced once, by the parameter's owner. That is the latest optimizer to be wrapped
among those that hold the parameter now. To an earlier holder, the owner is a partner.
"""

import abc
import gc
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from roundel._collectives.process_set import ProcessSet
from roundel._job import lifecycle
from roundel._training.internals import graph_task
from roundel._training.options import Options
from roundel._training.parameters import Parameters

# Optimizers outlive jobs, as in an elastic run, so the process keeps the list that each job admits.
_wrapped: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_serials = itertools.count()
_without_a_job: dict[Any, Any] = {}


class Member(abc.ABC):
    """One optimizer, as the registry sees it."""

    def __init__(self, parameters: Parameters, options: Options) -> None:
        self.parameters = parameters
        self.options = options
        self.registry = Registry()  # Until that of a job admits it.
        self.number: int | None = None  # Among the optimizers of its process set.
        self.token = 0  # Follows from the number. Different sets of tokens have different sums.
        self.active = False  # Whether it has ranks to reduce with.
        self.owned: set[int] = set()  # By `id`.
        # The references are strong, since ranks collect a discarded optimizer at different times.
        self.partners: list[Any] = []
        self.conflict: str | None = None  # The name of an owner that cannot serve as a partner.
        self.serial = next(_serials)
        _wrapped[self.serial] = self

    @property
    def name(self) -> str:
        return f"optimizer {self.number}"

    @abc.abstractmethod
    def _enter_job(self) -> None:
        """Start afresh, since some ranks of a new job may be new too."""

    @abc.abstractmethod
    def _rebuild(self) -> bool:
        """The parameters or their ownership have changed. Returns False if that has to wait."""


class Registry:
    def __init__(self) -> None:
        self.count = 0  # Of the members that were alive when last looked at.
        self.in_pass = 0  # The sum of the tokens of those that this backward pass reduces for.
        self.stale = False  # Whether ownership has to be worked out again.
        self._numbers: Counter[ProcessSet] = Counter()
        self._owners: dict[int, weakref.ref[Member]] = {}
        self._task = -1
        self._lock = threading.RLock()

    def is_current(self) -> bool:
        job = lifecycle._job
        return job is not None and job.attachments.get(Registry) is self

    def members(self) -> list[Any]:
        """All that are alive, oldest first. Those that are not in this job yet enter it."""
        members = list(_wrapped.values())
        self.count = len(members)
        for member in members:
            if member.registry is not self:
                member.registry, self.stale = self, True
                member.number = self._numbers[member.options.process_set]
                self._numbers[member.options.process_set] += 1
                member._enter_job()
        return members

    def refresh(self, members: Iterable[Member], *, closely: bool = True) -> None:
        """Catch up with what has happened to the parameters of these members."""
        for member in members:
            self.stale |= member.parameters.reread(closely and member.active)
        if self.stale:
            with self._lock:
                self._assign()

    def owner_in_backward(self, parameter: object) -> Any:
        """The first call in each backward pass catches up with all optimizers."""
        if self._task != (task := graph_task()):
            with self._lock:
                self.refresh(self.members())
                self._task, self.in_pass = task, 0
        return (owner := self._owners.get(id(parameter))) and owner()

    def has_owner(self, parameter: object) -> bool:
        return bool((owner := self._owners.get(id(parameter))) and owner())

    def _assign(self) -> None:
        members = self.members()
        self.stale = False
        owners = {key: member for member in members for key in member.parameters.ids}
        self._owners = {key: weakref.ref(member) for key, member in owners.items()}
        for member in members:
            owned = {key for key in member.parameters.ids if owners[key] is member}
            others = {owners[key] for key in member.parameters.ids} - {member}
            member.partners, member.conflict = [], None
            for other in sorted(others, key=lambda other: other.serial):
                ours, theirs = member.options, other.options
                if ours.op == theirs.op and ours.process_set is theirs.process_set:
                    member.partners.append(other)
                else:
                    member.conflict = other.name
            if member.parameters.changed or owned != member.owned:
                member.owned = owned
                member.parameters.changed = not member._rebuild()

    def renumber(self, member: Member, number: int) -> None:
        """Give `member` the number that it has on another rank, whatever came before it here."""
        process_set = member.options.process_set
        for other in self.members():
            if other.number == number and other.options.process_set is process_set:
                other.number, other.parameters.changed = member.number, True
        member.number, member.parameters.changed, self.stale = number, True, True
        self._numbers[process_set] = max(self._numbers[process_set], number + 1)


def current() -> Registry:
    """That of the running job. Without one, optimizers are still hooked, ready for `init()`."""
    job = lifecycle._job
    attachments = job.attachments if job else _without_a_job
    if Registry not in attachments:
        if job and any(member.number is not None for member in _wrapped.values()):
            gc.collect()  # Survivors must not count optimizers that a new worker never made.
        attachments[Registry] = Registry()
    registry: Registry = attachments[Registry]
    return registry


def members() -> list[Any]:
    """The job's optimizers, each ready for the next backward pass."""
    registry = current()
    registry.refresh(found := registry.members())
    return found
