"""Takes an optimizer's `state_dict()` apart by parameter, and puts it together in another order.

A `state_dict()` may have any structure, with those of inner optimizers in it. A *table* is a dict
or list in it that has an item for each parameter, such as "state". `split` gives each parameter
its item of every table, by the table's number. What remains is the `Outline`.
"""

import contextlib
import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from roundel._training.optimizer_state import with_inner
from roundel._training.rows import NO_ROWS
from roundel._training.sharding import parts
from roundel._training.sharding.holders import holder_ranks
from roundel._training.sharding.policy import Sharded, sharded_policy
from roundel._training.updates import PER_RANK
from roundel.checkpoint._container import CheckpointError
from roundel.checkpoint._session import differences

OUTLINE = ""  # Its name among an optimizer's entries. The others are named after parameters.
Path = tuple[Any, ...]  # The keys that lead to a part of the `state_dict()`.
States = dict[Tensor, dict[int, Any]]


class Outline(NamedTuple):
    rest: Any  # The `state_dict()` without the tables' items, and with names in "params".
    optimizers: list[Path]  # The dicts that have "param_groups".
    # Each table, with the one of `optimizers` that numbers its items (None for the outermost
    # optimizer), and whether its keys are the parameters themselves instead.
    tables: list[tuple[Path, Path | None, bool]]


class Portion(NamedTuple):
    """How much of a parameter's state a rank of a sharded optimizer holds."""

    # None stands for all of it, in any shapes. Otherwise each of its tensors but the scalars is
    # these rows of one that is shaped like the parameter. A rank with no rows holds nothing.
    rows: range | None
    writes: bool  # Of the ranks that hold the same rows, one writes them.


def portions(optimizer: Optimizer) -> dict[Tensor, Portion]:
    """For the parameters whose state is divided among ranks."""
    if not (found := _sharded(optimizer)):
        return {}
    sharded, policy = found
    placement = policy.for_loading(sharded)
    writes = 0 in (holder_ranks(policy.options) or [0])  # The checkpoint has rank 0's optimizer.
    rows = {p: placement.rows(p) for p in parameters(sharded) if p in placement.holders}
    return {p: Portion(own, writes and own != NO_ROWS) for p, own in rows.items()}


def _sharded(optimizer: Optimizer) -> tuple[Optimizer, Sharded] | None:
    """`optimizer`, or one that it holds, if that is sharded."""
    return next(((x, policy) for x in with_inner(optimizer) if (policy := sharded_policy(x))), None)


