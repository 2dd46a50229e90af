"""`roundel top`: what each rank of a running job is doing."""

import argparse
import json
import os
import sys
import time
from typing import Any

from rich.console import Console

from roundel._health.monitoring import top_socket
from roundel._tables import print_table, printable

_REFRESH_SECONDS = 2.0
_COLUMNS = ["rank", "host", "steps", "steps/s", "own ms", "now"]
_FIGURES = [("steps", "{}"), ("steps_per_second", "{:.2f}"), ("own_ms", "{:.1f}")]

Jobs = dict[str, list[dict[str, Any]] | None]  # The ranks of each, or None if none answered.


def register(commands: Any) -> None:
    about = "show what each rank of your jobs on this host is doing"
    parser = commands.add_parser("top", help=about, description=about.capitalize() + ".")
    parser.add_argument("--job", metavar="ID", help="show only this job")
    parser.add_argument("--stack", type=int, metavar="RANK", help="add this rank's stack, and exit")
    parser.add_argument("--once", action="store_true", help="print once, even on a terminal")
    parser.add_argument("--json", action="store_true", help="print JSON once, instead of tables")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    once = arguments.once or arguments.stack is not None or not sys.stdout.isatty()
    try:
        jobs = _look(arguments.job, arguments.stack)
        if arguments.json:
            print(json.dumps(jobs, indent=2))
        elif once:
            _show(jobs)
        while not (once or arguments.json):
            Console().clear()
            _show(jobs)
            time.sleep(_REFRESH_SECONDS)
            jobs = _look(arguments.job, None)
    except (OSError, LookupError) as error:
        print(f"roundel top: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0
    return 0 if any(jobs.values()) else 1


def _look(wanted: str | None, stack: int | None) -> Jobs:
    found = top_socket.find_jobs()
    if not found:
        raise LookupError("no job of yours is running on this host, or in this container.")
    if wanted is not None and wanted not in found:
        raise LookupError(f"you have no job {wanted} on this host. Yours are: {', '.join(found)}.")
    names = list(found) if wanted is None else [wanted]
    jobs: Jobs = {name: top_socket.ask(name, found[name], {"stack": stack}) for name in names}
    size = max(len(ranks or ()) for ranks in jobs.values())
    if size and stack is not None and not 0 <= stack < size:
        raise LookupError(f"there is no rank {stack}: the ranks are 0 to {size - 1}.")
    return jobs


def _show(jobs: Jobs) -> None:
    for name, ranks in jobs.items():
        if not ranks:
            print(f"Job {name}: none of its ranks on this host answers.")
            continue
        print_table(f"Job {name}", _COLUMNS, map(_row, ranks), words=["host", "now"])
        for status in ranks:
            if stack := status.get("stack"):
                print(f"Rank {status['rank']} is here:")
                print("\n".join(f"  {printable(line)}" for line in stack.splitlines()))


def _row(status: dict[str, Any]) -> list[object]:
    figures = [
        "" if status.get(key) is None else form.format(status[key]) for key, form in _FIGURES
    ]
    return [status["rank"], status["host"], *figures, _doing(status)]


def _doing(status: dict[str, Any]) -> str:
    if not status["answered"]:
        return "does not answer"
    place = os.path.basename(status["line"].partition(": ")[0])  # The file and the line's number.
    if not status["waits_in"]:
        return f"runs {place}"
    late = f" for {status['waits_for']}" if status["waits_for"] else ""
    return f"waits{late} in {status['waits_in']} at {place}"
