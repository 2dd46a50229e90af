"""The flags of `horovodrun`, and what each becomes."""

import argparse
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from horovod.runner import _config
from horovod.runner._installation import HOROVOD_VERSION
from roundel._adapter import launcher

_LEVELS = ", ".join(launcher.LOG_LEVELS).upper()


def _level(text: str) -> str:
    if text.lower() not in launcher.LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"must be one of {_LEVELS}, not {text[:40]!r}")
    return text.upper()


_AMOUNT, _COUNT = launcher.number(float, 0), launcher.number(int, 0)
_NOT_TUNED = "there is no timer or buffer to tune"


@dataclass(frozen=True)
class _Flag:
    name: str
    kind: Callable[[str], Any]  # `bool` makes a switch, with a --no- form.
    key: str | None  # In the config file.
    text: str  # Its help; or, without a `setting`, why it has no effect.
    setting: str | None = None
    convert: Callable[[Any], object] = lambda value: value

    @property
    def dest(self) -> str:
        return self.name.replace("-", "_")


_FLAGS = [
    _Flag(
        "fusion-threshold-mb", _AMOUNT, "params.fusion_threshold_mb",
        "the most megabytes that are reduced together (128)",
        "fusion_threshold", lambda megabytes: int(megabytes * 2**20),
    ),
    _Flag(
        "hierarchical-allreduce", bool, "params.hierarchical_allreduce",
        "reduce inside each host first (the default for CPU tensors)", "hierarchical_allreduce",
    ),
    _Flag(
        "hierarchical-allgather", bool, "params.hierarchical_allgather",
        "gather inside each host first (as for allreduce)", "hierarchical_allgather",
    ),
    _Flag(
        "timeline-mark-cycles", bool, "timeline.mark_cycles",
        "mark each pass through the transport in the timeline", "timeline_mark_cycles",
    ),
    _Flag(
        "stall-check", bool, "stall_check.enabled", "warn when ranks wait long for another (on)",
        "stall_check_disable", lambda enabled: not enabled,
    ),
    _Flag(
        "stall-check-warning-time-seconds", _AMOUNT, "stall_check.warning_time_seconds",
        "how long a wait lasts before the warning (60)", "stall_check_time_seconds",
    ),
    _Flag(
        "stall-check-shutdown-time-seconds", _AMOUNT, "stall_check.shutdown_time_seconds",
        "how long a wait lasts before it is an error (0, never)", "stall_shutdown_time_seconds",
    ),
    _Flag(
        "gloo-timeout-seconds", launcher.number(float, 0.1),
        "library_options.gloo_timeout_seconds",
        "how long a rank may give no sign of life (30)", "peer_timeout",
    ),
    _Flag("log-level", _level, "logging.level", _LEVELS, "log_level"),
    _Flag("cycle-time-ms", _AMOUNT, "params.cycle_time_ms", "operations start without a timer"),
    _Flag("cache-capacity", _COUNT, "params.cache_capacity", "the cache needs no size"),
    _Flag("torus-allreduce", bool, "params.torus_allreduce", "see --hierarchical-allreduce"),
    _Flag("autotune", bool, "autotune.enabled", _NOT_TUNED),
    _Flag("autotune-log-file", str, "autotune.log_file", _NOT_TUNED),
    _Flag("autotune-warmup-samples", _COUNT, "autotune.warmup_samples", _NOT_TUNED),
    _Flag("autotune-steps-per-sample", _COUNT, "autotune.steps_per_sample", _NOT_TUNED),
    _Flag("autotune-bayes-opt-max-samples", _COUNT, "autotune.bayes_opt_max_samples", _NOT_TUNED),
    _Flag(
        "autotune-gaussian-process-noise", _AMOUNT, "autotune.gaussian_process_noise", _NOT_TUNED
    ),
    _Flag(
        "mpi-threads-disable", bool, "library_options.mpi_threads_disable",
        "MPI is called from any thread, when it is used at all",
    ),
    _Flag(
        "num-nccl-streams", _COUNT, "library_options.num_nccl_streams",
        "each process set has its own stream",
    ),
    _Flag(
        "thread-affinity", str, "library_options.thread_affinity",
        "the thread that waits does the work",
    ),
    _Flag("tcp", bool, None, "Gloo always uses TCP, and MPI takes --mpi-args"),
    _Flag("disable-cache", bool, None, "nothing is kept between launches"),
]  # fmt: skip


