"""Each verb against one process, on every transport."""

import itertools

import numpy as np
import pytest
import torch

import roundel
from tests.support.collectives import DTYPES, assert_same, meaningful, reduced, sample

OPS = ["average", "sum", "min", "max", "product"]


def everyone(shape, dtype, seed=0):
    return [sample(rank, shape, dtype, seed) for rank in range(roundel.size())]


def test_allreduce_counts_each_rank_once(anywhere):
    def work():
        for length in (0, 1, 3, 101, 1031):
            base = torch.arange(1, length + 1)
            total = roundel.allreduce(base << roundel.rank(), op=roundel.Sum)
            assert torch.equal(total, base * (2 ** roundel.size() - 1))

    anywhere.run(work)


def test_reductions_of_every_dtype_and_op(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        for dtype, op in itertools.product(DTYPES, OPS):
            inputs = everyone((7, 9), dtype)
            if not meaningful(op, dtype):
                with pytest.raises(ValueError, match=r"bool|complex"):
                    roundel.allreduce(inputs[rank], op=op)
                continue
            expected = reduced(inputs, op)
            assert_same(roundel.allreduce(inputs[rank], op=op), expected)
            share = expected.tensor_split(size)[rank]
            assert_same(roundel.reducescatter(inputs[rank], op=op), share)

    anywhere.run(work)


def test_scale_factors(anywhere):
    def work():
        for dtype, op in itertools.product([torch.half, torch.double, torch.int32], OPS[:4]):
            inputs = [3 * x for x in everyone((33,), dtype)]
            result = roundel.allreduce(
                inputs[roundel.rank()], op=op, prescale_factor=-0.5, postscale_factor=1.25
            )
            assert_same(result, reduced(inputs, op, -0.5, 1.25))

    anywhere.run(work)


def test_a_factor_that_is_a_tensor_is_read_at_each_call(ranks):
    def work():
        factor = torch.tensor(1.0)
        return [
            roundel.allreduce(torch.ones(1), prescale_factor=factor.mul_(2)).item() for _ in "ab"
        ]

    assert ranks(2).run(work)[0] == [2, 4]


def test_integer_averages_are_exact_at_the_ends_of_the_range(anywhere):
    def work():
        for dtype in (torch.int8, torch.uint8, torch.int64, torch.uint64):
            info, size = torch.iinfo(dtype), roundel.size()
            own = torch.tensor([info.max - roundel.rank(), info.min + roundel.rank()], dtype=dtype)
            offsets = size * (size - 1) // 2
            high, low = info.max * size - offsets, info.min * size + offsets
            toward_zero = [high // size, -(-low // size) if low < 0 else low // size]
            assert roundel.allreduce(own).tolist() == toward_zero

    anywhere.run(work)


def test_half_types_are_summed_in_float32(anywhere):
    def work():
        for dtype, compression in [
            (torch.float16, roundel.Compression.none),
            (torch.bfloat16, roundel.Compression.none),
            (torch.float32, roundel.Compression.fp16),
            (torch.float64, roundel.Compression.fp16),
        ]:
            ends = torch.tensor([30000, 65504, 2**-24, -3 * 2**-24] * 31).to(dtype)
            assert torch.equal(roundel.allreduce(ends, compression=compression), ends)
            share = ends.tensor_split(roundel.size())[roundel.rank()]
            assert torch.equal(roundel.reducescatter(ends, compression=compression), share)
        total = roundel.allreduce(ends, op="sum", compression=compression)
        assert torch.equal(total, ends * roundel.size())  # Past float16's range, but not ours.

    anywhere.run(work)


@pytest.mark.parametrize(("layout", "crosses"), [(2, False), ("ab", True), ("aabb", True)])
def test_compression_rounds_only_what_crosses_hosts(ranks, layout, crosses):
    def work():
        value = torch.full((5,), 1 + 2**-12)
        kinds = (roundel.Compression.fp16, roundel.Compression.bf16)
        return {roundel.allreduce(value, compression=kind)[0].item() for kind in kinds}

    assert ranks(layout).run(work)[0] == {1.0 if crosses else 1 + 2**-12}


def test_a_users_compressor(trio):
    class Halve:
        def compress(self, tensor):
            return (tensor / 2).half(), tensor.dtype

        def decompress(self, tensor, dtype):
            return tensor.to(dtype) * 2

    def work():
        own = torch.full((3,), 40000.0 * (roundel.rank() + 1))
        assert roundel.allreduce(own, compression=Halve()).tolist() == [80000] * 3
        assert roundel.allreduce_(own, compression=Halve()) is own
        assert own.tolist() == [80000] * 3

    trio.run(work)


def test_every_rank_gets_the_same_bits_however_operations_fuse(anywhere):
    def work():
        generator = torch.Generator().manual_seed(roundel.rank())
        values = [torch.randn(n, generator=generator) for n in (1, 300, 77, 513)]
        singly = [roundel.allreduce(value) for value in values]
        handles = [roundel.allreduce_async(value) for value in values]
        for other in ([h.wait() for h in handles], roundel.grouped_allreduce(values[::-1])[::-1]):
            assert all(map(torch.equal, singly, other))
        return torch.cat(singly)

    first, *others = anywhere.run(work)
    assert all(torch.equal(first, other) for other in others)


def test_moving_verbs_of_every_dtype(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        for dtype in DTYPES:
            ragged = [sample(r, (r * 7 % 12, 5), dtype) for r in range(size)]
            assert_same(roundel.allgather(ragged[rank]), torch.cat(ragged))

            inputs = everyone((131,), dtype)
            root = dtype.itemsize % size
            assert_same(roundel.broadcast(inputs[rank], root), inputs[root])

            splits = [[(3 * a + 5 * b) % 7 for b in range(size)] for a in range(size)]
            sent = [sample(a, (sum(splits[a]), 3), dtype) for a in range(size)]
            result, received = roundel.alltoall(sent[rank], splits[rank])
            assert_same(
                result, torch.cat([x.split(s)[rank] for x, s in zip(sent, splits, strict=True)])
            )
            assert received.tolist() == [row[rank] for row in splits]

    anywhere.run(work)


def test_large_tensors_with_default_buffers(trio):
    def work():
        rank, inputs = roundel.rank(), everyone((1_500_007,), torch.float32)
        total = reduced(inputs, "sum")
        assert torch.equal(roundel.allreduce(inputs[rank], op="sum"), total)
        assert torch.equal(
            roundel.reducescatter(inputs[rank], op="sum"), total.tensor_split(3)[rank]
        )
        assert torch.equal(roundel.allgather(inputs[rank]), torch.cat(inputs))
        assert torch.equal(roundel.broadcast(inputs[rank], 1), inputs[1])

    trio.run(work)


def test_scalars_and_empty_tensors(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        scalar, empty = torch.tensor(rank), torch.empty(0, 3)
        assert roundel.allreduce(scalar, op="max").shape == ()
        assert roundel.allgather(scalar).tolist() == list(range(size))
        assert roundel.broadcast(scalar, size - 1).item() == size - 1
        for verb in (roundel.allreduce, roundel.allgather, roundel.broadcast, roundel.alltoall):
            assert verb(empty).shape == (0, 3)
        assert roundel.reducescatter(torch.ones(1, 2)).shape == (int(rank == 0), 2)
        assert roundel.allgather(torch.empty(2, 0)).shape == (2 * size, 0)
        assert roundel.grouped_allreduce([]) == roundel.grouped_allgather([]) == []

    anywhere.run(work)


def test_layouts_may_differ_by_rank_and_are_kept(trio):
    def work():
        rank, inputs = roundel.rank(), everyone((2, 3, 4, 5), torch.complex64)
        own = [
            inputs[0].to(memory_format=torch.channels_last),
            inputs[1].repeat_interleave(2, -1)[..., ::2],
            inputs[2].conj().resolve_conj().conj(),
        ][rank]
        result = roundel.allreduce(own, op="sum")
        assert torch.equal(result, sum(inputs))
        assert result.is_contiguous(memory_format=torch.channels_last) == (rank == 0)
        assert torch.equal(roundel.allgather(own), torch.cat(inputs))
        assert roundel.allreduce_(own, op="sum") is own and torch.equal(own, result)
        assert torch.equal(roundel.broadcast_(own.mul_(rank), 2), 2 * result)
        expanded = torch.tensor(1.0 + rank).expand(4)
        assert roundel.allreduce(expanded).tolist() == [2] * 4
        with pytest.raises(ValueError, match="expanded"):
            roundel.allreduce_(expanded)

    trio.run(work)


def test_narrow_floats(trio):
    def work():
        own = torch.tensor([448.0, roundel.rank()]).to(torch.float8_e4m3fn)
        assert roundel.allreduce(own).float().tolist() == [448, 1]
        assert roundel.allgather(own).float().tolist() == [448, 0, 448, 1, 448, 2]
        assert roundel.allreduce_(own, op="max").float().tolist() == [448, 2]

    trio.run(work)


def test_numpy_arrays(trio):
    def work():
        rank, base = roundel.rank(), np.arange(12.0).reshape(3, 4)
        frozen = base + rank
        frozen.flags.writeable = False
        for own in (
            base + rank,
            frozen,
            (base + rank).astype(">f8"),
            np.asfortranarray(base + rank),
        ):
            result = roundel.allreduce(own)
            assert isinstance(result, np.ndarray) and np.array_equal(result, base + 1)
        backwards = (base + rank)[::-1]
        assert roundel.allreduce_(backwards) is backwards
        assert np.array_equal(backwards, base[::-1] + 1)
        assert roundel.allgather(np.int16(rank)).tolist() == [0, 1, 2]
        assert roundel.broadcast_(np.full(2, rank), 1).tolist() == [1, 1]
        with pytest.raises(ValueError, match="read-only"):
            roundel.allreduce_(frozen)
        with pytest.raises(TypeError, match="dtype"):
            roundel.allreduce(np.array(["a"]))

    trio.run(work)


def test_groups_mix_dtypes_and_may_repeat_a_tensor(trio):
    def work():
        rank = roundel.rank()
        tied, count = torch.full((50_000,), 1.0 + rank), torch.tensor([rank])
        roundel.grouped_allreduce_([tied, count, tied, tied[7:]], op="sum")
        assert torch.equal(tied, torch.full((50_000,), 6.0)) and count.item() == 3
        mixed = [torch.tensor([rank == 1]), torch.full((3,), rank, dtype=torch.half)]
        assert [x.tolist() for x in roundel.grouped_broadcast(mixed, 1)] == [[True], [1, 1, 1]]
        assert [len(x) for x in roundel.grouped_allgather(mixed)] == [3, 9]
        assert [len(x) for x in roundel.grouped_reducescatter(mixed, op="max")] == [rank == 0, 1]

    trio.run(work)


def test_objects(anywhere):
    def work():
        rank, size = roundel.rank(), roundel.size()
        assert roundel.allgather_object("x" * 100 * rank) == ["x" * 100 * r for r in range(size)]
        assert roundel.broadcast_object(lambda: rank, size - 1)() == size - 1
        with pytest.raises(roundel.RoundelError, match="rank 0 cannot pickle"):
            roundel.broadcast_object((x for x in ()), 0)
        assert roundel.broadcast_object(None if rank else {}) == {}

    anywhere.run(work)


def test_adasum_adds_orthogonal_and_averages_equal_vectors(anywhere):
    def work():
        axis = torch.eye(7)[roundel.rank()]
        expected = (torch.arange(7) < roundel.size()).float()
        assert torch.equal(roundel.allreduce(axis, op=roundel.Adasum), expected)
        same = torch.arange(9).half()
        assert torch.equal(roundel.allreduce(same, op=roundel.Adasum), same)

    anywhere.run(work)


def test_inference_mode_and_compiled_callers(ranks):
    def work():
        with torch.inference_mode():
            own = torch.full((4, 2), float(roundel.rank())).t()
            handle = roundel.allreduce_async_(own)
        assert handle.wait().tolist() == [[0.5] * 4] * 2

        @torch.compile(backend="eager")
        def step(x):
            return roundel.allgather(roundel.allreduce(x * 2)) + 1

        for _ in range(2):
            assert step(torch.tensor([float(roundel.rank())])).tolist() == [2, 2]

    ranks("ab").run(work)
    ranks(2).run(work)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: roundel.allreduce(3.0), TypeError, "not float"),
        (lambda: roundel.allreduce(torch.ones(1), op="mean"), ValueError, "Average, Sum"),
        (lambda: roundel.allreduce(torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda: roundel.allreduce(torch.ones(1, device="meta")), TypeError, "meta"),
        (lambda: roundel.allreduce(torch.ones(1), name=7), TypeError, "string"),
        (lambda: roundel.allreduce(torch.ones(1), name="x" * 5000), ValueError, "4,096"),
        (lambda: roundel.allreduce(torch.ones(1), compression="fp16"), TypeError, "Compression"),
        (lambda: roundel.allreduce(torch.ones(1), prescale_factor=np.nan), ValueError, "finite"),
        (lambda: roundel.grouped_allreduce(torch.ones(2)), TypeError, "list"),
        (lambda: roundel.broadcast(torch.ones(1), 2), ValueError, "ranks 0-1"),
        (lambda: roundel.reducescatter(torch.tensor(1)), ValueError, "scalar"),
        (lambda: roundel.alltoall(torch.ones(3)), ValueError, "3 rows"),
        (lambda: roundel.alltoall(torch.ones(3), [1, 1]), ValueError, "add up"),
        (lambda: roundel.alltoall(torch.ones(3), [1.5, 1.5]), ValueError, "integers"),
    ],
)
def test_a_refused_call_on_one_rank_costs_the_job_nothing(ranks, call, error, words):
    def work():
        if roundel.rank() == 1:
            with pytest.raises(error, match=words):
                call()
        return roundel.allreduce(torch.ones(1), op="sum").item()

    assert ranks(2).run(work) == [2, 2]
