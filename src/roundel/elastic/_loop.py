"""The loop that calls a training function again after each change of workers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from roundel._errors import HostsUpdatedInterrupt, PeerLostError, RoundelError
from roundel._job import lifecycle
from roundel._log import log
from roundel._rendezvous import membership
from roundel._training import registry
from roundel._training.diloco import DiLoCoOptimizer
from roundel.elastic._state import State, highest

T = TypeVar("T")

_MOST_REPEATS = 3  # Of an error that lost no rank, with no commit in between.


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate `func(state, ...)`, which must be able to go on from any committed `state`.

    The state is synced and `func` is called. When a rank is lost, the survivors go back to the last
    commit, regroup, and call `func` again. When workers come or go, the same happens with no step
    lost. A mismatch or a deadlock is a mistake in the program, and is raised.

    Every rank must call the decorated function.

    Example:
        ```python
        @roundel.elastic.run
        def train(state):
            while state.step < 1000:
                take_step(state.model, state.optimizer)
                state.step += 1
                state.commit()


        train(roundel.elastic.TorchState(model, optimizer, step=0))
        ```
    """
    return looped(func, rejoin)


def rejoin() -> None:
    lifecycle.shutdown()
    lifecycle.init()


def looped(func: Callable[..., T], reset: Callable[[], object]) -> Callable[..., T]:
    """`reset` leaves the job and joins the next."""

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> T:
        if not isinstance(state, State):
            raise TypeError(
                f"The first argument of an elastic function is its State, not {state!r:.80}."
            )
        state.save()  # What the program has assigned since, as in resuming, is synced too.
        first, skip_sync = True, False
        errors: list[int] = []  # The number of commits at each.
        while True:
            try:
                if not first:
                    registry.members()  # New workers wait in DiLoCo() for these to join them.
                    state.on_reset()
                first = False
                _sync(state, skip_sync)
                try:
                    return func(state, *args, **kwargs)
                except HostsUpdatedInterrupt as interrupt:
                    skip_sync = interrupt.skip_sync
                    _average_replicas(state)
                    state._save_if_sound()  # It may have come from a check without a commit.
            except RoundelError as error:
                if type(error) is RoundelError:
                    errors = [at for at in errors if at == state._commits] + [state._commits]
                    if len(errors) > _MOST_REPEATS:
                        raise
                elif not (isinstance(error, PeerLostError) and membership.current()):
                    raise
                if lifecycle.is_initialized():
                    log.warning("Going back to the last commit: %s", str(error).partition("\n")[0])
                lifecycle.leave("went back to its last commit")
                skip_sync = False
                state.restore()
            reset()

    return wrapper


def _average_replicas(state: State) -> None:
    """Keep what every host has learnt alone, before some leave or all take rank 0's state."""
    for value in vars(state).values():
        if isinstance(value, DiLoCoOptimizer):
            value.average_replicas()


def _sync(state: State, skip: bool) -> None:
    # Ranks may have been interrupted in different ways, so they decide together.
    if highest(not skip, "elastic sync"):
        state.sync()
        state._save_if_sound()  # Or a new worker would go back to its own starting values.
    if own := membership.current():
        own.holds_state = True
