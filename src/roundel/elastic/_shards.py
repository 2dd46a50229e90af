"""Keeps a sharded optimizer's state through a change of ranks, with no disk.

At each commit a rank leaves a copy of its part with a rank on another host. After a change, every
part is taken from whoever has it, and the state is divided among the new ranks.
"""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.serialization import default_restore_location

from roundel._collectives import start
from roundel._collectives.objects import gather_objects
from roundel._collectives.process_set import ProcessSet
from roundel._job import lifecycle
from roundel._rendezvous import membership
from roundel._training.copying import root_of, share
from roundel._training.locality import locality_of
from roundel._training.optimizer_state import beside
from roundel._training.sharding import parts, whole
from roundel._training.sharding.placement import Placement
from roundel._training.sharding.policy import Sharded, listed, names_of

_NAME = "elastic shards"


class _Label(NamedTuple):
    """Parts with the same count of changes and the same size make up one state."""

    changes: int
    size: int
    position: int


class _Saved(NamedTuple):
    label: _Label
    data: Tensor  # The pickled part, in the host's memory.
    placement: Placement
    whole: dict[str, Any] | None


def _unpickle(data: Tensor) -> parts.Part[str]:
    def place(storage: Any, where: str) -> Any:
        return default_restore_location(storage, "cpu" if where == "cpu" else "cuda")

    file = io.BytesIO(data.numpy().data)
    part: parts.Part[str] = torch.load(file, place, weights_only=False)
    return part


class ShardKeeper:
    """The shards' side of an optimizer's `save`, `restore` and `sync`."""

    def __init__(self, optimizer: Optimizer, policy: Sharded) -> None:
        self.optimizer, self.policy = optimizer, policy
        self._parts: dict[_Label, Tensor] = {}  # This rank's own, and its copies of others'.
        # A rank that is lost in a commit may leave some survivors at that commit and some at the
        # one before. So the parts of both are kept until every rank has saved.
        self._older: dict[_Label, Tensor] = {}
        self._copied: _Saved | None = None  # What `back_up` has sent, for `save` to keep.

    def _capture(self) -> _Saved:
        policy, placement = self.policy, self.policy.placement
        tables = policy.tables(self.optimizer)
        part = {
            placement.names[p]: (placement.rows(p), [table.get(p) for table in tables])
            for p in listed(self.optimizer)
            if p in placement.holders and any(p in table for table in tables)
        }
        torch.save(part, file := io.BytesIO(), pickle_module=cloudpickle)
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        label = _Label(policy.changes, placement.size, placement.position)
        return _Saved(label, data, placement, policy.whole)

    def _install(self, placement: Placement, entries: dict[str, list[Any]]) -> None:
        self.policy.placement = placement
        for number, table in enumerate(self.policy.tables(self.optimizer)):
            for parameter in (p for p in listed(self.optimizer) if not locality_of(p)):
                table.pop(parameter, None)
                entry = entries.get(placement.names.get(parameter, ""))
                if entry and entry[number] is not None:
                    table[parameter] = beside(parameter, entry[number])

    def save(self) -> None:
        self._saved, self._copied = self._copied or self._capture(), None

    def restore(self) -> None:
        saved, self._copied = self._saved, None
        self._install(saved.placement, {k: e for k, (_, e) in _unpickle(saved.data).items()})
        self.policy.changes, self.policy.whole = saved.label.changes, saved.whole

    def back_up(self, on_every_host: bool) -> None:
        """Begin a commit. Every rank must call this.

        Before a planned change, in which any number of workers may be dismissed, the first rank
        `on_every_host` takes all parts. It keeps them only until the ranks have regrouped.
        """
        everyone = self.policy.options.process_set
        if not (membership.current() and (engine := everyone._engine)):
            return
        self._copied = own = self._capture()
        self._older, self._parts = self._older | self._parts, {own.label: own.data}
        hosts = lifecycle.current_job(_NAME).rank_table.by_host(engine.ranks)
        labels = gather_objects(own.label, _NAME, everyone)
        if on_every_host:
            for label, rank in {label: rank for rank, label in labels.items()}.items():
                data = share(own.data, rank, _NAME, everyone)
                if any(host[0] == engine.position for host in hosts):
                    self._parts[label] = data
            return
        splits = [0] * engine.size
        splits[_neighbour(engine.position, hosts)] = len(own.data)
        sending = start.alltoall(own.data, splits, name=_NAME, process_set=everyone, blocking=True)
        received, lengths = sending.wait()
        pairs = zip(labels.values(), received.split(lengths), strict=True)
        self._parts |= {label: data for label, data in pairs if len(data)}

    def forget_older(self) -> None:
        """End a commit, which every rank has saved by now."""
        self._older = {}

    def before_sync(self) -> None:
        own = self._capture()
        self._parts[own.label] = own.data

    def sync(self, everyone: ProcessSet) -> None:
        """Divide the first rank's state among all. They have its parameter groups already."""
        optimizer, policy, root = self.optimizer, self.policy, root_of(everyone)
        trains = {name: p.requires_grad for p, name in names_of(optimizer).items()}
        own = policy.changes, policy.whole is not None, trains
        changes, has_whole, trains = gather_objects(own, _NAME, everyone, root=root)[root]
        placement = policy.new_placement(optimizer, trains)
        if has_whole:
            self._install(placement, {})
            return whole.hand_out(policy, optimizer, root, everyone)
        wanted = {name: placement.rows(p) for p, name in placement.names.items()}
        self._install(placement, parts.assemble(self._each_part(changes, everyone), wanted))
        policy.changes, policy.whole = changes, None

    def _each_part(self, changes: int, everyone: ProcessSet) -> Iterator[parts.Part[str]]:
        """Every rank gets each part in turn, so that none needs room for the whole."""
        held = {} if membership.awaits_state() and changes else self._older | self._parts
        found = gather_objects([x for x in held if x.changes == changes], _NAME, everyone)
        sources = {label: rank for rank, labels in found.items() for label in labels}
        for size in dict.fromkeys(label.size for label in sources):
            if all((changes, size, position) in sources for position in range(size)):
                break
        else:
            raise RuntimeError(
                "A part of the sharded optimizer's state is on none of the remaining ranks, which "
                f"have only {', '.join(f'part {x.position} of {x.size}' for x in sorted(sources))}"
                ". Either a rank and the one that kept its copy were lost together, or the ranks "
                "did not load alike. Start the job again from a checkpoint."
            )
        for label in (_Label(changes, size, position) for position in range(size)):
            yield _unpickle(share(held.get(label), sources[label], _NAME, everyone))


def _neighbour(position: int, hosts: list[list[int]]) -> int:
    """Who keeps the copy: the rank in the same place on the next host, or else the next rank."""
    if len(hosts) == 1:
        return (position + 1) % len(hosts[0])
    number = next(number for number, host in enumerate(hosts) if position in host)
    following = hosts[(number + 1) % len(hosts)]
    return following[hosts[number].index(position) % len(following)]
