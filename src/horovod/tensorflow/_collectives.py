"""Differentiable collectives on lists of dense tensors, with Horovod's gradients.

Options are those of the `start_` functions in `roundel._adapter`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import roundel
from horovod.common._conventions import reducescatter_gradient_factor
from horovod.tensorflow._graph import call, no_autograph
from roundel import Average, Handle, ProcessSet, _adapter, global_process_set


class Backward(NamedTuple):
    """The name of a gradient's collective. Backward graphs keep no order, so it must have one.

    `key` tells apart the runs of the forward collective, and so is known only when that has run.
    """

    name: str
    key: Any


Name = str | Backward | None
Run = Callable[[list[Any], str | None], tuple[Handle[Any], list[Any]]]
"""From the inputs and a name, to the finished collective and its outputs."""
Rule = Callable[[list[Any], list[Any], Backward], Sequence[Any]]
"""From the results' gradients, the further outputs and a name, to the inputs' gradients."""


def _like(tensor: Any, *, ragged: bool = False) -> Any:
    shape = tensor.shape
    if ragged and shape.rank is not None:
        shape = tf.TensorShape([None, *shape[1:]])
    return tf.TensorSpec(shape, tensor.dtype)


_COUNTS = tf.TensorSpec([None], tf.int32)


@no_autograph
def _collective(
    kind: str,
    run: Run,
    process_set: ProcessSet,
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
        handle, results = run(arrays, actual)
        key = _adapter.operation_key(handle)
        if traced and isinstance(name, str):
            uses = _adapter.until_join(process_set).setdefault("uses of names", Counter())
            uses[key] += 1
            key += uses[key]
        return [*results, key % 2**63]

    sequence: Any = None if name is None else (kind, name)
    if isinstance(name, Backward):
        sequence, also = object(), [*also, name.key]
    further: list[Any] = []

    @tf.custom_gradient
    def forward(*inputs: Any) -> Any:
        *outputs, key = call(
            work, [*inputs, *also], [*specs, tf.TensorSpec([], tf.int64)], sequence
        )
        further.extend(outputs[count:])
        backward = Backward(f"gradient of {kind} {text or ''}".strip()[:200], key)

        def gradient(*incoming: Any) -> list[Any]:
            smooth = [x.dtype.is_floating or x.dtype.is_complex for x in inputs]
            dense = [
                tf.zeros_like(y) if g is None or not s else tf.convert_to_tensor(g)
                for g, y, s in zip(incoming, outputs, smooth, strict=False)
            ]
            results = zip(rule(dense, outputs[count:], backward), smooth, strict=True)
            return [g if s else None for g, s in results]

        return outputs[:count], no_autograph(gradient)

    return [*forward(*tensors), *further] if count else []


def allreduce(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    def run(arrays: list[Any], name: str | None) -> tuple[Handle[Any], list[Any]]:
        handle = _adapter.start_allreduce(arrays, name=name, blocking=True, **options)
        return handle, handle.wait()

    def rule(gradients: list[Any], _: list[Any], name: Backward) -> list[Any]:
        return allreduce(gradients, name, **options)

    process_set = options.get("process_set", global_process_set)
    return _collective("allreduce", run, process_set, tensors, [*map(_like, tensors)], name, rule)


def allgather(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    process_set = options["process_set"]

    def run(arrays: list[Any], name: str | None) -> tuple[Handle[Any], list[Any]]:
        handle = _adapter.start_allgather(arrays, name=name, blocking=True, **options)
        (results, counts), position = handle.wait(), process_set.rank()
        spans = [[sum(rows[:position]), sum(rows[: position + 1])] for rows in counts]
        return handle, [*results, *spans]

    def rule(gradients: list[Any], spans: list[Any], name: Backward) -> list[Any]:
        means = allreduce(gradients, name, op=Average, process_set=process_set)
        return [
            mean[span[0]] if tensor.shape.rank == 0 else mean[span[0] : span[1]]
            for tensor, mean, span in zip(tensors, means, spans, strict=True)
        ]

    specs = [_like(tensor, ragged=True) for tensor in tensors] + [_COUNTS] * len(tensors)
    return _collective("allgather", run, process_set, tensors, specs, name, rule)[: len(tensors)]


def broadcast(tensors: Sequence[Any], root: Any, name: Name = None, **options: Any) -> list[Any]:
    process_set = options.get("process_set", global_process_set)

    def run(arrays: list[Any], name: str | None) -> tuple[Handle[Any], list[Any]]:
        handle = _adapter.start_broadcast(arrays, root, name=name, blocking=True, **options)
        return handle, [*handle.wait(), roundel.rank() == root]

    def rule(gradients: list[Any], further: list[Any], name: Backward) -> list[Any]:
        means = allreduce(gradients, name, op=Average, process_set=process_set)
        return [tf.where(further[0], mean, tf.zeros_like(mean)) for mean in means]

    specs = [*map(_like, tensors), tf.TensorSpec([], tf.bool)]
    return _collective("broadcast", run, process_set, tensors, specs, name, rule)[: len(tensors)]


def alltoall(tensor: Any, splits: Any, name: Name = None, **options: Any) -> list[Any]:
    """The result, and the number of rows from each rank."""

    def run(arrays: list[Any], name: str | None) -> tuple[Handle[Any], list[Any]]:
        counts = None if splits is None else arrays[1]
        handle = _adapter.start_alltoall(arrays[0], counts, name=name, blocking=True, **options)
        return handle, list(handle.wait())

    def rule(gradients: list[Any], further: list[Any], name: Backward) -> list[Any]:
        return alltoall(gradients[0], further[0], name, **options)[:1]

    specs, also = [_like(tensor, ragged=True), _COUNTS], [] if splits is None else [splits]
    return _collective("alltoall", run, options["process_set"], [tensor], specs, name, rule, also)


def reducescatter(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    process_set, word = options["process_set"], _adapter.op_name(options["op"])

    def run(arrays: list[Any], name: str | None) -> tuple[Handle[Any], list[Any]]:
        handle = _adapter.start_reducescatter(arrays, name=name, blocking=True, **options)
        return handle, [*handle.wait(), reducescatter_gradient_factor(options)]

    def rule(gradients: list[Any], further: list[Any], name: Backward) -> list[Any]:
        if word not in ("sum", "average"):
            raise ValueError(f"reducescatter has a gradient for Sum and Average, not for {word}.")
        wholes = allgather(gradients, name, process_set=process_set)
        return [whole * tf.cast(further[0], whole.dtype) for whole in wholes]

    specs = [*(_like(tensor, ragged=True) for tensor in tensors), tf.TensorSpec([], tf.float64)]
    return _collective("reducescatter", run, process_set, tensors, specs, name, rule)[
        : len(tensors)
    ]


def read_when_run(read: Callable[[], int]) -> Any:
    """What `read` returns when the graph runs."""
    return call(lambda _: [np.int32(read())], [], [tf.TensorSpec([], tf.int32)])[0]
