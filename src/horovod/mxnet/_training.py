"""The optimizer wrapper, the Gluon trainer, and the broadcast that gives them equal weights."""

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import mxnet as mx
import numpy as np
import torch
from torch import Tensor

import roundel
from horovod.mxnet import _arrays
from horovod.mxnet._arrays import NDArray
from horovod.mxnet.compression import Compression
from roundel import ProcessSet, global_process_set
from roundel._adapter import runtime
from roundel._adapter.runtime import Compressor, Options

T = TypeVar("T")


class _Averager:
    """Averages gradients over the ranks, and now and then compares the weights that they update."""

    def __init__(self, options: Options, num_groups: int) -> None:
        runtime.whole_number("num_groups", num_groups, 0)  # The engine fuses without being told.
        self.options = options
        self._updates: Counter[str] = Counter()
        self._check = runtime.ReplicaCheck(options.check_every, strict=False)

    def compare(self, named: Sequence[tuple[str, NDArray]]) -> None:
        """Count an update of each weight, and run the replica checks that are due before it."""
        due = defaultdict(list)
        for name, weight in named:
            if self._check.is_due(updates := self._updates[name]):
                due[updates].append((name, _arrays.tensor_of("update", weight)))
            self._updates[name] += 1
        process_set, advice = self.options.process_set, "broadcast_parameters()"
        for updates, weights in due.items():
            self._check.check(updates, weights, "replica check", process_set, broadcasts=advice)

    def start(
        self, name: str, gradient: NDArray, result: torch.dtype | None = None
    ) -> Callable[[], Tensor]:
        """Start to average `gradient` in place, and return a function that waits for that.

        The function returns the average, which is unrounded if `result` is a wider dtype.
        """
        options = self.options
        (sent,), cast, restore = runtime.compress([gradient], options.compression)
        how: dict[str, Any] = {
            "name": f"gradient of {name}",
            "prescale": 1 / options.predivide,
            "postscale": options.predivide,
            "process_set": options.process_set,
        }
        if sent.stype == "row_sparse":
            rows = _arrays.gradient_of("update", sent)
            handle = runtime.start_sparse_allreduce([rows.to(result or rows.dtype)], **how)
        else:
            view = _arrays.tensor_of("update", sent, writing=True)
            handle = runtime.start_allreduce(
                [view], compression=cast, in_place=not result, result=result, **how
            )

        def finish() -> Tensor:
            (average,) = handle.wait()
            (_arrays.store if result else _arrays.write_back)(sent, average)
            if (restored := restore([sent])[0]) is not gradient:
                restored.copyto(gradient)
            return average

        return finish


def _finish_all(started: Iterable[Callable[[], T]]) -> list[T]:
    """Start all, then wait for all: even after an error, so that no name stays in flight."""
    results: list[T] = []

    def keep(finish: Callable[[], T]) -> None:
        results.append(finish())

    with contextlib.ExitStack() as stack:
        for finish in started:
            stack.callback(keep, finish)
    return results[::-1]


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient over the ranks, in place, before `optimizer` uses it.

    The wrapper has no attributes of its own: reads and writes go to `optimizer`, whose
    `rescale_grad` should be one over the batch of one rank. With `multi_precision`, the update
    of a float16 weight gets the average in float32. Weights that differ between ranks are logged.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            optimizer = optimizer._optimizer
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(
                f"DistributedOptimizer wraps an MXNet optimizer, not {optimizer!r:.80}. Make one "
                "with mx.optimizer.create()."
            )
        options = Options(predivide=gradient_predivide_factor, process_set=process_set)
        self.__dict__.update(_optimizer=optimizer, _averager=_Averager(options, num_groups))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._optimizer, name)

    def __reduce__(self) -> Any:
        options = self._averager.options
        return type(self), (self._optimizer, options.predivide, 0, options.process_set)

    @property
    def learning_rate(self) -> float:
        rate: float = self._optimizer.learning_rate
        return rate

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)

    def create_state(self, index: Any, weight: NDArray) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: NDArray) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        indices, weights, gradients = _as_lists(index, weight, grad)
        self._average(indices, weights, gradients)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        inner = self._optimizer
        indices, weights, gradients, states = _as_lists(index, weight, grad, state)
        has_masters = inner.multi_precision and all(w.dtype == np.float16 for w in weights)
        averages = self._average(
            indices, weights, gradients, torch.float32 if has_masters else None
        )
        if not has_masters or not averages:
            inner.update_multi_precision(index, weight, grad, state)
            return
        # MXNet's own mixed-precision updates take only float16 gradients.
        for one, half, average, pair in zip(indices, weights, averages, states, strict=True):
            master, rest = pair if self._master_is_first(one) else reversed(pair)
            inner.update(one, master, _arrays.array_like(master, average), rest)
            mx.nd.cast(master.as_nd_ndarray(), dtype=half.dtype, out=half.as_nd_ndarray())

    def _master_is_first(self, index: Any) -> bool:
        """Whether the state pair starts with the master weight, which varies by optimizer."""
        if "_first" not in self.__dict__:
            one = mx.nd.ones((1, 1), dtype=np.float16)
            first, _ = self._optimizer.create_state_multi_precision(index, one)
            self.__dict__["_first"] = isinstance(first, mx.nd.NDArray) and first.asnumpy().all()
        return bool(self._first)

    def _average(
        self,
        indices: Sequence[Any],
        weights: Sequence[NDArray],
        gradients: Sequence[NDArray],
        result: torch.dtype | None = None,
    ) -> list[Tensor]:
        """Returns the averages; or none on a rank outside the process set, which trains alone."""
        averager = self._averager
        if not averager.options.process_set.included():
            return []
        names = [self._name_of(index) for index in indices]
        averager.compare(list(zip(names, weights, strict=True)))
        return _finish_all(
            averager.start(name, gradient, result)
            for name, gradient in zip(names, gradients, strict=True)
        )

    def _name_of(self, index: Any) -> str:
        # A Module with several contexts gives one name to several indices.
        name = self._optimizer.idx2name.get(index, index)
        return str(index) if name == index else f"{index} ({name})"


