"""The queue of one group, and the threads that drive it.

A round is one agreement among the ranks on what runs next, and the running of it. One thread at a
time is the driver and runs rounds: a thread that waits, if there is one, and otherwise a
background thread that sleeps while nothing is pending.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from roundel._engine.agreement import Agreement
from roundel._engine.executor import Executor
from roundel._engine.fault import Fault
from roundel._engine.request import (
    FIRST_UNNAMED_KEY,
    JOIN_KEY,
    LEAVE_KEY,
    Request,
    Spec,
    key_of,
    label_of,
)
from roundel._errors import RoundelError
from roundel._transport.cpu.shared import SharedMemory

_LONGEST_PAUSE = 0.02
_MOST_DIRECT = 4  # More operations than this are quicker in one round, where they can be fused.
# Waking the background thread takes longer than a small direct operation, which its caller often
# waits for at once. So while such operations keep coming, that thread looks for them by itself.
_SMALL_BYTES, _POLL_SECONDS = 64 * 1024, 0.003


class Observer(Protocol):
    """What an engine tells the tracer, while that is `active`."""

    def active(self) -> bool: ...

    def submitted(self, request: Request) -> None: ...

    def waiting(self, request: Request) -> AbstractContextManager[None]: ...

    def running(
        self, batch: list[Request], group: int, round_: int
    ) -> AbstractContextManager[None]: ...

    def forget(self, requests: list[Request]) -> None: ...


class Monitor(Protocol):
    """What an engine needs from the watchdog."""

    submitters: dict[int, int]  # The system's id of each thread that has ever submitted.
    waited: dict[int, float]  # Seconds blocked, for each thread that is being timed.

    @property
    def tracer(self) -> Observer: ...

    def explain(self, engine: "Engine", error: BaseException) -> Fault:
        """Find out why a round raised `error`, and see that the other ranks learn it too."""


class Activity(NamedTuple):
    """An engine at one instant, for the watchdog."""

    settled: int  # Operations decided so far; it passes through the same values on every rank.
    pending: dict[int, str]  # The label of each unfinished operation, by key, oldest first.
    waiting: dict[int, int]  # The key that each blocked thread waits for.


class Engine:
    def __init__(
        self, number: int, ranks: Sequence[int], position: int, executor: Executor, monitor: Monitor
    ) -> None:
        self.number = number
        self.ranks = tuple(ranks)
        self.size = len(ranks)
        self.position = position
        self.executor = executor
        self.fault: Fault | None = None
        self.rounds_done = 0
        self.joins = 0  # How many times join() has returned. It is the same on every member.
        host = executor.host
        self.segment = host.segment if isinstance(host, SharedMemory) else None
        self.repeated: dict[Any, Any] = {}  # The cache of `_collectives.persistent`.

        self._monitor = monitor
        self._submitters, self._waited = monitor.submitters, monitor.waited
        self._introduced = threading.local()
        self._tracer = monitor.tracer
        self._agreement = Agreement(ranks, position, executor)
        self._lock = threading.Lock()  # Guards all that follows.
        self._changed = threading.Condition(self._lock)  # Waiting threads sleep here, ...
        self._needed = threading.Condition(self._lock)  # ... and the background thread here.
        self._sleepers = 0  # Threads that sleep until the driver has finished their request.
        self._background: threading.Thread | None = None
        self._polling = False  # Whether that thread will look again without being woken, ...
        self._keep_polling = False  # ... and whether it has a reason to go on doing so.
        self._driver: int | None = None
        self._waiters: dict[int, Request] = {}
        self._fresh: list[Request] = []  # Not yet announced.
        self._pending: dict[int, Request] = {}  # Not yet finished.
        self._unseen: dict[int, Request] = {}  # Finished, but still keeping their names.
        # The pattern, name and key of the operation that `run_or_submit` is trying.
        self._unqueued: tuple[Request, str | None, int] | None = None
        self._next_key = FIRST_UNNAMED_KEY
        self._settled = 0
        self._running = False
        self._quiet_since: float | None = None

    def submit(self, request: Request, *, background: bool = True) -> None:
        """Queue `request`. Without `background`, the caller must go on to `wait`."""
        if request.on_gpu:
            self.executor.comm_stream.admit(request)
        if not self._introduced.__dict__:
            self._introduce()
        with self._lock:
            if self.fault:
                raise self.fault.error(request.label)
            key, outputs, unqueued = request.key, request.outputs, self._unqueued
            if not key:
                key = request.key = self._next_key
                self._next_key += 1
            elif key in self._unseen or key in self._pending or (unqueued and unqueued[2] == key):
                raise ValueError(
                    f"{request.label} is still in flight on this rank. Wait for it before using "
                    "its name again, or give this operation another name."
                )
            else:
                request.keeps_name = background
            if self._tracer.active():
                self._tracer.submitted(request)
            self._fresh.append(request)
            self._pending[key] = request
            if self._quiet_since is not None:
                self._changed.notify_all()
            if not background or self._driver:
                return
            if request.direct and len(outputs) == 1 and outputs[0].nbytes <= _SMALL_BYTES:
                self._keep_polling = self.segment is not None
                if self._polling:
                    return
            if not self._is_prompt(request):
                return self._wake_background()
            self._driver = get_ident()
        self._drive_once()

    def _introduce(self) -> None:
        """Once for each thread, whose ident may be that of a dead one."""
        self._introduced.native_id = self._submitters[get_ident()] = threading.get_native_id()

    def _is_prompt(self, request: Request) -> bool:
        """Whether the submitting thread can run the round without waiting for anything.

        Queuing work for a GPU costs less than passing the GIL to and from the background thread.
        The rank that comes last, which sets the pace, finds the others in the round already.
        """
        if not request.fence or len(self._pending) > 1 or not self.executor.comm_stream.is_prompt:
            return False
        if self.executor.turns.may_wait:
            return False
        return self.segment.awaited() if self.segment else self.size == 1

    def call(self, request: Request) -> None:
        """Submit and wait."""
        self.submit(request, background=False)
        self.wait(request, blocking_call=True)

    def run_or_submit(
        self, pattern: Request, name: str | None, source: Tensor, target: Tensor
    ) -> Request | None:
        """Start a copy of `pattern` on these tensors, and return it for the caller to wait for.

        The queue costs more than a small operation does. So in an idle group a direct operation
        is tried at once, and if the ranks agree on it, it is done and there is nothing to return.
        """
        if not self._introduced.__dict__:
            self._introduce()
        thread, call, request = get_ident(), pattern.direct, None
        key = 0 if name is None else key_of(pattern.spec.kind, name)
        with self._lock:
            busy = self._driver or self._pending or self._unseen or self._tracer.active()
            if segment := None if busy or not call else self.segment:
                if not key:
                    key = self._next_key
                    self._next_key += 1
                self._driver, self._unqueued = thread, (pattern, name, key)
        if not segment or not call:
            request = pattern.again(name, [source.data], [target.data], None)
            self.submit(request, background=False)
            return request
        began = thread in self._waited and time.perf_counter()
        try:
            source_at = source.data_ptr()
            target_at = source_at if target is source else target.data_ptr()
            if segment.agree_and_run(key, pattern.digest, call, source_at, target_at):
                self.rounds_done += 1
                self._settled += 1
                return None
            request = pattern.again(name, [source.data], [target.data], None)
            request.key = key
            with self._lock:
                self._pending[key], self._waiters[thread] = request, request
                self._unqueued = None
            self._run(*self._agreement.round([request], compared=True))
            return request
        except BaseException as error:
            fault = self._break(error)
            if not isinstance(error, ConnectionError):
                raise
            raise fault.error(label_of(pattern.spec.kind, name, key)) from None
        finally:
            if began:
                self._waited[thread] += time.perf_counter() - began
            # No lock is needed: others change `_pending` or `fault` before they look for a driver.
            self._unqueued = self._driver = None
            if request or self._pending or self.fault:
                with self._lock:
                    self._waiters.pop(thread, None)
                    self._hand_over()

    def poll(self, request: Request) -> bool:
        with self._lock:
            if request.done and self._unseen.get(request.key) is request:
                del self._unseen[request.key]
            elif not request.done and self._polling and not self._driver:
                self._needed.notify()
            return request.done

    def when_done(self, request: Request, callback: Callable[[], None]) -> None:
        """Call `callback` once `request` is done. It runs with the lock held, so it may only wake
        another thread.
        """
        with self._lock:
            if request.done:
                return callback()
            request.on_done = callback
            if self._polling and not self._driver:
                self._needed.notify()

    def wait(self, request: Request, *, blocking_call: bool = False) -> None:
        """Return when `request` is done, driving the group meanwhile, or raise its error."""
        if not request.done and self._tracer.active():
            with self._tracer.waiting(request):
                self._await(request)
        elif not request.done:
            self._await(request)
        if self._unseen and blocking_call:  # The caller may take earlier operations as done.
            with self._lock:
                self._unseen = {}
        elif self._unseen:
            self.poll(request)
        if request.error:
            raise request.error

    def wait_unless_awaited(self, request: Request) -> bool:
        """Wait for `request`, but not while a peer needs an operation that this rank has yet to
        submit. Returns whether it is done. So it is safe where ranks' orders may differ.
        """
        self._await(request, gives_way=True)
        return request.done

    def _await(self, request: Request, gives_way: bool = False) -> None:
        thread = get_ident()
        if thread == self._driver or thread in self._waiters:
            raise RoundelError(
                f"{request.label} was called from a signal handler or a finalizer that "
                "interrupted another collective. Set a flag there, and act on it in the loop."
            )
        began = thread in self._waited and time.perf_counter()
        try:
            with self._lock:
                self._waiters[thread] = request
                while self._driver and not request.done:
                    self.executor.host.set_eager(True)
                    self._sleep()
                if request.done:
                    return
                self._driver = thread
            while not request.done:
                if gives_way and not self._fresh and self._agreement.awaits_this_rank():
                    return
                self._run_round()
        finally:
            if began:
                self._waited[thread] += time.perf_counter() - began
            with self._lock:
                self._waiters.pop(thread, None)
                if self._driver == thread:
                    self._driver = None
                self._hand_over()

    def _sleep(self) -> None:
        """With the lock held. Sleepers are counted, since even waking nobody takes a while."""
        self._sleepers += 1
        try:
            self._changed.wait()
        finally:
            self._sleepers -= 1

    def _hand_over(self) -> None:
        """With the lock held: if there is no driver, find the next."""
        if self._driver:
            return
        if self.fault:
            self._fail_all(self.fault)
        if self._sleepers:
            self._changed.notify_all()
        if self._pending and not self._waiters:
            self._wake_background()

    def _wake_background(self) -> None:
        if self._background is None:
            self._background = threading.Thread(target=self._serve, name="roundel", daemon=True)
            self._background.start()
        self._needed.notify()

    def _serve(self) -> None:
        thread = get_ident()
        while True:
            with self._lock:
                while not self.fault and (self._driver or self._waiters or not self._pending):
                    self._polling, self._keep_polling = self._keep_polling, False
                    self._needed.wait(_POLL_SECONDS if self._polling else None)
                if self.fault:
                    return
                self._driver = thread
                # A variable for the oldest request would keep its tensors while this thread idles.
                awaited = next(iter(self._pending.values())).on_done is not None
                self.executor.host.set_eager(awaited)
            self._drive_once()

    def _drive_once(self) -> None:
        """As the driver, run one round and step down."""
        try:
            self._run_round()
        finally:
            with self._lock:
                self._driver = None
                self.executor.host.set_eager(True)
                self._hand_over()

    def _run_round(self) -> None:
        """As the driver, run one round: for the oldest new operation if it is direct, else all."""
        fresh, segment = self._fresh, self.segment  # Other threads only append to `_fresh`.
        direct = fresh[0].direct if 0 < len(fresh) <= _MOST_DIRECT else None
        if segment and direct and not self._tracer.active():
            fresh = [fresh.pop(0)]
        else:
            with self._lock:
                self._pause_if_quiet()
                if self.fault:
                    return self._fail_all(self.fault)
                fresh, self._fresh, direct = self._fresh, [], None
        try:
            if segment and direct:
                (request,) = fresh
                tensors = [*(request.inputs or request.outputs), *request.outputs]
                addresses = map(Tensor.data_ptr, tensors)
                if segment.agree_and_run(request.key, request.digest, direct, *addresses):
                    self._quiet_since = None
                    self._settled += 1
                    self.rounds_done += 1
                    return self._finish(fresh)
            decisions, fresh = self._agreement.round(fresh, compared=bool(direct))
            self._run(decisions, fresh)
        except BaseException as error:
            self._break(error)
            if not isinstance(error, Exception):
                raise

    def _pause_if_quiet(self) -> None:
        """With the lock held. If all ranks have operations pending and none in common, only a new
        one can help. A peer's is seen only in a round, so the driver looks ever less often.
        """
        if self._quiet_since is not None and not self._fresh and not self.fault:
            self._changed.wait(min((time.monotonic() - self._quiet_since) / 8, _LONGEST_PAUSE))

    def _run(self, decisions: int, settled: list[Request]) -> None:
        """It empties `settled`, so that an operation's memory does not wait for the round's end."""
        self._quiet_since = None if decisions else self._quiet_since or time.monotonic()
        self._running = bool(decisions)
        if failed := [request for request in settled if request.error]:
            self._tracer.forget(failed)
            self._finish(failed)
        batches = self.executor.batches([r for r in settled if not r.error])[::-1]
        settled.clear()
        while batches:
            batch = batches.pop()
            if self._tracer.active():
                with self._tracer.running(batch, self.number, self.rounds_done):
                    self.executor.run(batch)
            else:
                self.executor.run(batch)
            self._finish(batch)
        if self.executor.turns.exclusive:
            self.executor.turns.end_round()
        self._settled += decisions
        self._running = False
        self.rounds_done += 1

    def _finish(self, requests: list[Request]) -> None:
        with self._lock:
            for request in requests:
                if request.keeps_name:
                    self._unseen[request.key] = request
                request.set_done()
                if self._pending.get(request.key) is request:  # Else it stood in for this rank.
                    del self._pending[request.key]
                if request.key == JOIN_KEY:
                    self._next_key = FIRST_UNNAMED_KEY
                    self.joins += 1
            if self._sleepers:
                self._changed.notify_all()

    def _break(self, error: BaseException) -> Fault:
        """As the driver: a round was cut short, so the ranks are out of step for good."""
        self.executor.turns.end_round()
        fault = self.fault or self._monitor.explain(self, error)
        self.abort(fault)
        with self._lock:
            self._fail_all(
                self.fault or fault, None if isinstance(error, ConnectionError) else error
            )
        return self.fault or fault

    def _fail_all(self, fault: Fault, cause: BaseException | None = None) -> None:
        for request in self._pending.values():
            request.error = fault.error(request.label)
            request.error.__cause__ = cause
            request.set_done()
        self._pending, self._fresh = {}, []
        self._changed.notify_all()

    def abort(self, fault: Fault) -> None:
        """Fail everything pending and to come. Safe from any thread; the first fault stands."""
        with self._lock:
            if self.fault:
                return
            self.fault, self.segment = fault, None
            self._needed.notify()
            self._changed.notify_all()
            # A driver may be writing to tensors, so it is left to fail them when it has stopped.
            self._hand_over()
        self.executor.abort()

    def unfinished(self) -> list[Request]:
        with self._lock:
            return list(self._pending.values())

    def announce_leaving(self) -> list[Request]:
        """Tell the peers that nothing more will come. Returns what is still to be waited for."""
        with self._lock:
            if self._pending:
                leave = Request(Spec("leave"))
                leave.key = LEAVE_KEY
                self._fresh.append(leave)
            return list(self._pending.values())

    def close(self, fault: Fault) -> None:
        """Stop the threads. `rounds_done` is final afterwards."""
        with self._lock:
            # A driver with nothing pending is at the very end of its round.
            while self._driver not in (None, get_ident()) and not (self._pending or self._unqueued):
                self._changed.wait(0.01)
            if not self._driver and not self.fault:  # Peers may still be reading: abort nothing.
                self.fault, self.segment = fault, None
                self._needed.notify()
                self._hand_over()
        self.abort(fault)
        if self._background and self._background is not threading.current_thread():
            self._background.join()
        with self._lock:
            self.repeated.clear()
            if self._driver:
                return
        # This waits for the GPU, and the threads that end that wait take the lock to do so.
        self.executor.close()

    def disown(self, fault: Fault) -> None:
        """In a forked child, where the lock may be held by a thread that no longer exists."""
        self._lock = threading.Lock()
        self._changed = self._needed = threading.Condition(self._lock)
        self.fault, self.segment, self._driver, self._waiters = fault, None, None, {}
        with self._lock:
            self._fail_all(fault)

    def activity(self) -> Activity:
        """Nothing counts as pending while data is moving."""
        with self._lock:
            if self._running or self.fault:
                return Activity(self._settled, {}, {})
            pending = {key: request.label for key, request in self._pending.items()}
            waiting = {thread: r.key for thread, r in self._waiters.items() if not r.done}
            driver, unqueued = self._driver, self._unqueued
            if driver and unqueued:
                pattern, name, key = unqueued
                pending[key], waiting[driver] = label_of(pattern.spec.kind, name, key), key
            return Activity(self._settled, pending, waiting)
