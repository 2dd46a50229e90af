"""Differentiable collectives on lists of dense tensors, with Horovod's gradients.

Options are those of the `start_` functions in `roundel._adapter.runtime`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

import roundel
from horovod.common._conventions import reducescatter_gradient_factor
from horovod.tensorflow._graph import (
    Finish,
    call,
    call_on_host,
    for_session,
    no_autograph,
    unique_name,
)
from roundel import Average, Handle, global_process_set
from roundel._adapter import runtime


class Backward(NamedTuple):
    """The name of a gradient's collective. Backward graphs keep no order, so it must have one.

    `key` tells apart the runs of the forward collective, and so is known only when that has run.
    It is None for a collective that a session runs once.
    """

    name: str
    key: Any
    sequence: object


Name = str | Backward | None
Split = Callable[[Any], tuple[Sequence[Any], Sequence[Any]]]
"""From what a handle gives, to the results, and the answers: small values for the gradient."""
Rule = Callable[[list[Any], list[Any], Backward], Sequence[Any]]
"""From the results' gradients, the answers and a name, to the inputs' gradients."""


def like(tensor: Any, *, ragged: bool = False) -> Any:
    shape = tensor.shape
    if ragged and shape.rank is not None:
        shape = tf.TensorShape([None, *shape[1:]])
    return tf.TensorSpec(shape, tensor.dtype.base_dtype)


_COUNTS, _KEY = tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.int64)


@no_autograph
def _collective(
    kind: str,
    starter: Callable[..., Handle[Any]],
    split: Split,
    rule: Rule,
    tensors: Sequence[Any],
    name: Name,
    options: dict[str, Any],
    answers: Sequence[Any] = (),
    also: Sequence[Any] = (),
) -> list[Any]:
    """One result for each of `tensors`, and then the `answers`.

    `starter` is called with the tensors, the values of `also`, and the options.
    """
    if not (count := len(tensors)):
        return []
    traced = not tf.executing_eagerly()
    takes_key = isinstance(name, Backward) and name.key is not None
    gives_key = not for_session() or tf.inside_function()
    counts_uses = traced and not isinstance(name, Backward)
    process_set = options.get("process_set", global_process_set)
    text = name.name if isinstance(name, Backward) else name
    if not isinstance(text, str | None):
        raise TypeError(f"{kind}: a name must be a string, not {type(text).__name__}.")
    if for_session():
        purpose = options.get("context", {}).get("the call", "unnamed")
        text = unique_name(text or purpose, among=(kind, id(process_set)))
    keeps_shape = kind in ("allreduce", "broadcast")
    how = options | {"blocking": not traced or text is None}
    if in_place := traced and keeps_shape:
        how["in_place"] = True

    def start(values: list[Any], arrays: list[Any]) -> tuple[Handle[Any], Finish]:
        actual = f"{text} ({int(arrays.pop()):x})" if takes_key else text
        handle = starter(values, *arrays, name=actual, **how)

        def finish() -> tuple[Sequence[Any], Sequence[Any]]:
            results, given = split(handle.wait())
            if not gives_key:
                return results, given
            key = runtime.operation_key(handle)
            if counts_uses and text is not None:
                uses = runtime.until_join(process_set).setdefault("uses of names", {})
                uses[key] = uses.get(key, 0) + 1
                key += uses[key]
            return results, [*given, key % 2**63]

        return handle, finish

    sequence: Any = None if text is None else (kind, text)
    if isinstance(name, Backward):
        sequence, also = name.sequence, [*also, name.key] if takes_key else also
    specs = [like(tensor, ragged=not keeps_shape) for tensor in tensors]
    run = functools.partial(call, start, sequence=sequence, in_place=in_place)
    further: list[Any] = []

    @tf.custom_gradient
    def forward(*inputs: Any) -> Any:
        outputs = run(inputs, also, specs, [*answers, _KEY] if gives_key else answers)
        key = outputs.pop() if gives_key else None
        further.extend(outputs[count:])
        backward = Backward(f"gradient of {kind} {text or ''}".strip()[:200], key, object())

        def gradient(*incoming: Any) -> list[Any]:
            smooth = [x.dtype.is_floating or x.dtype.is_complex for x in inputs]
            dense = [
                tf.zeros_like(y) if g is None or not s else tf.convert_to_tensor(g)
                for g, y, s in zip(incoming, outputs, smooth, strict=False)
            ]
            results = zip(rule(dense, outputs[count:], backward), smooth, strict=True)
            return [g if s else None for g, s in results]

        return outputs[:count], no_autograph(gradient)

    return [*forward(*tensors), *further]


_REDUCTION = ("op", "prescale", "postscale", "compression")
_PLAIN = {*_REDUCTION, "name", "process_set", "blocking", "in_place"}
_repeated_allreduce = runtime.Verb(runtime.start_allreduce, _REDUCTION, in_place=True)


def _start_allreduce(values: list[Any], **how: Any) -> Handle[Any]:
    """A graph may name each of many small tensors, so those take the quick way of repeated calls.

    The handle then gives one tensor, and not a list.
    """
    if how["blocking"] or len(values) > 1 or how.keys() != _PLAIN:
        return runtime.start_allreduce(values, **how)
    reduction = tuple([how[option] for option in _REDUCTION])
    return _repeated_allreduce.start(values[0], how["process_set"], how["name"], reduction)


def allreduce(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    def rule(gradients: list[Any], _: list[Any], name: Backward) -> list[Any]:
        return allreduce(gradients, name, **options)

    def split(results: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        return results if isinstance(results, list) else [results], ()

    return _collective("allreduce", _start_allreduce, split, rule, tensors, name, options)


def allgather(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    process_set = options["process_set"]

    def split(outcome: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        (results, counts), position = outcome, process_set.rank()
        return results, [[sum(rows[:position]), sum(rows[: position + 1])] for rows in counts]

    def rule(gradients: list[Any], spans: list[Any], name: Backward) -> list[Any]:
        means = allreduce(gradients, name, op=Average, process_set=process_set)
        return [
            mean[span[0]] if tensor.shape.rank == 0 else mean[span[0] : span[1]]
            for tensor, mean, span in zip(tensors, means, spans, strict=True)
        ]

    spans = [_COUNTS] * len(tensors)
    return _collective(
        "allgather", runtime.start_allgather, split, rule, tensors, name, options, spans
    )[: len(tensors)]


def broadcast(tensors: Sequence[Any], root: Any, name: Name = None, **options: Any) -> list[Any]:
    process_set = options.get("process_set", global_process_set)

    def split(results: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        return results, [roundel.rank() == root]

    def rule(gradients: list[Any], is_root: list[Any], name: Backward) -> list[Any]:
        means = allreduce(gradients, name, op=Average, process_set=process_set)
        return [tf.where(is_root[0], mean, tf.zeros_like(mean)) for mean in means]

    starter = functools.partial(runtime.start_broadcast, root=root)
    answers = [tf.TensorSpec([], tf.bool)]
    return _collective("broadcast", starter, split, rule, tensors, name, options, answers)[:-1]


def alltoall(tensor: Any, splits: Any, name: Name = None, **options: Any) -> list[Any]:
    """The result, and the number of rows from each rank."""

    def starter(values: list[Any], *counts: Any, **how: Any) -> Handle[Any]:
        return runtime.start_alltoall(values[0], *counts, **how)

    def split(outcome: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        return outcome[:1], outcome[1:]

    def rule(gradients: list[Any], received: list[Any], name: Backward) -> list[Any]:
        return alltoall(gradients[0], received[0], name, **options)[:1]

    also = [] if splits is None else [splits]
    return _collective("alltoall", starter, split, rule, [tensor], name, options, [_COUNTS], also)


def reducescatter(tensors: Sequence[Any], name: Name = None, **options: Any) -> list[Any]:
    process_set, word = options["process_set"], runtime.op_name(options["op"])

    def split(results: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        return results, [reducescatter_gradient_factor(options)]

    def rule(gradients: list[Any], factor: list[Any], name: Backward) -> list[Any]:
        if word not in ("sum", "average"):
            raise ValueError(f"reducescatter has a gradient for Sum and Average, not for {word}.")
        wholes = allgather(gradients, name, process_set=process_set)
        return [whole * tf.cast(factor[0], whole.dtype) for whole in wholes]

    answers = [tf.TensorSpec([], tf.float64)]
    return _collective(
        "reducescatter", runtime.start_reducescatter, split, rule, tensors, name, options, answers
    )[:-1]


def read_when_run(read: Callable[[], int], name: str | None = None) -> Any:
    """What `read` returns when the graph runs. `name` is the name of that tensor."""
    (value,) = call_on_host(lambda _: [read()], [], [tf.TensorSpec([], tf.int32)])
    return value if name is None else tf.identity(value, name)
