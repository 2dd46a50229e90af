"""The wrapper for the optimizers of `tf.compat.v1.train`."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from horovod._keras.gradients import Reducer
from horovod.tensorflow._graph import no_autograph
from roundel._adapter import log


class V1Optimizer(tf.compat.v1.train.Optimizer):
    """Reduces in `compute_gradients`, so that a script can clip before `apply_gradients`."""

    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, reducer: Reducer
    ) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer: Any = (
            optimizer._optimizer if isinstance(optimizer, V1Optimizer) else optimizer
        )
        self._reducer = reducer
        self._due: dict[Any, Any] = {}  # For each variable, whether its last pass ended a step.
        self._track_trackable(self._optimizer, "optimizer")

    def register_local_var(self, var: Any) -> None:
        """Leave `var` to each rank: its gradient is not reduced."""
        self._reducer.keep_local(var)

    @no_autograph
    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """The wrapped optimizer's gradients, reduced if this pass is the last of a step."""
        pairs = self._optimizer.compute_gradients(*args, **kwargs)
        variables = [variable for _, variable in pairs]
        gradients, due = self._reducer.collect([gradient for gradient, _ in pairs], variables)
        self._due.update(dict.fromkeys(map(id, variables), due))
        return list(zip(gradients, variables, strict=True))

    @no_autograph
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Update the variables if a step is due. `global_step` counts every pass."""
        pairs = list(grads_and_vars)
        due = next((self._due[id(v)] for _, v in pairs if id(v) in self._due), None)
        if due is None and pairs:
            log.warning(
                "DistributedOptimizer reduces gradients in compute_gradients(), which has not been "
                "called for these variables. Unless the script reduces them itself, the ranks will "
                "drift apart. Call optimizer.compute_gradients() in place of tf.gradients()."
            )
        scope = tf.get_current_name_scope()

        def update() -> Any:
            return self._optimizer.apply_gradients(pairs, global_step, *args, **kwargs)

        def count() -> Any:
            return tf.no_op() if global_step is None else global_step.assign_add(1)

        if not tf.is_tensor(due):
            return count() if due is False else update()

        def branch(build: Any) -> Any:
            # Outside the branch's name scope, the optimizer's variables get their usual names.
            with tf.compat.v1.name_scope(scope and f"{scope}/"):
                return tf.group(build())

        return tf.group(tf.cond(due, lambda: branch(update), lambda: branch(count)))

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()
