"""Marks parameters that are not the same on every rank, so that nothing treats them as replicas."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from roundel._collectives.process_set import ProcessSet


@dataclass(frozen=True)
class Locality:
    """A parameter is averaged, broadcast and compared among its `replicas` only, if it has any.

    `shards` are the ranks that hold the other parts of it, if it is one part of a larger tensor.
    They must agree on whether a step is skipped, and their parts add up to one gradient norm.
    """

    replicas: ProcessSet | None = None
    shards: ProcessSet | None = None


_marked = WeakIdKeyDictionary()
changes = 0  # Saves an optimizer from asking each parameter at each step.


def set_locality(parameter: Tensor, locality: Locality) -> None:
    global changes
    changes += locality_of(parameter) != locality
    parameter._roundel_locality = locality  # type: ignore[attr-defined]
    _marked[parameter] = locality


def clear_locality(parameter: Tensor) -> None:
    """Make it an ordinary parameter again."""
    global changes
    changes += 1
    del parameter._roundel_locality, _marked[parameter]  # type: ignore[attr-defined]


def locality_of(parameter: Tensor) -> Locality | None:
    """None for an ordinary parameter, of which every rank has a replica."""
    return getattr(parameter, "_roundel_locality", None)


def localities_by_address() -> dict[int, Locality]:
    """For recognizing the aliases in a `state_dict()`, which do not carry the mark."""
    return {tensor.data_ptr(): locality for tensor, locality in _marked.items()}


def replicas_of(locality: Locality | None, everyone: ProcessSet) -> ProcessSet | None:
    """The ranks that hold the same values, in a model that `everyone` trains."""
    return everyone if locality is None else locality.replicas


def keep_local(*items: Tensor | nn.Module) -> None:
    """Declare that each rank has its own values for these parameters, buffers or whole modules.

    They are then not averaged, broadcast or compared, and nor is their optimizer state. Every
    rank must declare the same ones, before wrapping the optimizer.

    Raises:
        TypeError: If one of `items` is neither a tensor nor a module.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
        >>> roundel.keep_local(model[1])  # Each rank trains a head of its own.
    """
    for item in items:
        if not isinstance(item, Tensor | nn.Module):
            raise TypeError(f"keep_local takes tensors and modules, not {type(item).__name__}.")
    for item in items:
        for tensor in [item] if isinstance(item, Tensor) else [*item.parameters(), *item.buffers()]:
            set_locality(tensor, Locality())
