"""The placement report of a bound Module."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx
import numpy as np

from roundel._adapter.runtime import Copy, ModulePlacement
from roundel.nn import PlacementReport

_COPY = "_CrossDeviceCopy"
_LINE = re.compile(
    r"Variable:(?P<variable>.*)|Op:(?P<op>\S+), Name=(?P<name>.*)"
    r"|\targ\[\d+\]=(?P<source>.*)\((?P<index>\d+)\)(?: version=\d+)?|\t__ctx_group__=(?P<group>.*)"
)


@dataclass(eq=False)
class _Node:
    name: str
    op: str | None = None  # None for a variable.
    inputs: list[tuple["_Node", int]] = field(default_factory=list)  # (node, output number)
    device: str | None = None


def _graph(executor: Any) -> list[_Node]:
    """The nodes that `executor` runs, copies included, which only its debug text tells."""
    nodes: list[_Node] = []
    named: dict[str, _Node] = {}
    groups = executor._group2ctx or {}
    for line in filter(None, map(_LINE.fullmatch, executor.debug_str().splitlines())):
        if line["source"] is not None:
            nodes[-1].inputs.append((named[line["source"]], int(line["index"])))
        elif line["group"] is not None:
            nodes[-1].device = str(groups[line["group"]]) if line["group"] in groups else None
        else:
            nodes.append(_Node(line["name"] or line["variable"], line["op"]))
            named[nodes[-1].name] = nodes[-1]
    for name, array in (executor.arg_dict | executor.aux_dict).items():
        named[name].device = str(array.context)
    _spread_devices(nodes, str(executor._ctx))
    return nodes


def _spread_devices(nodes: list[_Node], default: str) -> None:
    """Nodes with no copy between them are on the same device."""
    neighbours = defaultdict(list)
    for node in nodes:
        for source, _ in node.inputs if node.op != _COPY else ():
            neighbours[node].append(source)
            neighbours[source].append(node)
    placed = [node for node in nodes if node.device]
    while placed:
        node = placed.pop()
        for other in neighbours[node]:
            if not other.device:
                other.device = node.device
                placed.append(other)
    for node in nodes:
        node.device = node.device or default


def _output_sizes(executor: Any) -> dict[str, list[int]]:
    """The bytes in each output of each node of the forward pass."""
    internals = executor.get_optimized_symbol().get_internals()
    arguments = executor.arg_dict.items()
    _, shapes, _ = internals.infer_shape(**{name: array.shape for name, array in arguments})
    _, dtypes, _ = internals.infer_type(**{name: array.dtype for name, array in arguments})
    sizes = defaultdict(list)
    for output, shape, dtype in zip(internals, shapes, dtypes, strict=True):
        sizes[output.name].append(math.prod(shape) * np.dtype(dtype).itemsize)
    return dict(sizes)


def _rows(executor: Any, weights: set[str], copies: list[Copy]) -> Iterator[ModulePlacement]:
    """A row for each array and operator of `executor`. Its forward copies go to `copies`."""
    sizes, counted = _output_sizes(executor), set()
    for node in _graph(executor):
        if node.op == _COPY:
            continue
        if node.name not in sizes or "backward" in (node.op or "").lower():
            break  # The rest is the backward pass.
        here = (str(node.device),)
        if node.op is None:
            kind = "auxiliary state" if node.name in executor.aux_dict else "argument"
            column = "weights" if node.name in weights else "inputs"
            yield ModulePlacement(node.name, kind, **{column: here})
            continue
        own: list[str] = []
        inputs: list[str] = []
        for step, index in node.inputs:
            source, index = step.inputs[0] if step.op == _COPY else (step, index)
            (own if source.name in weights else inputs).append(str(source.device))
            if step.op == _COPY and step not in counted:
                counted.add(step)
                copies.append(Copy(node.name, str(source.device), *here, sizes[source.name][index]))
        yield ModulePlacement(node.name, node.op, tuple(own), tuple(inputs), here)
    for name, array in zip(executor._symbol.list_outputs(), executor.outputs, strict=True):
        yield ModulePlacement(name, "output", outputs=(str(array.context),))
    for name, array in executor.grad_dict.items():
        if array is not None:
            yield ModulePlacement(name, "gradient", outputs=(str(array.context),))


def placement_report(module: Any) -> PlacementReport:
    """Where each argument, operator, output and gradient of a bound Module lives, and the copies
    between contexts in its forward pass. It runs nothing, and involves no other rank.
    """
    if isinstance(module, mx.mod.BucketingModule) and module.binded:
        module = module._curr_module
    if not isinstance(module, mx.mod.Module | mx.mod.BucketingModule):
        raise TypeError(f"placement_report takes an mx.mod.Module, not {type(module).__name__}.")
    if not module.binded:
        raise ValueError("placement_report: the Module has no arrays yet. Call bind() first.")
    group = module._exec_group
    copies: list[Copy] = []
    alike = defaultdict(list)  # There is an executor for each of the Module's contexts.
    for executor in group.execs:
        for row in _rows(executor, {*group.param_names, *group.aux_names}, copies):
            alike[row.name, row.kind].append(row)

    def merged(rows: list[ModulePlacement], column: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(device for row in rows for device in getattr(row, column)))

    modules = [
        ModulePlacement(name, kind, *(merged(rows, c) for c in ("weights", "inputs", "outputs")))
        for (name, kind), rows in alike.items()
    ]
    return PlacementReport(tuple(modules), tuple(copies))
