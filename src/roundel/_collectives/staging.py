"""Between what users pass and what the engine takes: contiguous tensors outside autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel._kernels import native

_PLAIN = (Tensor, torch.nn.Parameter)
_NUMPY = (np.ndarray, np.generic)

bump_versions = torch._C._increment_version
"""Tell autograd that these tensors change in place. Inference tensors are passed over."""


def lasting(make: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """`make(...)` outside inference mode, since a result may be used after that has ended."""
    if not torch.is_inference_mode_enabled():
        return make(*args, **options)
    with torch.inference_mode(False):
        return make(*args, **options)


def as_tensor(value: Any, what: str) -> Tensor:
    """`value` as a dense tensor, sharing its memory where that is possible."""
    plain = type(value) in _PLAIN
    if not plain and isinstance(value, _NUMPY):
        return _from_numpy(np.asarray(value), what)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{what} takes tensors and NumPy arrays, not {type(value).__name__}. Wrap a number "
            "in torch.tensor(), or use broadcast_object() or allgather_object()."
        )
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{what} takes dense tensors. Call to_dense() or dequantize() first.")
    if not (value.is_cpu or value.is_cuda):
        raise TypeError(f"{what} takes CPU and CUDA tensors, not one on {value.device}.")
    if not plain and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{what} takes plain tensors, not {type(value).__name__}.")
    return value


def _from_numpy(array: "np.ndarray[Any, Any]", what: str) -> Tensor:
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable and flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif any(stride < 0 for stride in array.strides):  # Along an axis of length one.
        array = array.copy()
    if array.dtype.name == "bfloat16":  # From ml_dtypes, as JAX and Keras use it.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise TypeError(f"{what} cannot take a NumPy array of dtype {array.dtype}.") from None


def like(original: Any, result: Tensor) -> Any:
    """`result` as the kind of thing that `original` is."""
    if isinstance(original, Tensor):
        return result
    if result.dtype == torch.bfloat16:
        return result.view(torch.int16).numpy().view(original.dtype)
    return result.numpy()


def packed(tensor: Tensor, *, for_arithmetic: bool = False) -> Tensor:
    """A contiguous alias of `tensor`, or a copy if there is none."""
    data = tensor.data
    if not data.is_contiguous() or data.is_conj() or data.is_neg():
        data = data.resolve_conj().resolve_neg().contiguous()
    if for_arithmetic and data.dtype not in native.DTYPES:
        data = data.to(native.arithmetic_type(data.dtype))
    if not data.data_ptr() and data.numel():
        raise ValueError("The tensor's storage has been freed.")
    return data


def check_writable(values: Sequence[Any], what: str) -> None:
    for value in values:
        if isinstance(value, Tensor):
            if not value.is_contiguous() and any(
                stride == 0 and n > 1 for stride, n in zip(value.stride(), value.shape, strict=True)
            ):
                raise ValueError(f"{what} cannot write to an expanded tensor. Clone it first.")
        elif not value.flags.writeable:
            raise ValueError(f"{what} cannot write to a read-only array. Copy it first.")


def prepare_to_write(values: Sequence[Any], what: str, *, only_reads: bool = False) -> None:
    """A rank that `only_reads` bumps the versions too, so that autograd acts alike on all ranks."""
    check_writable(() if only_reads else values, what)
    bump_versions([value for value in values if isinstance(value, Tensor)])


def write_back(originals: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
    """Put each result in its original, unless it is there already. Returns the originals."""
    for original, result in zip(originals, results, strict=True):
        if not isinstance(original, Tensor):
            if original.ctypes.data != result.data_ptr():
                original[...] = like(original, result)
        elif original.data_ptr() != result.data_ptr():
            with torch.inference_mode(original.is_inference()):
                original.data.copy_(result)
    return list(originals)


def shaped_like(original: Tensor, result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`result` in the memory format of `original`, and in `dtype` or else in the original's."""
    dtype = dtype or original.dtype
    if result.dtype == dtype and original.is_contiguous():
        return result
    return lasting(torch.empty_like, original, dtype=dtype).copy_(result)
