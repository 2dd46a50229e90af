"""An ordinary Lightning 1.9 program, to be started by horovodrun."""

import sys

import pytorch_lightning as pl
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from tests.horovod.torch.clients import problem


class Classifier(pl.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.network = problem.network(seed)

    def training_step(self, batch, index):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("training loss", self.trainer.strategy.reduce(loss))
        return loss

    def validation_step(self, batch, index):
        self.log("loss", cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = problem.sgd(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def train(folder):
    trainer = pl.Trainer(
        strategy="horovod",
        accelerator="cpu",
        precision=64,
        max_epochs=problem.EPOCHS,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    rank, data = trainer.global_rank, problem.dataset()
    sampler = DistributedSampler(data, trainer.world_size, rank, shuffle=False)
    loader = DataLoader(data, problem.BATCH // trainer.world_size, sampler=sampler)
    model = Classifier(seed=rank)
    trainer.fit(model, loader, loader)
    losses = model.all_gather(trainer.callback_metrics["loss"])
    outcome = {"weights": model.network.state_dict(), "loss": losses.mean()}
    torch.save(outcome, f"{folder}/{rank}.pt")


if __name__ == "__main__":
    train(sys.argv[1])
