"""Adding to another library's module without being the one who imports it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watch:
    """An entry of `sys.meta_path` that lets the usual finders do the work."""

    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True  # Python holds its import lock meanwhile.
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            spec.loader = _Loader(spec.loader, self._then)
        return spec


class _Loader:
    def __init__(self, loader: Any, then: Callable[[ModuleType], object]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)


def when_imported(name: str, then: Callable[[ModuleType], object]) -> None:
    """Call `then` with the module `name`: now if it has been imported, or else when it is."""
    if module := sys.modules.get(name):
        then(module)
    else:
        sys.meta_path.insert(0, _Watch(name, then))  # type: ignore[arg-type]
