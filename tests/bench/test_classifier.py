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


@pytest.mark.long
def test_the_language_benchmark_shows_both_ways_beside_the_peers():
    command = [sys.executable, "-m", "roundel", "bench", "classifier", "--language", "--cpu"]
    command += ["--batch", "600", "--classes", "1001", "--width", "16", "--turns", "1", "--json"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    errors = {row["name"]: row["errors"] for row in json.loads(output)["results"]}
    assert {"Roundel, 3 products", "Roundel, 4 products", "torch.compile"} <= errors.keys()
    assert all(0 < error < 1e-5 for pair in errors.values() for error in pair)
