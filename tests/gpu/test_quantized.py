"""8 and 4 bits on CUDA tensors. The checks are those of the CPU tests."""

import importlib

import pytest
import torch

from tests.support import quantized
from tests.support.training import assert_same_bits

pytestmark = pytest.mark.gpu


def test_tritons_kernels_give_the_twins_bits():
    kernels = importlib.import_module("roundel._kernels.quantize_triton")
    quantized.check_against_the_twins(kernels, "cuda")


@pytest.mark.parametrize(
    ("layout", "hosts"),
    [("nccl2", "xy"), ("hosts", None), ("unequal", None), ("ordered", None), ("both", "xyxy")],
)
def test_sums_and_training(fresh, tmp_path, layout, hosts):
    job = fresh(layout, hosts=hosts)
    for name, dtype in [("int4", torch.float32), ("int8", torch.bfloat16)]:
        assert_same_bits(
            whole := job.run(quantized.reduce_steps, "allreduce", name, 6, dtype, "cuda")
        )
        shards = job.run(quantized.reduce_steps, "reducescatter", name, 6, dtype, "cuda")
        for results in whole[0], quantized.join_shards(shards):
            quantized.assert_errors_do_not_add_up(results, job.size, name, dtype)
    for fused in (False, True):
        assert_same_bits(job.run(quantized.train_through_overflows, fused, "cuda"))
    assert_same_bits(job.run(quantized.check_a_resumed_run_is_the_unbroken_one, tmp_path, "cuda"))
