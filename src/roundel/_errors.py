"""Roundel's exceptions, and the wording that their messages share."""

from collections.abc import Iterable, Mapping


class RoundelError(RuntimeError):
    """An operation between ranks could not be completed. Roundel's own errors derive from it.

    A bad argument is instead a `ValueError` or a `TypeError`, on the rank that gave it.
    """


class MismatchError(RoundelError):
    """Ranks disagree about an operation. Every rank gets it, and the job stays usable."""


class PeerLostError(RoundelError):
    """Another rank exited, was killed, froze or became unreachable. Only elastic jobs go on."""


class DeadlockError(RoundelError):
    """Every rank waits for something that no other will do, or the stall limit passed."""


class StartupError(RoundelError):
    """The ranks could not find or reach each other."""


class NotInitializedError(RoundelError, ValueError):
    """The call needs a running job, and this process has none."""


class HostsUpdatedInterrupt(RuntimeError):
    """Workers of an elastic job have come or gone. With `skip_sync`, none has come."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell a set of ranks: "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spelled = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)
    return f"rank {spelled}" if len(ordered) == 1 else f"ranks {spelled}"


def by_rank(values: Mapping[int, object]) -> str:
    """An indented table of each rank's value, with one line for the ranks that agree."""
    holders: dict[str, list[int]] = {}
    for rank in sorted(values):
        holders.setdefault(str(values[rank]), []).append(rank)
    rows = [(name_ranks(ranks) + ":", text) for text, ranks in holders.items()]
    width = max(len(who) for who, _ in rows)
    return "\n".join(f"  {who:<{width}} {text}" for who, text in rows)
