"""Finds frozen workers, by asking their hosts which processes are stopped.

Peers hear a worker's heartbeat only within a generation. Its host can see it at any moment.
"""

import time
from collections.abc import Mapping

from roundel._launch.elastic.generations import Worker
from roundel._launch.workers import StoppedProcesses, WorkerPool


class FrozenWorkers:
    """Time is counted in answers, so none passes while the launcher or a host is suspended."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._interval = min(pool.settings.peer_timeout / 8, 4.0)
        self._ask_at: dict[object, float] = {}  # By connection, since a lost host may return.
        self._stopped_for: dict[str, float] = {}

    def ask(self) -> None:
        for host, connection in self._pool.hosts.items():
            if connection.hello and time.monotonic() >= self._ask_at.get(connection, 0):
                self._ask_at[connection] = float("inf")  # Until it has answered.
                self._pool.find_stopped(host)

    def hear(
        self, answer: StoppedProcesses, workers: Mapping[str, Worker], training: bool
    ) -> list[str]:
        """The workers that have now been stopped for the peer timeout.

        If all the workers of a job that is `training` are stopped, someone has suspended it.
        Dropping them would lose the state, so they get the elastic timeout.
        """

        def suspended() -> bool:
            return training and len(workers) > 1 and workers.keys() <= self._stopped_for.keys()

        self._ask_at[self._pool.hosts[answer.host]] = time.monotonic() + self._interval
        was_suspended, settings = suspended(), self._pool.settings
        for name, stopped in answer.by_worker.items():
            # Until a worker has said which process it is, it may be any that its command started.
            pid = workers[name].pid if name in workers else None
            if pid in stopped or (stopped and pid is None):
                so_far = self._stopped_for.get(name, -self._interval)
                self._stopped_for[name] = so_far + self._interval
            else:
                self._stopped_for.pop(name, None)
        if was_suspended and not suspended():  # The rest may be about to resume too.
            self._stopped_for.clear()
        limit = settings.elastic_timeout if suspended() else settings.peer_timeout
        return [name for name in answer.by_worker if self._stopped_for.get(name, 0) >= limit]
