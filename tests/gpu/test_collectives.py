"""Each verb on CUDA tensors against one process, on every transport."""

import itertools

import pytest
import torch

import roundel
from roundel._collectives import start
from roundel._job.lifecycle import current_job
from tests.gpu.layouts import algorithm
from tests.support.collectives import DTYPES, assert_same, meaningful, reduced, sample

pytestmark = pytest.mark.gpu
OPS = ["average", "sum", "min", "max", "product"]


def everyone(shape, dtype):
    return [sample(rank, shape, dtype) for rank in range(roundel.size())]


def check(actual, expected):
    assert actual.device == roundel.device()
    assert_same(actual.cpu(), expected)


def test_reductions_of_every_dtype_and_op(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        for dtype, op in itertools.product(DTYPES, OPS):
            if meaningful(op, dtype):
                inputs = everyone((7, 9), dtype)
                own, expected = inputs[rank].cuda(), reduced(inputs, op)
                check(roundel.allreduce(own, op=op), expected)
                if op in ("average", "max"):
                    check(roundel.reducescatter(own, op=op), expected.tensor_split(size)[rank])
        for dtype in (torch.half, torch.double, torch.int32):
            inputs = [3 * x for x in everyone((33,), dtype)]
            factors = {"prescale_factor": -0.5, "postscale_factor": 1.25}
            result = roundel.allreduce(inputs[rank].cuda(), op="sum", **factors)
            check(result, reduced(inputs, "sum", -0.5, 1.25))

    anywhere.run(work)


def test_moving_verbs_of_every_width(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        for dtype in (torch.bool, torch.bfloat16, torch.uint32, torch.int64, torch.complex128):
            ragged = [sample(r, (r * 7 % 12, 5), dtype) for r in range(size)]
            check(roundel.allgather(ragged[rank].cuda()), torch.cat(ragged))
            inputs, root = everyone((131,), dtype), dtype.itemsize % size
            check(roundel.broadcast(inputs[rank].cuda(), root), inputs[root])
            splits = [[(3 * a + 5 * b) % 7 for b in range(size)] for a in range(size)]
            sent = [sample(a, (sum(splits[a]), 3), dtype) for a in range(size)]
            parts = [x.split(row)[rank] for x, row in zip(sent, splits, strict=True)]
            check(roundel.alltoall(sent[rank].cuda(), splits[rank])[0], torch.cat(parts))

    anywhere.run(work)


def test_large_tensors(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        inputs = everyone((400_008,), torch.float32)
        own, total = inputs[rank].cuda(), reduced(inputs, "sum")
        check(roundel.allreduce(own, op="sum"), total)
        check(roundel.reducescatter(own, op="sum"), total.tensor_split(size)[rank])
        for dtype, op in ((torch.int16, "sum"), (torch.int32, "average"), (torch.float, "max")):
            typed = [x.to(dtype) for x in inputs]
            check(roundel.allreduce(typed[rank].cuda(), op=op), reduced(typed, op))
        check(roundel.allgather(own), torch.cat(inputs))
        check(roundel.broadcast(own, size - 1), inputs[-1])
        check(roundel.alltoall(own), torch.cat([x.chunk(size)[rank] for x in inputs]))

    anywhere.run(work)


def test_half_types_are_summed_in_float32(anywhere):
    def work():
        rank, size, fp16 = roundel.rank(), roundel.size(), roundel.Compression.fp16
        ends = torch.tensor([30000, 65504, 2**-24, -3 * 2**-24] * 31, device="cuda")
        if algorithm() == "nccl":  # It sums in the half type, but an average cannot overflow.
            ends = torch.tensor([24576.0, -49152.0] * 31, device="cuda")
        for own in (ends.half(), ends.bfloat16(), ends.half().repeat(9001)):
            assert torch.equal(roundel.allreduce(own), own)
            share = own.tensor_split(size)[rank]
            assert torch.equal(roundel.reducescatter(own), share)
        assert torch.equal(roundel.allreduce(ends, compression=fp16), ends)
        assert torch.equal(roundel.allreduce(ends, op="sum", compression=fp16), ends * size)
        own = torch.full((9,), 2.0**-9 if rank else 1.0, dtype=torch.bfloat16, device="cuda")
        (master,) = start.allreduce([own], op="sum", result=torch.float32).wait()
        assert master.tolist() == [1 + (size - 1) * 2**-9] * 9

        crosses = "NCCL" in current_job("test").world.executor.comm_stream.connection.name
        fine = torch.full((5,), 1 + 2**-12, device="cuda")
        rounded = roundel.allreduce(fine, compression=fp16)[0]
        assert (rounded == rounded.half()) == crosses and abs(rounded - 1) < 2**-9

    anywhere.run(work)


def test_every_rank_gets_the_same_bits_however_operations_fuse(anywhere):
    def work():
        generator = torch.Generator().manual_seed(roundel.rank())
        values = [torch.randn(n, generator=generator).cuda() for n in (1, 3000, 77, 70_001)]
        results = []
        for compression in (roundel.Compression.none, roundel.Compression.fp16):
            options = {"prescale_factor": 0.3, "compression": compression}
            singly = [roundel.allreduce(value, **options) for value in values]
            handles = [roundel.allreduce_async(value, **options) for value in values]
            grouped = roundel.grouped_allreduce(values[::-1], **options)[::-1]
            assert all(map(torch.equal, singly, [handle.wait() for handle in handles]))
            assert algorithm() != "ordered" or all(map(torch.equal, singly, grouped))
            results += singly
        return torch.cat(results).cpu()

    first, *others = anywhere.run(work)
    assert all(torch.equal(first, other) for other in others)


def test_odd_tensors_and_mixed_groups(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        empty = torch.empty(0, 3, device="cuda")
        for verb in (roundel.allreduce, roundel.allgather, roundel.broadcast, roundel.alltoall):
            assert verb(empty).shape == (0, 3)
        assert roundel.reducescatter(torch.ones(1, 2).cuda()).shape == (int(rank == 0), 2)
        assert roundel.allgather(torch.tensor(rank).cuda()).tolist() == list(range(size))

        inputs = everyone((6, 5001), torch.float32)
        base, total = inputs[rank].cuda(), sum(inputs)
        mixed = [base[0, 1:], base[1:3].t(), inputs[rank].clone(), base[3].long(), base[4:]]
        roundel.grouped_allreduce_(mixed, op="sum")
        wanted = [total[0, 1:], total[1:3].t(), total, total[3].long(), total[4:]]
        assert all(torch.equal(a.cpu(), b) for a, b in zip(mixed, wanted, strict=True))
        narrow = torch.tensor([448.0, rank]).to(torch.float8_e4m3fn).cuda()
        assert roundel.allreduce(narrow, op="max").float().tolist() == [448, size - 1]

    anywhere.run(work)


def test_adasum_equals_that_of_cpu_tensors(anywhere):
    def work():
        own = torch.randn(1001, generator=torch.Generator().manual_seed(roundel.rank())) + 0.5
        result = roundel.allreduce(own.cuda(), op=roundel.Adasum)
        torch.testing.assert_close(result.cpu(), roundel.allreduce(own, op=roundel.Adasum))

    anywhere.run(work)


def test_joined_ranks_stand_in(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        for step in range(rank):
            own = torch.full((33,), float(rank), device="cuda")
            assert roundel.allreduce(own).tolist() == [(step + size) / 2] * 33
            assert roundel.allreduce(own, op="min").tolist() == [step + 1] * 33
        assert roundel.join() == size - 1

    anywhere.run(work)


def test_process_sets_and_mismatches(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        own = torch.full((5,), 2.0**rank, device="cuda")
        if size > 1:
            with pytest.raises(roundel.MismatchError, match=r"(?s)devices.*rank 0: +cpu.*cuda"):
                roundel.allreduce(own if rank else own.cpu())
        some = roundel.add_process_set(range(1, size)) if size > 1 else None
        handle = roundel.allreduce_async(own, op="sum")
        if rank:
            assert roundel.allreduce(own, op="sum", process_set=some)[0] == 2**size - 2
        assert handle.wait()[0] == 2**size - 1
        assert some is None or roundel.remove_process_set(some)

    anywhere.run(work)
