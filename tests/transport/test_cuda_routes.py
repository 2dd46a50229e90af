"""The GPU's collectives on CPU tensors, over every arrangement of GPUs and hosts."""

import itertools
import random

import pytest
import torch

from roundel._engine.adasum import adasum
from roundel._kernels.packing import PaddedList
from roundel._kernels.reduction import Reduction
from roundel._transport.cuda import nccl_route, route
from tests.support.collectives import DTYPES, assert_same, meaningful, reduced, sample
from tests.transport.fake_machine import Machine

LAYOUTS = {
    "one": ["a"],
    "ipc": ["aaa"],
    "both": ["abacb"],
    "both-flat": ["aab", None, False],
    "auto-2": ["ab"],
    "auto-3": ["abc"],
    "auto-hosts": ["abcdef", "xxyyzz"],
    "auto-unequal": ["abcde", "xyxyx"],
    "auto-flat": ["abc", "xxy", False],
    "nccl-3": ["abc", None, None, "nccl"],
    "ordered-3": ["abc", None, None, "ordered"],
    "ordered-hosts": ["abcde", "xxyzz", None, "ordered"],
}


@pytest.fixture
def low_thresholds(monkeypatch):
    """A few hundred elements count as many."""
    monkeypatch.setattr(route, "_ONE_EXCHANGE_BYTES", 256)
    monkeypatch.setattr(nccl_route, "_SMALL_HALF_BYTES", 256)
    monkeypatch.setattr(nccl_route, "_SMALL_GATHER_BYTES", 1024)


@pytest.fixture(params=LAYOUTS)
def machine(request, low_thresholds):
    return Machine(*LAYOUTS[request.param])


def allreduce(route, sources, how, dtype=None):
    targets = [torch.empty_like(source, dtype=dtype) for source in sources]
    route.allreduce(sources, targets, how)
    return targets


def test_every_dtype_and_op(machine):
    size = machine.size
    ops = itertools.cycle(["min", "sum", "max", "product"])
    cases = [(dtype, op) for dtype in DTYPES for op in ("average", next(ops))]
    for dtype, op in [case for case in cases if meaningful(*case[::-1])]:
        inputs = [sample(rank, (301,), dtype) for rank in range(size)]
        how, expected = Reduction.of(op, size, 1.0, 1.0), reduced(inputs, op)
        shares = expected.tensor_split(size)

        def work(rank, route, inputs=inputs, how=how, expected=expected, shares=shares):
            assert_same(torch.cat(allreduce(route, inputs[rank].split(200), how)), expected)
            assert_same(allreduce(route, [inputs[rank][:9]], how)[0], expected[:9])
            share = torch.empty_like(shares[rank])
            route.reducescatter([inputs[rank]], [list(map(len, shares))], [share], how)
            assert_same(share, shares[rank])

        machine.run(work)


def test_each_rank_counts_once_in_place_over_many_chunks(machine):
    def work(rank, route):
        for lengths in ([0], [1], [17, 0, 3], [2500, 1, 777]):
            bases = [torch.arange(1, length + 1) for length in lengths]
            tensors = [base << rank for base in bases]
            route.allreduce(tensors, tensors, Reduction())
            for tensor, base in zip(tensors, bases, strict=True):
                assert torch.equal(tensor, base * (2**machine.size - 1))

    machine.run(work)


@pytest.mark.parametrize("wire", [None, torch.float16])
def test_all_ranks_get_the_same_bits_and_in_order_whatever_the_fusion(machine, wire):
    how = Reduction("sum", machine.size, 0.7, 1.3, wire)

    def work(rank, route):
        generator = torch.Generator().manual_seed(rank)
        values = [torch.randn(n, generator=generator) for n in (3, 900, 77)]
        singly = [allreduce(route, [value], how)[0] for value in values]
        if machine.in_order:
            assert all(map(torch.equal, singly, allreduce(route, values[::-1], how)[::-1]))
        return torch.cat(singly), torch.cat(values)

    results, inputs = zip(*machine.run(work), strict=True)
    assert all(torch.equal(result, results[0]) for result in results)
    error = (results[0] - sum(inputs) / machine.size * 0.7 * 1.3).abs().max()
    assert 1e-5 < error < 3e-3 if wire and machine.topology.needs_nccl else error < 1e-6


def test_half_types_are_summed_in_float32(machine):
    ends = torch.tensor([30000, 65504, 2**-24, -3 * 2**-24] * 99)
    if machine.algorithm == "nccl":  # It sums in the half type, but an average cannot overflow.
        ends = torch.tensor([30000.0, -49152.0] * 99)

    def work(rank, route):
        mean = Reduction("sum", machine.size)
        assert torch.equal(allreduce(route, [ends.half()], mean)[0], ends.half())
        assert torch.equal(allreduce(route, [ends], mean._replace(wire=torch.half))[0], ends)
        own = torch.full((99,), 2.0**-9 if rank else 1.0, dtype=torch.bfloat16)
        (master,) = allreduce(route, [own], Reduction(), torch.float32)
        assert master.tolist() == [1 + (machine.size - 1) * 2**-9] * 99

    machine.run(work)


