"""Elastic jobs under the real launchers."""

import json
import sys

import pytest

import horovod
from tests.elastic.training import check
from tests.support.launcher import Launcher, is_gone, wait_until

PROGRAM = """
import json, os, signal, roundel
from tests.elastic.training import train, worker

def trouble(state):
    if (state.steps, worker()) == (3, 0):
        os.kill(os.getpid(), signal.SIGKILL)

result = train(lambda state: True, trouble, "horovod")
with open(f"result{roundel.rank()}", "w") as file:
    json.dump(result, file)
"""


def test_horovodrun_with_a_discovery_script_survives_rank_0(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    words = ["horovodrun", "-np", 2, "--host-discovery-script", "echo localhost:2"]
    job = Launcher([*words, sys.executable, "train.py"], tmp_path)
    try:
        wait_until(lambda: "killed by SIGKILL" in job.stderr or is_gone(job.pid), 200)
        tree = job.tree()
        job.succeed()
    finally:
        job.kill()
    results = [json.loads((tmp_path / f"result{rank}").read_text()) for rank in range(2)]
    check(results)
    assert [result["worker"] for result in results] == [1, 2]
    assert all(map(is_gone, tree))


@pytest.mark.long
def test_horovod_run_returns_the_last_generations_results():
    def work():
        import os

        import horovod.torch as hvd

        hvd.init()

        @hvd.elastic.run
        def loop(state):
            if os.environ["HOROVOD_RANK"] == "0":
                os._exit(1)
            state.commit()
            return os.environ["HOROVOD_RANK"], hvd.size()

        return loop(hvd.elastic.TorchState())

    assert horovod.run(work, num_proc=2, min_num_proc=1, cooldown_range=(99, 99)) == [("1", 1)]


@pytest.mark.parametrize(
    ("script", "words"),
    [("exit 3", "exited with status 3"), ("echo a:many", "line 1"), ("yes", "more than 4 MB")],
)
def test_a_bad_discovery_script_is_refused_at_once(tmp_path, script, words):
    job = Launcher(
        ["roundel", "run", "-np", 1, "--host-discovery-script", script, "true"], tmp_path
    )
    assert job.wait() == 2 and words in job.stderr
