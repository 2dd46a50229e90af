"""Subsets of the job's ranks."""

import operator
from collections.abc import Iterable
from typing import Any

from roundel._engine.engine import Engine
from roundel._errors import NotInitializedError, name_ranks


def not_initialized(what: str) -> NotInitializedError:
    return NotInitializedError(f"{what} needs a running job: call init() first.")


class ProcessSet:
    """Some of the job's ranks, which can run collectives among themselves.

    A set can be used once every rank of the job has given it to `init` or `add_process_set`. Its
    methods never communicate.

    Args:
        ranks_or_comm: The ranks, or an mpi4py communicator.

    Attributes:
        ranks: The members, in rising order.
        process_set_id: A number while the set is in use, and None otherwise.
        mpi_comm: The communicator that it was made from, if any.

    Raises:
        ValueError: From its methods, while the set is not in use.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        self.process_set_id: int | None = None
        self._engine: Engine | None = None
        if hasattr(ranks_or_comm, "Get_rank"):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"A process set is made from ranks or a communicator, not {ranks_or_comm!r:.80}."
            ) from None

    def size(self) -> int:
        """How many ranks it has."""
        if self.process_set_id is None or self.ranks is None:
            raise self._unusable("size()")
        return len(self.ranks)

    def rank(self) -> int:
        """This process's position among its ranks. A ValueError if it is not one of them."""
        return self._require("rank()").position

    def included(self) -> bool:
        """Whether this process is one of its ranks."""
        if self.process_set_id is None:
            raise self._unusable("included()")
        return self._engine is not None

    def _require(self, what: str) -> Engine:
        if self._engine is None:
            raise self._unusable(what)
        return self._engine

    def _unusable(self, what: str) -> ValueError:
        if global_process_set.process_set_id is None:
            return not_initialized(what)
        if self.process_set_id is None:
            return ValueError(f"{what}: {self} is not in use; pass it to add_process_set() first.")
        return ValueError(
            f"{what}: rank {global_process_set.rank()} is not in the process set of "
            f"{name_ranks(self.ranks or ())}. Make the call only where included() is true."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProcessSet":
        return self  # A copy of a model talks to the same ranks.

    def __reduce__(self) -> Any:
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,))

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
"""All ranks of the job."""
