"""A sharded optimizer ends with the weights and the state of an unsharded one."""

import copy
import functools
import random
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd
import roundel
from tests.support import optimizer_shards as shards
from tests.support.optimizer_shards import MODES, Model, adamw, compare, outcome, train, wrap
from tests.support.training import assert_same_bits, submitted

double = functools.partial(Model, torch.float64)


def test_ranks_compute_what_one_process_would(trio):
    def work(shard):
        train(model := double(), optimizer := wrap(adamw(model), model, shard=shard))
        return outcome(model, optimizer), shards.state_elements(optimizer)

    optimizer = adamw(model := double())
    for step in range(3):
        optimizer.zero_grad()
        (sum(model.loss(step, rank) for rank in range(3)) / 3).backward()
        optimizer.step()
    for shard in MODES:
        results, held = zip(*trio.run(work, shard), strict=True)
        assert_same_bits(results)
        torch.testing.assert_close(results[0], outcome(model, optimizer), rtol=1e-7, atol=1e-9)
        assert sum(held) == shards.state_elements(optimizer)
        assert max(held) < 1.15 * sum(held) / 3


@pytest.mark.parametrize("check", shards.CHECKS)
def test_features(ranks, check):
    ranks(3).run(check, "cpu")


def test_tensors_larger_than_the_cache_get_the_same_bits(ranks):
    def loop(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            (model.weight * (step + roundel.rank() + 1)).sin().sum().backward()
            optimizer.step()

    def work(name, dtype, options):
        def model():
            torch.manual_seed(0)
            return nn.Embedding(2701, 101, dtype=dtype)

        make = lambda net: getattr(optim, name)(net.parameters(), **options)  # noqa: E731
        compare(loop, make, model=model, modes=["gradients"], master_weights=name == "AdamW")

    job = ranks(2)
    for name in ["ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "Rprop"]:
        job.run(work, name, torch.float32, {})
    for name, options in {"AdamW": {}, "SGD": {"momentum": 0.9}, "RMSprop": {}}.items():
        job.run(work, name, torch.bfloat16, options)


def test_groups_schedulers_hooks_and_closures(ranks):
    def make(model):
        named = list(model.named_parameters())
        groups = [[(n, p) for n, p in named if (p.dim() > 1) == wide] for wide in (True, False)]
        optimizer = optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.1}], 0.01)
        optimizer.schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1], total_steps=9)
        return optimizer

    def loop(model, optimizer):
        seen = []
        optimizer.register_step_pre_hook(lambda *_: seen.append(model.table.weight.sum()))
        optimizer.register_step_post_hook(lambda *_: seen.append(model.table.weight.sum()))

        def closure():
            optimizer.zero_grad()
            (loss := model.loss(len(seen))).backward()
            return loss

        for step in range(4):
            seen.append(optimizer.step(closure) if step % 2 else optimizer.step(closure=closure))
            optimizer.schedule.step()
        return seen

    ranks(2).run(compare, loop, make)


@pytest.mark.parametrize("layout", [3, pytest.param("aab", marks=pytest.mark.long)])
def test_parameters_that_come_go_and_are_used_by_some_ranks(ranks, layout):
    def loop(model, optimizer):
        for step in range(6):
            if step == 2:
                model.frozen.requires_grad_(True)
                optimizer.add_param_group({"params": model.body.parameters(), "lr": 0.02})
            if step == 4:
                model.conv.requires_grad_(False)
            optimizer.zero_grad()
            model.loss(step, spare=step % 3 == roundel.rank() == 1).backward()
            assert (model.spare.weight.grad is None) == (step % 3 != 1)
            optimizer.step()

    def make(model):
        return optim.AdamW(p for n, p in model.named_parameters() if not n.startswith("body"))

    job = ranks(layout)
    for overlap in None, True, False:
        job.run(lambda overlap=overlap: compare(loop, make, overlap=overlap, bucket_bytes=500))


