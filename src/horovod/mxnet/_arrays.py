"""Converts between MXNet's arrays and PyTorch's tensors, through DLPack.

MXNet's engine knows nothing of a view. So a view is taken afresh for each use, which waits for
the operations queued on its array, and is finished with before MXNet gets the array back.
"""

from typing import Any

import mxnet as mx
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from roundel._adapter.kvstore import rows_of

NDArray = Any


def check(what: str, array: Any) -> None:
    if not isinstance(array, mx.nd.NDArray):
        raise TypeError(
            f"{what} takes MXNet arrays, not {type(array).__name__}. Wrap it in mx.nd.array(), or "
            "use broadcast_object() or allgather_object()."
        )


def is_viewable(array: NDArray) -> bool:
    return bool(array.stype == "default" and array.dtype != np.bool_)


def tensor_of(what: str, array: NDArray, *, writing: bool = False) -> Tensor:
    """`array` as a dense tensor: a view if `is_viewable`, and otherwise a copy."""
    check(what, array)
    if array.stype != "default":
        array = array.tostype("default")
    if array.dtype == np.bool_:  # MXNet describes it to DLPack as one bit wide.
        return torch.from_numpy(array.asnumpy())
    if not array.size:  # It has no memory to share.
        return torch.from_numpy(np.empty(array.shape, array.dtype)).to(_device(array))
    return torch.from_dlpack(array.to_dlpack_for_write() if writing else array.to_dlpack_for_read())


def _device(array: NDArray) -> torch.device:
    on_gpu = array.context.device_type == "gpu"
    return torch.device("cuda", array.context.device_id) if on_gpu else torch.device("cpu")


def gradient_of(what: str, array: NDArray) -> Tensor:
    """Like `tensor_of`, but a row-sparse array stays sparse."""
    check(what, array)
    if array.stype != "row_sparse":
        return tensor_of(what, array)
    rows, values = tensor_of(what, array.indices), tensor_of(what, array.data)
    return rows_of(rows, values.view(len(rows), *array.shape[1:]), torch.Size(array.shape))


def synchronize(tensor: Tensor) -> None:
    """Finish what PyTorch has queued on `tensor`, since MXNet runs on streams of its own."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def array_view(tensor: Tensor) -> NDArray:
    """`tensor` as an array on the same memory. Wait for what is queued on it before letting go."""
    synchronize(tensor)
    if not tensor.is_sparse:
        return mx.nd.from_dlpack(to_dlpack(tensor if tensor.dim() else tensor.view(1)))
    values = tensor.values()
    context = mx.gpu(values.device.index) if values.is_cuda else mx.cpu()
    shape, dtype = tuple(tensor.shape), _numpy_type(values)
    if not len(values):
        return mx.nd.sparse.zeros("row_sparse", shape, context, dtype)
    parts = (array_view(values), array_view(tensor.indices()[0]))
    array = mx.nd.sparse.row_sparse_array(parts, shape, context, dtype)
    array.wait_to_read()
    return array


def _numpy_type(tensor: Tensor) -> Any:
    return np.dtype(str(tensor.dtype).removeprefix("torch.")).type


def store(array: NDArray, tensor: Tensor) -> None:
    """Put `tensor` in `array`, in the array's dtype and storage type."""
    if is_viewable(array):
        view = tensor_of("", array, writing=True)
        synchronize(view.copy_(tensor.to_dense()))
    elif array.dtype == np.bool_:
        array[:] = tensor.cpu().numpy()
    else:
        array_view(tensor).astype(array.dtype, copy=False).tostype(array.stype).copyto(array)
        array.wait_to_read()


def write_back(array: NDArray, tensor: Tensor) -> NDArray:
    """Make `array` hold what has been written to its `tensor_of`."""
    if is_viewable(array):
        synchronize(tensor)
    else:
        store(array, tensor)
    return array


def array_like(original: NDArray, tensor: Tensor) -> NDArray:
    """`tensor` as a new array, of the class and on the context of `original`."""
    if tensor.is_sparse:
        return array_view(tensor).as_in_context(original.context)
    with mx.np_shape(mx.is_np_shape() or not tensor.numel() or not tensor.dim()):
        array = mx.nd.empty(tuple(tensor.shape), original.context, _numpy_type(tensor))
        if tensor.numel():
            store(array, tensor)
    return array.as_np_ndarray() if isinstance(original, mx.np.ndarray) else array
