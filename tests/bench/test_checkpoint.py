import json
import subprocess
import sys

import pytest


@pytest.mark.long
def test_the_benchmark_times_all_four_ways_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-m", "roundel", "bench", "checkpoint", "--device", "cpu", "--json"]
    command += ["--gigabytes", "0.05", "--turns", "1", "--folder", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [row["written"] > 0 for row in json.loads(output)["results"]] == [True] * 4
    assert not list(tmp_path.iterdir())
