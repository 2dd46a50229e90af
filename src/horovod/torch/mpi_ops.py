"""The operations of horovod.torch, at the path from which some programs import them."""

from horovod.common import basics
from horovod.common.basics import *  # noqa: F403
from horovod.common.basics import is_homogeneous
from horovod.common.exceptions import HorovodInternalError
from horovod.torch import _moving, _reducing
from horovod.torch._handles import poll, synchronize
from horovod.torch._moving import *  # noqa: F403
from horovod.torch._reducing import *  # noqa: F403

__all__ = ["HorovodInternalError", "is_homogeneous", "poll", "synchronize"]
__all__ += basics.__all__
__all__ += _moving.__all__
__all__ += _reducing.__all__