def _unmarked(optimizer: Optimizer, saved: Any) -> Any:
    """A rank's part of a `state_dict()` without the mark that says so, as `portions` does here."""
    if not (found := _sharded(optimizer)):
        return saved
    sharded, policy = found
    policy.current(sharded)
    if sharded is not optimizer and set(saved) - {PER_RANK} != {"state", "param_groups"}:
        raise CheckpointError(
            f"{type(optimizer).__name__} has state of its own around a sharded optimizer. Pass the "
            "sharded optimizer itself, and put the rest in `extra`."
        )
    return parts.without_mark(saved)[0]


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def outside_model(optimizer: Optimizer, in_model: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that only the optimizer's `param_names` know."""
    found: dict[str, Tensor] = {}
    known = set(in_model.values())
    for number, group in enumerate(optimizer.param_groups):
        names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
        for parameter in (p for p in group["params"] if p not in known):
            name = names.get(parameter)
            if name is None or found.setdefault(f"param_names/{name}", parameter) is not parameter:
                raise CheckpointError(
                    f"Group {number} of the optimizer has a parameter of shape "
                    f"{tuple(parameter.shape)} that is not in the model. Pass an nn.ModuleDict of "
                    "everything that it trains."
                )
    return found


def _belongs_to(parameter: Tensor | None, item: Any) -> bool:
    """Tables other than "state" are recognised by the shapes of their items."""
    values = item.values() if isinstance(item, dict) else [item]
    shapes = [value.shape for value in values if isinstance(value, Tensor)]
    return parameter is not None and parameter.shape in shapes


def split(optimizer: Optimizer, names: Mapping[Tensor, str]) -> tuple[Outline, States]:
    """Take `optimizer.state_dict()` apart. `names` has the stored name of each parameter."""
    everyone, makers = with_inner(optimizer), []
    with contextlib.ExitStack() as hooks:  # They tell whose "param_groups" are whose.
        for inner in everyone[1:]:
            with contextlib.suppress(AttributeError):  # Wrappers often skip Optimizer.__init__.
                hook = inner.register_state_dict_post_hook(lambda *made: makers.append(made))
                hooks.enter_context(hook)
        saved = _unmarked(optimizer, optimizer.state_dict())
    optimizers: list[Path] = []
    tables: dict[tuple[Path, Path | None, bool], int] = {}
    states: States = defaultdict(dict)

    def maker_of(groups: Any) -> Optimizer | None:
        sizes = [len(group["params"]) for group in groups]
        exact = [maker for maker, made in makers if made["param_groups"] is groups]
        for maker in exact + everyone:
            if [len(group["params"]) for group in maker.param_groups] == sizes:
                return maker if all(p in names for p in parameters(maker)) else None
        return None

    def strip(value: Any, path: Path, within: Path | None, numbered: dict[Any, Tensor]) -> Any:
        """`value` without its tables' items. The optimizer at `within` has `numbered` them."""
        if not isinstance(value, dict | list | tuple):
            return value
        rest: Any = copy.copy(value) if isinstance(value, dict) else list(value)
        items: Any = dict(value if isinstance(value, dict) else enumerate(value))
        if "param_groups" in items and (maker := maker_of(items["param_groups"])):
            pairs = list(zip(items.pop("param_groups"), maker.param_groups, strict=True))
            rest["param_groups"] = [
                s | {"params": [names[p] for p in g["params"]]} for s, g in pairs
            ]
            numbers = (number for stored, _ in pairs for number in stored["params"])
            numbered = dict(zip(numbers, parameters(maker), strict=True))
            optimizers.append(within := path)
        whole = isinstance(value, dict) or (isinstance(value, list) and len(value) == len(numbered))
        is_table = (within is not None and path == (*within, "state")) or (
            whole and all(_belongs_to(numbered.get(key), item) for key, item in items.items())
        )
        if is_table:  # Even an empty one has a number, since another rank may have items in it.
            tables[path, within, False] = len(tables)
        for key, item in items.items():
            by_tensor = isinstance(key, Tensor) and key in names
            if by_tensor or (is_table and key in numbered):
                table = tables.setdefault((path, within, by_tensor), len(tables))
                states[key if by_tensor else numbered[key]][table] = item
                if isinstance(rest, dict):
                    del rest[key]
                else:
                    rest[key] = None
            elif key != PER_RANK:  # That is stored apart.
                rest[key] = strip(item, (*path, key), within, numbered)
        return tuple(rest) if isinstance(value, tuple) else rest

    rest = strip(saved, (), None, dict(enumerate(parameters(optimizer))))
    return Outline(rest, optimizers, list(tables)), states


def join(
    optimizer: Optimizer, outline: Outline, states: States, named: Mapping[str, Tensor]
) -> Any:
    """What `optimizer.load_state_dict` takes. It is made in `outline`, in place."""
    numbers: dict[Path | None, dict[Tensor, int]] = {None: _numbers(optimizer)}
    for path in outline.optimizers:
        groups = functools.reduce(operator.getitem, path, outline.rest)["param_groups"]
        candidates = with_inner(optimizer)[:: -1 if path else 1]
        faults = [_fault(groups, candidate, named) for candidate in candidates]
        if all(faults):
            raise CheckpointError(faults[candidates.index(optimizer)])
        numbers[path] = _numbers(target := candidates[faults.index("")])
        for saved, own in zip(groups, target.param_groups, strict=True):
            if labels := saved.get("param_names"):
                label_of = dict(zip(map(named.get, saved["params"]), labels, strict=True))
                saved["param_names"] = own.get("param_names", [label_of[p] for p in own["params"]])
            saved["params"] = [numbers[path][parameter] for parameter in own["params"]]
    for number, (path, within, by_tensor) in enumerate(outline.tables):
        table = functools.reduce(operator.getitem, path, outline.rest)
        for parameter, index in numbers[within].items():
            if number in states.get(parameter, ()):
                table[parameter if by_tensor else index] = states[parameter][number]
    if found := _sharded(optimizer):
        sharded, policy = found
        numbered = {number: parameter for parameter, number in _numbers(sharded).items()}
        if mark := policy.mark(policy.for_loading(sharded), numbered):
            outline.rest["param_groups"].append(mark)
    return outline.rest


def _numbers(optimizer: Optimizer) -> dict[Tensor, int]:
    return {parameter: number for number, parameter in enumerate(parameters(optimizer))}


def _fault(groups: list[dict[str, Any]], optimizer: Optimizer, named: Mapping[str, Tensor]) -> str:
    """How the saved `groups` differ from the optimizer's, in more than their parameters' order."""
    if len(groups) != len(own := optimizer.param_groups):
        return f"Its optimizer has {len(groups)} parameter groups, and the one given {len(own)}."
    names = {parameter: name for name, parameter in named.items()}
    names |= {named[name]: name for saved in groups for name in saved["params"] if name in named}
    for number, (saved, group) in enumerate(zip(groups, own, strict=True)):
        ours = [names.get(parameter, "?") for parameter in group["params"]]
        if fault := differences(f"group {number} of the optimizer", ours, saved["params"]):
            return fault
    return ""
