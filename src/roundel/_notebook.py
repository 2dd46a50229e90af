"""Starting a job from a running Python program, such as a notebook."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    ranks: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> list[T]:
    """Run `function` on `ranks` new processes of this host, and return its results by rank.

    The function calls `roundel.init()` or `init_process_group` itself, as a script would. The
    processes are started afresh and not forked, so this process may already have used CUDA. The
    function, its arguments and the globals that it uses are pickled by value, so it may be defined
    in a notebook. What the ranks print appears here, and an interrupt ends them.

    Args:
        function: What each rank runs. Its result must be picklable.
        ranks: How many processes to start.
        args: Positional arguments, of which each rank gets a copy.
        kwargs: Keyword arguments, likewise.

    Raises:
        RoundelError: If a rank fails, with the traceback of the first cause.

    Example:
        ```python
        def add_ranks():
            roundel.init()
            return roundel.allreduce(torch.tensor(roundel.rank()), op=roundel.Sum).item()


        roundel.launch(add_ranks, 3)  # [3, 3, 3]
        ```
    """
    from roundel._launch import api, hosts, options  # Ranks have no use for the launcher.

    if isinstance(ranks, bool) or not 1 <= operator.index(ranks) <= hosts.MAX_RANKS:
        raise ValueError(f"launch: ranks must be from 1 to {hosts.MAX_RANKS:,}, not {ranks}.")
    return api.run_function(function, args, kwargs, options=options.Options(ranks=int(ranks)))
