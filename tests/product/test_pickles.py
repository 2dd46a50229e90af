"""What users pickled with a release opens in every later one."""

import pickle
from pathlib import Path

import torch

import roundel

# Release 0.1.0 wrote this in a job of one, with the results that its objects gave.
RELEASE = Path(__file__).with_name("release-0.1.0.pickle")


def test_pickles_of_the_first_release_open_and_work(alone):
    saved = pickle.loads(RELEASE.read_bytes())
    for name, layer in saved["layers"].items():
        torch.testing.assert_close(layer(saved["x"]), saved["outputs"][name])
    torch.testing.assert_close(saved["head"](saved["x"], saved["labels"]), saved["loss"])
    assert [list(sampler) for sampler in saved["samplers"]] == saved["samples"]
    assert isinstance(saved["report"], roundel.nn.PlacementReport)
    op, process_set, compression = saved["options"]
    assert op is roundel.Sum and process_set is roundel.global_process_set
    assert roundel.allreduce(torch.ones(1), compression=compression).item() == 1

    model, optimizer = saved["model"], saved["optimizer"]
    assert type(optimizer) is torch.optim.Adam
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert [optimizer.state[p]["step"].item() for p in model.parameters()] == [2, 2]
