"""`roundel doctor`: whether this host is fit to train, and what to do if it is not."""

import argparse
import dataclasses
import json
from collections import Counter
from typing import Any

from roundel._tables import printable

_FORMAT = 1


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this host, its GPUs and the installation",
        description="Check versions, settings, shared memory, the network, MPI and the GPUs, copy "
        "data between each pair of GPUs, and run two ranks. The status is 1 if there is an error.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from roundel._doctor import examine

    findings = []
    for topic, found in examine():
        findings += [{"topic": topic, **dataclasses.asdict(finding)} for finding in found]
        if not arguments.json:
            print(topic)
            for finding in found:
                _say(finding.status, finding.text)
                _say("", finding.advice or "")
    counts = Counter(finding["status"] for finding in findings)
    if arguments.json:
        print(
            json.dumps(
                {"version": _FORMAT, "ok": not counts["error"], "findings": findings}, indent=2
            )
        )
    else:
        totals = [f"{counts[s] or 'no'} {s}{'s' * (counts[s] != 1)}" for s in ("error", "warning")]
        print(f"\nFound {' and '.join(totals)}.")
    return 1 if counts["error"] else 0


def _say(status: str, text: str) -> None:
    for line in text.splitlines():
        print(f"  {status:<8}{printable(line)}", flush=True)
        status = ""
