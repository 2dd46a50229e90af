"""Reduces one step's gradients, for the Keras optimizer and for TensorFlow's tape."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from horovod._keras.bridge import Bridge
from horovod._keras.drift import check_replicas
from horovod.common._conventions import compressed
from roundel import Max
from roundel._adapter import Options, job_token, start_allreduce

# The reductions have no name. So a rank that has left the training loop early meets the others'
# gradients with its next unnamed call, and all get an error at once.
_CONTEXT: dict[str, int | str] = {"the call": "the reduction of gradients"}


def label(index: int, variable: Any) -> str:
    """A name for messages. Keras's own path would not do: ranks may number layers differently."""
    name = getattr(variable, "name", None) if hasattr(variable, "assign") else None
    return f"variable {index} ({name})" if name else f"variable {index}"


class Reducer:
    def __init__(self, bridge: Bridge, options: Options, scale_local_gradients: bool) -> None:
        self._bridge = bridge
        self._options = options
        self._scale_local = scale_local_gradients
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
        bridge, options, results = self._bridge, self._options, list(gradients)
        if len(results) != len(variables):
            raise ValueError(f"There are {len(results)} gradients for {len(variables)} variables.")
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
                bridge.allreduce,
                tensors,
                options.compression,
                labels=tuple(labels.values()),
                prescale=1 / options.predivide,
                postscale=options.predivide,
                **how,
            )
            for i, gradient in zip(dense, reduced, strict=True):
                results[i] = gradient
            check_replicas(bridge, options.process_set, variables, labels, values)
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
            due, *values = bridge.call_on_host(work, [np.bool_(False), *given.values()])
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
