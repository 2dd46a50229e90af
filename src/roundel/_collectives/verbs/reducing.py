"""The public verbs that reduce: allreduce and reducescatter, in all their forms."""

from collections.abc import Iterable

from roundel._collectives.compression import Compression, Compressor
from roundel._collectives.handle import Handle
from roundel._collectives.ops import Average, Op
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._collectives.verbs import gradients
from roundel._collectives.verbs.forms import Data, Verb

_OPTIONS = ("op", "prescale", "postscale", "compression")
_allreduce = Verb(gradients.allreduce, _OPTIONS)
_allreduce_ = Verb(gradients.allreduce, _OPTIONS, in_place=True)
_reducescatter = Verb(gradients.reducescatter, _OPTIONS)


def allreduce(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Combine every rank's `tensor`, element by element, and return the result as a new tensor.

    Every rank of `process_set` must call this with the same shape, dtype and arguments, and all get
    the same bits. Half types are summed in float32, and an integer average rounds toward zero.
    Gradients flow through it, if every rank runs the backward pass.

    Args:
        tensor: A tensor on the CPU or a GPU, or a NumPy array. The result is of the same kind.
        op: `Average`, `Sum`, `Min`, `Max`, `Product` or `Adasum`, or its name.
        prescale_factor: Multiplies each rank's values before they are combined.
        postscale_factor: Multiplies the result.
        compression: What travels between hosts or devices: `Compression.fp16`, `Compression.bf16`,
            or an object with `compress` and `decompress`.
        name: Pairs this call with the call of that name on the other ranks, whatever their order.
            Calls without a name pair up by their order.
        process_set: The ranks that take part.

    Raises:
        MismatchError: On every rank, if they disagree. The job stays usable.
        PeerLostError: If a rank is lost first.

    Example:
        ```python
        mean_loss = roundel.allreduce(loss.detach(), name="loss")
        ```
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce.run(tensor, process_set, name, options)


def allreduce_(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Run `allreduce` in place, and return `tensor`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`. A
    `PeerLostError` leaves the values undefined.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce_.run(tensor, process_set, name, options)


def allreduce_async(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `allreduce`, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`.
    Leave the tensor alone until `wait()` has returned the result or raised the error.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce.start(tensor, process_set, name, options)


def allreduce_async_(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `allreduce` in place, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`.
    Leave the tensor alone until `wait()` has returned the result or raised the error. A
    `PeerLostError` leaves the values undefined.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce_.start(tensor, process_set, name, options)


def grouped_allreduce(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """Run `allreduce` on a list of tensors, as one operation.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce.run_many(tensors, process_set, name, options)


def grouped_allreduce_(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """Run `allreduce` in place on a list of tensors, as one operation.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`. A
    `PeerLostError` leaves the values undefined.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce_.run_many(tensors, process_set, name, options)


def grouped_allreduce_async(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `allreduce` on a list of tensors, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`.
    Leave the tensors alone until `wait()` has returned the result or raised the error.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce.start_many(tensors, process_set, name, options)


def grouped_allreduce_async_(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `allreduce` in place on a list of tensors, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `allreduce`.
    Leave the tensors alone until `wait()` has returned the result or raised the error. A
    `PeerLostError` leaves the values undefined.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _allreduce_.start_many(tensors, process_set, name, options)


def reducescatter(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Data:
    """Combine the ranks' tensors as `allreduce` does, and return this rank's rows of the result.

    Every rank of `process_set` must call this. With d rows and N ranks, each gets d // N rows, and
    the first d % N ranks get one more. The arguments and errors are those of `allreduce`.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.run(tensor, process_set, name, options)


def reducescatter_async(
    tensor: Data,
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[Data]:
    """Start `reducescatter`, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `reducescatter`.
    Leave the tensor alone until `wait()` has returned the result or raised the error.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.start(tensor, process_set, name, options)


def grouped_reducescatter(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> list[Data]:
    """Run `reducescatter` on a list of tensors, as one operation.

    Every rank of `process_set` must call it. The arguments and errors are those of `reducescatter`.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.run_many(tensors, process_set, name, options)


def grouped_reducescatter_async(
    tensors: Iterable[Data],
    *,
    op: Op = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Data]]:
    """Start `reducescatter` on a list of tensors, and return a `Handle`.

    Every rank of `process_set` must call it. The arguments and errors are those of `reducescatter`.
    Leave the tensors alone until `wait()` has returned the result or raised the error.
    """
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.start_many(tensors, process_set, name, options)
