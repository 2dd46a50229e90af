"""What the code that all Keras back ends share needs from the framework underneath.

`Bridge` implements it for PyTorch; TensorFlow and JAX each have a subclass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from roundel._adapter.runtime import eager, start_allreduce, start_broadcast

Work = Callable[[list[Any]], Sequence[Any]]


class Bridge:
    def is_traced(self, tensors: Sequence[Any]) -> bool:
        """Whether a graph is being built, so that the tensors have no values yet."""
        return False

    def unconverted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, hidden from a compiler that rewrites Python code."""
        return eager(function)

    def call_on_host(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        """Run `work` on the tensors' values: now, or in program order whenever the graph runs.

        Its results have the shapes and dtypes of its arguments.
        """
        return list(work(list(tensors)))

    def call_on_device(self, work: Work, tensors: Sequence[Any]) -> list[Any]:
        """As `call_on_host`, for large tensors: `work` may get PyTorch's, on their own device."""
        return self.call_on_host(work, tensors)

    def cond(self, condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """`yes() if condition else no()`, for a Python bool or a tensor of a graph."""
        if isinstance(condition, bool):
            return yes() if condition else no()
        return self._branch(condition, yes, no)

    def _branch(self, condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        return yes() if condition else no()

    def unique_name(self, name: str) -> str:
        """`name`, made unique where a graph may run two calls of one name at once."""
        return name

    def after(self, earlier: Sequence[Any], tensors: list[Any]) -> list[Any]:
        """`tensors`, such that a graph which computes them also computes `earlier`."""
        return tensors

    def allreduce(self, tensors: Sequence[Any], **options: Any) -> list[Any]:
        return self.call_on_device(
            lambda values: start_allreduce(values, blocking=True, **options).wait(), tensors
        )

    def allreduce_then(
        self, look: Callable[[Any], None], small: Any, tensors: Sequence[Any], **options: Any
    ) -> list[Any]:
        """`allreduce`, after which `look` gets the tensor `small`: PyTorch's, or on the host."""

        def work(values: list[Any]) -> list[Any]:
            look(values[0])
            return values

        results = self.allreduce(tensors, **options)
        return self.after(self.call_on_host(work, [small]), results)

    def broadcast(self, tensors: Sequence[Any], root: int, **options: Any) -> list[Any]:
        return self.call_on_device(
            lambda values: start_broadcast(values, root, blocking=True, **options).wait(), tensors
        )

    def read_when_run(self, read: Callable[[], int]) -> Any:
        """Call `read` whenever the graph runs, since an elastic job's size can change."""
        return self.call_on_host(lambda _: [np.int32(read())], [np.int32(0)])[0]

    def divide(self, tensor: Any, number: Any) -> Any:
        return tensor / int(number)

    def value_of(self, variable: Any) -> Any:
        return variable.value.detach()

    def sample(self, tensors: Sequence[Any], strides: Sequence[int]) -> Any:
        """One float32 vector of every so many elements of each tensor, which NumPy can read."""
        pairs = zip(tensors, strides, strict=True)
        return torch.cat([x.detach().reshape(-1)[::stride].float().cpu() for x, stride in pairs])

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

    def wait_for_graphs(self) -> None:
        """Wait for the collectives of graphs that this thread has launched."""

    def recover(self) -> None:
        """Make the framework usable again after a collective has failed inside a graph."""
