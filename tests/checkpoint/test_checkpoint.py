"""Checkpoints move between numbers of ranks exactly, and a bad one changes nothing."""

import copy
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import roundel
from roundel import checkpoint
from roundel.checkpoint import CheckpointError
from tests.support.sharded import Net, assert_same_weights, own, train

VERSION_1 = Path(__file__).parent / "checkpoint_v1"


def started(sharded, steps=0, kind=torch.optim.AdamW, master_weights=False, **options):
    model = Net(sharded, **options)
    optimizer = kind(model.parameters(), lr=0.01)
    if sharded or master_weights:
        roundel.DistributedOptimizer(optimizer, model, master_weights=master_weights, check_every=1)
    train(model, optimizer, range(steps))
    return model, optimizer


def everything(model, optimizer):
    """The weights and the optimizer's state, with the head's shards joined."""
    found, states = {}, optimizer.state_dict()["state"]
    for index, (name, parameter) in enumerate(model.named_parameters()):
        for key, value in (states.get(index, {}) | {"": parameter.detach()}).items():
            if name.startswith("head") and value.dim() and not isinstance(model.head, nn.Linear):
                value = roundel.allgather(value, process_set=model.head._layout.shards)
            found[name, key] = value.dtype, value.tolist()
    return found, optimizer.param_groups[0] | {"params": None}


def test_four_ranks_to_three_to_one_and_to_the_dense_model(ranks, tmp_path):
    def save():
        model, optimizer = started(True, 2, process_set="host")
        optimizer.param_groups[0]["lr"] = 0.003
        checkpoint.save(tmp_path, model, optimizer, extra={"step": 2})
        return everything(model, optimizer)

    def resume(sharded=True):
        model, optimizer = started(sharded, seed=1)
        with mock.patch("torch.load", side_effect=AssertionError):
            assert checkpoint.load(tmp_path, model, optimizer) == {"step": 2}
        assert everything(model, optimizer) == saved
        dense, plain = started(False, 2)
        plain.param_groups[0]["lr"] = 0.003
        train(dense, plain, [2, 3])
        train(model, optimizer, [2, 3])
        assert_same_weights(model, dense)

    for hosts, files in [("aabb", 2), (4, 4)]:
        saved = ranks(hosts).run(save)[0]
        assert len(list(tmp_path.glob("*.safetensors"))) == files
        ranks(3).run(resume)
    ranks(1).run(resume)
    resume(sharded=False)  # With no job at all.


def test_dense_to_parallel_layers_and_from_rows_to_columns(ranks, tmp_path):
    torch.manual_seed(0)
    dense = nn.Linear(7, 2)
    optimizer = torch.optim.Adam(dense.parameters())
    dense(torch.randn(3, 7)).square().sum().backward()
    optimizer.step()
    checkpoint.save(tmp_path, dense, optimizer)
    weight, moments = dense.weight.detach(), optimizer.state[dense.weight]["exp_avg"]

    def work():
        row, column = roundel.nn.RowParallelLinear, roundel.nn.ColumnParallelLinear
        for kind in (row, column, row):
            optimizer = torch.optim.Adam((layer := kind(7, 2)).parameters())
            checkpoint.load(tmp_path, layer, optimizer)
            assert torch.equal(layer.weight, own(layer, weight))
            assert torch.equal(optimizer.state[layer.weight]["exp_avg"], own(layer, moments))
            checkpoint.save(tmp_path, layer, optimizer)

    ranks(3).run(work)


def test_master_weights_are_sharded_again_without_rounding(ranks, tmp_path, caplog):
    options = {"dtype": torch.bfloat16, "master_weights": True}

    def save():
        checkpoint.save(tmp_path, *(trained := started(True, 2, **options)))
        return everything(*trained)

    def load():
        checkpoint.load(tmp_path, *(fresh := started(True, seed=1, **options)))
        return everything(*fresh)

    saved = ranks(3).run(save)[0]
    assert saved[0]["head.weight", "master_weight"][0] == torch.float32
    assert ranks(2).run(load) == [saved] * 2
    with mock.patch("roundel.checkpoint._loading.log") as log:
        checkpoint.load(tmp_path, *(dense := started(False, dtype=torch.bfloat16)))
    assert "master_weights=True" in log.warning.call_args[0][0]
    assert everything(*dense)[0]["head.weight", ""] == saved[0]["head.weight", ""]


def test_an_ordinary_model_with_ties_buffers_two_optimizers_and_extras(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
        model[2].weight = model[0].weight
        model.register_buffer("phases", torch.randn(3, 2, dtype=torch.complex128).T)
        model.register_buffer("view", model[1].running_mean[1:])
        first = torch.optim.SGD(model[1].parameters(), torch.tensor(0.1), momentum=0.9)
        return model, [first, torch.optim.Adafactor(model[2].parameters())]

    model, optimizers = build(0)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizers[1], [3, 5])
    model(torch.arange(5)).square().sum().backward()
    for stepper in (*optimizers, schedule):
        stepper.step()
    plain = {"schedule": schedule.state_dict(), 1: (None, float("inf"), "é"), "tensor": [True]}
    arrays = {1: np.arange(3), "1": torch.get_rng_state(), 2: np.float32(0.5)}
    path = tmp_path / "new" / "run.ckpt"
    checkpoint.save(path, torch.compile(model), optimizers, extra=[plain, arrays])

    fresh, others = build(1)
    extra = checkpoint.load(str(path), fresh, others)
    assert extra[0] == plain and list(extra[0]["schedule"]["milestones"].elements()) == [3, 5]
    torch.testing.assert_close(extra[1], arrays | {2: 0.5}, rtol=0, atol=0)
    assert fresh[2].weight is fresh[0].weight
    for loaded, saved in zip([fresh, *others], [model, *optimizers], strict=True):
        loaded, saved = (x.state_dict().get("state", x.state_dict()) for x in (loaded, saved))
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert os.listdir(path.parent) == ["run.ckpt"]
    assert len({file.stat().st_mode for file in path.iterdir()}) == 1


