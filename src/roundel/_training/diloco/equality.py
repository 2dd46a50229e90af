"""Makes DiLoCo's replicas equal, and compares them at the moments when they should be."""

import torch

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import global_process_set
from roundel._errors import MismatchError, by_rank
from roundel._training import copying
from roundel._training.checks import replicas
from roundel._training.checks.drift import DriftCheck
from roundel._training.diloco.options import OuterOptions
from roundel._training.gradients.tracker import Tracker
from roundel._training.locality import locality_of
from roundel._training.parameters import Named, model_tensors

SAME_STEPS_ADVICE = (
    "With DiLoCo, every rank must call step() equally often, and average_replicas() after the "
    "same steps. To leave out a batch on one host, call zero_grad() and then step()."
)
SAME_STATE_ADVICE = (
    "The replicas no longer measure their changes from the same weights. Load an optimizer's "
    "state on all ranks, or call broadcast_optimizer_state() afterwards."
)


def everything(tracker: Tracker) -> Named:
    """The model's parameters and buffers and the optimizer's parameters, unless rank-local."""
    parameters = tracker.parameters
    assert parameters.model is not None
    named = {p: parameters.names[id(p)] for p in parameters.listed}
    named |= {tensor: name for name, tensor in model_tensors(parameters.model)}
    shared = (t for t in named if t.layout == torch.strided and not locality_of(t))
    return sorted(((named[tensor], tensor) for tensor in shared), key=lambda pair: pair[0])


def average(named: Named, name: str) -> None:
    """Give all ranks the exact mean of each tensor that differs; of integers, the first rank's."""
    name = f"{name}, average of the replicas"
    own = replicas.checksums_by_name(named), {key: tensor.shape for key, tensor in named}
    sums, shapes = zip(*gather_objects(own, name, global_process_set).values(), strict=True)
    # What has another shape on each rank is a cache, such as a mask for the longest input.
    keys = set(replicas.differing(sums)) - set(replicas.differing(shapes))
    floats = {k: t for k, t in named if k in keys and (t.is_floating_point() or t.is_complex())}
    if floats:
        tensors = list(floats.values())
        start.allreduce(
            tensors, name=name, in_place=True, labels=tuple(floats), blocking=True
        ).wait()
    if others := [pair for pair in named if pair[0] in keys and pair[0] not in floats]:
        copying.copy_tensors(others, 0, global_process_set)


def check_steps(steps: int, name: str) -> None:
    everyone = gather_objects(steps, f"{name}, average_replicas()", global_process_set)
    if len(set(everyone.values())) > 1:
        raise MismatchError(
            f"average_replicas(): the ranks have taken different numbers of steps of {name}.\n"
            f"{by_rank(everyone)}"
        )


def check(named: Named, tracker: Tracker, outer: OuterOptions, with_options: bool) -> None:
    """Raise on every rank if these weights, or DiLoCo's options, are not the same on all."""
    own = {key: replicas.spell_option(value) for key, value in vars(outer).items()}
    everyone = gather_objects(own, f"{tracker.name}, DiLoCo's options", global_process_set)
    for key in replicas.differing(everyone.values()):
        values = by_rank({rank: options[key] for rank, options in everyone.items()})
        raise MismatchError(
            f'DiLoCo has different values of "{key}" across ranks.\n{values}\n'
            "Pass the same value on every rank."
        )
    across = DriftCheck(global_process_set, tracker.parameters, tracker.options)
    across.watch(tracker.name, named, 0, tracker.steps)
    across.check_now("before DiLoCo's replicas train apart", with_options)
