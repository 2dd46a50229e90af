"""The calls that a job makes before a rank leaves it."""

import subprocess
import sys

import torch

import roundel
from roundel._job import lifecycle


def test_the_last_calls_run_in_order_and_an_error_comes_after_leaving(ranks):
    def work():
        totals = []
        lifecycle.current_job("test").before_shutdown += [
            lambda: totals.append("first"),
            lambda: 1 / roundel.rank(),
            lambda: totals.append(roundel.allreduce(torch.ones(1), op="sum").item()),
        ]
        try:
            roundel.shutdown()
        except ZeroDivisionError:
            totals.append("raised")
        return totals, roundel.is_initialized()

    assert ranks(2).run(work) == [(["first", 2, "raised"], False), (["first", 2], False)]


def test_a_rank_that_fails_makes_no_last_calls(alone):
    calls = []
    lifecycle.current_job("test").before_shutdown.append(lambda: calls.append(1))
    lifecycle.leave("raised ValueError")
    assert not calls


def test_an_error_at_exit_fails_the_process_and_loses_no_output(tmp_path):
    program = """
import atexit
atexit.register(print, "an earlier handler")
import roundel
roundel.init()
roundel._job.lifecycle.current_job("test").before_shutdown.append(lambda: 1 / 0)
unclosed = open("result", "w")
unclosed.write("kept")
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    assert done.stdout == "an earlier handler\n" and (tmp_path / "result").read_text() == "kept"
