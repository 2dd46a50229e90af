"""`roundel bench` runs beside its peers. The runs are tiny, so their times mean nothing."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.long


def bench(*words):
    return subprocess.check_output([sys.executable, "-m", "roundel", "bench", *words], text=True)


def test_the_training_benchmark_prints_json():
    output = bench("train", "--models", "deep", "--turns", "1", "--only", "ddp", "--json")
    (result,) = json.loads(output)["results"]
    assert all(result["seconds"][name] > 0 for name in ("alone", "Roundel", "DDP over Gloo"))


def test_the_allreduce_benchmark_reports_every_peer(tmp_path):
    table = bench("allreduce", "--sizes", "4KB", "--turns", "1", "--json", tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["bytes"] == 4096
    for name in ("Roundel", "Open MPI", "Gloo"):
        assert name in table and result["seconds"][name] > 0
