"""All that a run depends on, as a model, optimizers and the `extra` of a checkpoint.

extra   {"checkpointer": its state, "names": of the further modules and objects,
         "objects", "random" and "buffers": {name: each rank's own value}}
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._log import log
from roundel._training.locality import locality_of
from roundel.checkpoint import _names, _optimizers, _share
from roundel.checkpoint._checkpointer import generators
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._session import Optimizers, Session, differences, listed
from roundel.checkpoint._tree import PerRank


class Contents:
    def __init__(self, model: nn.Module, optimizer: Optimizers, objects: Mapping[str, Any]) -> None:
        self.optimizers = listed(model, optimizer)
        self._objects: dict[str, Any] = {}
        modules = {}
        for name, value in sorted(objects.items()):
            if isinstance(value, Optimizer):
                self.optimizers.append(value)
            elif isinstance(value, nn.Module) and list(value.parameters()):
                modules[name] = value
            elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
                self._objects[name] = value
            elif value is not None:
                raise TypeError(
                    f"Checkpointer: {name}= is no option, and its value, {value!r:.60}, does not "
                    "have both state_dict() and load_state_dict()."
                )
        self.model = _names.Bundle(model, modules) if modules else model
        self._names = sorted([*modules, *self._objects])

    def check(self) -> None:
        """Raise now what the first save would, perhaps hours later."""
        _share.survey(self.extra(), compare=False)
        for optimizer in self.optimizers:
            _optimizers.outside_model(optimizer, _names.parameters(self.model))

    def extra(self) -> dict[str, Any]:
        own = {
            "objects": {name: value.state_dict() for name, value in self._objects.items()},
            "random": generators.get_states(self.model),
            "buffers": self._buffers(),
        }
        marked = {kind: {name: PerRank(x) for name, x in own[kind].items()} for kind in own}
        return {"names": self._names, **marked}

    def load_objects(self, session: Session, extra: Any) -> None:
        if not isinstance(extra, dict) or "checkpointer" not in extra:
            raise CheckpointError("It was not saved by a Checkpointer. Use checkpoint.load().")
        if fault := differences("the Checkpointer", self._names, extra["names"]):
            raise CheckpointError(fault)
        for name, state in extra["objects"].items():
            self._objects[name].load_state_dict(state.value[0] if _is_split(state) else state)
            if _is_split(state) and session.rank == 0:
                log.warning(
                    'The state of "%s" differed among the %d ranks that saved %s. All %d now have '
                    "rank 0's.",
                    name,
                    len(state.value),
                    session.path,
                    session.size,
                )

    @torch.no_grad()
    def load_own(self, rank: int, extra: Any) -> None:
        """On another number of ranks, all keep rank 0's buffers, and new ones their own seeds."""
        for name, buffer in self._buffers().items():
            saved = extra["buffers"].get(name)
            if isinstance(saved, Tensor) and saved.shape == buffer.shape:
                buffer.copy_(saved)
        for optimizer in self.optimizers:  # Or a scheduler that steps next would warn.
            optimizer._opt_called = True  # type: ignore[attr-defined]
        states = dict(extra["random"])
        for name, state in states.items():
            if _is_split(state):
                states[name] = state.value[rank] if rank < len(state.value) else None
        generators.set_states(self.model, states)

    def _buffers(self) -> dict[str, Tensor]:
        """Those of which a checkpoint otherwise has rank 0's, such as batch norm's statistics."""
        buffers = set(self.model.buffers())
        return {
            _names.stored_name(self.model, key): value
            for key, value in self.model.state_dict(keep_vars=True).items()
            if type(value) is Tensor and value in buffers and locality_of(value) is None
        }


def _is_split(value: Any) -> bool:
    """Whether the value differed among the ranks that saved it, and their number has changed."""
    return isinstance(value, PerRank)
