"""Launches two ranks on this host, as a user would, and checks what they compute."""

import faulthandler
import os
from collections.abc import Iterator
from typing import Any

import torch

import roundel
from roundel._doctor.findings import Finding
from roundel._launch.api import run_function
from roundel._launch.options import LaunchError, Options

_SECONDS = 120
# The user's other settings are part of the test, but it must not overwrite a timeline.
_SETTINGS = {"start_timeout": _SECONDS, "timeline": "", "controller": "gloo", "elastic": False}


def _on_each_rank() -> dict[str, Any]:
    os.dup2(2, 1)  # What a library prints must not end up in the JSON.
    faulthandler.dump_traceback_later(_SECONDS, exit=True)  # A GPU can hang beyond any timeout.
    roundel.init()
    rank, wrong = roundel.rank(), []
    for device in dict.fromkeys([torch.device("cpu"), roundel.device()]):
        base = torch.arange(2**20 + 3, dtype=torch.float32, device=device)
        own = base * (rank + 1)
        outcomes = {
            "allreduce": (roundel.allreduce(own, op=roundel.Sum), base * 3),
            "allgather": (roundel.allgather(own[rank:]), torch.cat([base, base[1:] * 2])),
            "broadcast": (roundel.broadcast(own, 1), base * 2),
        }
        wrong += [f"{verb} on {device}" for verb, (a, b) in outcomes.items() if not a.equal(b)]
    result = {"rank": rank, "device": str(roundel.device()), "wrong": wrong}
    roundel.shutdown()
    return result


def two_ranks() -> Iterator[Finding]:
    advice = "Mend the findings above. For details, run your job with ROUNDEL_LOG_LEVEL=debug."
    try:
        ranks = run_function(_on_each_rank, options=Options(ranks=2, settings=_SETTINGS))
    except LaunchError as error:
        yield Finding("error", f"Two ranks could not run: {error}", advice)
        return
    if wrong := dict.fromkeys(what for rank in ranks for what in rank["wrong"]):
        yield Finding("error", f"Wrong results from {', '.join(wrong)}.", advice, {"ranks": ranks})
        return
    places = " and ".join(f"rank {rank['rank']} on {rank['device']}" for rank in ranks)
    text = f"allreduce, allgather and broadcast are right with {places}."
    yield Finding("ok", text, facts={"ranks": ranks})
