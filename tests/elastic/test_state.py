"""States, the sampler and the loop, in a job whose workers stay."""

import random

import pytest
import torch
from torch.nn.utils import parametrizations, prune

import horovod.torch as hvd
import roundel
from horovod.common.elastic import ObjectState, run_fn
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.torch.elastic import state as handlers


def test_a_restore_undoes_changes_in_place_and_can_be_repeated(alone):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, seen=[])

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        schedule.step()
        state.seen.append(1)

    step()
    state.commit()
    weight = model.weight.clone()
    for _ in range(2):
        step()
        state.restore()
        assert torch.equal(model.weight, weight) and model.weight.grad is None
        assert optimizer.state[model.weight]["step"] == 1 and state.seen == [1]
        assert state.schedule is schedule and schedule.last_epoch == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(torch.nn.Linear(2, 2)),
        lambda model: model.add_module("1", torch.nn.Linear(3, 2)),
        lambda model: model.add_module("1", torch.nn.Linear(3, 5)),
        lambda model: model.pop(1),
        lambda model: setattr(model[0], "bias", torch.nn.Parameter(torch.ones(3))),
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: parametrizations.weight_norm(model[0]),
    ],
    ids=["grown", "replaced", "resized", "shrunk", "parameter", "pruned", "parametrized"],
)
def test_a_restore_undoes_a_change_of_the_models_parts(alone, change):
    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()

    def trained_with_a_change(interrupted):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
        optimizer = roundel.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1), model)
        state = roundel.elastic.TorchState(model, optimizer)
        train(model, optimizer)
        state.commit()
        for _ in range(1 + interrupted):
            state.restore()
            train(model, optimizer)
            torch.manual_seed(1)
            change(model)
            optimizer.param_groups[0]["params"] = list(model.parameters())
            train(model, optimizer)
        return model.state_dict()

    torch.testing.assert_close(trained_with_a_change(2), trained_with_a_change(0), rtol=0, atol=0)


def test_values_may_be_replaced_and_handlers_added(alone):
    class Box:
        content = 1

    class BoxHandler(handlers.StateHandler):
        def save(self):
            self.kept = self.value.content

        def restore(self):
            self.value.content = self.kept

        def sync(self):
            pass

    usual = handlers.get_handler_registry()
    handlers.set_handler_registry([*usual, (Box, BoxHandler)])
    try:
        state = hvd.elastic.TorchState(box=(box := Box()))
    finally:
        handlers.set_handler_registry(usual)
    state.model = model = torch.nn.Linear(1, 1)
    state.commit()
    box.content, before = 2, model.bias.item()
    model.bias.data += 1
    state.restore()
    assert state.box is box and box.content == 1 and model.bias.item() == before
    with pytest.raises(ValueError, match='its own "commit"'):
        hvd.elastic.TorchState(commit=3)


def test_sync_takes_rank_0s_last_saved_values(ranks):
    def work():
        state = ObjectState(hvd.broadcast_object, hvd.rank, epoch=10 + hvd.rank())
        state.epoch = -1
        state.sync()
        return state.epoch

    assert ranks(2).run(work) == [10, 10]


def test_the_loop_rolls_back_after_an_error_and_not_after_an_update(ranks):
    def work():
        state, calls = ObjectState(hvd.broadcast_object, hvd.rank, count=0), []
        troubles = [HorovodInternalError(), HostsUpdatedInterrupt(skip_sync=True)]
        state.register_reset_callbacks([lambda: calls.append("reset")])

        def body(state, amount):
            calls.append(state.count)
            state.count += amount
            if troubles:
                raise troubles.pop(0)
            return calls

        return run_fn(body, lambda: (hvd.shutdown(), hvd.init()))(state, 5)

    assert ranks(2).run(work) == [[0, "reset", 0, "reset", 5]] * 2


def test_what_is_assigned_before_the_loop_is_synced(ranks):
    def work():
        state = roundel.elastic.TorchState(epoch=0)
        state.epoch = 7 * (roundel.rank() == 0)
        return roundel.elastic.run(lambda state: state.epoch)(state)

    assert ranks(2).run(work) == [7, 7]


def test_an_error_that_keeps_coming_is_raised(alone):
    def body(state):
        raise HorovodInternalError("again")

    with pytest.raises(HorovodInternalError, match="again"):
        roundel.elastic.run(body)(roundel.elastic.ObjectState())


def test_the_sampler_deals_out_what_is_left(ranks):
    def work():
        sampler = hvd.elastic.ElasticSampler(range(11), seed=4)
        sampler.set_epoch(2)
        whole = list(sampler)
        sampler.record_batch(0, 2)
        assert len(sampler) == 4 and sampler.state_dict() == {"epoch": 2, "processed_num": 6}
        sampler.load_state_dict(sampler.state_dict())
        sampler.set_epoch(2)
        rest = list(sampler)
        sampler.set_epoch(2)
        assert list(sampler) == whole
        return whole, rest

    order = list(range(11))
    random.Random(6).shuffle(order)
    whole, rest = [*order, order[0]], [*order[6:], order[6]]
    assert ranks(3).run(work) == [(whole[rank::3], rest[rank::3]) for rank in range(3)]
