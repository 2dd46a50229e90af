"""Runs Python work on tensors, eagerly or as part of a graph.

A graph runs its operations in any order that their inputs allow, and may have a single thread.
If two collectives could each block it, two ranks might pick different ones and wait for ever.
So every call belongs to a *sequence*, and the calls of a sequence run in program order:

- Unnamed calls share one sequence. Their order is the same on every rank, so they can block.
- Each name has a sequence of its own. Its call runs on a new Python thread, while the graph waits
  in a queue's dequeue, which is asynchronous and holds none of TensorFlow's threads.

A sequence is a queue. `tf.function` keeps the operations on one resource in order, through
branches, loops and nested functions too.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from horovod._keras.bridge import Work
from horovod._keras.failures import recording_errors
from roundel import MismatchError, RoundelError

F = TypeVar("F", bound=Callable[..., Any])

_sequences: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_running: dict[int, tuple[threading.Thread, Future[Any]]] = {}
_call_ids = itertools.count()


class FailedPreconditionError(tf.errors.FailedPreconditionError, MismatchError):
    """Handlers for TensorFlow's type and for Horovod's both catch it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*((None, None, *args) if len(args) == 1 else args[:3]))


class InvalidArgumentError(tf.errors.InvalidArgumentError, ValueError):
    """Handlers for TensorFlow's type and for Python's both catch it."""


def no_autograph(function: F) -> F:
    """Keep AutoGraph from rewriting `function` and all that it calls."""
    return cast(F, functools.wraps(function)(tf.autograph.experimental.do_not_convert(function)))


def refuse_session(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}: TensorFlow 1 graphs, sessions and hooks are not supported. Leave eager "
        "execution on, use tf.function for speed, and start with broadcast_variables()."
    )


@no_autograph
def call(
    work: Work, tensors: Sequence[Any], specs: Sequence[Any], sequence: Hashable = None
) -> list[Any]:
    """Run `work` on the tensors as arrays, in its `sequence`. `specs` describe the results."""

    def exact(*arrays: Any) -> list[Any]:
        results = zip(work(list(arrays)), specs, strict=True)
        return [np.asarray(x, spec.dtype.as_numpy_dtype) for x, spec in results]

    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if tf.executing_eagerly():
        return _eagerly(exact, tensors)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise refuse_session("A collective was called in graph mode")
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile a collective. Pass jit_compile=False to model.compile() or "
            "tf.function(). To keep XLA, compile only a function that computes the gradients, "
            "and reduce or apply them outside it; or use KERAS_BACKEND=jax, which compiles all."
        )
    with tf.init_scope(), tf.device("CPU:0"):
        queue = _sequences.get(sequence) or _sequences.setdefault(
            sequence, tf.queue.FIFOQueue(-1, tf.int32, [()])
        )
    # The graph of a backward pass gets no automatic order, so each sequence's last operation is
    # noted as well. This also keeps the queue for as long as the graph.
    graph = tf.compat.v1.get_default_graph()
    ends = graph._roundel_sequences = getattr(graph, "_roundel_sequences", {})
    dtypes = [tf.int32, *(spec.dtype for spec in specs)]
    with tf.name_scope("horovod"), tf.device("CPU:0"):
        with tf.control_dependencies([ends[sequence][1]] if sequence in ends else []):
            turn = queue.size()
        run = _blocking if sequence is None else functools.partial(_threaded, queue)
        zero, *results = run(
            recording_errors(lambda *arrays: [np.int32(0), *exact(*arrays)]), turn, tensors, dtypes
        )
        ends[sequence] = queue, queue.dequeue_many(zero)
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return results


def _eagerly(work: Callable[..., list[Any]], tensors: list[Any]) -> list[Any]:
    try:
        results = work(*(np.asarray(tensor.numpy()) for tensor in tensors))
    except MismatchError as error:
        raise FailedPreconditionError(str(error)) from None
    except RoundelError:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(None, None, str(error)) from None
    return [tf.convert_to_tensor(result) for result in results]


def _python(function: Callable[..., Any], inputs: list[Any], dtypes: list[Any]) -> list[Any]:
    # Stateful Python operations would all be put in one order, whatever their sequences. To keep a
    # stateless one from being folded or dropped, it must take a value from an operation on its
    # queue, and give one to another. A control dependency is not enough.
    return list(tf.numpy_function(function, inputs, dtypes, stateful=False))


def _blocking(
    work: Callable[..., list[Any]], turn: Any, tensors: list[Any], dtypes: list[Any]
) -> list[Any]:
    return _python(lambda _, *arrays: work(*arrays), [turn, *tensors], dtypes)


def _threaded(
    queue: Any, work: Callable[..., list[Any]], turn: Any, tensors: list[Any], dtypes: list[Any]
) -> list[Any]:
    def serve(future: Future[Any], arrays: tuple[Any, ...]) -> None:
        try:
            future.set_result(work(*arrays))
        except Exception as error:
            future.set_exception(error)
        queue.enqueue(0)

    def begin(_: Any, *arrays: Any) -> Any:
        future: Future[Any] = Future()
        thread = threading.Thread(
            target=serve, args=(future, arrays), name="roundel-tf", daemon=True
        )
        thread.start()
        _running[call_id := next(_call_ids)] = thread, future
        return np.int64(call_id), np.int32(1)

    call_id, one = _python(begin, [turn, *tensors], [tf.int64, tf.int32])
    done = queue.dequeue_many(one)
    return _python(
        lambda call_id, _: _running.pop(int(call_id))[1].result(), [call_id, done], dtypes
    )


def clear_sequences() -> None:
    """After a job has ended, drop the results that failed graphs never collected."""
    while _running:
        _running.popitem()[1][0].join()
    for queue in list(_sequences.values()):
        queue.dequeue_many(queue.size())
