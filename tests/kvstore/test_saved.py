"""Saving and loading an optimizer's state."""

import json
import os
import pickle
import signal
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import roundel
from roundel import kvstore
from roundel.checkpoint import CheckpointError
from tests.support import disks
from tests.support.ranks import Ended

VERSION_1 = Path(__file__).with_name("adam-version-1.safetensors")


def adam_store(weights=None, kind="device", lr=0.125, make=torch.optim.Adam):
    store = kvstore.create(kind)
    weights = weights or [torch.ones(2, 3, dtype=torch.float16), torch.zeros(3)]
    store.init(["weight", "bias"][: len(weights)], weights)
    store.set_optimizer(optimizer := make(store.parameters(), lr=lr))
    return store, optimizer


def train(store, steps):
    weights = [torch.empty(2, 3, dtype=torch.float16), torch.empty(3)]
    for step in steps:
        gradients = [torch.arange(w.numel()).view_as(w).to(w) * (step + 1) - 2 for w in weights]
        store.pushpull(["weight", "bias"], gradients, weights)
    return weights


@pytest.mark.parametrize("dump_optimizer", [False, True])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, monkeypatch, dump_optimizer):
    store, _ = adam_store()
    weights = train(store, range(3))
    store.save_optimizer_states(tmp_path / "state", dump_optimizer)
    assert [file.name for file in tmp_path.iterdir()] == ["state"]

    resumed, optimizer = adam_store(weights, lr=9 if dump_optimizer else 0.125)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    resumed.load_optimizer_states(str(tmp_path / "state"))
    monkeypatch.undo()
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    train(store, range(3, 5))
    train(resumed, range(3, 5))
    torch.testing.assert_close(resumed.parameters(), store.parameters(), rtol=0, atol=0)


class Counting(torch.optim.SGD):
    """Its steps depend on an entry of no parameter, and on a further key of its state_dict()."""

    scale = 1.0

    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        self.scale *= 0.5
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data -= weight.grad * self.scale / self.state["steps"]

    def state_dict(self):
        return super().state_dict() | {"scale": self.scale}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.scale = saved["scale"]


def test_state_that_belongs_to_no_parameter_is_saved(tmp_path):
    store, _ = adam_store(make=Counting)
    resumed, _ = adam_store(train(store, range(3)), make=Counting)
    store.save_optimizer_states(tmp_path / "state")
    resumed.load_optimizer_states(tmp_path / "state")
    train(store, range(3, 5))
    train(resumed, range(3, 5))
    torch.testing.assert_close(resumed.parameters(), store.parameters(), rtol=0, atol=0)


@pytest.mark.parametrize("file", [VERSION_1, VERSION_1.with_name("adam-version-2.safetensors")])
def test_released_versions_always_load(file):
    """Each is what `train(store, range(3))` left in an `adam_store()`. Never write it again."""
    expected, expected_optimizer = adam_store()
    store, optimizer = adam_store(train(expected, range(3)), lr=9)
    store.load_optimizer_states(file)
    assert optimizer.param_groups[0]["lr"] == 0.125
    torch.testing.assert_close(store.parameters(), expected.parameters())
    states = [each.state_dict()["state"] for each in (optimizer, expected_optimizer)]
    torch.testing.assert_close(*states)


def test_a_state_does_not_replace_other_weights():
    store, _ = adam_store()
    store.load_optimizer_states(VERSION_1)
    assert (store.parameters("weight")[0] == 1).all()


def test_only_rank_0_needs_the_file(ranks, tmp_path):
    def work():
        rank = roundel.rank()
        store, _ = adam_store(kind="dist_sync")
        weights = train(store, range(3))
        if rank == 0:
            store.save_optimizer_states(tmp_path / "0")
        resumed, _ = adam_store(weights, "dist_sync")
        with pytest.raises(CheckpointError, match="missing 0' is not a file"):
            resumed.load_optimizer_states(tmp_path / f"missing {rank}")
        resumed.load_optimizer_states(tmp_path / str(rank))
        torch.testing.assert_close(train(resumed, [3, 4]), train(store, [3, 4]), rtol=0, atol=0)

    ranks(2).run(work)


