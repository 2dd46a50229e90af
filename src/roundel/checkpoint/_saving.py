"""Each rank collects and writes what it alone holds, and then rank 0 commits the manifest.

The ranks agree on the manifest first, in the caller's thread. The writing needs no collective, so
it can go on beside the training's: the ranks report to rank 0, and hear from it, by mail.
"""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._errors import PeerLostError, RoundelError
from roundel._exits import describe_error
from roundel._log import log
from roundel._training.checks.replicas import and_more
from roundel._training.optimizer import check_before_saving
from roundel.checkpoint import _background, _share
from roundel.checkpoint._background import SaveHandle
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._format import Draft, Json
from roundel.checkpoint._session import (
    Optimizers,
    Outcome,
    Session,
    attempt,
    describe_faults,
    listed,
)
from roundel.checkpoint._snapshot import Snapshot

_warned_of_extra = False


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    wait: bool = True,
    trainable_only: bool = False,
) -> SaveHandle | None:
    """Write `model`, one or more optimizers and `extra` to the folder `path`.

    Every rank must call this, and see that folder. A checkpoint that is there stays whole until
    the new one is, even if the job is killed.

    Args:
        extra: Such things as the epoch and a scheduler's `state_dict()`: tensors, numbers and
            strings, in lists, tuples and dicts. Rank 0's is saved, but for values in `PerRank`.
        wait: With False, copy the values to host memory, write them in the background, and return
            a handle. A failure is raised by its `wait()`, or else by the next save or load, or
            when the job ends.
        trainable_only: Leave out the parameters that need no gradient. `load` leaves them alone.

    Raises:
        CheckpointError: On every rank, if one cannot write, if another job is saving to `path`,
            or if the result could not be loaded. The previous checkpoint stands.
        MismatchError: On every rank, if weights that should be equal on all ranks are not.

    Example:
        >>> handle = roundel.checkpoint.save("run/last", model, optimizer, wait=False)
        >>> handle.wait()
    """
    optimizers = listed(model, optimizer)
    with _explaining_interrupts(path):
        session = Session("save", path)
        return start(session, model, optimizers, extra, wait, trainable_only)


@contextlib.contextmanager
def _explaining_interrupts(path: str | os.PathLike[str]) -> Iterator[None]:
    """Ctrl-C stops each rank wherever it happens to be, which a save may not survive."""
    interrupt = sys.exception()
    try:
        yield
    except RoundelError as error:
        interrupted = isinstance(interrupt, KeyboardInterrupt) or "KeyboardInterrupt" in str(error)
        if not interrupted or isinstance(error, CheckpointError):
            raise
        raise CheckpointError(
            f"Cannot save the checkpoint {path}. Ctrl-C stopped the ranks at different points, or "
            "inside a collective. Use roundel.checkpoint.Checkpointer, which lets them all finish "
            f"the same step and then saves. The error was: {error}"
        ) from error
    if isinstance(interrupt, KeyboardInterrupt) and _was_in_a_step(interrupt):
        log.warning(
            "Ctrl-C came during the optimizer's step(), so %s may hold a part of that update. "
            "roundel.checkpoint.Checkpointer lets the step finish first.",
            path,
        )


def _was_in_a_step(interrupt: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(interrupt.__traceback__))
    return any(
        frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), Optimizer)
        for frame in frames
    )


@torch.inference_mode(False)
def start(
    session: Session,
    model: nn.Module,
    optimizers: list[Optimizer],
    extra: Any,
    wait: bool,
    trainable_only: bool,
    after_commit: Callable[[], None] = lambda: None,
) -> SaveHandle | None:
    """`save`. Rank 0 calls `after_commit` before any rank learns that the save has ended."""
    check_before_saving(model, optimizers)
    surveys = session.step(lambda: _share.survey(extra, compare=session.size > 1))
    if session.rank == 0:
        _warn_of_differences(surveys)
    share = _share.Share(session.rank, session.size, model)
    parts = session.step(lambda: share.collect(optimizers, extra, surveys, trainable_only))
    writer = _Writer(session, after_commit)
    with writer.cleanup:
        writer.begin(parts)
        if wait:
            writer.write(lambda: share.tensors)
            return None
        taken: list[Snapshot] = []
        session.step(lambda: taken.append(Snapshot(share.tensors, share.stable)))
        cleanup = writer.cleanup.pop_all()

    def write() -> None:
        with cleanup:
            writer.write(taken.pop().result)

    return _background.start(write, session.job)


