"""Decides when to save, and adds to the model and the optimizers all else that a run depends on."""

import contextlib
import functools
import numbers
import os
import signal
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import nn

from roundel._job import lifecycle
from roundel._log import log
from roundel.checkpoint import _background, _loading, _saving, _snapshot
from roundel.checkpoint._checkpointer import series
from roundel.checkpoint._checkpointer.accumulation import AccumulationWatch
from roundel.checkpoint._checkpointer.contents import Contents
from roundel.checkpoint._checkpointer.signals import Listener
from roundel.checkpoint._container import CheckpointError, DamagedError
from roundel.checkpoint._session import Optimizers, Session

_VERSION = 1  # Of the `extra` that it saves, and of its `state_dict()`.
_SAVE = 0  # A reason for a pause. Any other is the number of a signal.


class Checkpointer:
    """Saves a training run as it goes, and resumes it exactly where it was.

    Every rank makes one with the same arguments, and calls its methods at the same points. When
    any rank gets one of `signals`, all finish the same step, save, and exit with 128 + the signal.
    Each rank's random state (PyTorch's on the CPU and GPU, NumPy's and Python's) is saved too.

    Args:
        folder: Holds this run's checkpoints, each in a folder such as `step-00000500`.
        optimizer: One optimizer, a list of them, or None.
        every_steps: Save in the background after every so many calls of `step`.
        every_seconds: Likewise, when so long has passed since the last save began.
        keep: How many of the newest checkpoints to keep, or None for all.
        trainable_only: Leave out the parameters of `model` that need no gradient.
        signals: The signals to catch until `close`.
        **objects: Anything else that has `state_dict` and `load_state_dict`, such as a loader, a
            scheduler or an average of the weights. None is skipped.

    Raises:
        TypeError: If an object lacks those methods.
        ValueError: If a number is not positive.

    Example:
        >>> saver = Checkpointer("runs/a", model, optimizer, loader=loader, every_steps=500)
        >>> saver.resume()
        >>> for epoch in loader.epochs(10):
        ...     for batch in loader:
        ...         train_on(batch)
        ...         saver.step()
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizers = None,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = 3,
        trainable_only: bool = False,
        signals: Collection[int] = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1),
        **objects: Any,
    ) -> None:
        _check_positive("every_steps", every_steps, numbers.Integral)
        _check_positive("every_seconds", every_seconds, numbers.Real)
        _check_positive("keep", keep, numbers.Integral)
        self.folder = Path(folder).expanduser()
        self.steps = 0
        """How many times `step` has been called, in this run and those that it resumes."""
        self._contents = Contents(model, optimizer, objects)
        self._every_steps, self._every_seconds, self._keep = every_steps, every_seconds, keep
        self._trainable_only = trainable_only
        self._saved_at = time.monotonic()
        self._resumed = self._checked = False
        self._due: set[int] = set()  # Reasons for a save that wait for the end of an accumulation.
        self._accumulation = AccumulationWatch(self._contents.optimizers)
        self._listener = Listener(signals)
        self._stopping = False
        self._listen()

    def resume(self) -> bool:
        """Load the newest checkpoint, and return whether there was one. Every rank must call this.

        Call it just before the loop, since it sets the random state. If the newest is damaged, a
        warning is logged, it is renamed, and the one before it is used.

        Raises:
            CheckpointError: If the checkpoint does not fit, or all are damaged.
        """
        session = Session("load", self.folder)
        damaged: dict[Path, DamagedError] = {}
        for step in session.on_rank_0(lambda: series.steps_in(self.folder)):
            path = series.path_of(self.folder, step)
            try:
                self._load(Session("load", path))
            except DamagedError as error:
                damaged[path] = error
                continue
            session.on_rank_0(functools.partial(_set_aside, damaged, path))
            self._saved_at = time.monotonic()
            return True
        if damaged:
            raise CheckpointError(
                f"No checkpoint in {self.folder} can be loaded. To start afresh, use another "
                "folder.\n" + "\n".join(map(str, damaged.values()))
            )
        return False

    def step(self) -> None:
        """Count a step, and save if it is time. Every rank must call this.

        Put it last in the loop's body. It sends nothing unless there is a reason to save. While
        gradients are being accumulated, a save waits for the call after the optimizer's step.

        Raises:
            SystemExit: After the save that a signal has asked for.
            CheckpointError: If a save in the background has failed.
        """
        self._check_once()
        self.steps += 1
        accumulating = self._accumulation.look()
        self._due.update(self._agree())
        if self._every_steps and self.steps % self._every_steps == 0:
            self._due.add(_SAVE)
        if not self._due:
            return
        if number := max(self._due):
            _background.take_failure()  # It has been logged, and the last save may yet succeed.
        self._due.discard(_SAVE)
        session = self._session()
        if any(session.step(lambda: accumulating)):
            self._due.add(_SAVE)
        elif number:
            self._stop(session, number)
        else:
            self._save(session, wait=False)

    def save(self, wait: bool = True) -> Path:
        """Save now, and return the checkpoint's folder. Every rank must call this.

        Raises:
            CheckpointError: If this save fails, or the one before it has failed in the background.
        """
        self._check_once()
        session = self._session()
        self._save(session, wait)
        return session.path

    def wait(self) -> None:
        """Return when the save in the background is on disk. Any rank may call this.

        Raises:
            CheckpointError: If that save has failed.
        """
        _background.finish()

    def close(self) -> None:
        """Wait for the last save, and stop catching signals. Every rank must call this.

        It is for scripts that go on after the loop. Leaving a `with` block calls it.

        Raises:
            SystemExit: After a save, if a signal has come too late for the last `step`.
            CheckpointError: If the save in the background has failed.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            session = self._session()
            number = max(session.step(lambda: max(self._listener.received, default=0)))
            if number and not self._stopping:
                stack.pop_all()  # It goes on catching the signals until the process has ended.
                self._stop(session, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind is None:
            self.close()
        elif not self._stopping:  # The other ranks may be anywhere, so this one does not meet them.
            self._release()

    def state_dict(self) -> dict[str, Any]:
        """Its count of steps, so that it can be a part of an elastic job's state."""
        return {"version": _VERSION, "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the count of steps from a `state_dict()`."""
        if state["version"] > _VERSION:
            raise CheckpointError(
                f"A Checkpointer's state has version {state['version']}, and this release reads up "
                f"to {_VERSION}. Upgrade Roundel."
            )
        self.steps, self._resumed = state["steps"], True
        self._due.clear()

    def _release(self) -> None:
        self._listener.close()
        self._listener.received.clear()
        _snapshot.free_buffers()

    def _session(self) -> Session:
        return Session("save", series.path_of(self.folder, self.steps))

    def _check_once(self) -> None:
        """Find mistakes at the first step, and not at the first save."""
        if self._checked:
            return
        if not lifecycle.any_job() and dist.is_initialized() and dist.get_world_size() > 1:
            raise CheckpointError(
                "A Checkpointer needs a job to reach the other ranks. Call roundel.init(), or "
                'init_process_group("roundel").'
            )
        if not self._resumed and (steps := series.steps_in(self.folder)):
            raise CheckpointError(
                f"{self.folder} holds an earlier run's checkpoints, up to step {steps[0]}. Call "
                "resume() first, or use another folder."
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot make the folder for checkpoints: {error}") from None
        self._contents.check()
        self._checked = True

    def _listen(self) -> set[int]:
        """Have signals noted where the current job's watchdog looks, and return that place."""
        job = lifecycle.any_job()
        self._listener.speaks = not job or job.rank == 0
        if job:
            self._listener.inbox = job.watchdog.pauses.loop(str(self.folder)).wanted
        return self._listener.inbox

    def _agree(self) -> Collection[int]:
        """The reasons to save at this step that only some ranks may know of."""
        job, wanted = lifecycle.any_job(), set(self._listener.received)
        late = self._every_seconds and time.monotonic() - self._saved_at >= self._every_seconds
        # A save begins by raising, on all ranks, the failure of the one before it.
        if (late and not (job and job.rank)) or _background.has_failure():
            wanted.add(_SAVE)
        self._listen().update(wanted - self._due)
        return job.watchdog.pauses.pass_step(str(self.folder)) if job else wanted

    def _stop(self, session: Session, number: int) -> None:
        self._save(session, wait=True)
        self._stopping = True
        if session.rank == 0:
            log.warning("Stopped by %s. Saved %s.", signal.Signals(number).name, session.path)
        self._listener.exit(number)

    def _save(self, session: Session, wait: bool) -> None:
        self._saved_at = time.monotonic()
        contents, extra = self._contents, {"checkpointer": self.state_dict()}
        session.on_rank_0(lambda: series.delete_unfinished(self.folder))
        session.step(lambda: extra.update(contents.extra()))
        prune = functools.partial(series.prune, self.folder, self.steps, self._keep)
        _saving.start(
            session, contents.model, contents.optimizers, extra, wait, self._trainable_only, prune
        )

    def _load(self, session: Session) -> None:
        contents = self._contents
        plan = _loading.prepare(session, contents.model, contents.optimizers)
        session.step(lambda: contents.load_objects(session, plan.extra))
        self.load_state_dict(plan.extra["checkpointer"])
        plan.apply()
        session.step(lambda: contents.load_own(session.rank, plan.extra))


def _set_aside(damaged: Mapping[Path, Exception], used: Path) -> None:
    for path, error in damaged.items():
        log.warning("%s Resuming from %s instead.", error, used)
        with contextlib.suppress(OSError):
            log.warning("The damaged checkpoint is now %s.", series.set_aside(path))


def _check_positive(name: str, value: Any, kind: type) -> None:
    if value is not None and not (isinstance(value, kind) and value > 0):  # type: ignore[operator]
        whole = "whole " * (kind is numbers.Integral)
        raise ValueError(f"Checkpointer: {name} must be a {whole}number above 0, not {value!r}.")