def test_ranks_that_take_different_paths_to_a_collective_do_not_wait_for_each_other(ranks):
    def model():
        torch.manual_seed(0)
        heads = [nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8)) for _ in range(3)]
        return nn.Sequential(nn.Linear(8, 8), roundel.nn.SyncBatchNorm(8), *heads)

    def work(shard):
        parts = (net := model())[:3], net[3:]
        optimizers = [wrap(adamw(part), part, shard=shard, bucket_bytes=1) for part in parts]
        for step in range(3):
            net.zero_grad()
            x = torch.arange(32.0).view(4, 8).roll(roundel.rank()).sin()
            net[2 + (step + roundel.rank()) % 3](net[:2](x)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        return net.state_dict()

    job = ranks(3)
    assert_same_bits(job.run(work, None) + job.run(work, "gradients"))


def test_a_rank_may_skip_its_batch_with_two_optimizers(ranks):
    def work(shard):
        model = double()
        matrices = [model.body[0].weight, model.body[2].weight]
        plain = [optim.Muon(matrices), optim.AdamW([model.scale, *model.head.parameters()])]
        optimizers = [wrap(optimizer, model, shard=shard) for optimizer in plain]
        for step in range(3):
            model.zero_grad()
            if step != roundel.rank():
                model.loss(step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.state_dict()

    job = ranks(2)
    assert_same_bits([result for shard in (None, *MODES) for result in job.run(work, shard)])


@pytest.mark.parametrize("overlap", [None, True])
def test_backward_holds_two_buckets_at_most(trio, overlap):
    def work(within):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6)))
        storages, alive = [], []

        def count(grad):
            storages.append(weakref.ref(grad.untyped_storage()))
            alive.append(sum(storage() is not None for storage in storages))

        for parameter in model.parameters():
            parameter.register_hook(count)
        options = {"shard": "gradients", "shard_within": within, "overlap": overlap}
        optimizer = wrap(adamw(model), model, **options)
        model(torch.ones(64)).sum().backward()
        assert len(alive) == 6 and max(alive) <= 2
        assert not any(storage() is not None for storage in storages)
        optimizer.step()

    for within in None, "host":
        trio.run(work, within)


@pytest.mark.long
def test_lazy_cast_and_compiled_models(ranks):
    def loop(model, optimizer):
        model.bfloat16()
        train(model, optimizer, 2)

    def work(shard):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(64), nn.Linear(64, 64))
        optimizer = hvd.DistributedOptimizer(adamw(model), model.named_parameters(), shard=shard)
        compiled = torch.compile(model, backend="eager")
        # A sharded update runs eagerly. PyTorch's compiled AdamW would round differently.
        step = torch.compile(optimizer.step, backend="eager") if shard else optimizer.step
        for forward in model, compiled, compiled:
            optimizer.zero_grad()
            forward(torch.ones(8) + roundel.rank()).sum().backward()
            step()
        return model.state_dict()

    job = ranks(2)
    job.run(lambda: compare(loop, master_weights=True))
    assert_same_bits([result for shard in (None, *MODES) for result in job.run(work, shard)])


def test_hosts_of_unequal_sizes_clip_by_the_very_same_norm(ranks):
    def work():
        torch.manual_seed(roundel.rank())
        model, norms = nn.Linear(101, 67), []
        optimizer = wrap(adamw(model), model, shard="gradients", shard_within="host")
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.randn(5, 101)).square().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        return norms, model.state_dict()

    assert_same_bits(ranks("aab").run(work))


def test_sparse_gradients(ranks):
    def work():
        model = functools.partial(Model, torch.float64, sparse=True)
        compare(make=lambda net: optim.SGD(net.parameters(), 0.1, 0.9), model=model, tolerance=1e-9)
        compare(make=lambda net: optim.SparseAdam(net.table.parameters()), model=model)
        make = lambda net: optim.Adagrad(net.parameters())  # noqa: E731
        compare(shards.accumulate, make, model=model, tolerance=1e-9)

    ranks(3).run(work)


