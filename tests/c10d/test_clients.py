"""Real users of torch.distributed reach the same weights as over Gloo."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import roundel
from tests.support.c10d import build, default_group
from tests.support.ranks import Pool


def samples():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(36, 7, generator=generator)
    return [{"x": x, "labels": x[:5].argmax()} for x in inputs]


def batches():
    return list(torch.utils.data.DataLoader(samples()[roundel.rank() :: roundel.size()], 3))


def train(model, data=None, optimizer=None, after_step=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in data or batches():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["x"]), batch["labels"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        after_step()


def ddp(backend, folder, hook=None, state=None, **options):
    model = build()
    if options.get("find_unused_parameters"):
        model[1].idle = nn.Parameter(torch.ones(3))
    wrapped = DistributedDataParallel(model, **{"bucket_cap_mb": 1e-4} | options)
    if hook:
        wrapped.register_comm_hook(state, hook)
    train(wrapped)
    return list(model.parameters())


def ddp_with_options(backend, folder):
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    return ddp(backend, folder, default_hooks.allreduce_hook, **options)


def ddp_with_static_graph(backend, folder):
    return ddp(backend, folder, static_graph=True)


def ddp_with_unused_parameters(backend, folder):
    return ddp(backend, folder, find_unused_parameters=True)


def ddp_with_builtin_hook(backend, folder):
    wrapped = DistributedDataParallel(model := build(), bucket_cap_mb=1e-4)
    wrapped._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    train(wrapped)
    return list(model.parameters())


def ddp_with_power_sgd(backend, folder):
    """Its callbacks start further allreduces, which keep one order only with a single bucket."""
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    return ddp(backend, folder, powerSGD_hook.powerSGD_hook, state, bucket_cap_mb=25)


def ddp_with_sparse_gradients(backend, folder):
    model = nn.Sequential(*build(), table := nn.EmbeddingBag(11, 5, sparse=True))
    model.forward = lambda x: model[:3](x) + table(x.mul(3).long() % 11)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(batches()):
        with contextlib.nullcontext() if step % 2 else wrapped.no_sync():
            nn.functional.cross_entropy(wrapped(batch["x"]), batch["labels"]).backward()
        if step % 2:
            assert table.weight.grad.is_sparse
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


def zero_with_uneven_data_and_buffers(backend, folder):
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = DistributedDataParallel(model := build().append(nn.BatchNorm1d(5)))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    with Join([wrapped, optimizer], divide_by_initial_world_size=False):
        train(wrapped, batches()[roundel.rank() :], optimizer)
    optimizer.consolidate_state_dict()
    return list(model.parameters())


def local_sgd(backend, folder):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    model, averager = build(), PeriodicModelAverager(1)
    train(model, after_step=lambda: averager.average_parameters(model.parameters()))
    return list(model.parameters())


def ddp_with_a_hook_that_waits(backend, folder):
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer().div_(roundel.size()), async_op=True).get_future()
        future.wait()
        return future.then(lambda done: done.value()[0])

    return ddp(backend, folder, hook)


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    model = build()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp2(backend, folder):
    train(model := sharded(init_device_mesh("cpu", (roundel.size(),))))
    return [parameter.full_tensor() for parameter in model.parameters()]


def fsdp2_through_checkpoints(backend, folder):
    """From sharded over all ranks to replicated, and on to a whole model that rank 0 sends."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict

    size, names = roundel.size(), ("replicas", "shards")
    train(first := sharded(init_device_mesh("cpu", (size,))))
    dcp.async_save(first.state_dict(), checkpoint_id=f"{folder}/a").result()
    second = sharded(init_device_mesh("cpu", (size, 1), mesh_dim_names=names))
    dcp.load(second.state_dict(), checkpoint_id=f"{folder}/a")
    train(second)
    dcp.save(second.state_dict(), checkpoint_id=f"{folder}/b")
    dcp.load(whole := build().state_dict(), checkpoint_id=f"{folder}/b")
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(first, {} if roundel.rank() else whole, options=options)
    return [parameter.full_tensor() for parameter in first.parameters()]


