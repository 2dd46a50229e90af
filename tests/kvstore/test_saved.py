"""Saving and loading an optimizer's state."""

import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import roundel
from roundel import kvstore
from roundel.checkpoint import CheckpointError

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


def test_version_1_always_loads():
    """The file is what `train(store, range(3))` left in an `adam_store()`. Never write it again."""
    expected, expected_optimizer = adam_store()
    store, optimizer = adam_store(train(expected, range(3)), lr=9)
    store.load_optimizer_states(VERSION_1)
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


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(path, data):
        with path.open("wb") as file:
            file.write(data[:100])
        raise OSError(28, "No space left on device")

    (file := tmp_path / "state").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(CheckpointError, match="state' cannot be written: No space"):
        adam_store()[0].save_optimizer_states(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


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
        (lambda data: with_header(json.dumps({"version": 2})), "version 2, .* Upgrade"),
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
