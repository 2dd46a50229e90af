"""Real users of torch.distributed reach the same weights as over Gloo."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import roundel
from tests.support.c10d import default_group
from tests.support.ranks import Pool


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5))


def samples():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(36, 7, generator=generator)
    return [{"x": x, "labels": x[:5].argmax()} for x in inputs]


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in torch.utils.data.DataLoader(samples()[roundel.rank() :: roundel.size()], 3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["x"]), batch["labels"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def ddp(backend, folder):
    model = build()
    train(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4))
    return list(model.parameters())


def ddp_with_options(backend, folder):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = build()
    model[1].idle = nn.Parameter(torch.ones(3))
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    wrapped.register_comm_hook(None, allreduce_hook)
    train(wrapped)
    return list(model.parameters())


def ddp_with_static_graph(backend, folder):
    model = build()
    train(nn.parallel.DistributedDataParallel(model, static_graph=True, bucket_cap_mb=1e-4))
    return list(model.parameters())


def ddp_with_unused_parameters(backend, folder):
    model = build()
    model[1].idle = nn.Parameter(torch.ones(3))
    train(nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))
    return list(model.parameters())


def ddp_with_builtin_hook(backend, folder):
    wrapped = nn.parallel.DistributedDataParallel(model := build(), bucket_cap_mb=1e-4)
    wrapped._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    train(wrapped)
    return list(model.parameters())


def ddp_with_a_hook_that_waits(backend, folder):
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer().div_(roundel.size()), async_op=True).get_future()
        future.wait()
        return future.then(lambda done: done.value()[0])

    wrapped = nn.parallel.DistributedDataParallel(model := build(), bucket_cap_mb=1e-4)
    wrapped.register_comm_hook(None, hook)
    train(wrapped)
    return list(model.parameters())


def fsdp2(backend, folder):
    from torch.distributed.fsdp import fully_shard

    model, mesh = build(), dist.device_mesh.init_device_mesh("cpu", (roundel.size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    train(model)
    return [parameter.full_tensor() for parameter in model.parameters()]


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
        fsdp2,
        lightning,
        hugging_face,
    ],
)
@pytest.mark.parametrize("size", [2, 3])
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
        weights = {}
        for backend in ("gloo", "roundel"):
            with default_group(backend):
                found = client(backend, str(tmp_path / backend))
                assert dist.get_backend() == backend
                weights[backend] = torch.cat([p.detach().flatten() for p in found])
        torch.testing.assert_close(weights["roundel"], weights["gloo"])
        return weights["roundel"]

    first, *others = pool.job(size).run(work)
    assert all(torch.equal(first, other) for other in others)
    assert not torch.allclose(first[:7], build()[0].weight[0], atol=1e-3)
