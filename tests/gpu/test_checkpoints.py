"""Background saves copy from the GPU beside the training, and a resumed run is exact."""

import pytest
import torch
from torch import nn

from roundel import checkpoint
from roundel.checkpoint import CheckpointError
from tests.support import checkpoints

pytestmark = pytest.mark.gpu


def test_a_background_save_has_the_values_of_its_call(fresh, tmp_path):
    check = checkpoints.check_a_background_save_has_the_values_of_its_call
    fresh("ipc2").run(check, tmp_path, "cuda")


def test_a_resumed_run_is_the_unbroken_one(fresh, tmp_path):
    fresh("ipc2").run(checkpoints.check_a_resumed_run_is_the_unbroken_one, tmp_path, "cuda")


def test_a_change_outside_the_step_is_an_error_and_never_a_wrong_file(fresh, tmp_path):
    def work():
        model = nn.Linear(16384, 16384, device="cuda")
        optimizer, before = torch.optim.SGD(model.parameters()), model.bias.detach().clone()
        model.bias.data += 0  # The first launch of a kernel would wait for the copies.
        handle = checkpoint.save(tmp_path, model, optimizer, wait=False)
        model.bias.data += 1  # It is copied after the 1 GB of the weight, and so usually too late.
        try:
            handle.wait()
        except CheckpointError as error:
            assert "changed outside an optimizer's step()" in str(error)
        else:
            checkpoint.load(tmp_path, model)
            assert torch.equal(model.bias, before)

    fresh("one").run(work)
