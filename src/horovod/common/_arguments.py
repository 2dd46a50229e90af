"""Arguments that every framework's adapter reads alike."""

from horovod.common.basics import Average, Sum
from roundel._collectives.ops import Op


def resolve_op(average: bool | None, op: Op | None) -> Op:
    """The reduction that a call asks for, through `op` or through the older `average`."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError(
            f"Both average={average!r:.80} and op={op!r:.80} were given. Pass only op."
        )
    return Average if average else Sum
