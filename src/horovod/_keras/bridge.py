"""The little that the shared code needs from a framework. The base class serves PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from roundel._adapter import eager, start_allreduce, start_broadcast

Work = Callable[[list[Any]], Sequence[Any]]


class Bridge:
    def is_traced(self, tensors: Sequence[Any]) -> bool:
        """Whether a graph is being built, so that the tensors have no values yet."""
        return False

    def unconverted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, hidden from a compiler that rewrites Python code."""
        return eager(function)

    def through(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        """Run `work` on the tensors' values: now, or in program order whenever the graph runs.

        Its results have the shapes and dtypes of its arguments.
        """
        return list(work(list(tensors)))

    def allreduce(self, tensors: Sequence[Any], observe: Any = None, **options: Any) -> list[Any]:
        def work(values: list[Any]) -> list[Any]:
            results = start_allreduce(values, blocking=True, **options).wait()
            if observe:
                observe(values, results)
            return results

        return self.through(work, tensors)

    def broadcast(self, tensors: Sequence[Any], root: int, **options: Any) -> list[Any]:
        return self.through(
            lambda values: start_broadcast(values, root, blocking=True, **options).wait(), tensors
        )

    def number(self, read: Callable[[], int]) -> Any:
        """What `read` returns when the graph runs. An elastic job's size outlasts no graph."""
        return self.through(lambda _: [np.int32(read())], [np.int32(0)])[0]

    def divide(self, tensor: Any, number: Any) -> Any:
        return tensor / int(number)

    def value_of(self, variable: Any) -> Any:
        return variable.value.detach()

    def one_and_firsts(self, tensors: Sequence[Any]) -> Any:
        """A float32 vector: 1, then the first element of each tensor."""
        firsts = [x[(0,) * x.ndim].float() for x in tensors]
        return torch.stack([torch.ones_like(firsts[0]), *firsts])

    def zeros_like(self, variable: Any) -> Any:
        return torch.zeros_like(variable.value)

    def identity(self, variable: Any) -> Any:
        """A key that is equal for all the objects that stand for one variable."""
        return id(variable)

    def is_sparse(self, tensor: Any) -> bool:
        return False

    def dense(self, tensor: Any) -> Any:
        return tensor.to_dense()

    def sparse_allreduce(self, tensor: Any, **options: Any) -> Any:
        """For a tensor of which `is_sparse` is true."""
        return self.allreduce([self.dense(tensor)], **options)[0]

    def settle(self) -> None:
        """Wait for the collectives of graphs that this thread has launched."""

    def recover(self) -> None:
        """Make the framework usable again after a collective has failed inside a graph."""
