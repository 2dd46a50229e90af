"""A TensorFlow operation whose kernel is Python code, registered through TensorFlow's C API.

`tf.py_function` cannot serve collectives. It holds one of TensorFlow's threads until it returns,
so two ranks could wait in different operations for ever, and it turns most errors into
`UnknownError`. This operation is asynchronous, can fail with any code, and works on TensorFlow's
own memory, on the CPU or the GPU. The C API is stable, so nothing is built against TensorFlow.
"""

import ctypes
import itertools
import math
import secrets
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, byref, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from torch import Tensor

from horovod.common.basics import cuda_built
from roundel import device

_NAME = "RoundelCall"
# Symbols are found in the libraries that this one loads, wherever a distribution has put those.
_LIBRARY = str(Path(tf.sysconfig.get_lib(), "python", "_pywrap_tensorflow_internal.so"))
_holding_gil, _releasing_gil = ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)


def _bind(name: str, result: Any, *arguments: Any, library: Any = _holding_gil) -> Any:
    function = getattr(library, f"TF_{name}")
    function.restype, function.argtypes = result, arguments
    return function


_P = c_void_p
_set_status = _bind("SetStatus", None, _P, c_int, c_char_p)
_get_token = _bind("OpKernelConstruction_GetAttrInt64", None, _P, c_char_p, _P, _P)
_get_input = _bind("GetInput", None, _P, c_int, _P, _P)
_reuse_or_allocate = _bind(
    "ForwardInputOrAllocateOutput", _P, _P, _P, c_int, c_int, _P, c_int, _P, _P
)
_fail = _bind("OpKernelContext_Failure", None, _P, _P)
_done = _bind("RunAsyncOpKernelDoneCallback", None, _P, library=_releasing_gil)
_rank_of = _bind("NumDims", c_int, _P)
_length_of = _bind("Dim", c_int64, _P, c_int)
_address_of = _bind("TensorData", _P, _P)
_release = _bind("DeleteTensor", None, _P)
_new_status = _bind("NewStatus", _P)
_delete_status = _bind("DeleteStatus", None, _P)
_UNREAD = _new_status()  # For calls that cannot fail, or whose result shows it. They hold the GIL.
_memory_at: Any = (c_char * 2**47).from_address  # One type for all sizes: types are slow to make.
_thread = threading.local()


class Node:
    """What one operation of a graph does.

    `tensors` and `results` are on the operation's device, and `arrays` and `answers` in host
    memory. Each is a list of TensorFlow's dtypes. `serve` must see that the execution ends.
    """

    def __init__(self, serve: Callable[["Execution"], None], **dtypes: Sequence[Any]) -> None:
        self.serve, self.dtypes = serve, dtypes
        self.tensors, self.results = (
            [*map(torch_dtype, dtypes[group])] for group in ("tensors", "results")
        )
        self.arrays, self.answers = (
            [*map(numpy_dtype, dtypes[group])] for group in ("arrays", "answers")
        )

    def add_to_graph(self, inputs: Sequence[Any]) -> Any:
        """`inputs` are the tensors, the arrays, and a resource that only serves to order it."""
        _nodes[token := next(_tokens)] = self
        graph = owner = tf.compat.v1.get_default_graph()
        while True:  # An inner function may be deleted, once an outer one has its operations.
            notes_of(owner)[token] = self
            if not owner.building_function or not _is_being_built(owner := owner.outer_graph):
                break
        attributes = {"token": tf.compat.v1.AttrValue(i=token)} | {
            f"T{group}": tf.compat.v1.AttrValue(list={"type": [d.as_datatype_enum for d in dtypes]})
            for group, dtypes in self.dtypes.items()
        }
        return graph.create_op(_NAME, list(inputs), attrs=attributes)


def notes_of(graph: Any) -> dict[Any, Any]:
    """A dictionary that lasts as long as `graph`."""
    notes = graph._roundel_notes = getattr(graph, "_roundel_notes", {})
    return notes


def _is_being_built(graph: Any) -> bool:
    """Eager code has a default graph too, which is never freed."""
    return bool(graph.building_function or not tf.compat.v1.executing_eagerly_outside_functions())


# A graph that another process has saved must not find this process's nodes by chance.
_tokens = itertools.count(secrets.randbits(60) + 1)
_nodes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()


def torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if dtype.is_quantized or not isinstance(found, torch.dtype):
        raise tf.errors.InvalidArgumentError(
            None,
            None,
            f"A collective cannot take a tensor of {dtype.name}. Send text and other values with "
            "broadcast_object() or allgather_object().",
        )
    return found


def numpy_dtype(dtype: Any) -> "np.dtype[Any]":
    torch_dtype(dtype)
    return np.dtype(dtype.as_numpy_dtype)


def wait_for_gpu(tensors: Sequence[Tensor]) -> None:
    """Wait for all that is queued on their GPU. TensorFlow does not tell which stream it uses."""
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(gpu)


class Execution:
    """One run of a node. Any thread may end it, once. Views of its memory end with it."""

    def __init__(self, node: Node, context: int, done: int, on_gpu: bool) -> None:
        self._node, self._context, self._on_gpu = node, context, on_gpu
        self.end = _keep(done)
        self._in_place = False

    def inputs(self, in_place: bool) -> tuple[list[Tensor], list[Any]]:
        """Views of the tensors and the arrays.

        With `in_place`, the tensors may be written to, and are the results' memory too. Each is
        then copied, unless nothing else in the graph still needs it.
        """
        node, tensors, copies = self._node, [], []
        for index, dtype in enumerate(node.tensors):
            address, shape = self._input(index)
            target = self._output(index, shape, reuse=True) if in_place else address
            tensors.append(self._tensor_at(target, shape, dtype))
            if target != address:
                copies.append((tensors[-1], self._tensor_at(address, shape, dtype)))
        self._copy(copies, tensors)
        self._in_place = in_place
        arrays = enumerate(node.arrays, len(tensors))
        return tensors, [_array_at(*self._input(index), dtype) for index, dtype in arrays]

    def set_outputs(self, results: Sequence[Tensor], answers: Sequence[Any]) -> None:
        node, copies = self._node, []
        if not self._in_place:
            for index, (result, dtype) in enumerate(zip(results, node.results, strict=True)):
                shape = tuple(result.shape)
                copies.append((self._tensor_at(self._output(index, shape), shape, dtype), result))
        self._copy(copies, results)
        for index, (answer, kind) in enumerate(zip(answers, node.answers, strict=True)):
            array = np.asarray(answer, kind)
            address = self._output(len(results) + index, array.shape)
            _array_at(address, array.shape, kind)[...] = array

    def fail(self, code: int, message: str) -> None:
        _set_status(status := _new_status(), code, message.encode(errors="replace"))
        _fail(self._context, status)
        _delete_status(status)
        self.end()

    def _input(self, index: int) -> tuple[int, tuple[int, ...]]:
        _get_input(self._context, index, byref(tensor := c_void_p()), _UNREAD)
        shape = tuple([_length_of(tensor, axis) for axis in range(_rank_of(tensor))])
        address = _address_of(tensor)
        _release(tensor)  # The context keeps the memory.
        return address, shape

    def _output(self, index: int, shape: tuple[int, ...], *, reuse: bool = False) -> int:
        lengths, candidate = struct.pack(f"{len(shape)}q", *shape), struct.pack("i", index)
        tensor = _reuse_or_allocate(
            self._context, candidate, reuse, index, lengths, len(shape), None, _UNREAD
        )
        if not tensor:
            raise MemoryError(
                f"TensorFlow has no memory for a collective's result of shape {shape}."
            )
        address: int = _address_of(tensor)
        _release(tensor)
        return address

    def _tensor_at(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype, device=device() if self._on_gpu else "cpu")
        if self._on_gpu:
            nbytes = count * dtype.itemsize
            layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
            flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout)).view(dtype)
            if flat.data_ptr() != address:  # Results that were written to a copy would be lost.
                raise RuntimeError("PyTorch's default device must be unset, or TensorFlow's GPU.")
        else:
            flat = torch.frombuffer(_memory_at(address), dtype=dtype, count=count)
        return flat if len(shape) == 1 else flat.view(shape)

    def _copy(self, pairs: list[tuple[Tensor, Tensor]], tensors: Sequence[Tensor]) -> None:
        """On a GPU, even new memory may be in use by kernels that TensorFlow has queued."""
        if self._on_gpu:
            wait_for_gpu(tensors)
        for target, source in pairs:
            target.copy_(source)
        if self._on_gpu and pairs:
            wait_for_gpu(tensors)


