"""Differentiable collectives on lists of dense tensors, with Horovod's gradients.

Options are those of `roundel._collectives.start`.
"""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from horovod._keras.bridge import start_allreduce
from horovod.tensorflow._graph import call, verbatim
from roundel._collectives import start
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Average, op_name
from roundel._collectives.process_set import global_process_set

# How often graphs have used each name, for each engine.
_uses: "weakref.WeakKeyDictionary[Any, collections.Counter[int]]" = weakref.WeakKeyDictionary()


class Backward(NamedTuple):
    """The name of a gradient's collective. Backward graphs keep no order, so it must have one.

    `run` tells apart the runs of the forward collective, and so is known only when that has run.
    """

    name: str
    run: Any


Name = str | Backward | None
Begin = Callable[[list[Any], str | None], Handle[list[Any]]]
Rule = Callable[[list[Any], list[Any], Backward], Sequence[Any]]
"""From the results' gradients, the further outputs and a name, to the inputs' gradients."""


def _like(tensor: Any, *, ragged: bool = False) -> Any:
    shape = tensor.shape
    if ragged and shape.rank is not None:
        shape = tf.TensorShape([None, *shape[1:]])
    return tf.TensorSpec(shape, tensor.dtype)


_COUNTS = tf.TensorSpec([None], tf.int32)


@verbatim
def _collective(
    kind: str,
    begin: Begin,
    tensors: Sequence[Any],
    specs: Sequence[Any],
    name: Name,
    rule: Rule,
    also: Sequence[Any] = (),
) -> list[Any]:
    """One result for each of `tensors`, then further outputs. `also` are further inputs."""
    count, traced = len(tensors), not tf.executing_eagerly()
    text = name.name if isinstance(name, Backward) else name
    if not isinstance(text, str | None):
        raise TypeError(f"{kind}: a name must be a string, not {type(text).__name__}.")

    def work(arrays: list[Any]) -> list[Any]:
        actual = f"{text} ({int(arrays.pop()):x})" if isinstance(name, Backward) else text
        handle = begin(arrays, actual)
        results, run = handle.wait(), handle._request.key
        if traced and isinstance(name, str):
            uses = _uses.setdefault(handle._engine, collections.Counter())
            uses[run] += 1
            run += uses[run]
        return [*results, run % 2**63]

    sequence: Any = None if name is None else (kind, name)
    if isinstance(name, Backward):
        sequence, also = object(), [*also, name.run]
    further: list[Any] = []

    @tf.custom_gradient
    def forward(*inputs: Any) -> Any:
        *outputs, run = call(
            work, [*inputs, *also], [*specs, tf.TensorSpec([], tf.int64)], sequence
        )
        further.extend(outputs[count:])
        backward = Backward(f"gradient of {kind} {text or ''}".strip()[:200], run)

        def gradient(*incoming: Any) -> list[Any]:
            smooth = [x.dtype.is_floating or x.dtype.is_complex for x in inputs]
            dense = [
                tf.zeros_like(y) if g is None or not s else tf.convert_to_tensor(g)
                for g, y, s in zip(incoming, outputs, smooth, strict=False)
            ]
            results = zip(rule(dense, outputs[count:], backward), smooth, strict=True)
            return [g if s else None for g, s in results]

        return outputs[:count], verbatim(gradient)

    return [*forward(*tensors), *further] if count else []


def allreduce(
    tensors: Sequence[Any], name: Name = None, observe: Any = None, **options: Any
) -> list[Any]:
    def begin(arrays: list[Any], name: str | None) -> Handle[list[Any]]:
        return start_allreduce(arrays, observe, name=name, **options)

    def rule(gradients: list[Any], _: list[Any], name: Backward) -> list[Any]:
        return allreduce(gradients, name, **options)

    return _collective("allreduce", begin, tensors, [*map(_like, tensors)], name, rule)