def test_gradients_that_arrive_twice_or_have_a_graph(ranks):
    def loop(model, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            x = model.table(torch.tensor([step, 7 * roundel.rank()]))
            for _ in range(2):
                x = checkpoint(model.body, x, use_reentrant=True) if step < 3 else model.body(x)
            x.square().sum().backward(create_graph=step == 3)
            optimizer.step()

    ranks(2).run(lambda: compare(loop, model=double, tolerance=1e-9, overlap=True))


def test_edits_of_the_gradients(ranks):
    def loop(model, optimizer):
        for step in range(2):
            model.zero_grad(set_to_none=False)
            model.loss(step).backward()
            for p in (p for p in model.parameters() if p.grad is not None):
                p.grad /= 2
                p.grad = p.grad * 3
                p.grad.data = p.grad.data.clamp(-0.01, 0.01)
                p.grad.add_(p.detach(), alpha=0.01).mul_(p.detach() > 0)
            optimizer.synchronize()
            optimizer.step()

    ranks(3).run(lambda: compare(loop, model=double, tolerance=1e-12))


@pytest.mark.long
@pytest.mark.parametrize("layout", ["aabb", "aab"])
def test_shards_within_hosts(ranks, layout):
    def work():
        compare(shard_within="host")
        shards.check_join("cpu", shard_within="host")
        model = Model()
        train(model, optimizer := wrap(adamw(model), model, shard="state", shard_within="host"), 1)
        whole = sum(p.numel() for p in model.parameters() if p.grad is not None) * 2
        assert shards.state_elements(optimizer) < 1.1 * whole / roundel.local_size()

    ranks(layout).run(work)


def test_process_sets(ranks):
    def work():
        sets = [roundel.add_process_set(members) for members in ([0, 2], [1, 3], [1, 2, 3])]
        compare(shard_within=sets[roundel.rank() % 2])
        if sets[2].included():
            compare(process_set=sets[2])
            compare(process_set=sets[2], shard_within="host")
        with pytest.raises(ValueError, match="pass on each rank the set that includes it"):
            wrap(adamw(Model()), None, shard="state", shard_within=sets[1 - roundel.rank() % 2])

    ranks("aabb").run(work)


def test_compression(ranks):
    class Halved:
        compress = staticmethod(lambda tensor: (tensor.half(), tensor.dtype))
        decompress = staticmethod(lambda tensor, dtype: tensor.to(dtype))

    def work():
        sgd = lambda net: optim.SGD(net.parameters(), 0.1, 0.9)  # noqa: E731
        compare(compression=Halved)
        for compression in roundel.Compression.bf16, roundel.Compression.int8:
            compare(compression=compression, modes=["state"])
            compare(make=sgd, compression=compression, modes=["gradients"], tolerance=5e-3)

    ranks("aab").run(work)


def test_sharded_layers_and_local_parameters(ranks):
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = roundel.nn.ShardedEmbedding(53, 16)
            self.body, self.own = nn.Linear(16, 16), nn.Linear(16, 16)
            self.head = roundel.nn.ShardedClassifier(16, 53)
            roundel.keep_local(self.own)
            self.double()

    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            words = torch.arange(4) * (step + 3) + roundel.rank()
            loss = model.head(model.body(model.table(words)), words.flip(0))
            loss = loss + model.own.bias.sum() * (torch.inf if step == roundel.rank() == 1 else 0)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**15

    ranks(3).run(lambda: compare(loop, model=Language, tolerance=1e-9))


def test_horovod(ranks):
    def work(shard):
        optimizer = adamw(model := double())
        if hvd.rank() == 0:  # As after loading a checkpoint there.
            train(model, optimizer, 1)
        options = {"gradient_predivide_factor": 2, "groups": 3, "sparse_as_dense": True}
        optimizer = hvd.DistributedOptimizer(
            optimizer, model.named_parameters(), shard=shard, **options
        )
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for step in range(2 + hvd.rank()):
            optimizer.zero_grad()
            model.loss(step).backward()
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        hvd.join()
        return outcome(model, optimizer)

    job = ranks(3)
    expected = job.run(work, None)
    assert_same_bits(expected + job.run(work, "state"))
    torch.testing.assert_close(job.run(work, "gradients"), expected, rtol=1e-9, atol=1e-9)


def test_weights_leave_while_later_rows_are_updated(ranks):
    def work():
        optimizer = wrap(adamw(model := Model()), model, shard="state", overlap=True)
        updated, engine = [], roundel.global_process_set._engine
        with submitted() as names:
            submit = engine.submit
            engine.submit = lambda *a, **k: (updated.append(len(optimizer.state)), submit(*a, **k))
            train(model, optimizer, 1)
        counts = [count for count, name in zip(updated, names, strict=True) if "weights" in name]
        assert len(set(counts)) > 2

    ranks(2).run(work)


def test_a_job_of_one_holds_everything(alone):
    compare()
    train(model := Model(), optimizer := wrap(adamw(model), model, shard="gradients"))
    adamw(model).load_state_dict(copy.deepcopy(optimizer).state_dict())


@pytest.mark.parametrize("size", [2, pytest.param(5, marks=pytest.mark.long)])
def test_random_models_get_the_same_bits(ranks, size):
    def work(seed):
        choose = random.Random(seed)
        shapes = [
            [choose.choice([0, 1, 3, 64, 67, 200]) for _ in range(choose.randrange(3))]
            for _ in range(choose.randrange(1, 9))
        ]
        dtypes = [choose.choice([torch.float32, torch.bfloat16, torch.complex64]) for _ in shapes]
        used = [[choose.random() < 0.7 for _ in shapes] for _ in range(3 * size)]

        def model():
            torch.manual_seed(seed)
            pairs = zip(shapes, dtypes, strict=True)
            return nn.ParameterList(torch.randn(shape, dtype=dtype) for shape, dtype in pairs)

        def loop(model, optimizer):
            for step in range(roundel.rank(), len(used), size):
                optimizer.zero_grad()
                terms = [(p * (step + 1)).abs().sin().sum() for p in model]
                chosen = [term for term, use in zip(terms, used[step], strict=True) if use]
                sum(chosen or terms).backward()
                optimizer.step()

        options = {"bucket_bytes": choose.choice([1, 3000, 10**6])}
        options |= {"master_weights": choose.random() < 0.5, "overlap": choose.random() < 0.5}
        compare(loop, lambda net: optim.SGD(net.parameters(), 0.1, 0.9), model=model, **options)

    job = ranks(size)
    for seed in range(12):
        job.run(work, seed)
