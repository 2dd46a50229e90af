import json
import subprocess
import sys

import pytest


@pytest.mark.long
def test_the_benchmark_measures_both_layers_on_each_number_of_ranks():
    command = [sys.executable, "-m", "roundel", "bench", "classifier", "--cpu", "--json"]
    command += ["--classes", "50000", "--width", "64", "--turns", "1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    peaks = {row["name"]: row["bytes"] for row in json.loads(output)["results"]}
    assert peaks["Roundel on 2"] < peaks["Roundel on 1"] < peaks["dense on 1"]
