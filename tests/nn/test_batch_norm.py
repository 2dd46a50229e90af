import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundel
from roundel._collectives import start
from roundel._engine.engine import Engine
from roundel.nn import SyncBatchNorm
from tests.support.batch_norm import check_split, close, randomized

convert = SyncBatchNorm.convert_sync_batchnorm


def conv_net():
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten()]
    return randomized(nn.Sequential(*layers, nn.Linear(12, 4), nn.BatchNorm1d(4))).double()


def images(count, seed=0):
    return torch.randn(count, 2, 4, 4, generator=torch.Generator().manual_seed(seed)).double()


def check_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        close(roundel.allreduce(ours.grad, op=roundel.Sum), theirs.grad, 1e-7)


@pytest.mark.parametrize("layout", [3, "aab"])
def test_any_split_equals_one_process_with_the_same_bits_everywhere(ranks, layout):
    def work():
        chance, buffers = random.Random(0), []
        for _ in range(20):
            rows = [chance.choice([0, 1, 2, 7]), chance.choice([0, 1]), 3]
            chance.shuffle(rows)
            buffers += check_split(
                rows,
                chance.choice([(), (1,), (3,), (2, 3), (2, 1, 3)]),
                dtype=torch.float64,
                tolerance=1e-9,
                momentum=chance.choice([0.1, None]),
                affine=chance.random() < 0.7,
                track_running_stats=chance.random() < 0.7,
            )
        return buffers

    first, *others = ranks(layout).run(work)
    assert others == [first, first]


def test_half_inputs_channels_last_and_large_means(ranks):
    def work():
        for layout in (torch.contiguous_format, torch.channels_last):
            check_split([3, 2], (3, 5), layout=layout)
            check_split([3, 2], (3, 5), layout=layout, dtype=torch.float16, tolerance=4e-3)
            check_split([0, 5], (3, 5), layout=layout, dtype=torch.bfloat16, tolerance=3e-2)
            check_split([9, 4], (17, 19), layout=layout, offset=1e4, tolerance=5e-3)
        check_split([3, 2], (2, 3, 2), layout=torch.channels_last_3d)

    ranks(2).run(work)


def test_one_rank_is_as_stable_as_many(alone):
    check_split([64], (32, 32), layout=torch.channels_last, offset=1e4, tolerance=5e-3)


def test_only_a_whole_batch_of_one_is_an_error_and_every_rank_gets_it(ranks):
    def work():
        check_split([1, 1], dtype=torch.float64)
        layer = SyncBatchNorm(3)
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            layer(torch.ones(roundel.rank(), 3))
        assert layer.num_batches_tracked == 0
        layer(torch.ones(0, 3)).sum().backward()
        assert layer.weight.grad.tolist() == [0, 0, 0] and layer.running_var.tolist() == [1, 1, 1]

    ranks(2).run(work)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_converted_model_trains_and_evaluates_as_the_plain_one(ranks, reentrant):
    def run(model, x):
        if reentrant is None:
            return model(x)
        return checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant)

    def work():
        model, reference, x = convert(conv_net()), conv_net(), images(7)
        run(model, x.split([5, 2])[roundel.rank()]).sin().sum().backward()
        run(reference, x).sin().sum().backward()
        check_gradients(model, reference)
        for _ in range(3 if roundel.rank() == 0 else 0):
            close(model.eval()(x), reference.eval()(x), 1e-9)

    ranks(2).run(work)


