"""Rows of axis 0, which are the unit in which a sharded optimizer divides a tensor among ranks."""

from torch import Tensor

Rows = range | None
"""Some of a tensor's rows. None stands for the whole tensor, which may have no axes at all."""

NO_ROWS = range(0)


def take_rows(tensor: Tensor, rows: Rows) -> Tensor:
    """A view of those rows, or a copy if the tensor is sparse."""
    if rows is None:
        return tensor
    if not rows:
        return tensor.new_empty(0) if not tensor.is_sparse else tensor._values().new_empty(0)
    if not tensor.is_sparse:
        return tensor[rows.start : rows.stop]
    return tensor.narrow_copy(0, rows.start, len(rows))
