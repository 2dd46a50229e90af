"""The flags that `roundel run` and `horovodrun` share, and running a job from them."""

import argparse
import math
import os
import shlex
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundel._launch import api, commands, hosts, output
from roundel._launch.options import Elasticity, LaunchError, Options, UsageError


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most and value != math.inf:
                return value
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        wanted += f" of at least {least}" if most == math.inf else f" from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text[:40]!r}")

    return convert


def _stop_at_the_command(parser: argparse.ArgumentParser) -> None:
    """argparse would read the command's own flags too, and refuse those that it finds ambiguous."""
    parse = parser.parse_known_args

    def parse_known_args(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        words, at = list(sys.argv[1:] if args is None else args), 0
        takes = {
            flag: action.nargs if isinstance(action.nargs, int) else 1
            for action in parser._actions
            for flag in action.option_strings
        }
        while at < len(words) and words[at].startswith("-") and words[at] != "--":
            abbreviated = (count for flag, count in takes.items() if flag.startswith(words[at]))
            at += 1 + takes.get(words[at], next(abbreviated, 0))
        given, unknown = parse(words[:at], namespace)
        given.command = words[at + (words[at : at + 1] == ["--"]) :]
        return given, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


def add_shared(parser: argparse.ArgumentParser) -> None:
    _stop_at_the_command(parser)
    count, seconds = number(int, 1, hosts.MAX_RANKS), number(float, 0.001, 10**7)
    add = parser.add_argument
    add(
        "-np",
        "--num-proc",
        "--np",
        type=count,
        metavar="N",
        help="how many ranks to start (default: one for each slot of the hosts)",
    )
    add(
        "--start-timeout",
        type=seconds,
        metavar="SECONDS",
        help="how long a host may take to answer (30), and a rank to reach init() (600)",
    )
    add(
        "--stop-timeout",
        type=seconds,
        default=Options.stop_timeout,
        metavar="SECONDS",
        help="how long ranks may take to end after a signal, before they are killed (30)",
    )
    add(
        "--output-filename",
        metavar="FOLDER",
        help="also write each rank's output to FOLDER/rank.N/stdout and stderr",
    )
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="start each line of output with the time",
    )
    add("--timeline-filename", metavar="FILE", help="write a Perfetto trace of all ranks to FILE")
    add("--verbose", action="store_true", help="say what the launcher does")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND ...", help="what each rank runs")

    group = parser.add_argument_group("hosts")
    add = group.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="where to start ranks (default: here)")
    add("-hostfile", "--hostfile", metavar="FILE", help="a file with a host on each line")
    add(
        "--host-discovery-script",
        metavar="SCRIPT",
        help="for an elastic job, a command that prints the hosts available now",
    )
    add = group.add_argument
    add("-p", "--ssh-port", type=number(int, 1, 65535), metavar="PORT", help="the hosts' ssh port")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key for ssh")
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        metavar="NAME",
        help="the interface between hosts; with several, each host takes the first that it has "
        "(default: the one that routes to the others)",
    )

    add(
        "--mpi-args",
        type=shlex.split,
        metavar="WORDS",
        help='with --mpi, more flags for mpirun, as in --mpi-args="--oversubscribe"',
    )

    add = parser.add_argument_group("elastic training").add_argument
    add("--min-np", "--min-num-proc", type=count, metavar="N", help="the fewest ranks to train on")
    add("--max-np", "--max-num-proc", type=count, metavar="N", help="the most ranks to train on")
    add(
        "--slots-per-host",
        type=count,
        metavar="N",
        help="the slots of a host that the discovery script gives no count",
    )
    add(
        "--elastic-timeout",
        type=seconds,
        metavar="SECONDS",
        help="how long to wait for enough ranks (600)",
    )
    add(
        "--reset-limit",
        type=number(int, 0),
        metavar="N",
        help="how often the job may regroup before it gives up (no limit)",
    )
    add(
        "--blacklist-cooldown-range",
        type=number(float, 0),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="how many seconds a host that failed is left out",
    )


def to_options(given: argparse.Namespace, settings: Mapping[str, object], **more: Any) -> Options:
    """`settings` and `more` come from the flags that the two commands do not share."""
    settings = {
        "start_timeout": given.start_timeout,
        "elastic_timeout": given.elastic_timeout,
        "timeline": given.timeline_filename,
        "gloo_iface": given.network_interface and ",".join(given.network_interface),
        **settings,
    }
    if given.ssh_identity_file and not os.path.exists(os.path.expanduser(given.ssh_identity_file)):
        raise UsageError(f"The ssh identity file {given.ssh_identity_file} does not exist.")
    more.setdefault("mpi_args", given.mpi_args or ())
    return Options(
        ranks=given.num_proc,
        hosts=hosts.from_arguments(given.hosts, given.hostfile),
        elasticity=_elasticity(given),
        settings={name: value for name, value in settings.items() if value is not None},
        stop_timeout=given.stop_timeout,
        ssh_port=given.ssh_port,
        ssh_identity_file=given.ssh_identity_file,
        timestamps=given.prefix_output_with_timestamp,
        output_directory=given.output_filename,
        verbose=given.verbose,
        **more,
    )


def _elasticity(given: argparse.Namespace) -> Elasticity | None:
    if not (given.min_np or given.max_np or given.host_discovery_script):
        return None
    sizes = [size for size in (given.min_np, given.num_proc, given.max_np) if size]
    if sizes != sorted(sizes):
        raise UsageError("--min-np, -np and --max-np must be in rising order.")
    cooldown = given.blacklist_cooldown_range
    if cooldown and cooldown[0] > cooldown[1]:
        raise UsageError("--blacklist-cooldown-range takes the lower number first.")
    return Elasticity(
        min_ranks=given.min_np,
        max_ranks=given.max_np,
        discovery_script=given.host_discovery_script,
        slots_per_host=given.slots_per_host,
        reset_limit=given.reset_limit,
        cooldown_range=cooldown and (cooldown[0], cooldown[1]),
    )


def launch(program: str, command: Sequence[str], options: Callable[[], Options]) -> int:
    """Run `command`, print why it failed if it did, and return the exit status."""
    try:
        if not command:
            raise UsageError("Give the command that each rank runs, as in: python train.py")
        api.run_command(commands.runnable(command), options())
    except LaunchError as error:
        if error.interrupted_by != signal.SIGPIPE:  # `| head` has seen enough.
            output.print_error(f"{program}: {error}", timeout=0 if error.interrupted_by else 2)
        return error.status
    return 0
