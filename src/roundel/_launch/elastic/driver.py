"""Runs an elastic job: keeps the offered slots filled, and regroups the workers as they change."""

import contextlib
import itertools
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from roundel import _descriptors
from roundel._launch import hosts
from roundel._launch.elastic.discovery import Discovery
from roundel._launch.elastic.frozen import FrozenWorkers
from roundel._launch.elastic.generations import Generations, Worker, holds_state
from roundel._launch.options import Elasticity, LaunchError, UsageError, as_variables
from roundel._launch.supervisor import explain
from roundel._launch.workers import (
    Exited,
    HostLost,
    Interrupted,
    News,
    StoppedProcesses,
    WorkerPool,
    interruption,
)
from roundel._rendezvous.membership import ADDED, REMOVED

_POLL = 0.02
_MOST_ERRORS = 3  # Of workers on one host, after which it gets no new ones. Kills do not count.
_HOST_RETRY = 30.0


def drive(
    pool: WorkerPool, command: Sequence[str], prepare: Callable[[], Mapping[str, str]] = dict
) -> list[int]:
    """Like `supervise`. Returns the last generation's workers that finished, by rank."""
    options = pool.options
    wishes = options.elasticity or Elasticity()
    if pool.settings.controller == "mpi":
        raise UsageError("An elastic job runs over Gloo, since MPI does not survive a lost rank.")
    if wishes.discovery_script and options.hosts:
        raise UsageError("Give either hosts or a discovery script, not both.")
    first = (
        options.ranks or wishes.min_ranks or sum(options.hosts.values()) or wishes.max_ranks or 1
    )
    most = wishes.max_ranks or hosts.MAX_RANKS
    with contextlib.ExitStack() as stack:
        if wishes.discovery_script:
            script = Discovery(
                wishes.discovery_script, wishes.slots_per_host or 1, pool.console.say
            )
            offer: Callable[[], Mapping[str, int]] = lambda: script.offered  # noqa: E731
            stack.enter_context(script)
        else:
            slots = options.hosts or {"localhost": wishes.max_ranks or first}
            hosts.place(slots, first)  # Refuses a size that can never be reached.
            offer = lambda: slots  # noqa: E731
        driver = _Driver(pool, command, offer, first, most)
        try:
            return driver.run(prepare)
        except LaunchError as error:
            pool.stop(signal.SIGINT if error.interrupted_by == signal.SIGINT else signal.SIGTERM)
            raise


