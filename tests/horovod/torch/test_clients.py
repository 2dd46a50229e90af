"""Libraries that were written for Horovod run unchanged, and train as one process would."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.horovod.torch.clients import problem

ROOT = Path(__file__).parents[3]


def _outcomes(command, script, folder, size=problem.RANKS):
    module = f"tests.horovod.torch.clients.{script}"
    done = subprocess.run(
        [*command, "-m", module, folder], cwd=ROOT, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


def _one_process(rates, clip=None, accumulate=1):
    """The weights, and the loss and accuracy that they give, after an epoch at each rate."""
    model, data = problem.network(seed=0), problem.dataset()
    optimizer = problem.sgd(model)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        for index, (x, y) in enumerate(DataLoader(data, problem.BATCH)):
            if index % accumulate == 0:
                optimizer.zero_grad()
            (cross_entropy(model(x), y) / accumulate).backward()
            if clip:
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
            optimizer.step()
    x, y = data.tensors
    accuracy = (model(x).argmax(1) == y).double().mean()
    return model.state_dict(), cross_entropy(model(x), y).item(), accuracy.item()


@pytest.mark.long
def test_ignite(tmp_path):
    weights, loss, accuracy = _one_process([0.1, 0.1])
    for outcome in _outcomes([sys.executable], "with_ignite", tmp_path):
        assert_close(outcome.pop("weights"), weights, rtol=0, atol=1e-12)
        assert outcome.pop("metrics") == pytest.approx({"loss": loss, "accuracy": accuracy})
        assert outcome == {"back ends": ["horovod"] * 2, "message": "from 1", "highest": 1}


@pytest.mark.long
def test_lightning_1_9(tmp_path):
    python = ROOT / ".venv-lightning1/bin/python"
    assert python.exists(), "Run `make .venv-lightning1/ready` first."
    horovodrun = Path(sys.executable).with_name("horovodrun")
    # With this strategy Lightning multiplies the rate by the number of ranks, and it steps at
    # every batch even while gradients accumulate.
    weights, loss, _ = _one_process([0.2, 0.1], clip=0.1, accumulate=2)
    for outcome in _outcomes([horovodrun, "-np", "2", python], "with_lightning", tmp_path):
        assert_close(outcome["weights"], weights, rtol=0, atol=1e-12)
        assert outcome["loss"].item() == pytest.approx(loss)
    (checkpoint,) = tmp_path.glob("checkpoints/*.ckpt")
    assert_close(list(torch.load(checkpoint)["state_dict"].values()), list(weights.values()))


def test_mpi4py_communicators(tmp_path):
    mpirun = Path(sys.executable).with_name("mpirun")
    command = [mpirun, "--allow-run-as-root", "--oversubscribe", "-np", "3", sys.executable]
    queries = (True, True, False)
    assert _outcomes(command, "with_mpi4py", tmp_path, 3) == [
        {"queries": queries, "set": ([0, 2], 5), "job": (0, 5)},
        {"queries": queries, "set": ([1], 2), "job": (0, 2)},
        {"queries": queries, "set": ([0, 2], 5), "job": (1, 5)},
    ]
