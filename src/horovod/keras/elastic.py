"""Elastic training with Keras: state that can be rolled back, and callbacks that commit it."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras

from horovod._keras.backend import bridge
from horovod._keras.failures import with_original_errors
from horovod._keras.optimizer import build
from horovod._keras.variables import broadcast_model, optimizers_of
from horovod.common.basics import init, shutdown
from horovod.common.elastic import VariableState, run_fn

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

T = TypeVar("T")
Logs = dict[str, Any] | None


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Decorate `func(state, ...)`, so that it goes on from the last commit when ranks change."""

    def reset() -> None:
        shutdown()
        bridge().recover()
        init()

    return run_fn(with_original_errors(func), reset)


class KerasState(VariableState):
    """A built model, its optimizer, and any further values, which become attributes."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError(
                f"{type(self).__name__} needs the model's weights. Call model.build(input_shape) "
                "first."
            )
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        # Slots that did not exist at a commit could not be put back as they were.
        for each in (getattr(model, "optimizer", None), self.optimizer):
            if each is not None:
                build(each, model.trainable_variables)
        super().__init__(**kwargs)

    def _optimizers(self) -> list[Any]:
        held = optimizers_of(self.model)
        return held if self.optimizer is None or self.optimizer in held else [*held, self.optimizer]

    def _variables(self) -> list[Any]:
        # During fit(), JAX keeps the values outside the variables. Keras has renamed this method.
        for name in ("state_sync", "jax_state_sync"):
            getattr(self.model, name, lambda: None)()
        return [*self.model.variables, *(v for o in self._optimizers() for v in o.variables)]

    def _save_variables(self) -> None:
        values = {id(v): keras.ops.convert_to_numpy(v).copy() for v in self._variables()}
        self._saved_variables = values

    def _restore_variables(self) -> None:
        for variable in self._variables():
            saved = self._saved_variables.get(id(variable))
            variable.assign(bridge().zeros_like(variable) if saved is None else saved.copy())

    def _broadcast_variables(self) -> None:
        broadcast_model(self.model, self._optimizers(), 0)


class CommitStateCallback(keras.callbacks.Callback):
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

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(keras.callbacks.Callback):
    """Keeps in `state.batch` the number of batches that this run of the epoch has finished."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Keeps in `state.epoch` the number of finished epochs, over all calls of `fit`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
