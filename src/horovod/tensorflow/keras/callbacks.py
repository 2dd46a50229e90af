"""The callbacks of horovod.keras, under their other name."""

from horovod.keras.callbacks import *  # noqa: F403
from horovod.keras.callbacks import __all__ as __all__
