"""Runs functions on a fixed set of ranks, each a Ray actor."""

import numbers
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod.ray._coordinator import Coordinator
from horovod.ray.ray_logger import _Mailbox
from horovod.ray.utils import detect_nics, nics_to_env_var
from horovod.ray.worker import Rank
from roundel import PeerLostError
from roundel._adapter.runtime import describe_error

__all__ = ["Coordinator", "ElasticRayExecutor", "RayExecutor"]

_POLL = 0.1
_WAIT_FOR_CAUSE = 5.0

Callbacks = Iterable[Callable[[Any], Any]] | None


@dataclass
class _Settings:
    timeout_s: float
    placement_group_timeout_s: float
    nics: Any


def _refuse_elastic(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what}: jobs on Ray have a fixed number of ranks. Use RayExecutor with num_workers, and "
        "restart from a checkpoint after a failure; or start an elastic job with "
        "`roundel run --min-np N --host-discovery-script SCRIPT`."
    )


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"RayExecutor: {name} must be 1 or more, not {value!r:.80}.")


class RayExecutor:
    """Give `num_workers` to pack ranks onto few nodes, or `num_hosts` for a node each with
    `num_workers_per_host` ranks. The functions that it runs call `init()` themselves.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> _Settings:
        """`start` waits `placement_group_timeout_s` for resources, and both times for its actors.

        Nothing here uses ssh, so its two arguments have no effect.
        """
        return _Settings(timeout_s, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Any,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if min_workers is not None or max_workers is not None:
            _refuse_elastic("RayExecutor(min_workers=, max_workers=)")
        if (num_workers is None) == (num_hosts is None):
            raise ValueError("RayExecutor: give either num_workers or num_hosts.")
        if num_hosts is None:
            _check_count("num_workers", num_workers)
        else:
            _check_count("num_hosts", num_hosts)
            _check_count("num_workers_per_host", num_workers_per_host)
        gpus = int(use_gpu) if gpus_per_worker is None else gpus_per_worker
        if gpus < 0 or bool(gpus) != bool(use_gpu):
            raise ValueError(
                f"RayExecutor: gpus_per_worker={gpus_per_worker} does not go with "
                f"use_gpu={use_gpu}."
            )
        self.settings = settings
        self.workers: list[Any] = []  # The actors, by rank.
        self._spread = num_hosts is not None
        self._per_bundle = num_workers_per_host if self._spread else 1
        self._bundles = num_hosts or num_workers or 0
        self.num_workers = self._bundles * self._per_bundle
        self._cpus, self._gpus = cpus_per_worker, gpus
        self._use_current_group = use_current_placement_group and not self._spread
        self._group: Any = None  # Only one that this executor has made.
        self._mailbox: Any = None
        self._coordinator = Coordinator(settings)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the actors, and make an `executable_cls` in each. A failure leaves none behind.

        Raises:
            TimeoutError: If the cluster has no room for them in time.
        """
        if self.workers:
            raise RuntimeError("This RayExecutor has been started. Call shutdown() first.")
        try:
            self._start_actors()
            self._number_ranks(extra_env_vars or {})
            arguments = executable_cls, executable_args, executable_kwargs
            self._call(lambda rank: rank.start_executable(*arguments), None)
        except BaseException:
            self.shutdown()
            raise

    def _start_actors(self) -> None:
        group = ray.util.get_current_placement_group() if self._use_current_group else None
        if group is None:
            needs = {"CPU": self._cpus * self._per_bundle, "GPU": self._gpus * self._per_bundle}
            bundles = [{kind: n for kind, n in needs.items() if n}] * self._bundles
            strategy = "STRICT_SPREAD" if self._spread else "PACK"
            group = self._group = ray.util.placement_group(bundles, strategy)
            if not group.wait(self.settings.placement_group_timeout_s):
                raise self._no_room()
        actor = ray.remote(Rank)
        for i in range(self.num_workers):
            bundle = i // self._per_bundle if self._group else -1
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            options = {"num_cpus": self._cpus, "num_gpus": self._gpus}
            self.workers.append(actor.options(scheduling_strategy=strategy, **options).remote())

    def _no_room(self) -> TimeoutError:
        free = {k: n for k, n in ray.available_resources().items() if k in ("CPU", "GPU")}
        where = f" on {self._bundles} nodes" if self._spread else ""
        return TimeoutError(
            f"RayExecutor could not place {self.num_workers} ranks of {self._cpus} CPU and "
            f"{self._gpus} GPU each{where}. Free in the cluster: {free}. Ask for less, add nodes, "
            "or raise placement_group_timeout_s."
        )

    def _number_ranks(self, extra: Mapping[str, Any]) -> None:
        timeout = self.settings.timeout_s + self.settings.placement_group_timeout_s
        try:
            places = ray.get([worker.location.remote() for worker in self.workers], timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise self._no_room() from None
        nodes: dict[str, list[int]] = {}
        for i, (node, _, _) in enumerate(places):
            nodes.setdefault(node, []).append(i)
        order = [i for members in nodes.values() for i in members]  # A node's ranks are adjacent.
        self.workers = [self.workers[i] for i in order]
        for rank, i in enumerate(order):
            self._coordinator.register(places[i][1], places[i][0], rank)

        common = nics_to_env_var(detect_nics(self.settings))
        common |= self._coordinator.establish_rendezvous()
        pending = []
        for rank, variables in self._coordinator.finalize_registration().items():
            if self._gpus:
                # Ray shows an actor its own GPU alone, and scripts choose one by local rank.
                neighbours = nodes[places[order[rank]][0]]
                gpus = dict.fromkeys(str(gpu) for i in neighbours for gpu in places[i][2])
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            pending.append(self.workers[rank].set_next_job.remote({**variables, **common, **extra}))
        ray.get(pending)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Any]:
        """Call `fn(*args, **kwargs)` on every rank, and return the results by rank.

        If a rank raises, the job ends and its error is raised here. The actors stay, and the
        next call to `init()` on them starts a new job.
        """
        return self._call(lambda _: fn(*args or (), **kwargs or {}), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like `run`, but return at once, with an object reference for each rank."""
        return self._submit(lambda _: fn(*args or (), **kwargs or {}), None)

    def execute(self, fn: Callable[[Any], Any], callbacks: Callbacks = None) -> list[Any]:
        """Like `run`, calling `fn(executable)`."""
        return self._call(lambda rank: rank.execute(fn), callbacks)

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Call `fn(executable)` on rank 0 alone."""
        return ray.get(self._started()[0].execute.remote(fn))

    def shutdown(self) -> None:
        """End the actors and free their resources. `start` can be called again."""
        for actor in filter(None, (*self.workers, self._mailbox)):
            ray.kill(actor)
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self.workers, self._mailbox, self._group = [], None, None
        self._coordinator = Coordinator(self.settings)

    def _started(self) -> list[Any]:
        if not self.workers:
            raise RuntimeError("This RayExecutor has no workers. Call start() first.")
        return self.workers

    def _submit(self, func: Callable[[Rank], Any], mailbox: Any) -> list[Any]:
        workers, stored = self._started(), ray.put(func)  # Its arguments are pickled only once.
        return [worker.run_with_peers.remote(stored, mailbox) for worker in workers]

    def _call(self, func: Callable[[Rank], Any], callbacks: Callbacks) -> list[Any]:
        listeners = list(callbacks or ())
        if listeners and self._mailbox is None:
            self._mailbox = ray.remote(_Mailbox).options(num_cpus=0).remote()
        pending = self._submit(func, self._mailbox if listeners else None)
        rank_of = {reference: rank for rank, reference in enumerate(pending)}
        results: list[Any] = [None] * len(pending)
        cause, deadline = None, float("inf")
        while pending and time.monotonic() < deadline:
            ready, pending = ray.wait(pending, num_returns=len(pending), timeout=_POLL)
            for item in ray.get(self._mailbox.take.remote()) if listeners else ():
                for listener in listeners:
                    listener(item)
            for reference in ready:
                try:
                    results[rank_of[reference]] = ray.get(reference)
                except ray.exceptions.RayError as error:
                    how = describe_error(getattr(error, "cause", None) or error)
                    self._coordinator._report_ended(rank_of[reference], how)
                    # A rank's PeerLostError may arrive before the error that caused it.
                    secondary = PeerLostError.__name__ in how
                    if cause is None or (not secondary and deadline):
                        cause = error
                        deadline = time.monotonic() + _WAIT_FOR_CAUSE if secondary else 0
        if cause is None:
            return results
        variables = self._coordinator.establish_rendezvous()
        for worker in self.workers:
            worker.set_next_job.remote(variables)
        raise cause


class ElasticRayExecutor:
    """Refused, with the alternatives."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse_elastic("ElasticRayExecutor")

    @staticmethod
    def create_settings(*args: Any, **kwargs: Any) -> NoReturn:
        _refuse_elastic("ElasticRayExecutor")
