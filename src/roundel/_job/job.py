"""The processes that met at a rendezvous, and the groups that they have formed."""

import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from roundel._control.connecting import connect
from roundel._engine.cuda.connection import Group
from roundel._engine.cuda.device import RankDevice
from roundel._engine.cuda.stream import CommunicationStream
from roundel._engine.engine import Engine
from roundel._engine.executor import Executor
from roundel._engine.fault import Fault
from roundel._engine.launch_order import Turns
from roundel._engine.request import Request, Spec
from roundel._errors import RoundelError
from roundel._health.forming import FIRST_BARRIER, FormingGroup
from roundel._health.watchdog import Watchdog
from roundel._job.transports import assemble
from roundel._kernels import native
from roundel._log import log
from roundel._rendezvous.rendezvous import Rendezvous
from roundel._settings import Settings

_SHUT_DOWN = Fault("closed", "this rank has called shutdown().")
_FORKED = Fault(
    "closed",
    "this process is a child of a rank (a DataLoader worker, say) and takes no part in the job. "
    "Make the call in the rank itself.",
)
_jobs: "weakref.WeakSet[Job]" = weakref.WeakSet()


class Job:
    """All ranks of `rendezvous` make it together. `world` is the engine of the group of all."""

    def __init__(self, rendezvous: Rendezvous, settings: Settings) -> None:
        native.choose_isa(settings.isa)
        self.rendezvous = rendezvous
        self.settings = settings
        self.rank, self.size = rendezvous.rank, rendezvous.size
        self.closed = False
        self.before_shutdown: list[Callable[[], object]] = []
        """Called in order by a clean `close`, while collectives still work."""
        self.attachments: dict[Any, Any] = {}
        """State that upper layers keep for as long as this job lasts."""
        self._numbers = itertools.count()
        self.rank_table, self._control = connect(rendezvous, settings)
        position = self.rank_table.neighbours(self.rank).index(self.rank)
        self.local_rank = position if rendezvous.slot is None else rendezvous.slot
        self.rank_device = RankDevice(self.local_rank)
        try:
            self.watchdog = Watchdog(rendezvous, self.rank_table, self._control, settings)
        except BaseException:
            self._control.close()
            raise
        _jobs.add(self)
        try:
            world = self.open_group(range(self.size))
            assert world is not None
            self.world = world
        except BaseException as error:
            self.close(f"failed in init() with {type(error).__name__}")
            raise

    def open_group(
        self,
        ranks: Sequence[int],
        *,
        number: int | None = None,
        waiters: Collection[int] | None = None,
    ) -> Engine | None:
        """Form a group of `ranks`, and return its engine, or None on a rank that is no member.

        Every rank must open the same groups in the same order, though only members wait. The
        members alone may call this if they agree on a `number` of their own, 2**32 or more.
        `waiters` holds the threads that are blocked by this call, if that is not the caller.
        """
        if number is None:
            number = next(self._numbers)
        if self.rank not in ranks:
            return None
        faults = self.watchdog.faults

        def check() -> None:
            fault = _SHUT_DOWN if self.closed else faults.fault_for(number, ranks, 0)
            if fault:
                raise fault.error("The forming of a group" if number else "init()")

        def last_round_failed() -> bool:
            return faults.fault_for(number, ranks, engine.rounds_done - 1) is not None

        def fail(error: ConnectionError) -> None:
            engine.abort(self.watchdog.explain(engine, error))

        position = ranks.index(self.rank)
        forming = FormingGroup(
            number, ranks, [threading.get_ident()] if waiters is None else waiters
        )
        self.watchdog.add_group(forming)
        try:
            host = assemble(
                self.rendezvous,
                self.rank_table,
                self.settings,
                self.watchdog.mailbox,
                number,
                ranks,
                check,
            )
        except BaseException:
            self.watchdog.remove_group(forming)
            raise
        group = Group(ranks, position, self.rank_table, self.settings, last_round_failed, fail)
        comm_stream = CommunicationStream(self.rank_device, group, lambda: engine)
        turns = Turns(len(ranks), lambda round_: self.watchdog.recalls.send(number, round_))
        fusion_bytes = self.settings.fusion_threshold
        executor = Executor(ranks, position, host, comm_stream, turns, fusion_bytes)
        engine: Engine = Engine(number, ranks, position, executor, self.watchdog)
        self.watchdog.add_group(engine)
        # After this nobody needs the store, which may live in a rank that is about to exit.
        engine.call(Request(Spec("barrier"), FIRST_BARRIER))
        return engine

    def close_group(self, engine: Engine) -> None:
        """Finish what all members have queued, and leave the group. No other member need call."""
        for request in engine.announce_leaving():
            with contextlib.suppress(RoundelError):  # It is in the operation's handle.
                engine.wait(request)
        # Once the group is gone, a peer's exit looks like a loss.
        engine.executor.comm_stream.drain()
        engine.close(Fault("closed", "its process set has been removed."))
        self.watchdog.remove_group(engine)

    def overlap_pays(self, engine: Engine) -> bool:
        """Whether to communicate while computing. In shared memory that needs an idle core."""
        threads = torch.get_num_threads() + 1
        return not engine.segment or not self.rank_table.crowded(self.rank, threads)

    def _engines(self) -> list[Engine]:
        return [group for group in self.watchdog.groups.values() if isinstance(group, Engine)]

    def close(self, how: str | None = None) -> None:
        """Leave the job, after the `before_shutdown` calls and the operations that are queued.

        With `how`, the words that peers will use for this rank's end, leave at once instead.
        The rank leaves even if one of those calls raises, and the error is raised afterwards.
        """
        with contextlib.ExitStack() as steps:  # It runs every step, last in first out.
            steps.callback(self._leave, how)
            while self.before_shutdown and not (how or self.closed):
                steps.callback(self.before_shutdown.pop())

    def _leave(self, how: str | None) -> None:
        if self.closed:
            return
        self.closed = True
        engines = self._engines()
        queued = [] if how else [(e, r) for e in engines for r in e.announce_leaving()]
        try:
            for engine, request in queued:
                with contextlib.suppress(RoundelError):
                    engine.wait(request)
        finally:
            for engine in engines:
                engine.close(_SHUT_DOWN)
            self.watchdog.stop(how)
            self._control.close()
        for _, request in queued:
            if request.error:
                log.warning("%s", request.error)

    def _disown(self) -> None:
        """Run in a forked child, which has none of the threads and must not act as the rank."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Destructors would join the threads.
        if not self.closed:
            self.closed = True
            self._control.disown()  # Or peers would not notice the rank's death.
            for engine in self._engines():
                engine.disown(_FORKED)


def _after_fork() -> None:
    for job in _jobs:
        job._disown()


os.register_at_fork(after_in_child=_after_fork)
