"""The actor that is one rank."""

import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

import ray

from horovod.ray import ray_logger
from roundel._adapter.runtime import describe_error, leave

__all__ = ["BaseHorovodWorker"]


class BaseHorovodWorker:
    """Holds a rank's environment and its executable."""

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.executable: Any = None
        self.update_env_vars({"HOROVOD_RANK": world_rank, "HOROVOD_SIZE": world_size})

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, Any]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Any = None,
        executable_kwargs: Any = None,
    ) -> None:
        if executable_cls is not None:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], Any]) -> Any:
        return func(self.executable)


class Rank(BaseHorovodWorker):
    """A worker with the further methods that `RayExecutor` calls."""

    def location(self) -> tuple[str, str, list[Any]]:
        return self.node_id(), self.hostname(), self.get_gpu_ids()

    def set_next_job(self, env_vars: Mapping[str, Any]) -> None:
        """Make the next `init()` join the job that `env_vars` describe."""
        leave("was told to start again")
        self.update_env_vars(env_vars)

    def run_with_peers(self, func: Callable[["Rank"], Any], mailbox: Any) -> Any:
        """Run this rank's part of a call that all ranks make."""
        ray_logger._mailbox = mailbox
        try:
            return func(self)
        except BaseException as error:
            # An actor outlives its error, and the other ranks would wait for it for ever.
            leave(describe_error(error))
            raise
        finally:
            ray_logger._mailbox = None
