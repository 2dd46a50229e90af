"""What differs between ranks: values in `extra`, an optimizer's own state, and DTensors."""

import pytest
import torch
from torch import nn

import roundel
from roundel import checkpoint
from roundel.checkpoint import CheckpointError, PerRank
from tests.support.c10d import build, default_group, value
from tests.support.logs import logged


def test_each_rank_gets_its_own_value_back(ranks, tmp_path):
    def work():
        rank, model = roundel.rank(), nn.Linear(1, 1)
        extra = {"own": [PerRank(value(rank, rank + 1))], "same": PerRank("x"), "plain": rank}
        with logged() as messages:
            checkpoint.save(tmp_path, model, extra=extra)
        loaded = checkpoint.load(tmp_path, model)
        assert torch.equal(loaded.pop("own")[0], value(rank, rank + 1))
        assert loaded == {"same": "x", "plain": 0} and not messages
        with pytest.raises(CheckpointError, match='Only some ranks pass a PerRank as "extra"'):
            checkpoint.save(tmp_path, model, extra=PerRank(1) if rank else None)

    ranks(3).run(work)
    loaded = checkpoint.load(tmp_path, nn.Linear(1, 1))
    assert loaded["same"] == "x"
    assert [x.tolist() for x in loaded["own"][0].value] == [[0], [1, 3], [2, 5, 8]]


def test_tensors_in_extra_that_differ_get_one_warning(fresh_ranks, tmp_path):
    def work():
        with logged() as messages:
            for order in [[0, 1]] + 2 * [[roundel.rank(), 1 - roundel.rank()]]:
                checkpoint.save(tmp_path, nn.Linear(1, 1), extra={"order": torch.tensor(order)})
        return messages

    (message,), others = fresh_ranks(2).run(work)
    assert '"extra/order" differs' in message and "PerRank" in message and not others


class Remembering(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"per_rank": {"memory": value(roundel.rank(), 2)}}

    def load_state_dict(self, state):
        self.own = state.get("per_rank")
        self.everyone = [saved["memory"].tolist() for saved in state["saved_ranks"]]
        super().load_state_dict(state)


def test_an_optimizer_keeps_state_for_each_rank(ranks, tmp_path):
    def work():
        optimizer = Remembering((model := build()).parameters())
        if roundel.size() == 3:
            checkpoint.save(tmp_path, model, optimizer)
        checkpoint.load(tmp_path, model, optimizer)
        assert optimizer.everyone == [[0, 1], [1, 3], [2, 5]]
        return optimizer.own and optimizer.own["memory"].tolist()

    assert ranks(3).run(work) == [[0, 1], [1, 3], [2, 5]]
    assert ranks(2).run(work) == [None, None]


def _train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(value(step, 4, 7) / 50).square().mean().backward()
        optimizer.step()


def _fully_sharded(shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    model = build()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


@pytest.mark.parametrize(
    ("backend", "before", "after"),
    [("roundel", (2,), (3,)), pytest.param("gloo", (2, 2), (6,), marks=pytest.mark.long)],
)
def test_fsdp2_saves_and_loads_on_any_number_of_ranks(ranks, tmp_path, backend, before, after):
    def work(shape):
        with default_group(backend):
            model, optimizer = _fully_sharded(shape)
            if shape == before:
                _train(model, optimizer, [0, 1])
                return checkpoint.save(tmp_path, model, optimizer, wait=False).wait()
            checkpoint.load(tmp_path, model, optimizer)
            _train(model, optimizer, [2])
            with pytest.raises(CheckpointError, match=r"Use torch\.distributed\.checkpoint"):
                checkpoint.save(tmp_path, model, extra=model[0].weight)
            return [parameter.full_tensor() for parameter in model.parameters()]

    ranks(torch.Size(before).numel()).run(work, before)
    found = ranks(after[0]).run(work, after)
    reference, plain = build(), build()
    _train(reference, torch.optim.Adam(reference.parameters(), lr=0.01), [0, 1, 2])
    checkpoint.load(tmp_path, plain, optimizer := torch.optim.Adam(plain.parameters()))
    _train(plain, optimizer, [2])
    for weights in [*found, list(plain.parameters())]:
        torch.testing.assert_close(weights, list(reference.parameters()))


def test_a_dtensor_that_cannot_be_stored_names_the_alternative(ranks, tmp_path):
    def work():
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh

        with default_group("roundel"):
            model, mesh = nn.Module(), init_device_mesh("cpu", (2,))
            model.register_buffer("sum", DTensor.from_local(torch.ones(2), mesh, [Partial()]))
            with pytest.raises(CheckpointError, match=r"Partial.*torch\.distributed\.checkpoint"):
                checkpoint.save(tmp_path, model)

    ranks(2).run(work)
