"""Every setting, read from the environment: `ROUNDEL_X`, else `HOROVOD_X`."""

import dataclasses
import math
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

LOG_LEVELS = {"trace": 5, "debug": 10, "info": 20, "warning": 30, "error": 40, "fatal": 50}
SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_LONGEST_TIMEOUT = 2e6  # About 23 days. Sockets count milliseconds in 32 bits.
_OLDER_NAMES = {"peer_timeout": ["HOROVOD_GLOO_TIMEOUT_SECONDS"]}


def _within(default: Any, least: float, most: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (least, most)})


def _one_of(default: str, *others: str) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Settings:
    """A field `x` is the variable `ROUNDEL_X`. docs/settings.md describes them."""

    # Given by the launcher.
    rank: int | None = _within(None, 0)
    size: int | None = _within(None, 1)
    hostname: str | None = None
    gloo_rendezvous_addr: str | None = None
    gloo_rendezvous_port: int | None = _within(None, 1, 65535)
    elastic: bool = False

    # How data travels.
    controller: str = _one_of("gloo", "mpi")
    gloo_iface: str | None = None
    shared_memory: bool = True
    slot_bytes: int = _within(256 * 1024, 64, 2**30)
    chunk_bytes: int = _within(256 * 1024, 16, 2**30)
    isa: str = _one_of("auto", "avx512", "avx2", "portable")
    hierarchical_allreduce: bool | None = None
    hierarchical_allgather: bool | None = None
    gpu_algorithm: str = _one_of("auto", "nccl", "ordered")
    fusion_threshold: int = _within(128 * 2**20, 0)

    # How long to wait, in seconds.
    start_timeout: float = _within(600.0, 0.001)
    peer_timeout: float = _within(30.0, 0.1)
    elastic_timeout: float = _within(600.0, 0.001)
    stall_check_disable: bool = False
    stall_check_time_seconds: float = _within(60.0, 0)
    stall_shutdown_time_seconds: float = _within(0.0, 0)

    # What to show.
    log_level: str = _one_of("warning", "trace", "debug", "info", "error", "fatal")
    log_hide_time: bool = True
    debug: bool = False
    timeline: str | None = None
    timeline_mark_cycles: bool = False
    disable_nvtx_ranges: bool = False

    def __post_init__(self) -> None:
        for name in ("start_timeout", "peer_timeout", "elastic_timeout"):
            object.__setattr__(self, name, min(getattr(self, name), _LONGEST_TIMEOUT))

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        """Read the settings. A blank variable counts as unset; a bad one is a ValueError."""
        values = {}
        for item in dataclasses.fields(cls):
            names = [prefix + item.name.upper() for prefix in ("ROUNDEL_", "HOROVOD_")]
            for variable in names + _OLDER_NAMES.get(item.name, []):
                if text := environ.get(variable, "").strip():
                    values[item.name] = _parse(item, variable, text)
                    break
        return cls(**values)

    def shared(self) -> dict[str, object]:
        """The settings that shape the protocol, and so must be equal on every rank."""
        names = "controller slot_bytes chunk_bytes fusion_threshold"
        names += " hierarchical_allreduce hierarchical_allgather gpu_algorithm"
        return {name: getattr(self, name) for name in names.split()}


def _parse(item: "dataclasses.Field[Any]", variable: str, text: str) -> Any:
    kind: Any = (typing.get_args(item.type) or (item.type,))[0]
    if kind is bool:
        if text.lower() in SWITCH_WORDS:
            return SWITCH_WORDS[text.lower()]
        wanted = "0 or 1"
    elif choices := item.metadata.get("choices"):
        if text.lower() in choices:
            return text.lower()
        wanted = "one of " + ", ".join(choices)
    elif kind is str:
        return text
    else:
        least, most = item.metadata["range"]
        try:
            if least <= (number := kind(text)) <= most:
                return number
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        wanted += f" of at least {least}" if most == math.inf else f" from {least} to {most}"
    raise ValueError(f"{variable} is {text[:80]!r}, but must be {wanted}.")