def test_a_full_disk_leaves_the_old_file(tmp_path):
    (file := tmp_path / "state").write_text("old")
    with disks.full_after(100), pytest.raises(CheckpointError, match="state' cannot be written"):
        adam_store()[0].save_optimizer_states(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_next_save_removes_what_a_killed_one_left(fresh_ranks, tmp_path):
    def killed():
        with mock.patch("os.fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            adam_store()[0].save_optimizer_states(tmp_path / "state")

    (tmp_path / ".notes.partial").touch()
    for _ in range(2):
        assert fresh_ranks(1, init=False).attempt(killed) == [Ended(-signal.SIGKILL)]
        assert len(list(tmp_path.glob(".roundel*.partial"))) == 1
    adam_store()[0].save_optimizer_states(tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "state"]


@pytest.mark.parametrize("disk", [disks.ordinary, disks.limited])
def test_ranks_save_and_load_one_file_at_once(ranks, tmp_path, disk):
    def work():
        store, optimizer = adam_store()
        train(store, range(2))
        with disk():
            for _ in range(10):
                store.save_optimizer_states(tmp_path / "state")
                store.load_optimizer_states(tmp_path / "state")
        assert [state["step"] for state in optimizer.state.values()] == [2, 2]

    ranks(3).run(work)
    assert os.listdir(tmp_path) == ["state"]


def test_a_store_outlives_inference_mode_and_autograd_sees_its_writes(tmp_path):
    with torch.inference_mode():
        store, optimizer = adam_store()
        store.set_gradient_compression({"type": "2bit"})
        train(store, [0])
        store.save_optimizer_states(tmp_path / "state")
        store.load_optimizer_states(tmp_path / "state")
        store.row_sparse_pull("bias", rows := torch.zeros(3).to_sparse(), row_ids=[0])
    assert rows.to_dense().tolist() == [store.parameters("bias")[0][0].item(), 0, 0]
    train(store, [1])
    assert [state["step"] for state in optimizer.state.values()] == [2, 2]

    replacing, updating = kvstore.create(), kvstore.create()
    updating.set_updater(lambda key, summed, stored: stored.add_(summed))
    for each in (replacing, updating):
        each.init(0, torch.ones(2))
        loss = each.parameters()[0].square().sum()
        each.push(0, torch.ones(2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def with_header(text):
    return safetensors.torch.save({}, {"roundel.kvstore": text})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: pickle.dumps({0: None}), "pickles, and are not read"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data.replace(b"0.125", b"0.126"), "checksum is wrong"),
        (lambda data: with_header("[" * 100_000), "is damaged"),
        (lambda data: with_header(json.dumps({"version": 3})), "version 3, .* Upgrade"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, spoil, message):
    (file := tmp_path / "state").write_bytes(spoil(VERSION_1.read_bytes()))
    store, optimizer = adam_store()
    with pytest.raises(CheckpointError, match=message):
        store.load_optimizer_states(file)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [torch.ones(2, 3)]}, r"'bias' is \(3,\) in the file, and absent in the store"),
        ({"weights": [torch.ones(6), torch.ones(3)]}, r"\(2, 3\) in the file, and \(6,\) in the"),
        (
            {"make": torch.optim.SGD},
            "state of torch.optim.Adam, and the store uses torch.optim.SGD",
        ),
        (
            {"make": lambda own, lr: torch.optim.Adam([{"params": p} for p in own])},
            "other parameter groups",
        ),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, message):
    store, optimizer = adam_store(**options)
    with pytest.raises(CheckpointError, match=message):
        store.load_optimizer_states(VERSION_1)
    assert not optimizer.state


def test_there_is_no_state_without_an_optimizer(tmp_path):
    with pytest.raises(RuntimeError, match=r"Call set_optimizer\(\) first"):
        kvstore.create().save_optimizer_states(tmp_path / "state")