class _Driver:
    def __init__(
        self,
        pool: WorkerPool,
        command: Sequence[str],
        offer: Callable[[], Mapping[str, int]],
        first: int,
        most: int,
    ) -> None:
        self._pool = pool
        self._command = command
        self._offer = offer
        self._wishes = pool.options.elasticity or Elasticity()
        self._first, self._least, self._most = first, self._wishes.min_ranks or first, most
        self._frozen = FrozenWorkers(pool)
        self._numbers = itertools.count()
        self._errors: Counter[str] = Counter()
        self._failures_of_host: Counter[str] = Counter()
        self._resting: dict[str, float] = {}  # Until when a host gets no new workers.
        self._failures: list[Exited | HostLost] = []  # Since the latest generation began.
        self._finished: list[str] = []  # Members that have run their script to the end.
        self._waited = 0.0  # For workers, since the job last trained.
        self._checked_at = time.monotonic()

    def run(self, prepare: Callable[[], Mapping[str, str]]) -> list[int]:
        pool = self._pool
        while not (offered := self._offer()):
            self._check_patience("the discovery script has offered no host")
            if isinstance(news := pool.next(0.1), Interrupted):
                raise interruption(news.signal)
        if not self._wishes.discovery_script:
            pool.connect(offered)
        pool.open_store(towards=offered)
        rendezvous = {"gloo_rendezvous_addr": pool.address, "gloo_rendezvous_port": pool.port}
        self._variables = {**prepare(), **as_variables(rendezvous | {"elastic": True})}
        self._job = job = Generations(pool.store)
        while job.survivors or not job.number:
            self._staff()
            self._frozen.ask()
            if news := pool.next(_POLL):
                self._hear(news)
            for name in job.listen():
                self._drop(name)
            self._regroup()
        finished = [int(name) for name in job.members if name in self._finished]
        if self._failures or not finished:
            raise self._failure("No worker that held the state is left.")
        pool.stop(signal.SIGTERM)  # Those that came too late.
        return finished

    def _staff(self) -> None:
        """Retire the workers whose slots have gone, and start workers in the free ones."""
        pool, job, offered = self._pool, self._job, self._offer()
        for worker in job.workers.values():
            worker.retiring = worker.slot >= offered.get(worker.host, 0)
        taken = {(worker.host, worker.slot) for worker in job.workers.values()}
        room = self._most - sum(not worker.retiring for worker in job.workers.values())
        for host, slots in offered.items():
            if room <= 0 or self._finished:
                return
            if self._errors[host] >= _MOST_ERRORS or time.monotonic() < self._resting.get(host, 0):
                continue
            free = [slot for slot in range(slots) if (host, slot) not in taken][:room]
            room -= len(free)
            if free and host not in pool.hosts:
                pool.add_host(host)
            for slot in free if free and pool.hosts[host].hello else ():
                self._spawn(host, slot, min(slots, self._most))

    def _spawn(self, host: str, slot: int, neighbours: int) -> None:
        number = next(self._numbers)
        _descriptors.raise_limit(len(self._pool.running) + 1)
        own = {"rank": number, "size": max(self._first, number + 1), "hostname": host}
        variables = self._variables | as_variables(own | {"local_rank": slot})
        threads, name = self._pool.threads_each(host, {host: neighbours}), str(number)
        self._pool.spawn(name, host, self._command, variables, threads=threads, label=name)
        self._job.workers[name] = Worker(host, slot)

    def _hear(self, news: News) -> None:
        job, say = self._job, self._pool.console.say
        if isinstance(news, Interrupted):
            raise interruption(news.signal)
        if isinstance(news, StoppedProcesses):
            training = bool(job.number) and not self._finished
            for name in self._frozen.hear(news, job.workers, training):
                self._drop(name)
        elif isinstance(news, HostLost):
            say(f"lost the host {news.host}: {news.why}")
            self._rest(news.host, _HOST_RETRY)
            if any(name in job.members for name in news.workers):
                self._failures.append(news)
            for name in set(news.workers) & job.workers.keys():
                job.remove(name, "was lost with its host")
        elif isinstance(news, Exited) and news.worker in job.workers:
            if news.code == 0 and (news.worker in job.members or not job.number):
                self._finished.append(news.worker)
                job.remove(news.worker, news.how)
                return
            say(f"worker {news.worker} {news.how}")
            self._errors[news.host] += news.code >= 0
            if news.worker in job.members or not job.number:
                self._failures.append(news)
            self._lose(news.worker, news.how)

    def _drop(self, name: str) -> None:
        self._pool.signal(signal.SIGKILL, name)
        if name in self._job.workers:  # Otherwise it froze on its way out, after its dismissal.
            self._pool.console.say(f"worker {name} gives no sign of life, and is being killed")
            self._lose(name, "gave no sign of life")

    def _lose(self, name: str, how: str) -> None:
        self._rest(self._job.remove(name, how).host, 0)

    def _rest(self, host: str, seconds: float) -> None:
        """With a cooldown range, the rest doubles with each setback."""
        if self._wishes.cooldown_range:
            low, high = self._wishes.cooldown_range
            seconds = min(
                low * (2 ** min(self._failures_of_host[host], 30) + random.random()), high
            )
        self._failures_of_host[host] += 1
        self._resting[host] = time.monotonic() + seconds

    def _regroup(self) -> None:
        job = self._job
        job.dismiss(
            [n for n, w in job.newcomers.items() if w.call and (w.retiring or self._finished)]
        )
        survivors, ready = job.survivors, {n: w for n, w in job.newcomers.items() if w.call}
        if not job.number:
            return self._begin_first(ready)
        if ready or any(worker.retiring for worker in survivors.values()):
            job.give_notice(ADDED if ready else REMOVED)
        late = [name for name, worker in survivors.items() if not worker.call]
        if len(late) == len(survivors):
            self._waited = 0.0
            return
        if late:
            return self._check_patience(f"worker {late[0]} has not come to regroup")
        if not any(map(holds_state, survivors.values())):
            raise self._failure("No worker that held the state is left.")
        staying = {name: worker for name, worker in survivors.items() if not worker.retiring}
        if not any(map(holds_state, staying.values())):  # They must hand it over before they go.
            staying = survivors
            if not ready:
                return self._await_more(0, self._least)
        if len(staying) + len(ready) < self._least and not self._finished:
            return self._await_more(len(staying) + len(ready), self._least)
        if (limit := self._wishes.reset_limit) is not None and job.number > limit:
            raise self._failure(
                f"The job has been reset as often as --reset-limit allows ({limit})."
            )
        job.dismiss(survivors.keys() - staying.keys())
        self._begin(staying | ready)

    def _begin_first(self, ready: dict[str, Worker]) -> None:
        job = self._job
        if self._finished and not job.workers:  # The command never calls init().
            job.number, job.members = 1, sorted(self._finished, key=int)
        elif len(ready) == len(job.workers) >= self._first:
            self._begin(ready)
        elif len(job.workers) < self._first and not self._finished:
            self._await_more(len(job.workers), self._first)
        else:
            self._check_patience("not every worker has reached init()")

    def _begin(self, chosen: dict[str, Worker]) -> None:
        self._job.begin(chosen)
        self._failures, self._waited = [], 0.0
        tell = self._pool.console.say if self._job.number > 1 else self._pool.note
        tell(f"training goes on with these workers as its ranks: {', '.join(self._job.members)}")

    def _await_more(self, present: int, needed: int) -> None:
        offered = self._offer()
        usable = sum(slots for host, slots in offered.items() if self._errors[host] < _MOST_ERRORS)
        barred = [w for w in self._job.workers.values() if self._errors[w.host] >= _MOST_ERRORS]
        spoilt = usable < sum(offered.values()) or not self._wishes.discovery_script
        if spoilt and usable + len(barred) < needed:
            raise self._failure(f"Workers keep failing, and the job needs {needed}.")
        self._check_patience(f"the job has {present} workers and needs {needed}")

    def _check_patience(self, trouble: str) -> None:
        now, limit = time.monotonic(), self._pool.settings.elastic_timeout
        self._waited += min(now - self._checked_at, 0.5)  # A suspension of the job does not count.
        self._checked_at = now
        if self._waited > limit:
            raise self._failure(f"After {limit:g} s (--elastic-timeout), {trouble}.")

    def _failure(self, text: str) -> LaunchError:
        if not self._failures:
            return LaunchError(text)
        cause = explain(self._failures, name_hosts=len(self._pool.hosts) > 1)
        return LaunchError(f"{text} {cause}", cause.status)
