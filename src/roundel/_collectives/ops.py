"""The ways of combining the ranks' values."""

import enum


class ReduceOp(enum.IntEnum):
    """How the ranks' values are combined. Calls also take the names, as in `op="sum"`.

    Each member is also a name of `roundel` itself, such as `roundel.Sum`. `Adasum` adds orthogonal
    inputs and averages equal ones. The numbers are Horovod's.
    """

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = ReduceOp
Op = ReduceOp | int | str

_NAMES: dict[Op, str] = {key: op.name.lower() for op in ReduceOp for key in (op, op.name.lower())}


def op_name(op: Op) -> str:
    """The engine's word for `op`."""
    try:
        return _NAMES[op.lower() if isinstance(op, str) else op]
    except (KeyError, TypeError):
        known = ", ".join(ReduceOp.__members__)
        raise ValueError(f"{op!r:.80} is not a reduction. Use one of {known}.") from None