def _controller(text: str) -> str:
    if text.lower() not in ("gloo", "mpi", "js", "jsrun"):
        raise argparse.ArgumentTypeError(f"must be gloo or mpi, not {text[:40]!r}")
    return text.lower()


_CONFIG_KEYS: dict[str, tuple[str, Callable[[str], Any]]] = {
    **{flag.key: (flag.dest, flag.kind) for flag in _FLAGS if flag.key},
    "controller": ("controller", _controller),
    "timeline.filename": ("timeline_filename", str),
    "logging.with_timestamp": ("log_time", bool),
    "logging.hide_timestamp": ("log_hide_time", bool),
}


def build_parser(*, exit_on_error: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        description="Start a command on every rank of a job. This is Roundel's launcher, with "
        "Horovod's flags.",
        usage="%(prog)s -np N [-H HOST:SLOTS,...] [options] COMMAND ...",
        exit_on_error=exit_on_error,
    )
    add = parser.add_argument
    add("-v", "--version", action="version", version=HOROVOD_VERSION)
    add("-cb", "--check-build", action="store_true", help="show what is available, and exit")
    add("--config-file", metavar="FILE", help="a YAML file of settings; flags win over it")
    launcher.add_shared(parser)

    group = parser.add_argument_group("controller")
    add = group.add_mutually_exclusive_group().add_argument
    for name, text in {
        "gloo": "start ranks over ssh, and send data between hosts over Gloo (the default)",
        "mpi": "start ranks with mpirun, and send data between hosts over MPI (needs mpi4py)",
        "jsrun": "no effect: ranks are started over ssh",
    }.items():
        add(f"--{name}", dest="controller", action="store_const", const=name, help=text)
    group.add_argument(
        "--binding-args", type=shlex.split, metavar="WORDS", help="with --mpi, as --mpi-args"
    )

    used = parser.add_argument_group("tuning and diagnostics")
    unused = parser.add_argument_group("accepted, but without effect")
    for flag in _FLAGS:
        how: dict[str, Any] = {"type": flag.kind, "metavar": "VALUE"}
        if flag.kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        (used if flag.setting else unused).add_argument(f"--{flag.name}", help=flag.text, **how)
    for names, shown, text in [
        (["--log-with-timestamp", "--no-log-hide-timestamp"], True, "put the time in log lines"),
        (["--log-without-timestamp", "--log-hide-timestamp"], False, "leave it out (the default)"),
    ]:
        used.add_argument(*names, dest="log_time", action="store_const", const=shown, help=text)
    parser.set_defaults(log_hide_time=None)
    return parser


def to_options(given: argparse.Namespace) -> launcher.Options:
    """The job that the flags and the config file ask for. What has no effect gets a line."""
    if given.config_file is not None:
        for dest, value in _config.read(given.config_file, _CONFIG_KEYS, _say).items():
            if getattr(given, dest) is None:
                setattr(given, dest, value)
    settings: dict[str, object] = {}
    for flag in _FLAGS:
        value = getattr(given, flag.dest)
        if value is not None and flag.setting:
            settings[flag.setting] = flag.convert(value)
        elif value is not None and value is not False:
            _say(f"--{flag.name} has no effect in Roundel: {flag.text}.")
    settings["log_hide_time"] = (
        given.log_hide_time if given.log_time is None else not given.log_time
    )

    mpi_args = [*(given.binding_args or ()), *(given.mpi_args or ())]
    if given.controller in ("js", "jsrun"):
        _say("--jsrun has no effect in Roundel: ranks are started over ssh.")
    elif given.controller == "mpi" and (problem := launcher.why_no_mpi()):
        _say(f"--mpi has no effect, since {problem}: Gloo carries the data between hosts.")
        settings["controller"] = "gloo"
    elif given.controller:
        settings["controller"] = given.controller
    options = launcher.to_options(
        given, settings, mpi_args=mpi_args, tag="[{rank}]<{stream}>:", torch_variables=False
    )
    if mpi_args and options.resolved_settings().controller != "mpi":
        _say("--mpi-args and --binding-args have no effect without --mpi.")
    return options


def _say(text: str) -> None:
    print(f"horovodrun: {text}", file=sys.stderr)
