"""The types of store, and the setting that MXNet reads for them."""

import os

_TYPES = ("local", "device", "dist_sync", "dist_sync_device")
_INSTEAD = {
    "dist_async": "Every rank makes every update, so none can run ahead: use 'dist_sync'.",
    "dist_async_device": "Every rank makes every update: use 'dist_sync_device'.",
    "nccl": "Use 'device', with tree=True for many GPUs.",
    "horovod": "Use 'dist_sync_device', or 'device' with a DistributedOptimizer.",
}


def type_of(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A store's type is a string, not {type(name).__name__}.")
    kind = name.strip().lower()
    kind = "dist_sync_device" if kind == "dist_device_sync" else kind  # MXNet has both spellings.
    if kind not in _TYPES:
        advice = _INSTEAD.get(kind, f"The types are {', '.join(_TYPES)}.")
        raise ValueError(f"There is no store of type {name!r:.80}. {advice}")
    return kind


def tree_by_default() -> bool:
    text = os.environ.get("MXNET_KVSTORE_USETREE", "").strip().lower()
    if text not in ("", "0", "1", "false", "true"):
        raise ValueError(f"MXNET_KVSTORE_USETREE is {text[:80]!r}, but must be 0 or 1.")
    return text in ("1", "true")
