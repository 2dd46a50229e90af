"""Allreduce as an operator in MXNet's graphs, with its gradient."""

import json
from typing import Any

import mxnet as mx

import roundel
from horovod.mxnet import _arrays
from roundel import ProcessSet, global_process_set
from roundel._adapter.kvstore import serial_number
from roundel._adapter.runtime import Op, check_allreduce, op_name

_OP_TYPE = "horovod_allreduce"
# An operator's attributes are text, so a graph names its process set by the ranks.
_process_sets: dict[str, ProcessSet] = {"null": global_process_set}


def is_differentiable(op: Op) -> bool:
    return op_name(op) in ("sum", "average")


def allreduce(
    data: Any, name: str | None, op: Op, prescale: float, postscale: float, process_set: ProcessSet
) -> Any:
    """The operator, applied to a symbol or an array."""
    if not is_differentiable(op):
        raise ValueError(f"allreduce in a graph takes Sum or Average, not {op_name(op).title()}.")
    check_allreduce(name, op, prescale, postscale)
    ranks = json.dumps(None if process_set is global_process_set else process_set.ranks)
    _process_sets[ranks] = process_set
    call = json.dumps([name, op_name(op), float(prescale), float(postscale), ranks])
    symbolic = isinstance(data, mx.sym.Symbol)
    custom = mx.sym.Custom if symbolic else mx.nd.Custom
    result = custom(data.as_nd_ndarray(), op_type=_OP_TYPE, name=name, call=call)
    is_np = isinstance(data, mx.np.ndarray | mx.sym.np._Symbol)
    return result.as_np_ndarray() if is_np else result


@mx.operator.register(_OP_TYPE)
class _Properties(mx.operator.CustomOpProp):
    def __init__(self, call: str) -> None:
        super().__init__(need_top_grad=True)
        self._name, self._op, self._prescale, self._postscale, self._ranks = json.loads(call)

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        return out_grad

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> "_Allreduce":
        if (process_set := _process_sets.get(self._ranks)) is None:
            raise ValueError(
                f"This graph has an allreduce among the ranks {self._ranks}. It was loaded from a "
                "file, and so has no process set: build it with hvd.allreduce() instead."
            )
        # A symbol becomes an operator for each context and each bind, and MXNet runs those on
        # threads of its own in any order. But it makes them in the order of the program.
        name = "graph operator" if self._name is None else self._name
        number = serial_number(f"allreduce {name}", process_set)
        return _Allreduce(
            f"{name} #{number}",
            op=self._op,
            prescale_factor=self._prescale,
            postscale_factor=self._postscale,
            process_set=process_set,
        )


class _Allreduce(mx.operator.CustomOp):
    def __init__(self, name: str, **how: Any) -> None:
        super().__init__()
        self._name = name
        self._how = how

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        self._reduce("forward", in_data[0], out_data[0], req[0])

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        # Each input feeds every rank's output, so its gradient is the same reduction of theirs.
        self._reduce("backward", out_grad[0], in_grad[0], req[0])

    def _reduce(self, phase: str, source: Any, target: Any, request: str) -> None:
        tensor = _arrays.tensor_of("allreduce", source)
        total = roundel.allreduce(tensor, name=f"{self._name}, {phase}", **self._how)
        if request == "add":
            total += _arrays.tensor_of("allreduce", target)
        if request != "null":
            _arrays.store(target, total)
