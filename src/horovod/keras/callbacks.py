"""Callbacks for `model.fit` on several ranks."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from horovod._keras import versions
from horovod._keras.variables import broadcast_model, optimizers_of
from horovod.keras._callback import Callback, Logs, keras
from roundel import allgather_object, rank, size

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(Callback):
    """Starts every rank from the root's weights and optimizer state, `local_variables` aside.

    It acts before the first batch of each `fit`, and again after it, for the variables that the
    first batch has made.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = list(local_variables or ())

    def register_local_var(self, var: Any) -> None:
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        self.broadcast_done = False
        self._broadcast(early=True)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast(early=False)
            self.broadcast_done = True

    def _broadcast(self, early: bool) -> None:
        broadcast_model(self.model, optimizers_of(self.model), self.root_rank, self._local, early)


class MetricAverageCallback(Callback):
    """Replaces each number in an epoch's logs with its mean over the ranks that have it.

    List it before the callbacks that read the logs, so that all ranks decide alike.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        version = versions.of(self.model)
        arrays = {
            key: x if isinstance(x, int | float) else version.to_numpy(x)
            for key, x in logs.items()
            if isinstance(x, int | float) or hasattr(x, "dtype")
        }
        version.bridge.wait_for_graphs()
        gathered: dict[str, list[Any]] = {}
        for theirs in allgather_object(arrays):
            for key, value in theirs.items():
                gathered.setdefault(key, []).append(value)
        for key, values in gathered.items():
            mean = np.mean(values, axis=0, dtype=np.float64)
            logs[key] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    Without `staircase` it does so at every batch, with a fractional epoch. Keras keeps momentum
    already multiplied by the rate, so `momentum_correction` rescales it when the rate changes.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError(f"{type(self).__name__} needs initial_lr.")
        self.initial_lr = initial_lr
        self.multiplier = multiplier if callable(multiplier) else lambda epoch: multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps") or 0
        if not self.staircase and not self._steps:
            raise ValueError(
                f"{type(self).__name__} cannot tell how many batches an epoch has. Pass "
                "steps_per_epoch to it, or to fit()."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch
        if self.staircase and self._in_range():
            self._set_rate(epoch)

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self.staircase and self._in_range():
            self._set_rate(self.current_epoch + batch / self._steps)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _in_range(self) -> bool:
        ended = self.end_epoch is not None and self.current_epoch >= self.end_epoch
        return self.current_epoch >= self.start_epoch and not ended

    def _rate(self) -> float:
        return float(versions.of(self.model).to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, epoch: float) -> None:
        optimizer, before = self.model.optimizer, self._rate()
        optimizer.learning_rate = self.initial_lr * self.multiplier(epoch)
        if self.momentum_correction and before and (ratio := self._rate() / before) != 1:
            version = versions.of(optimizer)
            velocities = version.velocities(optimizer)
            version.assign(velocities, [value * ratio for value in version.values_of(velocities)])


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate in a line from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = min((epoch + 1 / self._steps) / warmup_epochs, 1)  # When this batch is over.
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose
        self._warmup_epochs = warmup_epochs

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if epoch < self._warmup_epochs <= epoch + 1:
            self._set_rate(epoch + 1)  # With steps_per_execution, the last batch had no call.
            if self.verbose and rank() == 0:
                print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
        super().on_epoch_end(epoch, logs)


class BestModelCheckpoint(Callback, keras.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    """A `ModelCheckpoint` that keeps the best model only. Use it on one rank.

    `filepath` can also be set as an attribute, before `fit`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(
            # Keras wants a path, and checks its ending.
            filepath or ("unset.weights.h5" if save_weights_only else "unset.keras"),
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = filepath

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self.filepath:
            raise ValueError('BestModelCheckpoint has nowhere to save. Pass filepath="best.keras".')
        self.filepath = os.fspath(self.filepath)
