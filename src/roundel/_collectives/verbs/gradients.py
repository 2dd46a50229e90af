"""The backward pass of each collective: the true derivative of the sum of all ranks' losses.

A collective runs outside autograd, and its results are tied to its inputs afterwards, so the
blocking and async forms share one rule. A rule is itself made of differentiable collectives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._collectives import start
from roundel._collectives.compression import Cast, Compression
from roundel._collectives.handle import Handle
from roundel._collectives.ops import op_name
from roundel._collectives.process_set import ProcessSet
from roundel._engine.request import MAX_NAME_LENGTH

Rule = Callable[[list[Tensor], str], Sequence[Tensor | None]]
"""From the outputs' gradients, and a name for the collective that it runs, to the inputs'."""


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], rule: Rule, name: str, *inputs: Tensor) -> Any:
        ctx.rule, ctx.name_ = rule, name
        outputs = tuple(result.detach() for result in results)
        ctx.mark_non_differentiable(*(x for x in outputs if not _is_differentiable(x)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *ctx.rule(list(gradients), ctx.name_)


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def wanted(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def tie(handle: Handle[Any], inputs: Sequence[Any], results: list[Any], rule: Rule) -> list[Any]:
    """Make `results`, which came from `handle`, depend on `inputs` through `rule`.

    The backward collective is named after the forward one, so ranks pair it up in whatever
    order their backward passes reach it.
    """
    request = handle._request
    name = f"gradient of {request.label}"
    if len(name) > MAX_NAME_LENGTH // 2:
        name = f"gradient of {request.spec.kind} {request.key:x}"
    if not all(isinstance(value, Tensor) for value in inputs):
        raise TypeError("A group cannot mix NumPy arrays with tensors that need gradients.")
    with torch.inference_mode(False), torch.enable_grad():  # As when the operation started.
        return list(_Tie.apply(results, rule, name, *inputs))


def with_gradient(
    handle: Handle[list[Any]], inputs: Sequence[Any], rule: Rule
) -> Handle[list[Any]]:
    """A handle whose results PyTorch can differentiate with respect to `inputs`, by `rule`."""
    if not wanted(inputs):
        return handle
    return handle._then(lambda results: tie(handle, inputs, results, rule))


def allreduce(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    """`start.allreduce`, differentiable. In place, a leaf's data changes outside autograd."""
    if options.get("in_place"):
        return _in_place(allreduce, start.allreduce, values, options)
    handle = start.allreduce(values, **options)
    if not wanted(values):
        return handle

    def rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
        return allreduce(gradients, **backward_options(options, name)).wait()

    return with_gradient(handle, values, _reduction_rule(values, options, rule, scattered=False))


def reducescatter(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    handle = start.reducescatter(values, **options)
    if not wanted(values):
        return handle
    spec, process_set = handle._request.spec, options["process_set"]
    factor = spec.prescale * spec.postscale / (process_set.size() if spec.op == "average" else 1)

    def rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
        whole = allgather(gradients, name=name, process_set=process_set, blocking=True).wait()
        return [gradient * factor for gradient in whole]

    return with_gradient(handle, values, _reduction_rule(values, options, rule, scattered=True))


def backward_options(options: dict[str, Any], name: str) -> dict[str, Any]:
    """Options for the backward collective, without a user's compressor: it may keep state."""
    compression = options.get("compression")
    kept = compression if isinstance(compression, Cast) else Compression.none
    return options | {"name": name, "blocking": True, "compression": kept}


def _reduction_rule(
    values: Sequence[Tensor], options: dict[str, Any], linear: Rule, *, scattered: bool
) -> Rule:
    word = op_name(options["op"])
    if word in ("sum", "average"):
        return linear
    if word == "adasum":
        return _adasum_rule
    process_set = options["process_set"]
    prescale, postscale = options.get("prescale", 1.0), options.get("postscale", 1.0)
    saved = [value.detach().clone() for value in values]
    common = {"process_set": process_set, "blocking": True}

    @torch.no_grad()
    def rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
        # Gather the inputs and let PyTorch differentiate, ties and zeros included.
        if scattered:
            totals = start.allgather(gradients, name=name, **common).wait()[0]
        else:
            totals = start.allreduce(gradients, op="sum", name=name, **common).wait()
        stacks = start.allgather([x[None] for x in saved], name=name, **common).wait()[0]
        reduce = {"min": torch.amin, "max": torch.amax, "product": torch.prod}[word]
        results: list[Tensor | None] = []
        for stack, total in zip(stacks, totals, strict=True):
            if not _is_differentiable(stack):
                results.append(None)
                continue
            with torch.enable_grad():
                reduced = reduce(stack.requires_grad_() * prescale, 0) * postscale  # type: ignore[operator]
            results.append(torch.autograd.grad(reduced, stack, total)[0][process_set.rank()])
        return results

    return rule


def _adasum_rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
    raise RuntimeError("Adasum is not differentiable. Detach the tensor before reducing it.")


def _in_place(
    differentiable: Callable[..., Handle[list[Any]]],
    plain: Callable[..., Handle[list[Any]]],
    values: Sequence[Any],
    options: dict[str, Any],
) -> Handle[list[Any]]:
    if not wanted([value for value in values if not getattr(value, "is_leaf", True)]):
        return plain(values, **options)

    def copy(results: list[Tensor]) -> list[Any]:
        for value, result in zip(values, results, strict=True):
            with (
                torch.inference_mode(value.is_inference()),
                torch.set_grad_enabled(not value.is_leaf),
            ):
                value.copy_(result)
        return list(values)

    return differentiable(values, **options | {"in_place": False})._then(copy)


def allgather(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    handle = start.allgather(values, **options)
    if not wanted(values):
        return handle._then(lambda outcome: outcome[0])
    shapes = [value.shape for value in values]
    common = {"op": "sum", "process_set": options["process_set"], "blocking": True}

    def finish(outcome: tuple[list[Any], list[Sequence[int]]]) -> list[Any]:
        results, shares = outcome

        def rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
            return [
                reducescatter([gradient], rows=rows, name=name, **common).wait()[0].view(shape)
                for gradient, rows, shape in zip(gradients, shares, shapes, strict=True)
            ]

        return tie(handle, values, results, rule)

    return handle._then(finish)


def broadcast(values: Sequence[Any], **options: Any) -> Handle[list[Any]]:
    if options.get("in_place"):
        return _in_place(broadcast, start.broadcast, values, options)
    process_set: ProcessSet = options["process_set"]

    def rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
        totals = allreduce(gradients, op="sum", name=name, process_set=process_set, blocking=True)
        is_root = process_set.ranks[process_set.rank()] == options["root"]  # type: ignore[index]
        # Unlike zeros_like, this stays in the graph, so every rank runs a second backward pass.
        return [
            t.masked_fill(t.new_full((), not is_root, dtype=torch.bool), 0) for t in totals.wait()
        ]

    return with_gradient(start.broadcast(values, **options), values, rule)


def alltoall(value: Any, splits: Any, **options: Any) -> Handle[tuple[Any, list[int]]]:
    handle = start.alltoall(value, splits, **options)
    if not wanted([value]):
        return handle

    def finish(outcome: tuple[Any, list[int]]) -> tuple[Any, list[int]]:
        result, received = outcome

        def rule(gradients: list[Tensor], name: str) -> Sequence[Tensor | None]:
            back = options | {"name": name, "blocking": True}
            return [alltoall(gradients[0], received, **back).wait()[0]]

        return tie(handle, [value], [result], rule)[0], received

    return handle._then(finish)
