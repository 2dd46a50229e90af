"""Debuggers on any rank, and jobs that a notebook starts."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import roundel

RUN = ("roundel", "run")
BREAKPOINT = """
import os, roundel
rank = int(os.environ["RANK"])
if rank:
    breakpoint()
print("done", rank)
"""
PYTORCHS_BREAKPOINT = """
import roundel, torch.distributed as dist
dist.init_process_group("roundel")
mine = dist.get_rank() * 111
dist.breakpoint(rank=1)
print("done", dist.get_rank())
"""


@pytest.fixture(params=["terminal", "pipe"])
def keyboard(request):
    """The path that a launcher reads, and a function that types into it."""
    theirs, ours = os.openpty()[::-1] if request.param == "terminal" else os.pipe()
    yield f"/proc/{os.getpid()}/fd/{theirs}", lambda text: os.write(ours, text.encode())
    os.close(ours), os.close(theirs)


def test_ranks_that_stop_at_a_breakpoint_take_turns(launch, keyboard):
    path, type_in = keyboard
    job = launch(*RUN, "-np", 3, sys.executable, "-c", BREAKPOINT, stdin=path)
    job.wait_for("done 0")
    type_in("p 'rank', rank\np 'again', rank\nc\n" * 2)
    lines = job.succeed()
    for rank in (1, 2):
        own = " ".join(line for line in lines if line.startswith(f"[{rank}]"))
        assert own.count(f"('rank', {rank})") == own.count(f"('again', {rank})") == 1
        assert f"done {rank}" in own


@pytest.mark.parametrize(
    "keyboard", ["pipe", pytest.param("terminal", marks=pytest.mark.long)], indirect=True
)
def test_pytorchs_breakpoint_works_on_another_rank_than_0(launch, keyboard):
    path, type_in = keyboard
    job = launch(*RUN, "-np", 2, sys.executable, "-c", PYTORCHS_BREAKPOINT, stdin=path)
    type_in("up\np mine\nc\n")
    output = "\n".join(job.succeed())
    assert "(Pdb) 111" in output and "done 0" in output and "done 1" in output


def test_launch_runs_a_closure_in_which_both_interfaces_work():
    scale = torch.tensor(10)

    def work(base, *, offset):
        dist.init_process_group("roundel")
        roundel.init()
        dist.all_reduce(total := scale * (dist.get_rank() + base))
        return total.item() + offset, roundel.rank()

    assert roundel.launch(work, 2, [1], {"offset": 4}) == [(34, 0), (34, 1)]


def test_launch_raises_the_first_cause_with_its_traceback():
    with pytest.raises(roundel.RoundelError, match=r"(?s)rank 1 .*ZeroDivisionError"):
        roundel.launch(lambda: 1 / (int(os.environ["RANK"]) - 1), 2)


@pytest.mark.parametrize("ranks", [0, -1, True, 10**6])
def test_launch_refuses_a_count_that_is_no_job(ranks):
    with pytest.raises(ValueError, match="ranks must be from 1"):
        roundel.launch(print, ranks)
