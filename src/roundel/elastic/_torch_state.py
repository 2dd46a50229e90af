"""Elastic state with models, optimizers, samplers, and whatever else has a `state_dict`."""

import abc
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from roundel._collectives import start
from roundel._collectives.objects import broadcast_object
from roundel._data import DataLoader
from roundel._errors import HostsUpdatedInterrupt
from roundel._rendezvous import membership
from roundel._training.copying import broadcast_parameters
from roundel._training.locality import locality_of
from roundel._training.optimizer_state import Snapshot, copy_state, with_inner
from roundel._training.parameters import Named, name_parameters
from roundel._training.sharding.policy import sharded_policy
from roundel.elastic._sampler import ElasticSampler
from roundel.elastic._shards import ShardKeeper
from roundel.elastic._state import ObjectState
from roundel.nn._sharded.layer import sharded_layers

_TABLES = (dict, OrderedDict, set)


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


class _Structure:
    """Which submodules, parameters and buffers a module has, so that a change can be undone.

    Pruning and parametrizations also change a module's hooks, attributes and class. So a module
    whose parts have changed gets all of those back, and any other is left alone.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._class, self._attributes = module, type(module), dict(vars(module))
        self._tables = [(x, x.copy()) for x in vars(module).values() if type(x) in _TABLES]
        self._parts = self._current_parts()

    def _current_parts(self) -> tuple[dict[str, int], list[str]]:
        module = self._module
        parts = [*module._modules.items(), *module._parameters.items()]
        return {name: id(part) for name, part in parts}, list(module._buffers.keys())

    def restore(self) -> None:
        if self._current_parts() == self._parts:
            return
        self._module.__class__ = self._class
        vars(self._module).clear()
        vars(self._module).update(self._attributes)
        for table, contents in self._tables:  # In place, since the handles of hooks refer to them.
            table.clear()
            table.update(contents)


class ModelStateHandler(StateDictHandler):
    def __init__(self, model: nn.Module) -> None:
        if membership.current() and (layers := sharded_layers(model)):
            raise ValueError(
                f"An elastic state cannot hold {layers[0]._label}: no survivor would have a lost "
                "rank's shard. Leave the model and its optimizer out of the state, and begin the "
                "elastic function with roundel.checkpoint.load(), which reshards."
            )
        super().__init__(model)

    def save(self) -> None:
        super().save()
        self._trainable = self._which_train()
        # A scripted module cannot change its parts.
        modules = (x for x in self.value.modules() if not isinstance(x, torch.jit.ScriptModule))
        self._structures = list(map(_Structure, modules))

    def restore(self) -> None:
        for structure in self._structures:
            structure.restore()
        self.value.load_state_dict(self._saved)
        self.value.zero_grad()  # They may be half reduced.
        self._freeze(self._trainable)

    def sync(self) -> None:
        broadcast_parameters(self.value)
        self._freeze(broadcast_object(self._which_train(), name="elastic state"))

    def _which_train(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self.value.named_parameters()}

    def _freeze(self, trainable: dict[str, bool]) -> None:
        for name, parameter in self.value.named_parameters():
            parameter.requires_grad = trainable.get(name, parameter.requires_grad)


class OptimizerStateHandler(StateDictHandler):
    """It covers which parameters each group holds, and the values of those in no model."""

    known: Callable[[], Named] = list
    """Gives the parameters of the state's models."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._keepers: dict[object, ShardKeeper] = {}
        super().__init__(optimizer)

    def keepers(self) -> list[ShardKeeper]:
        """One for the optimizer if it is sharded, and for each sharded one that it holds."""
        found = {policy: x for x in with_inner(self.value) if (policy := sharded_policy(x))}
        old = self._keepers
        self._keepers = {key: old.get(key) or ShardKeeper(x, key) for key, x in found.items()}
        return list(self._keepers.values())

    def save(self) -> None:
        self._saved = Snapshot(self.value)
        for keeper in self.keepers():
            keeper.save()
        self._others = [(p, p.detach().clone()) for _, p in self._outside_models()]

    def restore(self) -> None:
        self._saved.restore()
        for keeper in self._keepers.values():
            keeper.restore()
        self.value.zero_grad()
        with torch.no_grad():
            for parameter, value in self._others:
                parameter.copy_(value)

    def sync(self) -> None:
        for keeper in (keepers := self.keepers()):
            keeper.before_sync()
        process_set = copy_state(self.value, 0, None, self.known(), regroup=True)
        for keeper in keepers:
            keeper.sync(process_set)
        broadcast_parameters(self._outside_models(), process_set=process_set)

    def _outside_models(self) -> Named:
        inside, names = {id(p) for _, p in self.known()}, name_parameters(self.value, ())
        listed = (p for group in self.value.param_groups for p in group["params"])
        others = (p for p in listed if not (id(p) in inside or locality_of(p) or is_lazy(p)))
        return [(names[id(p)], p) for p in others]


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