@pytest.mark.parametrize("seed", range(2))
def test_moving_verbs_with_random_counts(machine, seed):
    chance, size = random.Random(seed), machine.size
    dtype = chance.choice([torch.bool, torch.int16, torch.complex128])
    counts = [chance.choices([0, 1, 19, 700], k=size) for _ in range(size)]
    sent = [sample(rank, (sum(counts[rank]),), dtype) for rank in range(size)]
    mixed, root = [sample(0, (3,), torch.bool), sample(1, (2001,), torch.float32)], seed % size

    def work(rank, route):
        expected = torch.cat([x.split(row)[rank] for x, row in zip(sent, counts, strict=True)])
        route.alltoall(sent[rank], counts, result := torch.empty_like(expected))
        assert torch.equal(result, expected)

        expected = torch.cat(sent)
        route.allgather(
            [sent[rank]], [list(map(len, sent))], [result := torch.empty_like(expected)]
        )
        assert torch.equal(result, expected)

        for tensors in (mixed, mixed[:1]):
            results = [x.clone() if rank == root else torch.zeros_like(x) for x in tensors]
            route.broadcast(results, root)
            assert all(map(torch.equal, results, tensors))

        base = torch.arange(sum(counts[0]))
        for whole in (base, (base % 2).bfloat16(), (base % 99).short(), base.cfloat()):
            results = list(whole.new_empty(2, counts[0][rank]))
            given = [whole * 2**rank, -whole]
            route.reducescatter(given, counts[:1] * 2, results, Reduction(prescale=2.0))
            for result, factor in zip(results, (2**size - 1, -size), strict=True):
                expected = whole.split(counts[0])[rank] * 2 * factor
                torch.testing.assert_close(result, expected)

    machine.run(work)


def test_min_and_max_keep_a_nan(machine):
    def work(rank, route):
        for length, op in ((3, "min"), (999, "max")):
            own = torch.full((length,), float("nan") if rank == machine.size - 1 else 1.0)
            assert allreduce(route, [own], Reduction(op))[0].isnan().all()

    machine.run(work)


def test_flags_are_set_whether_or_not_the_tensors_are_packed(machine):
    def work(rank, route):
        for count in (1, 3):
            padded = PaddedList([torch.ones(700) for _ in range(count)])
            padded.tensors[-1][650] /= rank
            flags = torch.zeros(count, dtype=torch.int32) if rank < 2 else None
            route.reduce(padded, padded, Reduction(), flags)
            assert flags is None or flags.tolist() == [0] * (count - 1) + [rank == 0]

    machine.run(work)


@pytest.mark.parametrize("hosts", ["xxx", "xxyy", "xyzxz"])
def test_auto_opens_no_send_connection_inside_a_host(hosts, low_thresholds):
    machine = Machine(range(len(hosts)), hosts, slot_bytes=2**14)
    cases = [(dtype, Reduction(divisor=2)) for dtype in (torch.float32, torch.half, torch.int32)]
    cases += [(torch.float32, Reduction(wire=torch.half)), (torch.float32, Reduction("max"))]

    def work(rank, route):
        for (dtype, how), share in itertools.product(cases, (2, 403)):
            own = torch.ones(share * machine.size, dtype=dtype)
            allreduce(route, [own], how)
            route.reducescatter([own], [[share] * machine.size], [own[:share].clone()], how)
        route.broadcast([own], 1)
        adasum(route, rank, machine.size, own[:99], result := torch.empty(99), Reduction())
        assert result.tolist() == [1] * 99

    machine.run(work)
    assert not [(a, b) for a, b in machine.sent if hosts[a] == hosts[b]]


@pytest.mark.parametrize(
    ("layout", "wire", "payloads"),
    [
        (["abcd", "xxyy", False, "ordered"], None, 2),
        (["abcd", "xxyy", None, "ordered"], None, 1),
        (["abcd", "xxyy", None, "ordered"], torch.float16, 0.5),
        (["abcd", "xxyy"], torch.float16, 0.5),
        (["aabb", "xxyy"], None, 1),
    ],
)
def test_a_hierarchy_sends_one_payload_between_hosts(layout, wire, payloads):
    machine, length = Machine(*layout, slot_bytes=2**14), 2**17
    machine.run(lambda rank, route: allreduce(route, [torch.ones(length)], Reduction(wire=wire)))
    half = len(machine.topology.gpus) // 2
    crossing = sum(count for (a, b), count in machine.sent.items() if a < half <= b)
    assert crossing == payloads * 4 * length
