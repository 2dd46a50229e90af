"""Elastic training with TensorFlow."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from horovod._keras.gradients import label
from horovod.common.elastic import VariableState
from horovod.keras.elastic import KerasState, run
from horovod.tensorflow._graph import for_session
from horovod.tensorflow.functions import broadcast_variables
from roundel._adapter.runtime import start_broadcast

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowKerasState(KerasState):
    """`horovod.keras.elastic.KerasState`. `backend` has no effect."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)


class TensorFlowState(VariableState):
    """A list of variables, and any further values, which become attributes.

    It adds nothing to a graph, so that may have been finalized.

    Args:
        variables: In a session's graph, all global variables by default. They must be initialized.
        session: The session that holds them: by default, the default session.
        **kwargs: The further values.

    Raises:
        ValueError: If eager code gives no variables, or a graph has no session.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        default = tf.compat.v1.get_default_session() if for_session() else None
        self.session: Any = session or default
        if for_session() and not self.session:
            raise ValueError("TensorFlowState needs the session that holds the variables.")
        if variables is None and self.session:
            variables = self.session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        if variables is None:
            raise ValueError(
                "TensorFlowState needs `variables`: eager execution keeps no list of all."
            )
        self.variables = list(variables)
        super().__init__(**kwargs)

    def _read(self) -> list[Any]:
        if self.session:  # It may give arrays on the variables' own memory.
            return [*map(np.array, self.session.run(self.variables))]
        return [variable.numpy() for variable in self.variables]

    def _write(self, values: list[Any]) -> None:
        if self.session:
            return _load(self.session, self.variables, values)
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)

    def _save_variables(self) -> None:
        self._saved_variables = self._read()

    def _restore_variables(self) -> None:
        self._write(self._saved_variables)

    def _broadcast_variables(self) -> None:
        if self.session:
            labels = tuple(label(i, None) for i in range(len(self.variables)))
            self._write(start_broadcast(self._read(), 0, labels=labels, blocking=True).wait())
        else:
            broadcast_variables(self.variables, 0)


def _load(session: Any, variables: list[Any], values: list[Any]) -> None:
    """Feed `values` to the variables' initializers, in as few runs as can be.

    Each new kind of run is slow to prepare. Only variables that share an initial value need more.
    """
    uses: Counter[str] = Counter()
    runs: defaultdict[int, dict[Any, Any]] = defaultdict(dict)
    for variable, value in zip(variables, values, strict=True):
        uses[source := variable.initializer.inputs[1].name] += 1
        runs[uses[source]][variable.initializer] = value.copy()  # The session may keep its memory.
    for assigns in runs.values():
        session.run(list(assigns), {assign.inputs[1]: value for assign, value in assigns.items()})
