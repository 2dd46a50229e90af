"""Train one model on many processes, GPUs and hosts.

The public names are listed in `_api`. They load when one is first used, so that the launcher, which
needs none of them, starts without importing PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from roundel import _debugger, _imports
from roundel._version import __version__ as __version__

if TYPE_CHECKING:
    from roundel._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in ("checkpoint", "elastic", "kvstore", "nn"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module(f"{__name__}._api")
            for key in ("__all__", *api.__all__):
                globals().setdefault(key, getattr(api, key))
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})


_imports.when_imported("pdb", _debugger.share_input)
_imports.when_imported(
    "torch.distributed", lambda _: importlib.import_module(f"{__name__}._c10d").register()
)
