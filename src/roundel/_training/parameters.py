"""An optimizer's parameters and their names, followed as a script adds, replaces or casts them."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._training import locality

Named = Sequence[tuple[str, Tensor]]

_PARAMS, _TRAINS, _DTYPE = itemgetter("params"), attrgetter("requires_grad"), attrgetter("dtype")


def name_parameters(optimizer: Optimizer, known: Iterable[tuple[str, Tensor]]) -> dict[int, str]:
    """A different name for each parameter, by `id`.

    Those that are `known`, say to a model, come first and in that order. Any other has the name
    that it was given to the optimizer with, or else one that tells its place.
    """
    listed = set(map(id, chain.from_iterable(map(_PARAMS, optimizer.param_groups))))
    names = {id(parameter): name for name, parameter in known if id(parameter) in listed}
    taken = set(names.values())
    for number, group in enumerate(optimizer.param_groups):
        given = group.get("param_names", ())
        for place, parameter in enumerate(group["params"]):
            if id(parameter) not in names:
                usable = len(given) == len(group["params"]) and given[place] not in taken
                names[id(parameter)] = given[place] if usable else place_name(number, place)
                taken.add(names[id(parameter)])
    return names


def model_tensors(model: nn.Module) -> Named:
    """Its parameters, and the buffers that its `state_dict()` holds. The others are caches."""
    buffers = [
        (f"{prefix}.{name}" if prefix else name, buffer)
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
    return [*model.named_parameters(), *buffers]


def place_name(group: int, place: int) -> str:
    return f"group {group}, parameter {place}"


class Parameters:
    """`source` gives the parameters their names. The lists outlive the optimizer."""

    def __init__(self, optimizer: Optimizer, source: nn.Module | Named) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.model = source if isinstance(source, nn.Module) else None
        self.listed: list[Tensor] = []
        self.ids: list[int] = []
        self.names: dict[int, str] = {}  # By `id`, in the order of the forward pass if it is known.
        self.added: list[Tensor] = []  # Those that have come since this was last cleared.
        self.changed = True  # Whether the buckets have to be made again.
        self._source = source
        self._traits: object = None
        self._seen: set[str] = set()  # The names in the model, when ranks last held the same.

    def known(self) -> Named:
        """All the parameters that have a name, whether the optimizer holds them or not."""
        source = self._source
        return list(source.named_parameters()) if isinstance(source, nn.Module) else source

    def reread(self, closely: bool) -> bool:
        """Catch up with the optimizer's lists, and `closely` with each parameter's own changes."""
        if optimizer := self.optimizer():
            listed = list(chain.from_iterable(map(_PARAMS, optimizer.param_groups)))
            if (ids := list(map(id, listed))) != self.ids:
                settled = set(self.ids).difference(map(id, self.added))
                self.added = [parameter for parameter in listed if id(parameter) not in settled]
                self.listed, self.ids, self.changed = listed, ids, True
                self.names = name_parameters(optimizer, self.known())
        if closely:
            listed = self.listed
            traits: object
            try:
                addresses = map(Tensor.data_ptr, listed)
                traits = [locality.changes, *addresses, *map(_TRAINS, listed), *map(_DTYPE, listed)]
            except ValueError:  # A lazy module has not run yet.
                traits = object()
            if traits != self._traits:
                self._traits, self.changed = traits, True
        return self.changed

    def take_added(self) -> Named:
        """The added parameters, with the frozen ones and buffers that the model has gained."""
        named = {id(p): (self.names[id(p)], p) for p in self.added}
        held = self._in_model()
        named |= {id(t): (name, t) for name, t in held.items() if name not in self._seen}
        self.added, self._seen = [], set(held)
        return list(named.values())

    def _in_model(self) -> dict[str, Tensor]:
        return {} if self.model is None else dict(model_tensors(self.model))

    def forget_added(self) -> None:
        """The ranks have just been given the same parameters."""
        self.reread(closely=False)
        self.added, self._seen = [], set(self._in_model())

    def options(self, local: Sequence[str]) -> dict[str, Any]:
        """The options that must be equal on all ranks, each under a phrase for messages."""
        optimizer = self.optimizer()
        return {
            f'the option "{key}" of parameter group {number}': value
            for number, group in enumerate(optimizer.param_groups if optimizer else ())
            for key, value in group.items()
            if key not in ("params", "param_names", *local)
        }
