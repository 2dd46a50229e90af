import gc
import random
import time
import weakref

import pytest
import torch
from torch.testing import assert_close

import horovod.torch as hvd
from horovod.torch.compression import Compressor, FP16Compressor, NoneCompressor
from roundel._collectives import sparse
from tests.support.launcher import wait_until

OPS = {
    hvd.Average: lambda stack: stack.mean(0),
    hvd.Sum: lambda stack: stack.sum(0),
    hvd.Min: lambda stack: stack.amin(0),
    hvd.Max: lambda stack: stack.amax(0),
    hvd.Product: lambda stack: stack.prod(0),
}


def _stack(shape, seed=0):
    """Every rank's input."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(hvd.size(), *shape, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize("layout", [1, 3, "aab"])
def test_every_form_of_allreduce_equals_one_process(ranks, layout):
    def work():
        choose = random.Random(0)
        for seed in range(10):
            op = choose.choice(list(OPS))
            stack = _stack(choose.choice([(), (0,), (7,), (5, 3)]), seed)
            pre, post = choose.choice([1.0, 0.5]), choose.choice([1.0, 3.0])
            x, expected = stack[hvd.rank()], OPS[op](stack * pre) * post
            given = (None, choose.choice([None, "", "x"]), op, pre, post)
            compressed = (*given[:2], hvd.Compression.none, *given[2:])
            before = x.clone()

            assert_close(hvd.allreduce(x, *compressed), expected)
            assert_close(hvd.synchronize(hvd.allreduce_async(x, *given)), expected)
            group = hvd.grouped_allreduce([x, x], *compressed)
            later = hvd.synchronize(hvd.grouped_allreduce_async([x, x], *given))
            assert (type(group), type(later)) == (list, tuple)
            assert_close([*group, *later], [expected] * 4)
            assert torch.equal(x, before)

            a, b, c, d = copies = [x.clone() for _ in range(4)]
            assert hvd.allreduce_(a, *given) is a
            assert hvd.synchronize(hvd.allreduce_async_(b, *given)) is b
            group = hvd.grouped_allreduce_([c], *given)
            later = hvd.synchronize(hvd.grouped_allreduce_async_([d], *given))
            assert type(group) is type(later) is tuple and group[0] is c and later[0] is d
            assert_close(copies, [expected] * 4)

    ranks(layout).run(work)


def test_average_is_the_default_and_the_old_flag_works(ranks):
    def work():
        x = torch.tensor([-1 - hvd.rank(), 2**60 + 1])
        assert hvd.allreduce(x).tolist() == hvd.allreduce(x, True).tolist() == [-1, 2**60 + 1]
        assert hvd.allreduce(x, average=False).tolist() == [-3, 2**61 + 2]
        for call in (hvd.allreduce, hvd.allreduce_, hvd.allreduce_async, hvd.grouped_allreduce):
            with pytest.raises(ValueError, match="Pass only op"):
                call(x, average=True, op=hvd.Average)

    ranks(2).run(work)


def test_what_horovod_refuses_without_reason_is_accepted(ranks):
    def work():
        r = hvd.rank()
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.bfloat16, torch.complex64):
            total = hvd.allreduce(torch.tensor([r + 1], dtype=dtype), op=hvd.Sum)
            assert (total.dtype, total.item()) == (dtype, 6)
        assert hvd.broadcast(torch.tensor(r == 1), 1).item() is True
        stack = _stack((2, 3, 4, 5))
        x = hvd.allreduce_(stack[r].contiguous(memory_format=torch.channels_last))
        assert x.is_contiguous(memory_format=torch.channels_last)
        assert_close(x, stack.mean(0))
        assert hvd.allgather(torch.tensor(r)).tolist() == [0, 1, 2]
        assert hvd.reducescatter(torch.arange(3) * r, op=hvd.Max).tolist() == [2 * r]
        assert_close(hvd.allreduce(torch.eye(3).half()[r], op=hvd.Adasum), torch.ones(3).half())

    ranks(3).run(work)


def test_allgather_broadcast_and_reducescatter_have_horovods_shapes(ranks):
    def work():
        r, wait = hvd.rank(), hvd.synchronize
        stack = _stack((4, 2))
        ragged, joined = stack[r, :r], torch.cat([stack[n, :n] for n in range(3)])
        assert_close([hvd.allgather(ragged), wait(hvd.allgather_async(ragged))], [joined] * 2)
        groups = hvd.grouped_allgather([ragged]), wait(hvd.grouped_allgather_async([ragged]))
        assert list(map(type, groups)) == [tuple, tuple]
        assert_close(groups, [[joined]] * 2)

        x, a, b = stack[r], stack[r].clone(), stack[r].clone()
        assert hvd.broadcast_(a, 2) is a and wait(hvd.broadcast_async_(b, 2)) is b
        assert_close([hvd.broadcast(x, 2), wait(hvd.broadcast_async(x, 2)), a, b], [stack[2]] * 4)

        cut = (stack.sum(0) * 6).split([2, 1, 1])[r]
        given, none = (hvd.Sum, hvd.global_process_set, 2, 3), hvd.Compression.none
        assert_close(hvd.reducescatter(x, "x", none, *given), cut)
        assert_close(wait(hvd.reducescatter_async(x, "x", *given)), cut)
        group = hvd.grouped_reducescatter([x], "x", none, *given)
        later = wait(hvd.grouped_reducescatter_async([x], "x", *given))
        assert (type(group), type(later)) == (list, tuple)
        assert_close([*group, *later], [cut] * 2)
        assert_close(hvd.reducescatter(x), cut / 18)

        assert hvd.broadcast_object(lambda: r, 1)() == 1
        assert hvd.allgather_object({"rank": r}, "objects") == [{"rank": n} for n in range(3)]
        assert hvd.barrier() is None

    ranks("aab").run(work)


def test_alltoall_gives_a_pair_with_splits_and_always_when_async(ranks):
    def work():
        r = hvd.rank()
        x = torch.arange(4) + 10 * r
        even = torch.tensor([[0, 1, 10, 11], [2, 3, 12, 13]][r])
        assert_close(hvd.alltoall(x), even)
        assert_close(hvd.synchronize(hvd.alltoall_async(x)), (even, torch.tensor([2, 2]).int()))
        uneven = torch.tensor([[0], [1, 2, 3, 10, 11, 12, 13]][r])
        expected = uneven, torch.tensor([[1, 0], [3, 4]][r]).int()
        splits = [[1, 3], [0, 4]][r]
        for form in (splits, torch.tensor(splits).int(), torch.tensor(splits)):
            assert_close(hvd.alltoall(x, form), expected)
            assert_close(hvd.synchronize(hvd.alltoall_async(x, form)), expected)
        for bad in ([1, 1], [4, 4], [-1, 5], [4], torch.tensor([2.0, 2.0])):
            with pytest.raises(ValueError, match="splits"):
                hvd.alltoall(x, bad)
        with pytest.raises(ValueError, match="3 rows do not divide"):
            hvd.alltoall(x[:3])

    ranks(2).run(work)


def test_in_place_forms_tell_autograd_that_the_tensor_has_changed(ranks):
    def work():
        for change in (
            hvd.allreduce_,
            lambda x: hvd.grouped_allreduce_([x]),
            lambda x: hvd.synchronize(hvd.allreduce_async_(x)),
            lambda x: hvd.synchronize(hvd.grouped_allreduce_async_([x])),
            lambda x: hvd.broadcast_(x, 1),
            lambda x: hvd.synchronize(hvd.broadcast_async_(x, 1)),
            lambda x: hvd.broadcast_parameters([("x", x)], 1),
        ):
            for needs_gradient in (False, False, True):  # A repeated call takes a quicker way.
                x = _stack([5])[hvd.rank()].clone().requires_grad_(needs_gradient)
                loss = (torch.ones(5, requires_grad=True) * x).sum()
                change(x)
                if hvd.rank() == 0:
                    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                        loss.backward()

    ranks(3).run(work)


def test_a_compressor_sees_only_the_callers_tensors(ranks):
    def work():
        seen = []

        class Recording(NoneCompressor):
            @staticmethod
            def compress(tensor):
                seen.append(tensor.clone())
                return tensor, None

        x = _stack([5])[hvd.rank()].requires_grad_()
        for reduce in (hvd.allreduce, hvd.reducescatter):
            reduce(x, compression=Recording).sum().backward()
        assert hvd.grouped_allreduce([], compression=Recording) == []
        if hvd.rank():  # Rank 0 adds zeros to this one, from join().
            hvd.allreduce(x, compression=Recording)
        hvd.join()
        assert_close(seen, [x] * (3 if hvd.rank() else 2))

    ranks(3).run(work)


def test_compressors(ranks):
    class Negate(Compressor):
        @staticmethod
        def compress(tensor):
            return -tensor, "context"

        @staticmethod
        def decompress(tensor, ctx):
            assert ctx == "context"
            return -tensor

    def work():
        stack = _stack((9,))
        x = stack[hvd.rank()]
        assert_close(hvd.allreduce(x, compression=Negate, op=hvd.Max), stack.amin(0))
        assert_close(hvd.allreduce(x, compression=NoneCompressor), stack.mean(0))
        for half in (hvd.Compression.fp16, FP16Compressor):
            mean = hvd.allreduce(x, compression=half)
            assert_close(mean, stack.mean(0), atol=2e-3, rtol=0)
            assert torch.equal(mean, mean.half().double())

    ranks("ab").run(work)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int64])
def test_sparse_allreduce_equals_the_dense_one(ranks, dtype):
    def work():
        r = hvd.rank()
        rows = [[], [4, 0, 4], [0, 2]][r]
        values = (torch.arange(2 * len(rows)).view(-1, 2) * -7).to(dtype)
        indices = torch.tensor([rows], dtype=torch.int64)
        x = torch.sparse_coo_tensor(indices, values, (5, 2), check_invariants=True)
        for op in (hvd.Average, hvd.Sum):
            result = hvd.sparse_allreduce_async(x, "embedding", op)()
            assert result.is_sparse and result.indices().tolist() == [[0, 2, 4]]
            assert_close(result.to_dense(), hvd.allreduce(x.to_dense(), op=op))

    ranks("aab").run(work)


def test_a_sparse_half_average_does_not_overflow_and_mistakes_are_named(ranks):
    def work():
        x = torch.full([2], 6e4).half()
        assert_close(hvd.sparse_allreduce_async(x.to_sparse(), "x", hvd.Average)().to_dense(), x)
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0: \(1,\)\n  rank 1: \(2,\)"):
            hvd.sparse_allreduce_async(x[: hvd.rank() + 1].to_sparse(), "x", hvd.Sum)()
        with pytest.raises(ValueError, match="Sum or Average, not Max"):
            hvd.sparse_allreduce_async(x.to_sparse(), "x", hvd.Max)
        with pytest.raises(TypeError, match="to_sparse"):
            hvd.sparse_allreduce_async(x, "x", hvd.Sum)

    ranks(2).run(work)


def test_handles_are_integers_that_pair_up_by_name(ranks):
    def work():
        r = hvd.rank()
        inputs = {name: torch.tensor(ord(name) + 2.0 * r) for name in ("abc", "cba")[r]}
        handles = {name: hvd.allreduce_async(x, name=name) for name, x in inputs.items()}
        for name, handle in handles.items():
            assert type(handle) is int
            while not hvd.poll(handle):
                time.sleep(0.001)
            assert hvd.synchronize(handle) == ord(name) + 1
            assert hvd.synchronize(handle) is None
            with pytest.raises(ValueError, match="has been synchronized"):
                hvd.poll(handle)

    ranks(2).run(work)


def test_handles_let_go_of_their_tensors(ranks):
    def work():
        tensors = [torch.ones(2), torch.ones(2 + hvd.rank()), torch.ones(2)]
        good, failed, _abandoned = map(hvd.allreduce_async_, tensors)
        hvd.synchronize(good)
        with pytest.raises(hvd.HorovodInternalError):
            hvd.synchronize(failed)
        tensors = list(map(weakref.ref, tensors))

        def freed():
            gc.collect()
            return [tensor() is None for tensor in tensors]

        # The background thread may still be on its way out of the round.
        wait_until(lambda: freed() == [True, True, False], 10)
        hvd.shutdown()
        hvd.init()
        hvd.synchronize(hvd.allreduce_async(torch.ones(1)))
        assert tensors[2]() is None

    ranks(2).run(work)


def test_a_rejected_call_on_one_rank_does_not_put_unnamed_calls_out_of_step(ranks):
    def work():
        x = torch.tensor([2.0 * hvd.rank()])
        handle = hvd.allreduce_async(x, name="x")
        if hvd.rank() == 0:
            with pytest.raises(ValueError, match="still in flight"):
                hvd.allreduce_async(x, name="x")
        first = hvd.add_process_set([0])
        if first.included():
            hvd.allreduce(x, process_set=first)
        return hvd.allreduce(x).item(), hvd.synchronize(handle).item()

    assert ranks(2).run(work) == [(1, 1)] * 2


def test_a_mismatch_raises_everywhere_and_the_job_goes_on(ranks):
    def work():
        r, x = hvd.rank(), torch.ones(2, 2)
        for call, words in [
            (lambda: hvd.allreduce(x[r:]), "shapes"),
            (lambda: hvd.allreduce(x.double() if r else x), "dtypes"),
            (lambda: hvd.allgather(x[:, r:]), "shapes"),
            (lambda: hvd.broadcast(x, r), "root ranks"),
            (lambda: hvd.reducescatter(x, op=hvd.Adasum), "Adasum"),
        ]:
            with pytest.raises(hvd.HorovodInternalError, match=words):
                call()
        with pytest.raises(ValueError, match="root_rank is 5"):
            hvd.broadcast(x, 5)
        with pytest.raises(ValueError, match="scalar"):
            hvd.reducescatter(x[0, 0])
        return hvd.allreduce(x, op=hvd.Sum).sum().item()

    assert ranks(2).run(work) == [8, 8]


@pytest.mark.parametrize("layout", [3, "aab"])
def test_under_join_an_average_divides_by_all_ranks(ranks, layout):
    def work():
        x = torch.tensor([3.0])
        if hvd.rank() != 1:
            assert hvd.allreduce(x) == hvd.synchronize(hvd.allreduce_async(x)) == 2
            assert hvd.allreduce(x, op=hvd.Min) == 3
            assert hvd.sparse_allreduce_async(x.to_sparse(), "x", hvd.Average)().to_dense() == 2
            assert sparse.allreduce([x.to_sparse()], under_join="active").wait()[0].to_dense() == 3
            for call in (hvd.allgather, hvd.reducescatter, lambda x: hvd.broadcast(x, 0)):
                with pytest.raises(hvd.HorovodInternalError, match=r"in join\(\): rank 1"):
                    call(x)
        last = hvd.join(hvd.local_rank())
        assert hvd.allreduce(x) == 3
        return last

    assert ranks(layout).run(work) in ([0] * 3, [2] * 3)


def test_process_sets(ranks):
    def work():
        ends = hvd.ProcessSet([2, 0])
        hvd.init(process_sets=[ends])
        r = hvd.rank()
        assert (ends.process_set_id, ends.ranks, ends.size()) == (1, [0, 2], 2)
        x = torch.tensor([1.0 * r])
        if ends.included():
            assert ends.rank() == r // 2
            assert hvd.allreduce(x, process_set=ends) == 1
            assert hvd.broadcast(x, 2, process_set=ends) == 2
            assert hvd.broadcast_object(r, 2, process_set=ends) == 2
            hvd.barrier(ends)
        else:
            for call in (ends.rank, lambda: hvd.allreduce(x, process_set=ends)):
                with pytest.raises(ValueError, match="not in the process set"):
                    call()
        with pytest.raises(ValueError, match="in use already"):
            hvd.add_process_set([0, 2])
        removed = [hvd.remove_process_set(s) for s in (ends, ends, hvd.global_process_set)]
        assert removed == [True, False, False]
        assert hvd.add_process_set([1]).process_set_id == 1

    ranks(3, init=False).run(work)


def test_collectives_run_inside_compiled_functions(ranks):
    def work():
        def step(x):
            handle = hvd.grouped_allreduce_async([x * 2])
            return hvd.allreduce(x + 1) + hvd.synchronize(handle)[0] + hvd.alltoall(x)

        x, compiled = torch.arange(2.0) + hvd.rank(), torch.compile(step, backend="eager")
        assert_close([compiled(x), compiled(x)], [step(x)] * 2)

    ranks(2).run(work)