def test_a_gradient_penalty_equals_one_process(ranks):
    def penalize(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()

    def work():
        model, reference = convert(conv_net()), conv_net()
        penalize(model, images(7).split([5, 0, 2])[roundel.rank()])
        penalize(reference, images(7))
        check_gradients(model, reference)

    ranks(3).run(work)


def test_one_collective_in_each_pass_and_none_in_evaluation(ranks):
    def work():
        labels, submit = [], Engine.submit
        model = nn.Sequential(nn.Identity(), SyncBatchNorm(3))
        untracked = SyncBatchNorm(3, track_running_stats=False).eval()
        x = torch.randn(4, 3, requires_grad=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Engine, "submit", lambda e, r, **k: (labels.append(r.label), submit(e, r, **k))
            )
            model(x).sum().backward()
            untracked(model.eval()(x)).sum().backward()
        return labels

    expected = ['allgather "SyncBatchNorm 1"', 'allreduce "gradient of SyncBatchNorm 1"']
    assert ranks(2).run(work) == [expected] * 2


def test_joined_ranks_are_left_out(ranks):
    def work():
        if roundel.rank() != 1:
            x = images(7).split([4, 0, 3])[roundel.rank()].requires_grad_()
            joined = images(7).requires_grad_()
            convert(conv_net())(x).sin().sum().backward()
            conv_net()(joined).sin().sum().backward()
            close(x.grad, joined.grad.split([4, 0, 3])[roundel.rank()], 1e-7)
        start.join()

    ranks(3).run(work)


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_until_the_data_runs_out_equals_one_process(ranks, replicas):
    def train(model, optimizer, batches):
        for x in batches:
            optimizer.zero_grad()
            model(x.contiguous(memory_format=torch.channels_last)).sin().mean().backward()
            optimizer.step()

    def work():
        reference = conv_net()
        model = convert(conv_net()).to(memory_format=torch.channels_last)
        model = roundel.nn.DataParallel(model, ["cpu"] * replicas)
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        batches = [images(rows, seed) for seed, rows in enumerate([9, 9, 6, 3])]
        own = [x.split(3)[roundel.rank()] for x in batches if len(x) > 3 * roundel.rank()]
        train(model, optimizer, own)
        roundel.join()
        train(reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
        torch.testing.assert_close(model.module.state_dict(), reference.state_dict())
        assert model.module[0].weight.is_contiguous(memory_format=torch.channels_last)

    ranks(3).run(work)


def test_a_process_set_pools_its_own_ranks_only(ranks):
    def work():
        pair = roundel.add_process_set([0, 2])
        layer = SyncBatchNorm(1, momentum=1.0, process_set=pair)
        x = torch.full((2, 1), 10.0 ** roundel.rank())
        if pair.included():
            layer(x)
        else:
            with pytest.raises(ValueError, match="rank 1 is not in the process set"):
                layer(x)
        return layer.running_mean.item()

    assert ranks(3).run(work) == [50.5, 0, 50.5]


def test_a_branch_that_only_rank_0_enters_names_the_layer_and_the_others(ranks):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.rare, self.usual = SyncBatchNorm(3), SyncBatchNorm(3)

        def forward(self, x):
            return self.usual(self.rare(x) if roundel.rank() == 0 else x)

    def work():
        with pytest.raises(roundel.DeadlockError) as caught:
            Branching()(torch.randn(4, 3))
        return str(caught.value)

    for message in ranks(3).run(work):
        assert 'rank 0:    allgather "SyncBatchNorm rare"' in message
        assert 'ranks 1-2: allgather "SyncBatchNorm usual"' in message


def test_what_one_rank_did_alone_does_not_change_a_layers_name(ranks):
    def work(rank):
        model = nn.Sequential(nn.Sequential(SyncBatchNorm(1, momentum=1.0)))
        if rank == 0:
            model[0](torch.ones(2, 1))
        roundel.init()
        model(torch.full((2, 1), float(rank)))
        return model[0][0].running_mean.item()

    assert ranks(2, init=False).run(work, pass_rank=True) == [0.5, 0.5]


def test_different_widths_name_the_layer(ranks):
    def work():
        width = 3 + roundel.rank()
        with pytest.raises(roundel.MismatchError, match='SyncBatchNorm 0" has different shapes'):
            nn.Sequential(SyncBatchNorm(width))(torch.randn(4, width))

    ranks(2).run(work)


def test_bad_inputs_are_refused_before_any_collective(ranks):
    def work():
        if roundel.rank() == 0:
            with pytest.raises(ValueError, match=r"shape \(N, 3, ...\), not \(4, 2\)"):
                SyncBatchNorm(3)(torch.ones(4, 2))
            with pytest.raises(TypeError, match="floating-point"):
                SyncBatchNorm(3)(torch.ones(4, 3, dtype=torch.int64))
            with pytest.raises(ValueError, match="is on meta, but its input is on cpu"):
                SyncBatchNorm(3, device="meta")(torch.ones(4, 3))

    ranks(2).run(work)


def test_it_runs_under_torch_compile(ranks):
    def work():
        check_split([3, 2], (2,), wrap=lambda layer: torch.compile(layer, backend="aot_eager"))
        model = convert(conv_net()).eval()
        close(torch.compile(model, backend="eager", fullgraph=True)(images(2)), model(images(2)), 0)

    ranks(2).run(work)


def test_the_converter_keeps_parameters_sharing_hooks_and_modes():
    shared, calls = nn.BatchNorm1d(3).eval(), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Sequential(shared), nn.SyncBatchNorm(3), nn.InstanceNorm1d(3))
    parameters, keys = list(map(id, model.parameters())), list(model.state_dict())
    assert convert(model) is model
    assert model[0] is model[1][0] and type(model[0]) is type(model[2]) is SyncBatchNorm
    assert type(model[3]) is nn.InstanceNorm1d
    assert not model[0].training and model[2].training
    assert list(map(id, model.parameters())) == parameters and list(model.state_dict()) == keys
    model(torch.randn(4, 3, 2))
    assert calls == [1, 1]
    for twin in (copy.deepcopy(model[2]), pickle.loads(pickle.dumps(model[2]))):
        assert twin.process_set is roundel.global_process_set
        assert torch.equal(twin.running_mean, model[2].running_mean)


def test_the_converter_refuses_what_it_would_break_and_changes_nothing():
    class Fused(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    for layer, reason in [(Fused(3), "would be lost"), (nn.LazyBatchNorm1d(), "no size yet")]:
        model = nn.Sequential(nn.BatchNorm1d(3), layer)
        with pytest.raises(TypeError, match=f'"1" is a .*{reason}'):
            convert(model)
        assert type(model[0]) is nn.BatchNorm1d
    with pytest.raises(TypeError, match="must be a ProcessSet, not list"):
        convert(nn.BatchNorm1d(3), [0, 1])
