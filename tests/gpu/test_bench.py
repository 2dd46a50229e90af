import json
import sys

import pytest

pytestmark = pytest.mark.gpu


def test_the_cluster_benchmark_on_ranks_that_may_share_a_gpu(launch, tmp_path):
    bench = [sys.executable, "-m", "roundel", "bench", "cluster", "--sizes", "4KB", "2MB"]
    launcher = launch("roundel", "run", "-np", "3", *bench, "--turns", "1", "--json", "out.json")
    assert any("All results were right." in line for line in launcher.succeed())
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert list(results["memory"]) == ["auto", "nccl", "ordered", "ProcessGroupNCCL"]
    assert len(results["cases"]) == 4 and len(results["links"]) == 3
    assert all(speed > 0 for case in results["cases"] for speed in case["bus bandwidth"].values())