def _array_at(address: int, shape: tuple[int, ...], dtype: "np.dtype[Any]") -> Any:
    return np.ndarray(shape, dtype, _memory_at(address) if address else None)


class _StdFunction(ctypes.Structure):
    """A `std::function<void()>` of libstdc++."""

    _fields_ = (("storage", c_size_t * 2), ("manager", c_void_p), ("invoker", c_void_p))


_LENDS_CALLBACK = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)
_Manager, _DESTROY = CFUNCTYPE(c_bool, _P, _P, c_int), 3


def _keep(done: int) -> Callable[[], None]:
    """The callback that ends an execution, in a form that can be called at any later time.

    Before version 2.22, TensorFlow passes the address of a local variable. Its value is moved out
    here, in the way of the move constructor, and destroyed after the call.
    """
    if not _LENDS_CALLBACK:
        return lambda: _done(done)
    lent = _StdFunction.from_address(done)
    own = _StdFunction.from_buffer_copy(lent)
    lent.manager = lent.invoker = None

    def call_and_destroy() -> None:
        _done(byref(own))
        _Manager(own.manager)(byref(own), byref(own), _DESTROY)

    return call_and_destroy


@CFUNCTYPE(_P, _P)
def _create(construction: int) -> int:
    """The kernel's state is its node's token, so there is nothing to delete."""
    _get_token(construction, b"token", byref(token := c_int64()), _UNREAD)
    return token.value


def _refuse(execution: Execution) -> None:
    execution.fail(
        tf.errors.UNIMPLEMENTED,
        "A collective cannot run in a graph that was saved and loaded. Build the graph with the "
        "script's own code, and restore only its variables.",
    )


_LOADED = Node(_refuse, tensors=[], arrays=[], results=[], answers=[])


def _kernel_for(on_gpu: bool) -> Any:
    def compute(token: int, context: int, done: int) -> None:
        if not _thread.__dict__:  # Or Python would make and destroy this thread's state each time.
            _thread.kept = ctypes.pythonapi.PyGILState_Ensure()
        node = _nodes.get(token, _LOADED)
        node.serve(Execution(node, context, done, on_gpu))

    return CFUNCTYPE(None, _P, _P, _P)(compute)


_KERNELS = {b"CPU": _kernel_for(False)} | ({b"GPU": _kernel_for(True)} if cuda_built() else {})


def _register() -> None:
    if _LENDS_CALLBACK and sys.platform != "linux":
        raise ImportError("Outside Linux, horovod.tensorflow needs TensorFlow 2.22 or later.")
    name = _NAME.encode()
    definition = _bind("NewOpDefinitionBuilder", _P, c_char_p)(name)
    groups = ("tensors", "arrays", "results", "answers")
    for part, specs in {
        "Attr": ["token: int", *(f"T{group}: list(type) >= 0" for group in groups)],
        "Input": ["tensors: Ttensors", "arrays: Tarrays", "sequence: resource"],
        "Output": ["results: Tresults", "answers: Tanswers"],
    }.items():
        for spec in specs:
            _bind(f"OpDefinitionBuilderAdd{part}", None, _P, c_char_p)(definition, spec.encode())
    _bind("OpDefinitionBuilderSetIsStateful", None, _P, c_bool)(definition, True)
    _bind("OpDefinitionBuilderSetShapeInferenceFunction", None, _P, _P)(
        definition, _holding_gil.TF_ShapeInferenceContextSetUnknownShape
    )
    _bind("RegisterOpDefinition", None, _P, _P)(definition, _UNREAD)
    for kind, compute in _KERNELS.items():
        new_kernel = _bind("NewAsyncKernelBuilder", _P, c_char_p, c_char_p, _P, _P, _P)
        kernel = new_kernel(name, kind, _create, compute, None)
        for argument in (b"arrays", b"answers", b"sequence"):
            _bind("KernelBuilder_HostMemory", None, _P, c_char_p)(kernel, argument)
        _bind("RegisterKernelBuilder", None, c_char_p, _P, _P)(name, kernel, _UNREAD)
    tf.no_gradient(_NAME)


_register()
