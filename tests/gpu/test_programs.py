import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_kernel.py"


@pytest.fixture(scope="module")
def outcomes():
    """The programs run side by side, since each spends its time starting."""
    commands = {
        "sound": [EXAMPLE],
        "forward": [EXAMPLE, "--plant-bug", "forward"],
        "backward": [EXAMPLE, "--plant-bug", "backward"],
        "doctor": ["-m", "roundel", "doctor", "--json"],
    }

    def run(command):
        return subprocess.run(
            [sys.executable, *command],
            env=os.environ | {"ROUNDEL_DEBUG": "1"},
            capture_output=True,
            text=True,
            timeout=200,
        )

    with ThreadPoolExecutor(len(commands)) as pool:
        return dict(zip(commands, pool.map(run, commands.values()), strict=True))


def test_the_example_multiplies_and_refuses_mistakes(outcomes):
    ended = outcomes["sound"]
    assert ended.returncode == 0, ended.stderr
    assert "a is on cuda:0, b is on cpu" in ended.stdout and "a is not contiguous" in ended.stdout


@pytest.mark.parametrize("faulty", ["forward", "backward"])
def test_an_out_of_bounds_write_is_pinned_on_its_pass(outcomes, faulty):
    ended = outcomes[faulty]
    where = f"A kernel failed in the {faulty} pass of Product, on rank 0, cuda:0"
    assert ended.returncode and f"{where}: CUDA error: an illegal memory access" in ended.stderr


def test_the_doctor_agrees_with_nvidia_smi_and_runs_two_ranks(outcomes):
    ended = outcomes["doctor"]
    findings = json.loads(ended.stdout)["findings"]
    gpu = next(f["facts"] for f in findings if f["facts"].get("cuda_index") == 0)
    query = ["nvidia-smi", "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"]
    uuid, address = subprocess.check_output([*query, f"--id={gpu['smi_index']}"], text=True).split(
        ","
    )
    assert gpu["uuid"] == uuid and address.strip().lower().endswith(gpu["pci_address"])
    assert any(f["topic"] == "GPU copies" and f["status"] == "ok" for f in findings)
    assert ended.returncode == 0, [f for f in findings if f["status"] == "error"]
    assert findings[-1]["facts"]["ranks"][0]["device"] == "cuda:0"
