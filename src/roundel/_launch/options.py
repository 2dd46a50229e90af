"""What a job is asked to be, whether by `roundel run`, by `horovodrun` or from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from roundel._errors import RoundelError
from roundel._settings import Settings

TAG = "[{rank}] "


class LaunchError(RoundelError):
    """A job could not start, or failed. `status` is what the launcher exits with."""

    def __init__(self, message: str, status: int = 1, interrupted_by: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.interrupted_by = interrupted_by  # The signal that the launcher itself got.


class UsageError(LaunchError):
    """What was asked for is not a job that could run."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 2)


@dataclass(frozen=True)
class Elasticity:
    min_ranks: int | None = None
    max_ranks: int | None = None
    discovery_script: str | None = None
    slots_per_host: int | None = None  # For the hosts that the script gives no count.
    reset_limit: int | None = None
    cooldown_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Options:
    ranks: int | None = None  # None for one on every slot.
    hosts: Mapping[str, int] = field(default_factory=dict)  # Slots by name; empty for this host.
    elasticity: Elasticity | None = None
    # For the ranks, by the names of `Settings`' fields. They win over the environment.
    settings: Mapping[str, object] = field(default_factory=dict)
    torch_variables: bool = True  # RANK, MASTER_ADDR and the rest, for init_process_group.
    stop_timeout: float = 30.0  # Between asking ranks to end and killing them.

    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    mpi_args: Sequence[str] = ()

    tag: str = TAG  # Starts every line. It may use {rank} and {stream}.
    plain_rank_0: bool = False
    timestamps: bool = False
    output_directory: str | None = None
    verbose: bool = False

    def environment(self) -> dict[str, str]:
        """The launcher's own environment, with `settings` written into it."""
        return dict(os.environ) | as_variables(self.settings)

    def resolved_settings(self) -> Settings:
        """The settings as ranks will read them. A bad one is refused here, once."""
        try:
            return Settings.from_environment(self.environment())
        except ValueError as error:
            raise UsageError(str(error)) from None


def as_variables(settings: Mapping[str, object]) -> dict[str, str]:
    """Under both prefixes: old scripts read Horovod's, and Roundel's win over inherited ones."""
    return {
        prefix + name.upper(): str(int(value) if isinstance(value, bool) else value)
        for name, value in settings.items()
        for prefix in ("ROUNDEL_", "HOROVOD_")
    }
