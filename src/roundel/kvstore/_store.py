"""The store: its keys, and the order in which pushes, updates and pulls happen."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from roundel._collectives.ops import Sum
from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel._job import lifecycle
from roundel._kernels.reduction import HALF_TYPES
from roundel._log import log
from roundel._training.options import Options as Reduction
from roundel.kvstore import _arguments, _saved, _summing, _two_bit, _types
from roundel.kvstore._entry import Entry, Key, Options, Push, Update
from roundel.kvstore._optimizer import TorchOptimizer
from roundel.kvstore._peers import Peers
from roundel.kvstore._rules import Rule, Updater

P = ParamSpec("P")
T = TypeVar("T")
Keys = Key | Sequence[Key]
Priority = int | Sequence[int]


def _outside_autograd(method: Callable[P, T]) -> Callable[P, T]:
    """What the store allocates outlives the call, so it must not be made in inference mode."""
    return torch.inference_mode(False)(torch.no_grad()(method))


class KVStore:
    """One array for each key, into which pushes are summed. `create` makes one.

    Values are tensors or NumPy arrays. A call takes a key with an array or a list of them, one
    for each device; or a list of keys with a list of those. The store never keeps or changes an
    array that it is given, unless as an output.

    With several ranks, all must make their stores in the same order, and push each key equally
    often. They may push and pull in different orders, and from several threads.
    """

    def __init__(
        self,
        name: str = "local",
        *,
        tree: bool | None = None,
        master_weights: bool = True,
        check_every: int = 100,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self._type = _types.type_of(name)
        self._on_device = self._type.endswith("device")
        self._distributed = self._type.startswith("dist")
        if tree and not self._on_device:
            raise ValueError(
                f"A {self._type!r} store sums on the host, so it has no use for a tree."
            )
        if process_set is not global_process_set and not self._distributed:
            raise ValueError(f"A {self._type!r} store has one process, and takes no process set.")
        self._tree = self._on_device and (_types.tree_by_default() if tree is None else tree)
        self._master_weights = master_weights
        self._entries: dict[Key, Entry] = {}
        self._rule = Rule()
        self._threshold: float | None = None
        self._lock = threading.RLock()  # Not held while a push is waited for.
        self._warned_of_sparse = False
        self._peers: Peers | None = None
        reduction = Reduction(op=Sum, process_set=process_set, check_every=check_every)
        if self._distributed:
            lifecycle.init()
            self._peers = Peers(reduction)

    def __repr__(self) -> str:
        return f"<KVStore {self._type!r} with {len(self._entries)} keys>"

    @property
    def type(self) -> str:
        return self._type

    @property
    def rank(self) -> int:
        """This process's position among the workers; 0 in a `local` or `device` store."""
        return self._peers.process_set.rank() if self._peers and self._distributed else 0

    @property
    def num_workers(self) -> int:
        """How many processes a push is summed over."""
        return self._peers.process_set.size() if self._peers and self._distributed else 1

    @staticmethod
    def is_capable(capability: str) -> bool:
        """Whether the store has that capability. The only one is "optimizer"."""
        if str(capability).lower() != "optimizer":
            raise ValueError(f"The only capability is 'optimizer', not {capability!r:.80}.")
        return True

    @_outside_autograd
    def init(self, key: Keys, value: Any) -> None:
        """Add keys, each with a copy of one array. Every rank calls this, and gets rank 0's value.

        Raises:
            ValueError: If the store has one of the keys already.
            MismatchError: On every rank, if keys, shapes or dtypes differ between ranks.
        """
        self._add(self._new_entries("init", key, value))

    def _new_entries(self, what: str, key: Keys, value: Any) -> dict[Key, Entry]:
        entries: dict[Key, Entry] = {}
        for one, arrays in _arguments.pair(what, key, value):
            _arguments.check_kind(what, next(iter(self._entries or entries), one), one)
            if one in self._entries or one in entries:
                raise ValueError(f"{what}: the store has the key {one!r} already. Use push().")
            if len(arrays) > 1:
                raise ValueError(
                    f"{what}: key {one!r} takes one array, not a list of {len(arrays)}."
                )
            given = _arguments.source(what, arrays[0]).to_dense()
            half = given.dtype if self._master_weights and given.dtype in HALF_TYPES else None
            own = torch.empty(
                given.shape,
                dtype=torch.float32 if half else given.dtype,
                device=given.device if self._on_device else "cpu",
            ).copy_(given)
            parameter = torch.nn.Parameter(own, own.is_floating_point() or own.is_complex())
            entries[one] = Entry(one, parameter, half, not isinstance(arrays[0], Tensor))
        return entries

    def _add(self, entries: dict[Key, Entry]) -> None:
        if self._peers:
            self._peers.broadcast(list(entries.values()))
        with self._lock:
            self._entries.update(entries)

    @_outside_autograd
    def push(self, key: Keys, value: Any, priority: Priority = 0) -> None:
        """Sum each key's arrays over devices and workers. The sum replaces the stored value, or
        goes to the updater or the optimizer.

        Between ranks this only starts the sum. The update, and any error, comes with the key's
        next pull or push, or with `wait`. The arrays are free for reuse at once.

        Among the keys of one call, and among updates made together, a higher `priority` goes first.
        """
        self._push("push", key, value, priority, no_copy=False)

    def _push(self, what: str, key: Keys, value: Any, priority: Priority, no_copy: bool) -> None:
        """With `no_copy`, the caller leaves its arrays unchanged until the pushes have finished."""
        pairs = _arguments.pair(what, key, value)
        priorities = _arguments.priorities(what, priority, len(pairs))
        parts: dict[Entry, list[Tensor]] = {}
        priority_of: dict[Entry, int] = {}
        for (one, arrays), level in zip(pairs, priorities, strict=True):
            entry = _arguments.find(what, self._entries, one)
            parts.setdefault(entry, []).extend(
                _arguments.contribution(what, entry, a) for a in arrays
            )
            priority_of.setdefault(entry, level)
        with self._when_finished(parts):
            options = {entry: self._rule.options(entry) for entry in parts}
            for entry in sorted(parts, key=lambda entry: -priority_of[entry]):
                total = self._start(entry, parts[entry], options[entry], no_copy)
                entry.pending = Push(entry, options[entry], priority_of[entry], total)
            if not self._peers:
                self._finish(parts)

    def _start(
        self, entry: Entry, parts: list[Tensor], options: Options, no_copy: bool
    ) -> Callable[[], Tensor]:
        exact = all(part.is_sparse for part in parts) or not entry.value.is_floating_point()
        threshold = None if exact else self._threshold
        if threshold is not None and not self._distributed:
            own, threshold = _summing.add_up_compressed(entry, parts, threshold), None
        elif no_copy and self._peers and _summing.needs_no_sum(entry, parts):
            return self._peers.reduce(entry, parts[0], options, threshold, in_place=False)
        else:
            own = _summing.add_up(entry, parts, tree=self._tree)
        return (
            self._peers.reduce(entry, own, options, threshold, in_place=True)
            if self._peers
            else lambda: own
        )

    def _finish(self, entries: Iterable[Entry]) -> None:
        """Wait for the pushes to `entries`, and apply them. A failed one is raised only once."""
        pushes = [push for entry in dict.fromkeys(entries) if (push := entry.pending)]
        totals: dict[Push, Tensor] = {}
        errors: list[Exception] = []
        for push in sorted(pushes, key=lambda push: -push.priority):
            try:
                totals[push] = push.total()
            except Exception as error:
                errors.append(error)
        with self._lock:
            updates = [
                Update(push.entry, push.options, total)
                for push, total in totals.items()
                if push.entry.pending is push  # Another thread may have been quicker.
            ]
            for push in pushes:
                if push.entry.pending is push:
                    push.entry.pending = None
            if updates:  # A rule may write through `.data` or NumPy, which autograd does not see.
                torch.autograd.graph.increment_version([update.entry.value for update in updates])
                self._rule.apply(updates)
        if errors:
            raise errors[0]

    @contextlib.contextmanager
    def _when_finished(self, entries: Iterable[Entry] | None = None) -> Iterator[None]:
        """Hold the lock at a time when `entries`, or all, have no push under way."""
        while True:
            with self._lock:
                chosen = self._entries.values() if entries is None else entries
                if not (busy := [entry for entry in chosen if entry.pending]):
                    yield
                    return
            self._finish(busy)

    @_outside_autograd
    def pull(
        self, key: Keys, out: Any = None, priority: Priority = 0, ignore_sparse: bool = True
    ) -> None:
        """Wait for the keys' pushes, and copy each value to its outputs, in their dtypes.

        Sparse outputs are skipped with a warning, unless `ignore_sparse` is false.
        """
        outputs = _arguments.outputs("pull", self._entries, key, out, priority)
        if ignore_sparse:
            skipped = [entry.key for entry, array in outputs if _arguments.is_sparse(array)]
            outputs = [pair for pair in outputs if not _arguments.is_sparse(pair[1])]
            if skipped and not self._warned_of_sparse:
                self._warned_of_sparse = True
                log.warning(
                    "pull skips the sparse output of key %r. Use row_sparse_pull(), or pass "
                    "ignore_sparse=False.",
                    skipped[0],
                )
        self._pull(outputs)

    def _pull(self, outputs: list[tuple[Entry, Any]]) -> None:
        with self._when_finished([entry for entry, _ in outputs]):
            for entry, array in outputs:
                _arguments.write(array, entry.value.data)

    @_outside_autograd
    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: Priority = 0) -> None:
        """`push`, then `pull`. With no `out`, `value` gets the sum; or the weights, if the store
        has an updater or an optimizer.
        """
        out = value if out is None else out
        outputs = _arguments.outputs("pushpull", self._entries, key, out, priority)
        self._push("pushpull", key, value, priority, no_copy=True)
        self._pull(outputs)

    @_outside_autograd
    def broadcast(self, key: Keys, value: Any, out: Any, priority: Priority = 0) -> None:
        """`init`, then `pull`."""
        entries = self._new_entries("broadcast", key, value)
        outputs = _arguments.outputs("broadcast", entries, key, out, priority)
        self._add(entries)
        self._pull(outputs)

    @_outside_autograd
    def row_sparse_pull(
        self, key: Keys, out: Any = None, priority: Priority = 0, row_ids: Any = None
    ) -> None:
        """`pull` only the rows in `row_ids`; the others read as zero.

        A sparse output gets those rows, sorted and once each. Pass one array of ids for all
        outputs, or one for each.
        """
        what = "row_sparse_pull"
        outputs = _arguments.outputs(what, self._entries, key, out, priority)
        ids = _arguments.row_ids_for(what, row_ids, len(outputs))
        rows = [_arguments.rows(what, e, each) for (e, _), each in zip(outputs, ids, strict=True)]
        with self._when_finished([entry for entry, _ in outputs]):
            for (entry, array), wanted in zip(outputs, rows, strict=True):
                _arguments.write_rows(array, entry, wanted)

    @_outside_autograd
    def wait(self) -> None:
        """Finish every push that this rank has started, with its update."""
        with self._when_finished():
            pass

    def barrier(self) -> None:
        """`wait`, and return once every rank has called this."""
        self.wait()
        if self._peers:
            self._peers.barrier()

    def named_parameters(self) -> list[tuple[str, torch.nn.Parameter]]:
        """The stored floating-point values, with their keys as strings, for an optimizer.

        They are the store's own tensors: float32 for half values, and current after `wait`.
        """
        entries = self._entries.values()
        return [(str(entry.key), entry.value) for entry in entries if entry.value.requires_grad]

    def parameters(self, key: Keys | None = None) -> list[torch.nn.Parameter]:
        """The tensors of `named_parameters`, or those of the given keys."""
        if key is None:
            return [value for _, value in self.named_parameters()]
        keys = _arguments.keys_of("parameters", key)
        return [_arguments.find("parameters", self._entries, one).value for one in keys]

    def set_updater(self, updater: Callable[[Any, Any, Any], object]) -> None:
        """From now on, `updater(key, summed, stored)` edits `stored` in place for each push.

        Every rank runs it, so its result may depend on nothing that differs between ranks.
        """
        self._set_rule(Updater(updater))

    @_outside_autograd
    def set_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        rescale_grad: float = 1.0,
        clip_gradient: float | None = None,
    ) -> None:
        """From now on, each push is a gradient, and steps its key with `optimizer`.

        Build the optimizer on `parameters()`, and leave `step()` to the store. It gets the sum
        times `rescale_grad`, with each element held within `clip_gradient` of zero.

        A `DistributedOptimizer` makes a `local` or `device` store span its ranks: they all call
        this, take rank 0's values, and from then on average their sums.
        """
        rule = TorchOptimizer(optimizer, self._entries, rescale_grad, clip_gradient)
        if rule.reduction and self._distributed:
            raise ValueError(
                f"set_optimizer: a {self._type!r} store sums over the ranks, and a "
                "DistributedOptimizer would reduce that sum again. Pass a plain optimizer, or "
                "use a 'device' store."
            )
        how = rule.reduction
        self._set_rule(rule, Peers(how) if how and how.process_set.included() else None)

    @_outside_autograd
    def _set_rule(self, rule: Rule, peers: Peers | None = None) -> None:
        with self._when_finished():
            if peers:
                peers.broadcast(list(self._entries.values()))
            if not self._distributed:
                self._peers = peers
            self._rule = rule

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """With `{"type": "2bit", "threshold": t}`, each pushed element travels as -t, 0 or +t.

        What is left over is added to the next push. A `device` store compresses what leaves each
        device, and a distributed one what leaves each worker. Sparse pushes stay exact.
        """
        threshold = _two_bit.threshold_of(compression_params)
        if self._type == "local" and threshold is not None:
            raise ValueError(
                "set_gradient_compression: a 'local' store sends nothing to compress. Use 'device' "
                "or a distributed type."
            )
        self._threshold = threshold

    @_outside_autograd
    def save_optimizer_states(
        self, fname: str | os.PathLike[str], dump_optimizer: bool = False
    ) -> None:
        """Write the master weights and the optimizer's state; its options if `dump_optimizer`.

        Every rank has the same state, so one is enough to call this. The file is replaced
        atomically.
        """
        with self._when_finished():
            _saved.save(fname, self._entries, self._rule, dump_optimizer)

    @_outside_autograd
    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Load a saved state, after `init` and `set_optimizer`. Nothing is unpickled.

        Every rank calls this, and only rank 0 needs the file.

        Raises:
            CheckpointError: On every rank, if the file is damaged or does not fit. Nothing has
                changed then.
        """
        with self._when_finished():
            _saved.load(fname, self._entries, self._rule, self._peers)

    # MXNet's names, which its users call in spite of the underscore.
    _set_updater = set_updater
    _barrier = barrier
