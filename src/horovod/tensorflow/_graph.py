"""Runs Python work on tensors: eagerly, or as an operation of a `tf.function` or a session's graph.

A graph runs its operations in any order that their inputs allow, and may have a single thread.
If two collectives could each block it, two ranks might pick different ones and wait for ever.
So every call belongs to a *sequence*, and the calls of a sequence run in program order:

- In a `tf.function`, unnamed calls share one sequence. Their order is the same on every rank, so
  they can block. Each name has a sequence of its own, and its calls hold no thread while they wait.
- A session runs only what is fetched, so it has no program order. There each call is a sequence of
  its own, and must have a name from `unique_name`.

A sequence is a resource handle that stands for nothing. `tf.function` keeps the operations that
take one handle in order, through branches, loops and nested functions too.
"""

import functools
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf
from torch import Tensor

from horovod._keras.bridge import Work
from horovod._keras.failures import recording_errors
from horovod.common.basics import cuda_built
from horovod.tensorflow._eager import from_torch, to_torch
from horovod.tensorflow._kernel import Execution, Node, notes_of, wait_for_gpu
from roundel import Handle, MismatchError, RoundelError
from roundel._adapter.runtime import when_done

F = TypeVar("F", bound=Callable[..., Any])
Finish = Callable[[], tuple[Sequence[Tensor], Sequence[Any]]]
"""Waits if need be, and gives a call's results and answers."""
Start = Callable[[list[Tensor], list[Any]], tuple[Handle[Any] | None, Finish]]
"""From a call's tensors and arrays, to the collective that it has started, if any."""

_sequences: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()


class FailedPreconditionError(tf.errors.FailedPreconditionError, MismatchError):
    """Handlers for TensorFlow's type and for Horovod's both catch it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*((None, None, *args) if len(args) == 1 else args[:3]))


class InvalidArgumentError(tf.errors.InvalidArgumentError, ValueError):
    """Handlers for TensorFlow's type and for Python's both catch it."""


def no_autograph(function: F) -> F:
    """Keep AutoGraph from rewriting `function` and all that it calls."""
    return cast(F, functools.wraps(function)(tf.autograph.experimental.do_not_convert(function)))


def for_session() -> bool:
    """Whether operations are being added to a graph that a session will run."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def unique_name(name: str, among: Hashable = None) -> str:
    """In a session's graph, `name` with a number from its second use on. Elsewhere, `name`."""
    if not for_session():
        return name
    with tf.init_scope():
        uses = notes_of(tf.compat.v1.get_default_graph()).setdefault("names", Counter())
    uses[name, among] += 1
    return name if uses[name, among] == 1 else f"{name} (use {uses[name, among]})"


@no_autograph
def call(
    start: Start,
    tensors: Sequence[Any] = (),
    arrays: Sequence[Any] = (),
    results: Sequence[Any] = (),
    answers: Sequence[Any] = (),
    *,
    sequence: Hashable = None,
    in_place: bool = False,
) -> list[Any]:
    """Run `start`, now or whenever the graph runs. Returns the results and then the answers.

    `tensors` stay on their device, and `start` gets them as PyTorch's. It gets `arrays` as NumPy's.
    Both are valid only until the call has finished. `results` and `answers` are the `TensorSpec`s
    of its outputs of those two kinds. With `in_place`, which is for graphs only, `start` must
    turn the tensors themselves into the results.
    """
    tensors, arrays = ([*map(tf.convert_to_tensor, group)] for group in (tensors, arrays))
    if tf.executing_eagerly():
        return _eagerly(start, tensors, arrays, answers)
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile a collective. Pass jit_compile=False to model.compile() or "
            "tf.function(). To keep XLA, compile only a function that computes the gradients, "
            "and reduce or apply them outside it; or use KERAS_BACKEND=jax, which compiles all."
        )
    sequence = object() if for_session() else sequence
    groups = {"tensors": tensors, "arrays": arrays, "results": results, "answers": answers}
    node = Node(
        functools.partial(_serve, recording_errors(start), in_place, sequence is None),
        **{name: [x.dtype.base_dtype for x in group] for name, group in groups.items()},
    )
    # The graph of a backward pass gets no automatic order, so each sequence's last operation is
    # noted as well. This also keeps the handle for as long as the graph.
    ends = notes_of(tf.compat.v1.get_default_graph()).setdefault("sequences", {})
    handle, *before = ends.get(sequence) or [_handle_of(sequence)]
    with tf.control_dependencies(before):
        operation = node.add_to_graph([*tensors, *arrays, handle])
    ends[sequence] = handle, operation
    for output, spec in zip(operation.outputs, [*results, *answers], strict=True):
        output.set_shape(spec.shape)
    return list(operation.outputs)


def call_on_host(work: Work, arrays: Sequence[Any], answers: Sequence[Any]) -> list[Any]:
    """`call` for a function of NumPy arrays, which may block."""
    return call(lambda _, values: (None, lambda: ((), work(values))), (), arrays, (), answers)


def _handle_of(sequence: Hashable) -> Any:
    """TensorFlow runs an operation on the device of its handle, which is the GPU if it can be."""
    if (handle := _sequences.get(sequence)) is None:
        with tf.init_scope(), tf.device(None if cuda_built() else "CPU:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="roundel")
        _sequences[sequence] = handle
    return handle


def _eagerly(
    start: Start, tensors: list[Any], arrays: list[Any], specs: Sequence[Any]
) -> list[Any]:
    try:
        _, finish = start([*map(to_torch, tensors)], [np.asarray(x.numpy()) for x in arrays])
        results, answers = finish()
    except MismatchError as error:
        raise FailedPreconditionError(str(error)) from None
    except RoundelError:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(None, None, str(error)) from None
    wait_for_gpu(results)
    typed = [np.asarray(x, s.dtype.as_numpy_dtype) for x, s in zip(answers, specs, strict=True)]
    return [*map(from_torch, results), *map(tf.convert_to_tensor, typed)]


def _serve(start: Start, in_place: bool, may_block: bool, execution: Execution) -> None:
    """On one of TensorFlow's threads: start a call, and see that some thread finishes it."""
    try:
        handle, finish = start(*execution.inputs(in_place))
    except BaseException as error:
        return _fail(execution, error)

    def complete() -> None:
        try:
            execution.set_outputs(*recording_errors(finish)())
        except BaseException as error:
            return _fail(execution, error)
        execution.end()

    if may_block:
        complete()
    elif handle:
        when_done(handle, functools.partial(_completions().put, complete))
    else:
        threading.Thread(target=complete, name="roundel-tf-call", daemon=True).start()


def _fail(execution: Execution, error: BaseException) -> None:
    """End it with the type of error that Horovod gives."""
    match error:
        case MismatchError():
            execution.fail(tf.errors.FAILED_PRECONDITION, str(error))
        case RoundelError():
            execution.fail(tf.errors.UNKNOWN, str(error))
        case ValueError() | TypeError():
            execution.fail(tf.errors.INVALID_ARGUMENT, str(error))
        case MemoryError():
            execution.fail(tf.errors.RESOURCE_EXHAUSTED, str(error))
        case _:
            execution.fail(tf.errors.UNKNOWN, repr(error))


@functools.cache
def _completions() -> "queue.SimpleQueue[Callable[[], None]]":
    """The tasks of the thread that ends calls whose collectives are done."""
    tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    threading.Thread(target=serve, name="roundel-tf", daemon=True).start()
    return tasks
