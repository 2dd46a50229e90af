"""Launching from Python, as `horovod.run`."""

import argparse
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

__all__ = ["run"]

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Call `func(*args, **kwargs)` in a new process for each rank; return the results by rank.

    `func` calls `init()` itself. The other arguments mean what `horovodrun`'s flags do.

    Raises:
        ValueError: If the arguments do not describe a job.
        RuntimeError: If a rank fails, with the first cause and its traceback.
    """
    # Every rank imports this package, and must not load the launcher by doing so.
    from horovod.runner import _flags
    from roundel._adapter import launcher

    for old, value in {"np": np, "min_np": min_np, "max_np": max_np}.items():
        if value is not None:
            new = old.replace("np", "num_proc")
            warnings.warn(f"{old} is deprecated; use {new}.", DeprecationWarning, stacklevel=2)
    if use_gloo and use_mpi:
        raise ValueError("horovod.run: give use_gloo or use_mpi, not both.")
    interfaces = network_interfaces or network_interface
    values = {
        "num-proc": num_proc if np is None else np,
        "min-num-proc": min_num_proc if min_np is None else min_np,
        "max-num-proc": max_num_proc if max_np is None else max_np,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": interfaces
        if isinstance(interfaces, str | None)
        else ",".join(interfaces),
    }
    # Through the command's own parser, so that both check their input in the same way.
    words = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    words += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    switches = {"--verbose": verbose, "--gloo": use_gloo, "--mpi": use_mpi}
    words += [flag for flag, value in switches.items() if value]
    parser = _flags.build_parser(exit_on_error=False)
    try:
        options = _flags.to_options(parser.parse_args(words))
        return launcher.run_function(func, args, kwargs, options=options, executable=executable)
    except (argparse.ArgumentError, launcher.UsageError) as error:
        raise ValueError(f"horovod.run: {error}") from None