def dtensors(backend, folder):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, model = init_device_mesh("cpu", (roundel.size(),)), build()
    first = distribute_tensor(model[0].weight.detach(), mesh, [Shard(0)]).requires_grad_()
    second = distribute_tensor(model[2].weight.detach(), mesh, [Shard(1)]).requires_grad_()
    product = (second @ first).redistribute(placements=[Shard(0)])
    product.redistribute(placements=[Shard(1)]).full_tensor().square().sum().backward()
    return [(x - x.grad).redistribute(placements=[Replicate()]).to_local() for x in (first, second)]


def pipeline(backend, folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, rank, size = build(), roundel.rank(), roundel.size()
    own = nn.Sequential(*model[rank : rank + 1 if rank < size - 1 else None], nn.PReLU())
    schedule = ScheduleGPipe(
        PipelineStage(own, rank, size, torch.device("cpu")), 3, nn.functional.cross_entropy
    )
    batch = torch.utils.data.default_collate(samples())
    schedule.step(*[batch["x"]] * (rank == 0), target=batch["labels"])
    torch.optim.SGD(own.parameters(), 1).step()
    dist.all_gather_object(stages := [None] * size, list(own.parameters()))
    return [parameter for stage in stages for parameter in stage]


def lightning(backend, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build()

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    module = Module()
    lightning.Trainer(
        accelerator="cpu",
        devices=roundel.size(),
        strategy=lightning.pytorch.strategies.DDPStrategy(process_group_backend=backend),
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
    ).fit(module, torch.utils.data.DataLoader(samples(), 3))
    return list(module.parameters())


def hugging_face(backend, folder):
    import accelerate.state
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = build()

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.net(x), labels)}

    accelerate.state.AcceleratorState._reset_state(True)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=3,
        num_train_epochs=2,
        learning_rate=0.1,
        optim="sgd",
        save_strategy="no",
        disable_tqdm=True,
    )
    model = Model()
    trainer = transformers.Trainer(model, arguments, train_dataset=samples())
    trainer.train()
    assert arguments.world_size == roundel.size()
    return list(model.parameters())


@pytest.fixture(scope="module")
def pool():
    """These libraries change their processes for good, and take long to import."""
    own = Pool()
    yield own
    own.close()


@pytest.mark.parametrize(
    "client",
    [
        ddp,
        ddp_with_options,
        ddp_with_static_graph,
        ddp_with_unused_parameters,
        ddp_with_builtin_hook,
        ddp_with_a_hook_that_waits,
        ddp_with_power_sgd,
        ddp_with_sparse_gradients,
        zero_with_uneven_data_and_buffers,
        local_sgd,
        fsdp2,
        fsdp2_through_checkpoints,
        dtensors,
        pipeline,
        pytest.param(lightning, marks=pytest.mark.long),
        hugging_face,
    ],
)
@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.long), 3])
def test_same_weights_as_over_gloo(pool, client, size, tmp_path):
    def work():
        with mock.patch.dict(os.environ):
            return as_under_torchrun()

    def as_under_torchrun():
        rank = str(roundel.rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
        os.environ.update(
            MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["ROUNDEL_GLOO_RENDEZVOUS_PORT"]
        )
        weights, groups = {}, []
        for backend in ("gloo", "roundel"):
            with default_group(backend):
                groups.append(dist.group.WORLD)  # Gloo aborts if a hook's callback frees it.
                found = client(backend, str(tmp_path / backend))
                assert dist.get_backend() == backend
                weights[backend] = torch.cat([p.detach().flatten() for p in found])
        torch.testing.assert_close(weights["roundel"], weights["gloo"])
        return weights["roundel"]

    first, *others = pool.job(size).run(work)
    assert all(torch.equal(first, other) for other in others)
    assert not torch.allclose(first[:7], build()[0].weight[0], atol=1e-3)
