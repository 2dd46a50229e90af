"""DiLoCo's state in checkpoints, in broadcasts, and from one job to the next."""

import copy
import time

import pytest
import torch

import roundel
from tests.support import diloco
from tests.support.diloco import OPTIONS, assert_close, network, sgd, train, weights
from tests.support.training import assert_same_bits


def build(seed=0, **options):
    model = network(seed)
    return model, roundel.DiLoCo(sgd(model), model, **OPTIONS | options)


@pytest.mark.parametrize(
    ("layout", "compression", "dtype"),
    [(2, "none", torch.bfloat16), ("aba", "int4", torch.float32)],
)
def test_a_resumed_run_has_the_same_bits(ranks, tmp_path, layout, compression, dtype):
    diloco.check_resuming(ranks(layout), tmp_path, compression, dtype=dtype)


def test_a_checkpoint_serves_other_ranks_schedules_and_optimizers(ranks, tmp_path):
    def save():
        saved = train(*(both := build(compression=roundel.Compression.int8)), range(6))
        roundel.checkpoint.save(tmp_path, *both)
        return saved

    def resume(every):
        model, optimizer = build(1, every=every, compression=roundel.Compression.int8)
        roundel.checkpoint.load(tmp_path, model, optimizer)
        loaded = weights(model)
        optimizer.zero_grad()
        for _ in range(2 * every):
            optimizer.step()
        return loaded, weights(model)

    def resume_exactly():
        optimizer = roundel.DistributedOptimizer(sgd(model := network(1)), model)
        roundel.checkpoint.load(tmp_path, model, optimizer)
        loaded = weights(model)
        train(model, optimizer, range(3))
        roundel.checkpoint.save(tmp_path, model, optimizer)
        roundel.checkpoint.load(tmp_path, *(both := build(2)))
        train(*both, range(6))
        return loaded

    a, b, _ = ranks("aba").run(save)
    for layout, every, expected in [("abc", 4, [a, b, a]), ("abb", 5, [a, b, b]), (1, 4, [a])]:
        loaded, later = zip(*ranks(layout).run(resume, every), strict=True)
        assert_close(loaded, expected, 0)
        assert_close(later, [later[0]] * len(later))
    assert_close(ranks("ab").run(resume_exactly), [a, a], 0)


def test_each_rank_can_go_back_to_its_own_state_dict_in_a_new_job(ranks):
    def work():
        model, optimizer = build(compression=roundel.Compression.int4)
        train(model, optimizer, range(6))
        saved, results = copy.deepcopy((model.state_dict(), optimizer.state_dict())), []
        for restart in (False, True, False):
            if restart:
                roundel.shutdown()
                roundel.init()
            results.append(train(model, optimizer, range(6, 13)))
            optimizer.load_state_dict(copy.deepcopy(saved[1]))  # PyTorch keeps what it is given.
            model.load_state_dict(saved[0])
        assert_same_bits(results)
        with pytest.raises(ValueError, match="version 2"):
            optimizer.load_state_dict(saved[1] | {"diloco": saved[1]["diloco"] | {"version": 2}})

    ranks("aba").run(work)


def test_one_rank_can_load_and_broadcast(ranks):
    def work():
        train(*(old := build()), range(6))
        model, optimizer = build(1)
        if roundel.rank() == 0:
            model.load_state_dict(old[0].state_dict())
            optimizer.load_state_dict(old[1].state_dict())
        roundel.broadcast_parameters(model)
        roundel.broadcast_optimizer_state(optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(3):
                optimizer.step()
            results = roundel.allgather(weights(model)[None])
            assert_same_bits(list(results))
            roundel.broadcast_optimizer_state(optimizer)  # With fragments in flight.
        assert optimizer.state_dict()["diloco"]["steps"] == 12

    ranks("aba").run(work)


def test_a_checkpointer_finds_one_step_for_hosts_that_run_apart(ranks, tmp_path):
    """Each replica has a GradScaler of its own, and one host is always behind the other."""

    def run(resume):
        model, optimizer = build(every=9, delay=6, compression=roundel.Compression.int8)
        scaler, seconds = torch.amp.GradScaler("cpu"), None if resume else 0.05
        saver = roundel.checkpoint.Checkpointer(
            tmp_path, model, optimizer, scaler=scaler, every_seconds=seconds
        )
        assert saver.resume() == resume
        for step in range(saver.steps, 30):
            optimizer.zero_grad()
            factor = torch.inf if (step, roundel.rank()) == (0, 1) else 1
            scaler.scale(factor * diloco.loss_of(model, step, roundel.rank())).backward()
            scaler.step(optimizer)
            scaler.update()
            time.sleep(0.01 * (roundel.rank() == 1 and not resume))
            if step < 24:
                saver.step()
        saver.close()
        return weights(model), scaler.get_scale()

    ranks("aba").run(lambda: assert_same_bits([run(resume=False), run(resume=True)]))
