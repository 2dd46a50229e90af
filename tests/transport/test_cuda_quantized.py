"""The GPU's route for 8 and 4 bits, on CPU tensors."""

import pytest
import torch

from roundel._kernels.quantize import FORMATS
from roundel._kernels.reduction import Reduction
from roundel._kernels.residual import Residual
from roundel._transport.cpu.quantized import Task
from roundel._transport.cuda.quantized import on_gpus
from roundel._transport.tensor_list import even_counts
from tests.support.quantized import LENGTHS, assert_errors_do_not_add_up, join_shards, tensors_of
from tests.transport.fake_machine import Machine


@pytest.mark.parametrize(
    ("hosts", "algorithm", "dtype"),
    [
        ("xyz", "auto", torch.float32),
        ("xxyyzz", "auto", torch.bfloat16),
        ("xyxyx", "auto", torch.float32),
        ("xxy", "ordered", torch.float32),
    ],
)
def test_errors_do_not_add_up_and_few_bytes_leave_a_host(hosts, algorithm, dtype):
    size, form, steps = len(hosts), FORMATS[torch.int4], 4
    machine = Machine(range(size), hosts, algorithm=algorithm, slot_bytes=32)
    how, counts = Reduction(divisor=size), [even_counts(length, size) for length in LENGTHS]

    def work(rank, transport, shares):
        route = on_gpus(transport, None, machine.topology.hosts, torch.device("cpu"))
        residual, results = Residual(), []
        for step in range(steps):
            sources = targets = tensors_of(rank, step, dtype)
            if shares:
                targets = [torch.empty(row[rank], dtype=dtype) for row in shares]
            route.reduce([Task(sources, targets, residual, counts=shares)], how, form)
            results.append(targets)
        return results

    first, *others = machine.run(lambda rank, transport: work(rank, transport, None))
    assert_errors_do_not_add_up(first, size, "int4", dtype)
    assert all(all(map(torch.equal, first[-1], other[-1])) for other in others)
    crossed = sum(count for (a, b), count in machine.sent.items() if hosts[a] != hosts[b])
    packet = form.nbytes(sum(map(form.padded, LENGTHS)))
    assert crossed == steps * 2 * (len(set(hosts)) - 1) * packet

    shards = machine.run(lambda rank, transport: work(rank, transport, counts))
    assert_errors_do_not_add_up(join_shards(shards), size, "int4", dtype)
