"""Horovod's gradients, which old scripts have tuned their learning rates to.

Beside the true derivatives of `roundel.*`, those of allgather and broadcast are N times smaller
and that of reducescatter is N times larger; and allreduce applies its own op, whichever that is.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from horovod.common.exceptions import HorovodInternalError
from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._collectives.ops import op_name
from roundel._collectives.verbs import gradients
from roundel._collectives.verbs.forms import Verb


def allreduce(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    def rule(incoming: list[Tensor], name: str) -> list[Tensor]:
        return allreduce(incoming, **gradients._again(options, name)).wait()

    return gradients.tied(start.allreduce(values, **options), values, rule)


def _with_mean_gradient(verb: Verb) -> Verb:
    def scaled(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
        handle = verb(values, **options)
        if not gradients.wanted(values):
            return handle
        size = options["process_set"].size()

        def rule(incoming: list[Tensor], name: str) -> list[Tensor]:
            return [gradient / size for gradient in incoming]

        return handle._then(lambda results: gradients.tie(handle, results, results, rule))

    return scaled


allgather = _with_mean_gradient(gradients.allgather)
broadcast = _with_mean_gradient(gradients.broadcast)


def plain_reducescatter(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    """Outside autograd."""
    if op_name(options["op"]) == "adasum":
        raise HorovodInternalError("reducescatter cannot use Adasum. Use allreduce, or another op.")
    return start.reducescatter(values, **options)


def reducescatter(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    word, process_set = op_name(options["op"]), options["process_set"]
    if word in ("min", "max", "product"):  # Horovod has none of these, and so no convention.
        return gradients.reducescatter(values, **options)

    def rule(incoming: list[Tensor], name: str) -> list[Tensor]:
        factor = options["prescale"] * options["postscale"]
        factor *= process_set.size() if word == "sum" else 1
        whole = allgather(incoming, name=name, process_set=process_set, blocking=True).wait()
        return [gradient * factor for gradient in whole]

    return gradients.tied(plain_reducescatter(values, **options), values, rule)
