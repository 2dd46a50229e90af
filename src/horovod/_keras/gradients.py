"""Reduces one step's gradients, for the Keras optimizer and for TensorFlow's tape."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from horovod._keras.bridge import Bridge
from horovod._keras.drift import DriftWatch
from roundel._collectives import start
from roundel._collectives.compression import Cast, Compression, check_compressor
from roundel._collectives.ops import Max, Op, op_name
from roundel._collectives.process_set import ProcessSet
from roundel._job.lifecycle import current_job

# The reductions have no name. So a rank that has left the training loop early meets the others'
# gradients with its next unnamed call, and all get an error at once.
_CONTEXT: dict[str, int | str] = {"the call": "the reduction of gradients"}


def label(index: int, variable: Any) -> str:
    """The path is left out: its numbers count the layers that this process has ever made."""
    name = getattr(variable, "name", None) if hasattr(variable, "assign") else None
    return f"variable {index} ({name})" if name else f"variable {index}"


def compressed(reduce: Any, tensors: Sequence[Any], compression: Any, **options: Any) -> list[Any]:
    """A user's compressor works on the framework's tensors; the built-in ones are the engine's."""
    if isinstance(compression, Cast):
        return list(reduce(tensors, compression=compression, **options))
    check_compressor(compression)
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([small for small, _ in pairs], compression=Compression.none, **options)
    return [compression.decompress(x, ctx) for x, (_, ctx) in zip(results, pairs, strict=True)]


class Reducer:
    def __init__(
        self,
        bridge: Bridge,
        *,
        compression: Any,
        sparse_as_dense: bool,
        op: Op,
        gradient_predivide_factor: float,
        process_set: ProcessSet,
        scale_local_gradients: bool,
    ) -> None:
        check_compressor(compression)
        factor, word = gradient_predivide_factor, op_name(op)
        if word not in ("average", "sum", "adasum"):
            raise ValueError(f"Gradients are combined by Average, Sum or Adasum, not by {word}.")
        if not 0 < factor < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {factor}.")
        if factor != 1 and word != "average":
            raise ValueError(f"gradient_predivide_factor needs op=Average, and the op is {word}.")
        self._bridge = bridge
        self._compression = compression
        self._densify = sparse_as_dense or word == "adasum"
        self._op = op
        self._factor = factor
        self._process_set = process_set
        self._scale_local = scale_local_gradients
        self._watch = None
        if isinstance(compression, Cast) and word != "adasum":  # Else the mean is not a mean.
            self._watch = DriftWatch(bridge, process_set, 0.05 if compression.dtype else 1e-4)
        self.local: dict[Any, Any] = {}  # The variables that each rank keeps to itself.

    def keep_local(self, variable: Any) -> None:
        self.local[self._bridge.identity(variable)] = variable

    def reduce(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        values: Sequence[Any] | None = None,
    ) -> list[Any]:
        """Every member gets the same results, and None where no member has a gradient.

        `values` are the variables' own, when a stateless step keeps them apart.
        """
        bridge, results = self._bridge, list(gradients)
        if len(results) != len(variables):
            raise ValueError(f"There are {len(results)} gradients for {len(variables)} variables.")
        if not self._process_set.included():
            return results
        is_local = [bridge.identity(variable) in self.local for variable in variables]
        shared = [i for i, local in enumerate(is_local) if not local]
        if self._scale_local and any(is_local):
            size = bridge.number(self._process_set.size)
            for i, gradient in enumerate(results):
                if is_local[i] and gradient is not None:
                    results[i] = bridge.divide(gradient, size)

        dense, sparse = self._sort(results, shared)
        options = {"op": self._op, "process_set": self._process_set, "context": _CONTEXT}
        if dense:
            tensors = [
                bridge.zeros_like(variables[i]) if results[i] is None else bridge.dense(results[i])
                for i in dense
            ]
            labels = tuple(label(i, variables[i]) for i in dense)
            more: dict[str, Any] = {"prescale": 1 / self._factor, "postscale": self._factor}
            if self._watch:
                sample = self._watch.sample({i: variables[i] for i in dense}, values)
                if sample is not None:
                    tensors, labels = [*tensors, sample], (*labels, "a sample of the weights")
                    more["observe"] = self._watch.compare
            reduced = compressed(
                bridge.allreduce, tensors, self._compression, labels=labels, **more, **options
            )
            for i, gradient in zip(dense, reduced, strict=False):
                results[i] = gradient
        for i in sparse:
            options["context"] = _CONTEXT | {"the gradient": label(i, variables[i])}
            results[i] = bridge.sparse_allreduce(results[i], **options)
        return results

    def _sort(self, gradients: list[Any], shared: list[int]) -> tuple[list[int], list[int]]:
        """Which gradients travel dense, and which sparse.

        Eager code can branch on its data, so the ranks vote. A graph's gradients are fixed when
        it is traced, and ranks whose graphs differ get an error from the labels.
        """
        bridge = self._bridge
        present = [gradients[i] is not None for i in shared]
        dense = [self._densify or not bridge.is_sparse(gradients[i]) for i in shared]
        if not bridge.is_traced(gradients):
            bridge.settle()
            present, dense = start.allreduce(
                [np.array([present, dense], np.int32)],
                op=Max,
                process_set=self._process_set,
                under_join="all",
                labels=("the list of variables",),
                context=_CONTEXT,
                blocking=True,
            ).wait()[0]
        votes = list(zip(shared, present, dense, strict=True))
        return [i for i, p, d in votes if p and d], [i for i, p, d in votes if p and not d]


class Accumulator:
    """Adds up local gradients over several passes.

    The sums are not variables. They differ between ranks, so they must be neither broadcast nor
    saved, and the optimizer's checkpoints stay those of the plain one.
    """

    def __init__(self, bridge: Bridge, passes: int, average: bool) -> None:
        self._bridge = bridge
        self._passes = passes
        self._weight = 1 / passes if average else 1.0
        # For each list of variables, the passes so far and their sums. They end with the job,
        # since an elastic one goes back to its last commit.
        self._windows: weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, dict[int, Any]]]]
        self._windows = weakref.WeakKeyDictionary()

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], Any]:
        """The sums so far, and whether this pass completes them."""
        bridge = self._bridge
        key = tuple(map(bridge.identity, variables))
        given = {
            i: bridge.dense(g) * self._weight for i, g in enumerate(gradients) if g is not None
        }

        def work(values: list[Any]) -> list[Any]:
            sums, due = self._add(key, dict(zip(given, values[1:], strict=True)))
            return [np.bool_(due), *(sums[i] for i in given)]

        if bridge.is_traced(gradients):
            due, *values = bridge.through(work, [np.bool_(False), *given.values()])
            sums = dict(zip(given, values, strict=True))
        else:
            sums, due = self._add(key, given)
        return [sums.get(i) for i in range(len(gradients))], due

    def _add(self, key: Any, given: dict[int, Any]) -> tuple[dict[int, Any], bool]:
        windows = self._windows.setdefault(current_job("DistributedOptimizer"), {})
        count, sums = windows.pop(key, (0, {}))
        # A graph may write over an array that it gave or was given, so none of those is kept.
        sums = sums | {i: sums[i] + value if i in sums else value for i, value in given.items()}
        if count + 1 < self._passes:
            windows[key] = count + 1, {i: value * 1 for i, value in sums.items()}
        return sums, count + 1 == self._passes
