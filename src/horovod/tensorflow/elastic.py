"""Elastic training with TensorFlow."""

from collections.abc import Iterable
from typing import Any

from horovod.common.elastic import VariableState
from horovod.keras.elastic import KerasState, run
from horovod.tensorflow._graph import refuse_session
from horovod.tensorflow.functions import broadcast_variables

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowKerasState(KerasState):
    """`horovod.keras.elastic.KerasState`. `backend` has no effect."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)


class TensorFlowState(VariableState):
    """A list of variables, and any further values, which become attributes."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: None = None, **kwargs: Any
    ) -> None:
        if session is not None:
            raise refuse_session("TensorFlowState")
        if variables is None:
            raise ValueError(
                "TensorFlowState needs `variables`: TensorFlow 2 keeps no list of all."
            )
        self.variables = list(variables)
        super().__init__(**kwargs)

    def _save_variables(self) -> None:
        self._saved_variables = [variable.numpy() for variable in self.variables]

    def _restore_variables(self) -> None:
        for variable, value in zip(self.variables, self._saved_variables, strict=True):
            variable.assign(value)

    def _broadcast_variables(self) -> None:
        broadcast_variables(self.variables, 0)
