"""`TorchState`, and the handlers that it chooses by a value's type."""

from collections.abc import Iterable

from roundel._adapter.runtime import state_handlers
from roundel.elastic import TorchState

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

StateHandler = state_handlers.StateHandler
ModelStateHandler = state_handlers.ModelStateHandler
OptimizerStateHandler = state_handlers.OptimizerStateHandler
SamplerStateHandler = state_handlers.SamplerStateHandler


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """The (type, handler) pairs, of which the first that fits a value is used."""
    return state_handlers.registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    state_handlers.registry = list(registry)
