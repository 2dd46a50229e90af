"""Elastic state with models, optimizers, samplers, and whatever else has a `state_dict`."""

import abc
import copy
from typing import Any

from torch import nn
from torch.optim import Optimizer

from roundel._collectives.objects import broadcast_object
from roundel._rendezvous import membership
from roundel._training.copying import broadcast_optimizer_state, broadcast_parameters
from roundel.elastic._sampler import ElasticSampler
from roundel.elastic._state import ObjectState
from roundel.nn._sharded.layer import sharded_layers


class StateHandler(abc.ABC):
    """Saves, restores and syncs one value in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @abc.abstractmethod
    def save(self) -> None: ...

    @abc.abstractmethod
    def restore(self) -> None: ...

    @abc.abstractmethod
    def sync(self) -> None: ...

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For schedulers and scalers too: a copy of one would no longer steer the optimizer."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._saved))  # It may keep what it is given.

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict(), name="elastic state"))


class ModelStateHandler(StateDictHandler):
    def __init__(self, model: nn.Module) -> None:
        if membership.current() and (layers := sharded_layers(model)):
            raise ValueError(
                f"An elastic state cannot hold {layers[0]._label}: no survivor would have a lost "
                "rank's shard. Leave the model and its optimizer out of the state, and begin the "
                "elastic function with roundel.checkpoint.load(), which cuts the shards anew."
            )
        super().__init__(model)

    def restore(self) -> None:
        self.value.load_state_dict(self._saved)
        self.value.zero_grad()  # They may be half reduced.

    def sync(self) -> None:
        broadcast_parameters(self.value)


class OptimizerStateHandler(StateDictHandler):
    def restore(self) -> None:
        super().restore()
        self.value.zero_grad()

    def sync(self) -> None:
        broadcast_optimizer_state(self.value)


class SamplerStateHandler(StateDictHandler):
    """`TorchState.reset` deals its samples anew."""


registry: list[tuple[type, type[StateHandler]]] = [
    (nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def _handler_for(value: Any) -> StateHandler | None:
    for kind, handler in registry:
        if isinstance(value, kind):
            return handler(value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return StateDictHandler(value)
    return None


class TorchState(ObjectState):
    """Each argument becomes an attribute.

    Values with a `state_dict` are restored and synced in place. The rest are saved by value.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **attributes: Any
    ) -> None:
        values = {"model": model, "optimizer": optimizer} | attributes
        handlers = {name: found for name, value in values.items() if (found := _handler_for(value))}
        super().__init__(**{name: values[name] for name in values if name not in handlers})
        self._check_names(handlers)
        vars(self).update({name: values[name] for name in handlers}, _handlers=handlers)

    def __setattr__(self, name: str, value: Any) -> None:
        handlers = vars(self).get("_handlers", {})
        if name in handlers:
            handlers[name].set_value(value)
        elif name in vars(self).get("_saved_state", ()) and (handler := _handler_for(value)):
            handlers[name] = handler
            del self._saved_state[name]
        super().__setattr__(name, value)

    _handlers: dict[str, StateHandler]

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.load_state_dict(handler.value.state_dict())  # Deals, and resumes.
