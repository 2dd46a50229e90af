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
    """Return op(prescale_factor * tensor of each rank) * postscale_factor, as a new tensor.

    Every rank of `process_set` must call this with the same shape, dtype and arguments, and all
    get the same bits. Half types are summed in float32; an integer average rounds toward zero.

    Raises:
        MismatchError: On every rank, if they disagree. The job stays usable.
        PeerLostError: If a rank is lost first. In place, the tensor is then undefined.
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
    """`allreduce`, in place."""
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
    """Start `allreduce`."""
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
    """Start `allreduce`, in place."""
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
    """`allreduce` of several tensors as one operation."""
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
    """`allreduce` of several tensors as one operation, in place."""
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
    """Start `allreduce` of several tensors as one operation."""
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
    """Start `allreduce` of several tensors as one operation, in place."""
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
    """Reduce as `allreduce` does, and return this rank's shard of axis 0.

    With d rows and N ranks, each gets d // N rows and the first d % N get one more.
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
    """Start `reducescatter`."""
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
    """`reducescatter` of several tensors as one operation."""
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
    """Start `reducescatter` of several tensors as one operation."""
    options = op, prescale_factor, postscale_factor, compression
    return _reducescatter.start_many(tensors, process_set, name, options)
