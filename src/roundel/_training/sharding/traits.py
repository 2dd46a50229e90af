"""What Roundel knows of optimizer classes, which decides how finely their work can be divided."""

import inspect
import re
from typing import Any, NamedTuple

from torch import Tensor, optim
from torch.optim import Optimizer

_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
    optim.SparseAdam,
)
# These compute sums over all parameters, or change the weights from their state outside step().
_INDIVISIBLE = re.compile("LBFGS|Prodigy|DAdapt|FusedLAMB|ScheduleFree")


class Traits(NamedTuple):
    elementwise: bool  # Whether a tensor may be split.
    repeatable: bool  # Whether one step may be taken as several, each on some of the parameters.
    multiplies_matrices: bool

    def cost(self, parameter: Tensor) -> int:
        """The work of one update, in any unit."""
        return parameter.numel() * (min(parameter.shape) if self.multiplies_matrices else 1)


def plain_class(optimizer: Optimizer) -> type[Optimizer]:
    return getattr(optimizer, "_plain_class", type(optimizer))


def patched_step(optimizer: Optimizer) -> Any:
    """What a script has put in the place of `step`. A scheduler's patch changes no arithmetic."""
    step = getattr(optimizer, "_patched_step", None) or vars(optimizer).get("step")
    return None if hasattr(step, "_wrapped_by_lr_sched") else step


def traits_of(optimizer: Optimizer) -> Traits:
    """A subclass may do anything, so only PyTorch's own classes are known."""
    kind = None if patched_step(optimizer) else plain_class(optimizer)
    known = kind in (*_ELEMENTWISE, optim.Adafactor, optim.Muon)
    return Traits(kind in _ELEMENTWISE, known, kind is optim.Muon)


def check_divisible(optimizer: Optimizer, holds_others: bool) -> None:
    kind = plain_class(optimizer)
    if holds_others:
        raise ValueError(
            f"{kind.__name__} cannot be sharded, because it holds another optimizer. Pass that one "
            "to DistributedOptimizer with shard=, and then build this one around it."
        )
    closure = inspect.signature(kind.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is closure.empty
    if needs_closure or any(_INDIVISIBLE.search(base.__name__) for base in kind.__mro__):
        raise ValueError(
            f"{kind.__name__} cannot be sharded, because it needs all parameters at once. Leave "
            "out shard=, or use an optimizer that updates each parameter on its own."
        )