def _named_parameters(handlers: dict[str, StateHandler]) -> Named:
    models = {key: h.value for key, h in handlers.items() if isinstance(h.value, nn.Module)}
    return [pair for key, model in models.items() for pair in model.named_parameters(key)]


class TorchState(ObjectState):
    """A `State` of a model, its optimizer and other values. Every rank makes one alike.

    Each argument becomes an attribute. Values with a `state_dict` are restored and synced in
    place. The rest are saved by value.

    Args:
        model: The model, which may not have sharded layers.
        optimizer: Its optimizer, which may be sharded.
        **attributes: Anything else that training needs to go on, such as a loader, a scheduler or
            the epoch's number.

    Raises:
        ValueError: If a keyword is the name of one of the state's methods.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **attributes: Any
    ) -> None:
        values = {"model": model, "optimizer": optimizer} | attributes
        handlers = {name: found for name, value in values.items() if (found := _handler_for(value))}
        super().__init__(**{name: values[name] for name in values if name not in handlers})
        self._check_names(handlers)
        vars(self).update({name: values[name] for name in handlers}, _handlers=handlers)
        self._introduce()

    def __setattr__(self, name: str, value: Any) -> None:
        handlers = vars(self).get("_handlers", {})
        if name in handlers:
            handlers[name].set_value(value)
        elif name in vars(self).get("_saved_state", ()) and (handler := _handler_for(value)):
            handlers[name] = handler
            del self._saved_state[name]
            self._introduce()
        super().__setattr__(name, value)

    def _introduce(self) -> None:
        """Tell the optimizers' handlers of the models."""
        for handler in self._handlers.values():
            if isinstance(handler, OptimizerStateHandler):
                handler.known = functools.partial(_named_parameters, self._handlers)
                handler.save()

    _handlers: dict[str, StateHandler]
    _regrouping = False  # Whether workers are about to come or go.

    def _keepers(self) -> list[ShardKeeper]:
        handlers = (x for x in self._handlers.values() if isinstance(x, OptimizerStateHandler))
        return [keeper for handler in handlers for keeper in handler.keepers()]

    def _save_if_sound(self) -> None:
        regrouping, self._regrouping = self._regrouping, False
        for keeper in (keepers := self._keepers()):
            keeper.back_up(on_every_host=regrouping)
        super()._save_if_sound()
        if keepers:
            start.barrier(name="elastic shards", blocking=True).wait()
        for keeper in keepers:
            keeper.forget_older()

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on every rank if workers are waiting to come or go."""
        try:
            super().check_host_updates()
        except HostsUpdatedInterrupt as interrupt:
            if self._keepers():  # Shards have to move even if workers only go.
                self._regrouping, interrupt.skip_sync = True, False
            raise

    @torch.inference_mode(False)
    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    @torch.inference_mode(False)
    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    @torch.inference_mode(False)
    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler | DataLoader):
                handler.value.load_state_dict(handler.value.state_dict())  # Deals, and resumes.
