"""The collectives between a store and its counterparts on the other ranks.

There is no server. Every rank holds every value, gets every sum, and makes the same update.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from roundel._collectives import sparse, start
from roundel._collectives.ops import Sum
from roundel._collectives.process_set import ProcessSet
from roundel._engine.engine import Engine
from roundel._training.checks import replicas
from roundel._training.options import Options as Reduction
from roundel.checkpoint import CheckpointError
from roundel.kvstore import _two_bit
from roundel.kvstore._entry import Entry, Key, Options

# For each element, an allgather of 2-bit codes receives a quarter of a byte from every other rank,
# and an allreduce of one-byte signs moves two bytes in all. Beyond this many ranks, that is less.
_MOST_RANKS_TO_GATHER = 8

_serial_numbers: "weakref.WeakKeyDictionary[Engine, Counter[str]]" = weakref.WeakKeyDictionary()


def serial_number(kind: str, process_set: ProcessSet) -> int:
    """Count things of one `kind`, so that those that ranks make in the same order pair up."""
    counts = _serial_numbers.setdefault(process_set._require(kind), Counter())
    counts[kind] += 1
    return counts[kind] - 1


class Peers:
    def __init__(self, how: Reduction) -> None:
        self.process_set = how.process_set
        self.name = f"kvstore {serial_number('kvstore', how.process_set)}"
        self._how = how
        self._pushes: Counter[Key] = Counter()

    @property
    def root(self) -> int:
        return self.process_set._require("kvstore").ranks[0]

    def broadcast(self, entries: Sequence[Entry]) -> None:
        """Give `entries` the first rank's values."""
        entries = sorted(entries, key=lambda entry: entry.key)
        start.broadcast(
            [entry.value.detach() for entry in entries],
            self.root,
            name=f"{self.name}, init",
            process_set=self.process_set,
            in_place=True,
            labels=tuple(f"key {entry.key!r}" for entry in entries),
            blocking=True,
        ).wait()

    def from_root(self, read: Callable[[], bytes]) -> bytes:
        """What `read` gives on the first rank. If it fails there, every rank raises."""
        data, failure = b"", None
        if self.process_set.rank() == 0:
            try:
                data = b"+" + read()
            except (OSError, CheckpointError) as error:  # The other ranks must get the error too.
                data, failure = b"-" + str(error).encode(errors="replace"), error
        (joined,), _ = start.allgather(
            [np.frombuffer(data, np.uint8)],
            name=f"{self.name}, load_optimizer_states",
            process_set=self.process_set,
            blocking=True,
        ).wait()
        data = joined[1:].tobytes()
        if joined[0] == ord("-"):
            raise failure or CheckpointError(f"On rank {self.root}, {data.decode()}")
        return data

    def barrier(self) -> None:
        start.barrier(name=self.name, process_set=self.process_set, blocking=True).wait()

    def reduce(
        self, entry: Entry, own: Tensor, options: Options, threshold: float | None, in_place: bool
    ) -> Callable[[], Tensor]:
        """Start combining `own` with the other ranks', and return the function that waits.

        Each key is an operation of its own, so ranks may order and group their pushes as they
        like. The engine fuses those that are in flight together.
        """
        process_set, name = self.process_set, f"{self.name}, key {entry.key!r}"
        context = self._context(entry, options, threshold)
        if threshold is not None:
            return self._reduce_signs(entry, own, threshold, name, context)
        # A rank in join() would miss the update, so no rank may be.
        if own.is_sparse:
            handle = sparse.allreduce(
                [own],
                op=self._how.op,
                name=name,
                process_set=process_set,
                under_join=None,
                context=context,
            )
        else:
            handle = start.allreduce(
                [own],
                op=self._how.op,
                name=name,
                compression=self._how.compression,
                process_set=process_set,
                in_place=in_place,
                under_join=None,
                context=context,
            )
        return lambda: handle.wait()[0]

    def _context(self, entry: Entry, options: Options, threshold: float | None) -> start.Context:
        """What the ranks must have in common, if their copies of `entry` are to stay equal."""
        earlier = self._pushes[entry.key]
        self._pushes[entry.key] += 1
        context: dict[str, int | str] = {
            "the number of earlier pushes": earlier,
            "the compression threshold": str(threshold),
            "the updater": "an optimizer or a function" if options else "none",
        }
        context |= {f"the option {k}": replicas.spell_option(v) for k, v in options.items()}
        if options and replicas.check_is_due(earlier, self._how.check_every):
            context["the stored array's checksum"] = f"{replicas.checksums([entry.value])[0]:08x}"
        return context

    def _reduce_signs(
        self, entry: Entry, own: Tensor, threshold: float, name: str, context: start.Context
    ) -> Callable[[], Tensor]:
        process_set, size = self.process_set, self.process_set.size()
        packet = _two_bit.packet_of(entry, 0, own, threshold)
        if size <= _MOST_RANKS_TO_GATHER:
            gathered = start.allgather(
                [packet[None]], name=name, process_set=process_set, context=context
            )
            return lambda: _two_bit.restore(
                entry, _two_bit.count(entry, gathered.wait()[0][0], threshold), threshold
            )
        totals = start.allreduce(
            [_two_bit.as_integers(_two_bit.count(entry, packet, threshold), size)],
            op=Sum,
            name=name,
            process_set=process_set,
            in_place=True,
            under_join=None,
            context=context,
        )
        return lambda: _two_bit.restore(entry, _two_bit.from_integers(totals.wait()[0]), threshold)
