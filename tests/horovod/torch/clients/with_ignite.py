"""An ordinary Ignite program. Ignite starts the ranks itself, through horovod.run."""

import sys

import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch.nn.functional import cross_entropy

from tests.horovod.torch.clients import problem


def train(local_rank, folder):
    model = idist.auto_model(problem.network(seed=idist.get_rank()))
    optimizer = idist.auto_optim(problem.sgd(model))
    loader = idist.auto_dataloader(problem.dataset(), batch_size=problem.BATCH, shuffle=False)
    create_supervised_trainer(model, optimizer, cross_entropy).run(loader, problem.EPOCHS)
    metrics = {"accuracy": Accuracy(), "loss": Loss(cross_entropy)}
    outcome = {
        "metrics": create_supervised_evaluator(model, metrics).run(loader).metrics,
        "weights": model.state_dict(),
        "back ends": idist.all_gather(idist.backend()),
        "message": idist.broadcast(f"from {idist.get_rank()}", src=1),
        "highest": idist.all_reduce(idist.get_rank(), "MAX"),
    }
    idist.barrier()
    torch.save(outcome, f"{folder}/{idist.get_rank()}.pt")


if __name__ == "__main__":
    with idist.Parallel(backend="horovod", nproc_per_node=problem.RANKS) as parallel:
        parallel.run(train, sys.argv[1])
