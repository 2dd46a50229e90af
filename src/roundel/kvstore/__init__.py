"""MXNet's KVStore for tensors and NumPy arrays: push gradients, pull weights, with no servers."""

from roundel._collectives.process_set import ProcessSet, global_process_set
from roundel.kvstore._store import KVStore

__all__ = ["KVStore", "create"]


def create(
    name: str = "local",
    *,
    tree: bool | None = None,
    master_weights: bool = True,
    check_every: int = 100,
    process_set: ProcessSet = global_process_set,
) -> KVStore:
    """Make a store of the type `name`.

    `local` sums one process's arrays in host memory, and `device` on the device of each key's
    first value. `dist_sync` and `dist_sync_device` go on to sum over the ranks of `process_set`,
    and call `roundel.init()` if the program has not.

    Args:
        tree: Sum over devices in pairs, along their direct links. It changes only speed and
            rounding. The default is `MXNET_KVSTORE_USETREE`, or false.
        master_weights: Keep, sum and update float16 and bfloat16 values in float32.
        check_every: Pushes of a key between comparisons of the ranks' stored values; 0 for none.

    Raises:
        ValueError: If `name` is none of those types.

    Example:
        >>> store = roundel.kvstore.create("dist_sync")
        >>> store.init("weight", torch.zeros(3))
        >>> store.pushpull("weight", torch.ones(3), out=(total := torch.empty(3)))
    """
    return KVStore(
        name,
        tree=tree,
        master_weights=master_weights,
        check_every=check_every,
        process_set=process_set,
    )
