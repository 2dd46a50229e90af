"""Elastic training with Keras: state that can be rolled back, and callbacks that commit it."""

from collections.abc import Callable
from typing import Any, TypeVar

from horovod._keras import versions
from horovod._keras.failures import with_original_errors
from horovod._keras.variables import broadcast_model, optimizers_of
from horovod._keras.wrapper import unwrapped
from horovod.common.basics import init, shutdown
from horovod.common.elastic import VariableState, run_fn
from horovod.keras._callback import Callback, Logs

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate `func(state, ...)`, so that it goes on from the last commit when ranks change."""

    def reset() -> None:
        shutdown()
        versions.default.bridge.recover()
        init()

    return run_fn(with_original_errors(func), reset)


class KerasState(VariableState):
    """A model's variables, its optimizers' state, and any further values.

    Args:
        model: A model that has made its weights.
        optimizer: One that the model does not hold, or a list of them. It need not be built yet.
        **kwargs: Further values, such as `epoch=0`, which become attributes.

    Raises:
        ValueError: If the model is not built.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        self._keras = versions.of(model)
        if not model.built and not self._keras.weights(model):
            raise ValueError(
                f"{type(self).__name__} needs the model's weights. Call model.build(input_shape) "
                "first."
            )
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        super().__init__(**kwargs)

    def _optimizers(self) -> list[Any]:
        return optimizers_of(self.model, also=self.optimizer)

    def _variables(self) -> list[Any]:
        weights = self._keras.weights(self.model)
        states = [v for optimizer in self._optimizers() for v in self._keras.state(optimizer)]
        # Keras 3 has seeds and metrics among the variables, but not among the weights.
        return list({id(v): v for v in (*weights, *self.model.variables, *states)}.values())

    def _save_variables(self) -> None:
        self._saved_variables = {id(v): (v, self._keras.to_numpy(v)) for v in self._variables()}

    def _restore_variables(self) -> None:
        version, saved = self._keras, self._saved_variables
        weights = version.weights(self.model)
        self.model.reset_metrics()  # On JAX, a step that fails leaves them without values.
        version.assign([v for v, _ in saved.values()], [x.copy() for _, x in saved.values()])
        # Slots that were made after the commit start again, and not all start from zero.
        for optimizer in self._optimizers():
            state = version.state(optimizer)
            if new := [i for i, variable in enumerate(state) if id(variable) not in saved]:
                initial = version.initial_state(unwrapped(optimizer), weights)
                version.assign([state[i] for i in new], [initial[i] for i in new])

    def _broadcast_variables(self) -> None:
        broadcast_model(self.model, self._optimizers(), 0)


class CommitStateCallback(Callback):
    """Commits every so many batches, and after each epoch. List it after the two below."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit}.")
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0  # A rank that has just arrived must commit when the others do.

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.commit()

    def commit(self) -> None:
        """Every commit goes through this method, so a subclass can add to it."""
        self.state.commit()


class UpdateBatchStateCallback(Callback):
    """Keeps in `state.batch` the number of batches that this run of the epoch has finished."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(Callback):
    """Keeps in `state.epoch` the number of finished epochs, over all calls of `fit`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
