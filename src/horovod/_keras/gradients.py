"""Reduces one step's gradients, for Keras 2, Keras 3, and TensorFlow's tape and optimizers."""

import functools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from horovod._keras.bridge import Bridge
from horovod._keras.drift import checked_allreduce
from horovod.common._conventions import compressed
from roundel import Average, Compression, Max, ProcessSet, global_process_set
from roundel._adapter.runtime import Op, Options, check_stateless, job_token, start_allreduce

# The reductions have no name. So a rank that has left the training loop early meets the others'
# gradients with its next unnamed call, and all get an error at once.
_CONTEXT: dict[str, int | str] = {"the call": "the reduction of gradients"}

_taped = weakref.WeakValueDictionary[int, Any]()


def label(index: int, variable: Any) -> str:
    """A name for messages. It has no path and no counter, which ranks need not share."""
    path = getattr(variable, "name", "") if hasattr(variable, "assign") else ""
    name = re.sub(r".*/|_\d+(?=:\d+$|$)", "", path)
    return f"variable {index} ({name})" if name else f"variable {index}"


def has_distributed_tape(variable: Any) -> bool:
    """Whether the script has asked a distributed tape for this variable's gradient."""
    return id(variable) in _taped


class Reducer:
    def __init__(
        self,
        bridge: Bridge,
        options: Options,
        scale_local_gradients: bool,
        average_passes: bool = False,
    ) -> None:
        check_stateless(options.compression)
        self._bridge = bridge
        self._options = options
        self._scale_local = scale_local_gradients
        passes = options.backward_passes_per_step
        self._accumulator = _Accumulator(bridge, passes, average_passes) if passes > 1 else None
        self.local: dict[Any, Any] = {}  # The variables that each rank keeps to itself.

    def keep_local(self, variable: Any) -> None:
        self.local[self._bridge.identity(variable)] = variable

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """For a tape. All members get the same results, and None where none has a gradient."""
        _taped.update({id(v): v for v in variables if hasattr(v, "assign")})
        return self._reduce(gradients, variables, None)

    def collect(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        values: Sequence[Any] | None = None,
    ) -> tuple[list[Any], Any]:
        """For an optimizer: add up this backward pass, and reduce if it is the last of a step.

        Returns the gradients, and whether the step is due, for `Bridge.cond`. `values` are the
        variables' own, when a stateless step keeps them apart.
        """
        if len(gradients) != len(variables):
            raise ValueError(
                f"There are {len(gradients)} gradients for {len(variables)} variables."
            )
        if self._accumulator is None:
            return self._reduce(gradients, variables, values), True
        sums, due = self._accumulator.add(gradients, variables)
        return self._bridge.cond(
            due, lambda: self._reduce(sums, variables, values), lambda: sums
        ), due

    def _reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], values: Sequence[Any] | None
    ) -> list[Any]:
        bridge, options, results = self._bridge, self._options, list(gradients)
        if not options.process_set.included():
            return results
        is_local = [bridge.identity(variable) in self.local for variable in variables]
        shared = [i for i, local in enumerate(is_local) if not local]
        if self._scale_local and any(is_local):
            size = bridge.read_when_run(options.process_set.size)
            for i, gradient in enumerate(results):
                if is_local[i] and gradient is not None:
                    results[i] = bridge.divide(gradient, size)

        dense, sparse = self._dense_and_sparse(results, shared)
        how = {"op": options.op, "process_set": options.process_set, "context": _CONTEXT}
        if dense:
            tensors = [
                bridge.zeros_like(variables[i]) if results[i] is None else bridge.dense(results[i])
                for i in dense
            ]
            labels = {i: label(i, variables[i]) for i in dense}
            reduced = compressed(
                functools.partial(checked_allreduce, bridge, variables, labels, values),
                tensors,
                options.compression,
                prescale=1 / options.predivide,
                postscale=options.predivide,
                **how,
            )
            for i, gradient in zip(dense, reduced, strict=True):
                results[i] = gradient
        for i in sparse:
            how["context"] = _CONTEXT | {"the gradient": label(i, variables[i])}
            results[i] = bridge.sparse_allreduce(results[i], **how)
        return results

    def _dense_and_sparse(
        self, gradients: list[Any], shared: list[int]
    ) -> tuple[list[int], list[int]]:
        """Which gradients travel dense, and which sparse.

        Eager code can branch on its data, so the ranks vote. A graph's gradients are fixed when
        it is traced, and ranks whose graphs differ get an error from the labels.
        """
        bridge = self._bridge
        present = [gradients[i] is not None for i in shared]
        densify = self._options.sparse_as_dense or self._options.op == "adasum"
        dense = [densify or not bridge.is_sparse(gradients[i]) for i in shared]
        if not bridge.is_traced(gradients):
            bridge.wait_for_graphs()
            present, dense = start_allreduce(
                [np.array([present, dense], np.int32)],
                op=Max,
                process_set=self._options.process_set,
                labels=("the list of variables",),
                context=_CONTEXT,
                blocking=True,
            ).wait()[0]
        votes = list(zip(shared, present, dense, strict=True))
        return [i for i, p, d in votes if p and d], [i for i, p, d in votes if p and not d]


def reducer_for(
    bridge: Bridge,
    *,
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Op = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    **without_effect: Any,
) -> Reducer:
    """From the arguments of one of Horovod's wrappers.

    The name, the devices, `use_locking` and the groups have no effect: a step's gradients always
    travel as one group.
    """
    options = Options(
        op=op,
        compression=compression,
        backward_passes_per_step=backward_passes_per_step,
        process_set=process_set,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
    )
    return Reducer(bridge, options, scale_local_gradients, average_aggregated_gradients)


class _Accumulator:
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
            due, *values = bridge.call_on_device(work, [np.bool_(False), *given.values()])
            sums = dict(zip(given, values, strict=True))
        else:
            sums, due = self._add(key, given)
        return [sums.get(i) for i in range(len(gradients))], due

    def _add(self, key: Any, given: dict[int, Any]) -> tuple[dict[int, Any], bool]:
        windows = self._windows.setdefault(job_token("DistributedOptimizer"), {})
        count, sums = windows.pop(key, (0, {}))
        # A graph may write over an array that it gave or was given, so none of those is kept.
        sums = sums | {i: sums[i] + value if i in sums else value for i, value in given.items()}
        if count + 1 < self._passes:
            windows[key] = count + 1, {i: value * 1 for i, value in sums.items()}
        return sums, count + 1 == self._passes