def test_what_belongs_to_one_rank_loads_on_as_many_ranks_only(ranks, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        roundel.keep_local(layer := nn.Linear(2, 2))
        return layer

    def work():
        checkpoint.save(tmp_path / "local", saved := build(roundel.rank()))
        checkpoint.load(tmp_path / "local", fresh := build(9))
        assert torch.equal(fresh.weight, saved.weight)
        checkpoint.save(tmp_path / "factored", *(saved := started(True, 1, torch.optim.Adafactor)))
        checkpoint.load(tmp_path / "factored", *(fresh := started(True, 0, torch.optim.Adafactor)))
        assert everything(*fresh) == everything(*saved)

        layers = [build(0), build(1)]  # Only rank 1 has any optimizer state.
        old, new = (torch.optim.Adam(layer.parameters()) for layer in layers)
        if roundel.rank():
            layers[0].bias.sum().backward()
            old.step()
        checkpoint.save(tmp_path / "uneven", layers[0], old)
        checkpoint.load(tmp_path / "uneven", layers[1], new)
        assert len(new.state) == roundel.rank()

    ranks(2).run(work)
    with pytest.raises(CheckpointError, match='Each of 2 ranks saved its own "bias", "weight"'):
        checkpoint.load(tmp_path / "local", nn.Linear(2, 2))
    with pytest.raises(CheckpointError, match=r'its own state of "head\.weight"'):
        checkpoint.load(tmp_path / "factored", *started(False, 0, torch.optim.Adafactor))
    checkpoint.load(tmp_path / "factored", Net(False))


def test_an_ill_fitting_checkpoint_changes_nothing(ranks, tmp_path):
    def work():
        checkpoint.save(tmp_path, *started(True, 1, seed=1))
        renamed = started(True)
        renamed[0].backbone.add_module("norm", nn.BatchNorm1d(6, affine=False))
        model, _ = started(True)
        stranger = torch.optim.AdamW(nn.Linear(2, 3).parameters())
        for (target, optimizer), message in [
            (started(True, classes=17), r'"head.weight" has the shape \(13, 6\) .* \(17, 6\)'),
            (started(True, kind=torch.optim.SGD), "is AdamW, and the one given is SGD"),
            (renamed, 'lacks "backbone.norm.num_batches_tracked"'),
            (
                (model, torch.optim.AdamW(model.backbone.parameters())),
                'has "head.bias", .* group 0',
            ),
            ((model, stranger), r"shape \(3, 2\) that is not in the model"),
        ]:
            before = copy.deepcopy(target.state_dict())
            with pytest.raises(CheckpointError, match=message):
                checkpoint.load(tmp_path, target, optimizer)
            torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)
            assert not optimizer.state

    ranks(2).run(work)


def _edit(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


def test_a_damaged_checkpoint_is_refused_by_name_on_every_rank(ranks, tmp_path):
    shard, manifest = "*-1.safetensors", "*.json"
    damages = [
        (shard, _edit(lambda data: data[:-9]), r"-1.safetensors is truncated"),
        (shard, _edit(lambda data: data[:-1] + b"\x55"), "-1.safetensors is damaged"),
        (shard, Path.unlink, "-1.safetensors is missing"),
        (manifest, Path.unlink, "has no roundel-checkpoint.json"),
        (manifest, _edit(lambda data: data[:-9]), "json is damaged"),
        (manifest, _edit(lambda data: data.replace(b"0.999", b"0.998")), "checksum is wrong"),
        (manifest, _edit(lambda data: b"[" * 100_000), "json is damaged"),
        (manifest, _edit(lambda data: json.dumps({"version": 3}).encode()), "format version 3"),
    ]

    def work():
        trained, fresh = started(True, 1), started(True, seed=1)
        before = everything(*fresh)
        for pattern, damage, message in damages:
            checkpoint.save(tmp_path, *trained)
            if roundel.rank() == 0:
                damage(next(tmp_path.glob(pattern)))
            with pytest.raises(CheckpointError, match=message):
                checkpoint.load(tmp_path, *fresh)
        assert everything(*fresh) == before
        with pytest.raises(FileNotFoundError):
            checkpoint.load(tmp_path / "absent", *fresh)

    ranks(2).run(work)


def test_a_layer_from_an_earlier_job_refuses_to_run_until_it_is_loaded(fresh_ranks, tmp_path):
    def first():
        roundel.kept = model, optimizer = started(True, 2)
        model.old_graph = model.head.weight.sum()
        checkpoint.save(tmp_path, model, optimizer)

    def second():
        model, optimizer = roundel.kept
        with pytest.raises(roundel.RoundelError, match=r"rank \d of 3, and this is rank \d of 2"):
            train(model, optimizer, [2])
        checkpoint.load(tmp_path, model, optimizer)
        train(model, optimizer, [2, 3])
        assert_same_weights(model, started(False, 4)[0])

    fresh_ranks(3).run(first)
    fresh_ranks(2).run(second)


def test_format_version_1_always_loads(ranks):
    """Saved by 3 ranks from `started(True, 2)`. Never write it again."""

    def work(sharded):
        model, optimizer = started(sharded, seed=1)
        assert checkpoint.load(VERSION_1, model, optimizer) == {"epoch": 7, "best": (0.5, None)}
        train(model, optimizer, [2])
        assert_same_weights(model, started(False, 3)[0], 1e-6)

    work(False)
    ranks(2).run(work, True)