def _warn_of_differences(surveys: list[_share.Survey]) -> None:
    global _warned_of_extra
    first = surveys[0].tensors
    keys = [
        key for key in first if any(s.tensors.get(key, first[key]) != first[key] for s in surveys)
    ]
    if keys and not _warned_of_extra:
        _warned_of_extra = True
        log.warning(
            "The tensor %s differs between ranks, and the checkpoint keeps only rank 0's. To keep "
            "each rank's, wrap it in roundel.checkpoint.PerRank(). This is logged only once.",
            and_more(keys),
        )


class _Writer:
    """Everything that touches the disk. It needs neither the model nor the optimizers."""

    def __init__(self, session: Session, after_commit: Callable[[], None]) -> None:
        self.cleanup = contextlib.ExitStack()
        """Deletes the files of a save that fails, and lets other jobs use the folder again."""
        self._session, self._after_commit = session, after_commit
        self._unlock = contextlib.ExitStack()
        self._content: Json = {}

    def begin(self, parts: list[Json]) -> None:
        def on_rank_0() -> Draft:
            self._content = _share.join(parts, draft := Draft(self._session.path))
            return self.cleanup.enter_context(self._unlock).enter_context(draft.begun())

        self._draft: Draft = self._session.on_rank_0(on_rank_0)
        self.cleanup.push(self._discard_after_failure)

    def _discard_after_failure(self, _: Any, error: BaseException | None, __: Any) -> None:
        # Until rank 0 has heard of another rank's Ctrl-C, it would blame another job for the loss.
        if isinstance(error, Exception) or (error and self._session.rank == 0):
            self._draft.discard()

    def write(self, get_tensors: Callable[[], dict[str, Tensor]]) -> None:
        session, others = self._session, range(1, self._session.size)

        def write_own() -> Json:
            tensors = get_tensors()
            return self._draft.write(session.rank, tensors) if tensors else {}

        try:
            own, cause = attempt(write_own)
            fault = self._commit([own, *self._hear(others)]) if session.rank == 0 else None
        except BaseException as error:  # Such as Ctrl-C. The others must not wait for this rank.
            lost = isinstance(error, PeerLostError)
            why = str(error) if lost else f"Rank {session.rank} {describe_error(error)}."
            self._tell(Outcome(lost, why))
            raise
        if session.rank == 0:
            self._tell(Outcome(None, fault))
        else:
            self._tell(own)
            lost, fault, _ = self._hear([0])[0]
            if lost:
                raise PeerLostError(fault)
        if fault:
            raise session.error(fault) from cause

    def _commit(self, outcomes: list[Outcome]) -> str | None:
        """On rank 0. Returns why the save has failed, if it has."""
        draft = self._draft
        if not (fault := describe_faults(outcomes)):
            files = {name: entry for each in outcomes for name, entry in each.result.items()}
            fault = attempt(lambda: draft.commit(self._content | {"files": files}))[0].fault
        if fault:
            fault = attempt(draft.check_not_deleted)[0].fault or fault
            draft.discard()
        self._unlock.close()
        if not fault:
            self._after_commit()
        return fault

    def _tell(self, outcome: Outcome) -> None:
        """Rank 0 tells the other ranks, and they tell rank 0."""
        if job := self._session.job:
            ranks = [0] if job.rank else range(1, job.size)
            job.watchdog.mailbox.post(self._draft.generation, outcome, ranks)

    def _hear(self, ranks: Collection[int]) -> list[Outcome]:
        if not (job := self._session.job):
            return []

        mailbox, topic = job.watchdog.mailbox, self._draft.generation

        def check(rank: int) -> None:
            ended = job.rank if job.closed else rank if rank in mailbox.gone else None
            if ended is not None and not mailbox.collect(topic, [rank], 0):
                raise PeerLostError(
                    f"The checkpoint {self._session.path} cannot be completed: rank {ended} has "
                    "left the job. That rank's own output has the cause."
                )

        return [Outcome(*mailbox.take(topic, r, functools.partial(check, r))) for r in ranks]
