"""Direct operations: those that the native core can run from start to end in one call.

Where a group's ranks share one segment, that call compares their keys and digests beside the first
data, so agreement takes no round trip of its own. If they differ it writes nothing, and the ranks
go on as after any other comparison that failed. So each rank may choose the direct way or not.
"""

import functools
import math

from roundel._engine.request import Spec
from roundel._kernels import native
from roundel._kernels.reduction import Reduction


@functools.lru_cache(maxsize=1024)
def direct_call(spec: Spec, ranks: tuple[int, ...]) -> bytes | None:
    """The call that runs `spec` among `ranks`, if there is one."""
    if {device for _, _, device in spec.forms} != {"cpu"} or None in spec.forms[0][0]:
        return None
    lengths = [math.prod(shape) for shape, _, _ in spec.forms]  # type: ignore[arg-type]
    dtypes = [dtype for _, dtype, _ in spec.forms]
    if spec.kind == "allreduce":
        if spec.op == "adasum" or len(set(dtypes)) > 1 or dtypes[0] not in native.DTYPES:
            return None
        how = Reduction.of(spec.op, len(ranks), spec.prescale, spec.postscale)
        reduction = native.reduction(how, dtypes[0], spec.result or dtypes[0])
        return native.call("allreduce", lengths, reduction)
    nbytes = [length * dtype.itemsize for length, dtype in zip(lengths, dtypes, strict=True)]
    if spec.kind == "broadcast":
        return native.call("broadcast", nbytes, root=ranks.index(spec.root))
    if spec.kind == "allgather" and len(nbytes) == 1 and not spec.rows:
        even = (spec.forms[0][0][0] or 0) % len(ranks) == 0
        return native.call("allgather", [nbytes[0] // len(ranks)]) if even else None
    return None