def allgather(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    process_set = options["process_set"]

    def begin(arrays: list[Any], name: str | None) -> Handle[list[Any]]:
        def with_own_rows(outcome: tuple[list[Any], list[Sequence[int]]]) -> list[Any]:
            position = process_set.rank()
            spans = [[sum(rows[:position]), sum(rows[: position + 1])] for rows in outcome[1]]
            return [*outcome[0], *spans]

        return start.allgather(arrays, name=name, blocking=True, **options)._then(with_own_rows)

    def rule(gradients: list[Any], spans: list[Any], name: Backward) -> list[Any]:
        means = allreduce(gradients, name, op=Average, process_set=process_set)
        return [
            mean[span[0]] if tensor.shape.rank == 0 else mean[span[0] : span[1]]
            for tensor, mean, span in zip(tensors, means, spans, strict=True)
        ]

    specs = [_like(tensor, ragged=True) for tensor in tensors] + [_COUNTS] * len(tensors)
    return _collective("allgather", begin, tensors, specs, name, rule)[: len(tensors)]


def broadcast(tensors: Sequence[Any], root: Any, name: Name = None, **options: Any) -> list[Any]:
    process_set = options.get("process_set", global_process_set)

    def begin(arrays: list[Any], name: str | None) -> Handle[list[Any]]:
        handle = start.broadcast(arrays, root, name=name, blocking=True, **options)
        return handle._then(lambda results: [*results, global_process_set.rank() == root])

    def rule(gradients: list[Any], further: list[Any], name: Backward) -> list[Any]:
        means = allreduce(gradients, name, op=Average, process_set=process_set)
        return [tf.where(further[0], mean, tf.zeros_like(mean)) for mean in means]

    specs = [*map(_like, tensors), tf.TensorSpec([], tf.bool)]
    return _collective("broadcast", begin, tensors, specs, name, rule)[: len(tensors)]


def alltoall(tensor: Any, splits: Any, name: Name = None, **options: Any) -> list[Any]:
    """The result, and the number of rows from each rank."""

    def begin(arrays: list[Any], name: str | None) -> Handle[list[Any]]:
        counts = None if splits is None else arrays[1]
        return start.alltoall(arrays[0], counts, name=name, blocking=True, **options)._then(list)

    def rule(gradients: list[Any], further: list[Any], name: Backward) -> list[Any]:
        return alltoall(gradients[0], further[0], name, **options)[:1]

    specs, also = [_like(tensor, ragged=True), _COUNTS], [] if splits is None else [splits]
    return _collective("alltoall", begin, [tensor], specs, name, rule, also)


def reducescatter(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    process_set, word = options["process_set"], op_name(options["op"])

    def begin(arrays: list[Any], name: str | None) -> Handle[list[Any]]:
        factor = options["prescale"] * options["postscale"]
        factor *= process_set.size() if word == "sum" else 1
        handle = start.reducescatter(arrays, name=name, blocking=True, **options)
        return handle._then(lambda results: [*results, factor])

    def rule(gradients: list[Any], further: list[Any], name: Backward) -> list[Any]:
        if word not in ("sum", "average"):
            raise ValueError(f"reducescatter has a gradient for Sum and Average, not for {word}.")
        wholes = allgather(gradients, name, process_set=process_set)
        return [whole * tf.cast(further[0], whole.dtype) for whole in wholes]

    specs = [*(_like(tensor, ragged=True) for tensor in tensors), tf.TensorSpec([], tf.float64)]
    return _collective("reducescatter", begin, tensors, specs, name, rule)[: len(tensors)]


def number(read: Callable[[], int]) -> Any:
    """What `read` returns when the graph runs."""
    return call(lambda _: [np.int32(read())], [], [tf.TensorSpec([], tf.int32)])[0]


def join() -> Any:
    def work() -> int:
        last = start.join()
        _uses.clear()  # Ranks that joined early have counted fewer.
        return last

    return number(work)
