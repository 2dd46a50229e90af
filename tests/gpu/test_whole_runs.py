"""Whole jobs on a GPU, which use several features together."""

import pytest
import torch

import roundel
from tests.elastic import test_shards as elastic
from tests.product import test_finetune as finetune
from tests.support.forked import run_elastic

pytestmark = pytest.mark.gpu


def test_fine_tuning_with_every_option_is_stopped_and_resumed_exactly(fresh, tmp_path):
    def prepare():
        torch.use_deterministic_algorithms(True, warn_only=True)
        if roundel.rank() == 0:
            finetune.prepare(tmp_path)

    (job := fresh("nccl2", hosts="xy")).run(prepare)
    flags = "--model noisy --shard gradients --shard-vocabulary --compression int8"
    finetune.check_stop_and_resume(job, tmp_path, flags)


def test_a_lost_worker_costs_no_sharded_state():
    def work():
        return elastic.program(elastic.kill(0), lambda: True, "cuda", shard="gradients")

    elastic.check(run_elastic(work, 3, **elastic.ALONE)[0])


def test_a_notebook_that_has_started_cuda_can_launch():
    scale = torch.full([3], 10, device="cuda")

    def work():
        roundel.init()
        return roundel.allreduce(scale.to(roundel.device()) * roundel.rank(), op="sum").tolist()

    assert roundel.launch(work, 2) == [[10] * 3] * 2
