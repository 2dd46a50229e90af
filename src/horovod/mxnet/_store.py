"""Roundel's distributed stores, under names that Module and Gluon accept."""

import contextlib
import numbers
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
from torch import Tensor

from horovod.mxnet import _arrays, mpi_ops
from horovod.mxnet._arrays import NDArray
from horovod.mxnet._training import DistributedOptimizer
from roundel import kvstore
from roundel._adapter.kvstore import (
    Entry,
    Key,
    Options,
    Rule,
    Update,
    Updater,
    check_optimizer,
    set_rule,
)

# An optimizer's attributes that its updates change, as against those that its user sets.
_PROGRESS = ("num_update", "m_schedule")


def _mapped(convert: Callable[[Any], Any], value: Any, kind: type = object) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(convert, item, kind) for item in value)
    return convert(value) if isinstance(value, kind) else value


class _MXNetOptimizer(Rule):
    def __init__(self, optimizer: Any) -> None:
        self.updater = mx.optimizer.get_updater(optimizer)

    def options(self, entry: Entry) -> Options:
        return self._options()

    def _options(self) -> Options:
        return {
            name: value
            for name, value in vars(self.updater.optimizer).items()
            if isinstance(value, numbers.Real | None) and name not in _PROGRESS
        }

    def apply(self, updates: Sequence[Update]) -> None:
        for update in updates:
            with self._using(update.options), _as_arrays(update) as (gradient, weight):
                self.updater(update.entry.key, gradient, weight)

    @contextlib.contextmanager
    def _using(self, options: Options) -> Iterator[None]:
        attributes = vars(self.updater.optimizer)
        changed = {name: attributes[name] for name in options if attributes[name] != options[name]}
        attributes.update({name: options[name] for name in changed})
        try:
            yield
        finally:
            attributes.update(changed)

    def _name(self) -> str:
        return f"mx.optimizer.{type(self.updater.optimizer).__name__}"

    def state(self, what: str, entries: Mapping[Key, Entry], with_options: bool) -> Any:
        optimizer = self.updater.optimizer
        counts = ChainMap(*optimizer._all_index_update_counts.values())
        return {
            "optimizer": self._name(),
            "states": {
                key: _mapped(lambda x: _arrays.tensor_of(what, x).clone(), own, mx.nd.NDArray)
                for key, own in self.updater.states.items()
            },
            "counts": {key: count for key, count in counts.items() if key in entries},
            "attributes": (self._options() if with_options else {})
            | {name: getattr(optimizer, name) for name in _PROGRESS if hasattr(optimizer, name)},
        }

    def restore(self, what: str, entries: Mapping[Key, Entry], state: Any) -> None:
        check_optimizer(what, state, self._name())
        optimizer, host = self.updater.optimizer, mx.nd.empty(1, mx.cpu())
        self.updater.states = {
            key: _mapped(lambda x: _arrays.array_like(host, x), own, Tensor)
            for key, own in state["states"].items()
        }
        self.updater.states_synced = dict.fromkeys(self.updater.states, False)  # It moves them.
        for counts in optimizer._all_index_update_counts.values():  # One table for each device.
            counts.clear()
        for key, count in state["counts"].items():
            optimizer._set_current_context(entries[key].value.device.index or 0)
            optimizer._index_update_count[key] = count
        vars(optimizer).update(state["attributes"])


class _MXNetUpdater(Updater):
    def call(self, update: Update) -> None:
        with _as_arrays(update) as arrays:
            self.function(update.entry.key, *arrays)


@contextlib.contextmanager
def _as_arrays(update: Update) -> Iterator[tuple[NDArray, NDArray]]:
    arrays = _arrays.array_view(update.total), _arrays.array_view(update.entry.value.data)
    try:
        yield arrays
    finally:
        arrays[1].wait_to_read()


@contextlib.contextmanager
def _outputs(what: str, out: Any) -> Iterator[Any]:
    """Tensors in the structure of `out`, which has their values when the block ends."""
    pairs = []

    def open_(array: NDArray) -> Tensor | None:
        if array is None:
            return None
        _arrays.check(what, array)
        if array.stype == "row_sparse":
            pairs.append((array, _arrays.gradient_of(what, array).clone()))
        else:
            pairs.append((array, _arrays.tensor_of(what, array, writing=True)))
        return pairs[-1][1]

    yield _mapped(open_, out)
    for array, tensor in pairs:
        _arrays.write_back(array, tensor.coalesce() if tensor.is_sparse else tensor)


@contextlib.contextmanager
def _inputs(what: str, value: Any) -> Iterator[Any]:
    tensors = _mapped(lambda array: _arrays.gradient_of(what, array), value)
    yield tensors
    _mapped(_arrays.synchronize, tensors)


class _Store(mx.kv.KVStore):
    """`roundel.kvstore` on MXNet's arrays, with MXNet's optimizers.

    It inherits from MXNet's store only because Gluon checks the type before sparse training.
    """

    _kind: str

    def __init__(self) -> None:
        mpi_ops.init()
        self._store = kvstore.create(self._kind)
        self._updater = None  # Gluon reads the optimizer back from here.

    def __del__(self) -> None:
        pass

    @property
    def type(self) -> str:
        return f"roundel_{self._kind}"

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def num_workers(self) -> int:
        return self._store.num_workers

    def is_capable(self, capability: str) -> bool:
        return self._store.is_capable(capability)

    def init(self, key: Any, value: Any) -> None:
        with _inputs("init", value) as values:
            self._store.init(key, values)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        with _inputs("push", value) as values:
            self._store.push(key, values, priority)

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        with _outputs("pull", out) as tensors:
            self._store.pull(key, tensors, priority, ignore_sparse)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        out = value if out is None else out
        with _inputs("pushpull", value) as values, _outputs("pushpull", out) as tensors:
            self._store.pushpull(key, values, tensors, priority)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        with _inputs("broadcast", value) as values, _outputs("broadcast", out) as tensors:
            self._store.broadcast(key, values, tensors, priority)

    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> None:
        ids = _mapped(lambda array: array.asnumpy(), row_ids, mx.nd.NDArray)
        with _outputs("row_sparse_pull", out) as tensors:
            self._store.row_sparse_pull(key, tensors, priority, ids)

    def set_optimizer(self, optimizer: Any) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError(
                f"set_optimizer: a {self.type!r} store sums over the ranks, and a "
                "DistributedOptimizer would reduce that sum again. Pass the plain optimizer."
            )
        rule = _MXNetOptimizer(optimizer)
        set_rule(self._store, rule)
        self._updater = rule.updater

    def _set_updater(self, updater: Callable[[Key, NDArray, NDArray], object]) -> None:
        set_rule(self._store, _MXNetUpdater(updater))

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        self._store.set_gradient_compression(compression_params)

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        self._store.save_optimizer_states(fname, dump_optimizer)

    def load_optimizer_states(self, fname: str) -> None:
        self._store.load_optimizer_states(fname)

    def _barrier(self) -> None:
        self._store.barrier()

    def _send_command_to_servers(self, head: int, body: str) -> None:
        raise RuntimeError(f"A {self.type!r} store has no servers to send a command to.")


def register() -> None:
    """MXNet files a store under its class's name. Module and Gluon look in that for "dist", without
    which they drop the store on one device, and for "_sync", on which they divide by the workers.
    """
    for kind in ("dist_sync", "dist_sync_device"):
        mx.kv.KVStoreBase.register(type(f"roundel_{kind}", (_Store,), {"_kind": kind}))