def _as_lists(index: Any, *rest: Any) -> list[Sequence[Any]]:
    """An optimizer that aggregates gets several weights in one call."""
    return [x if isinstance(index, list | tuple) else [x] for x in (index, *rest)]


class DistributedTrainer(mx.gluon.Trainer):
    """A Gluon trainer that sums gradients over its contexts, and averages them over the ranks.

    `step` takes the batch size of one rank. `prefix` only adds to the names in messages.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Mapping[str, Any] | None = None,
        compression: Compressor = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer does not take DistributedOptimizer as its optimizer, since it "
                "averages the gradients itself. It has been unwrapped.",
                stacklevel=2,
            )
            optimizer = optimizer._optimizer
        runtime.check_stateless(compression)
        options = Options(
            compression=compression, predivide=gradient_predivide_factor, process_set=process_set
        )
        self._averager = _Averager(options, num_groups)
        self._prefix = prefix or ""
        super().__init__(params, optimizer, optimizer_params, kvstore=None)

    def _allreduce_grads(self) -> None:
        # Gluon numbers the names of its layers, and one rank may have made more than another.
        named = [(f"{self._prefix}parameter {i}", p) for i, p in enumerate(self._params)]
        trained = [(name, p.list_grad()) for name, p in named if p.grad_req != "null"]
        for _, (first, *others) in trained:
            for other in others:
                mx.nd.elemwise_add(first, other.as_in_context(first.context), out=first)
        if self._averager.options.process_set.included():
            self._averager.compare(
                [(name, p._data[0]) for name, p in named if p.grad_req != "null"]
            )
            # The last layers' gradients travel while MXNet still computes those of the first.
            _finish_all(self._averager.start(name, grads[0]) for name, grads in reversed(trained))
        for _, (first, *others) in trained:
            for other in others:
                first.copyto(other)


def _start_broadcast(name: str, arrays: Sequence[NDArray], root: int) -> Callable[[], None]:
    """`arrays` are one parameter's, on each of its contexts."""
    first, *others = arrays
    view = _arrays.tensor_of("broadcast_parameters", first, writing=True)
    handle = roundel.broadcast_async_(view, root, name=name)

    def finish() -> None:
        _arrays.write_back(first, handle.wait())
        for other in others:
            first.copyto(other)

    return finish


def _broadcast_when_ready(name: str, parameter: Any, root: int) -> None:
    def initialize(*args: Any, **kwargs: Any) -> None:
        del parameter._init_impl
        parameter._init_impl(*args, **kwargs)
        _start_broadcast(name, parameter._data, root)()

    parameter._init_impl = initialize


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Give every rank the root's values, in place. `params` is a dict of arrays or Gluon
    parameters, or a `ParameterDict`.

    A parameter whose shape is not yet known is broadcast when it is initialised, in the first
    forward pass.
    """
    if not isinstance(params, Mapping | mx.gluon.ParameterDict):
        raise ValueError(
            f"broadcast_parameters takes a dict or a ParameterDict, not {type(params).__name__}."
        )
    runtime.check_root("broadcast_parameters", root_rank)
    ready = []
    for key, value in params.items():
        name = f"{prefix or ''}{key}"
        if not isinstance(value, mx.gluon.Parameter):
            _arrays.check(f'broadcast_parameters, for "{key}",', value)
            ready.append((name, [value]))
        elif value._data is not None:
            ready.append((name, value._data))
        elif value._deferred_init:
            _broadcast_when_ready(name, value, root_rank)
        else:
            raise RuntimeError(f'broadcast_parameters: call initialize() on "{key}" first.')
    _finish_all(_start_broadcast(name, arrays, root_rank) for name, arrays in ready)
