"""Every script in `benchmarks/` still runs. The runs are tiny, so their times mean nothing."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.side_workers import ROOT, side_environment, side_python

pytestmark = pytest.mark.long

ON_RANKS = f"-m roundel run -np 2 {sys.executable}"
# The arguments of each run, and the start of a row of figures that it must print.
RUNS = {
    "-m benchmarks.control simulated 16": "store requests",
    "-m benchmarks.control real 16": "deadlock",
    "-m benchmarks.elastic --kills 1 --every 12": "torchrun:",
    "-m benchmarks.hosts allreduce --ranks 1": "Roundel, int4",
    "-m benchmarks.hosts scaling --ranks 1 --step 0.1 --turns 1 --only int8": "hierarchical, int8",
    "-m benchmarks.hosts train --task mlp --steps 45 --rate 1gbit --plot {}/loss.png": "DiLoCo",
    "-m benchmarks.loss compare mlp gpt-tiny --steps 40 --seeds 0": "DiLoCo, int4",
    "-m benchmarks.loss sweep convnet --steps 40 --seeds 0 --rates 1 --momenta 0": "rate 1.0",
    "-m benchmarks.sharding --ranks 1 --model deep --turns 1": "FSDP2",
    "-m benchmarks.vocabulary --words 101 --width 8 --tokens 64 --turns 1": "64",
    "-m benchmarks.watchdog": "three hosts, a deadlock",
    f"{ON_RANKS} -m benchmarks.horovod_calls": "hvd.broadcast_",
    f"{ON_RANKS} -m benchmarks.keras_step --widths 8 --steps 2 --turns 1": "mirrored strategy",
    f"{ON_RANKS} -m benchmarks.sync_batch_norm": "channels_last",
    f"{ON_RANKS} -m benchmarks.tensorflow_calls --tensors 3 --turns 1": "named / grouped",
}


def output_of(python, arguments, cwd=ROOT):
    command = [python, *arguments.split()]
    done = subprocess.run(command, cwd=cwd, env=side_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("arguments", RUNS, ids=lambda line: line.split("benchmarks.")[1][:16])
def test_a_script_prints_its_figures(arguments, tmp_path):
    assert re.search(
        rf"{RUNS[arguments]}.*\d", output_of(sys.executable, arguments.format(tmp_path))
    )


def test_the_kvstore_benchmark_runs_beside_mxnet():
    table = output_of(side_python("mxnet"), "benchmarks/kvstore.py --turns 1")
    assert len(re.findall(r"MXNet dist_sync.*1\.0x", table)) == 5


def test_the_plot_is_drawn_from_the_record(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/scaling.json", tmp_path / "docs")
    output_of(sys.executable, "benchmarks/plot.py", cwd=tmp_path)
    assert (tmp_path / "docs/scaling.png").read_bytes().startswith(b"\x89PNG")


def test_no_script_is_left_out():
    run = {re.search(r"benchmarks\.(\w+)", line)[1] for line in RUNS} | {"kvstore", "plot"}
    scripts = (path for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text())
    assert run == {path.stem for path in scripts}
