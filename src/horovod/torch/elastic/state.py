"""`TorchState`, and the handlers that it chooses by a value's type."""

from collections.abc import Iterable

from roundel.elastic import _torch_state
from roundel.elastic._torch_state import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    TorchState,
)

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """The (type, handler) pairs, of which the first that fits a value is used."""
    return _torch_state.registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    _torch_state.registry = list(registry)
