"""Layers and helpers for models that span devices or ranks."""


def __getattr__(name):  # type: ignore[no-untyped-def]
    import importlib

    if not name.startswith("_"):
        for module in ("roundel.nn._devices", "roundel.nn._sharded"):
            try:
                return getattr(importlib.import_module(module), name)
            except (AttributeError, ModuleNotFoundError):
                pass
    raise AttributeError(name)
