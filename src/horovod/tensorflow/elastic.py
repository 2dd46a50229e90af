"""Elastic training with TensorFlow."""

from collections.abc import Iterable
from typing import Any

from horovod.common.basics import rank
from horovod.common.elastic import ObjectState
from horovod.keras.elastic import KerasState, run
from horovod.tensorflow._graph import refuse_session
from horovod.tensorflow.functions import broadcast_variables
from roundel import broadcast_object

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowKerasState(KerasState):
    """`horovod.keras.elastic.KerasState`. `backend` has no effect."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)


class TensorFlowState(ObjectState):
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
        self._save_variables()
        super().__init__(bcast_object=broadcast_object, get_rank=rank, **kwargs)

    def _save_variables(self) -> None:
        self._saved_variables = [variable.numpy() for variable in self.variables]

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        for variable, value in zip(self.variables, self._saved_variables, strict=True):
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        broadcast_variables(self.variables, 0)
        self._save_variables()
        super().sync()
