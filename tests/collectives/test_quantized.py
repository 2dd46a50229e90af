"""Reductions at 8 and 4 bits, below the optimizer."""

import pytest
import torch

import horovod.torch as hvd
import roundel
from roundel import Compression
from roundel._collectives import start
from roundel._kernels import native
from roundel._kernels.residual import Residual
from tests.support.quantized import (
    assert_errors_do_not_add_up,
    join_shards,
    reduce_steps,
    tensors_of,
)

SMALL_CHUNKS = {"chunk_bytes": 128, "slot_bytes": 256}


def joined(results):
    return torch.cat([tensor for step in results for tensor in step])


@pytest.mark.parametrize(
    ("layout", "settings"),
    [("ab", {}), ("aabb", SMALL_CHUNKS), ("abaca", SMALL_CHUNKS | {"hierarchical_allreduce": 0})],
)
def test_errors_do_not_add_up_and_all_ranks_have_the_same_bits(ranks, layout, settings):
    job = ranks(layout, **settings)
    for name, steps, dtype in [
        ("int4", 24, torch.float32),
        ("int8", 3, torch.float64),
        ("int8", 3, torch.bfloat16),
    ]:
        first, *others = job.run(reduce_steps, "allreduce", name, steps, dtype)
        assert all(torch.equal(joined(first), joined(other)) for other in others)
        assert_errors_do_not_add_up(first, len(layout), name, dtype)
        shards = job.run(reduce_steps, "reducescatter", name, steps, dtype)
        assert_errors_do_not_add_up(join_shards(shards), len(layout), name, dtype)


@pytest.mark.parametrize("settings", [{}, {"shared_memory": 0}], ids=["segment", "gloo"])
def test_nothing_is_rounded_on_one_host(ranks, settings):
    def work():
        for kind in ("allreduce", "reducescatter"):
            exact, rounded = (joined(reduce_steps(kind, name, 1)) for name in ("none", "int4"))
            assert torch.equal(exact, rounded)

    ranks(3, **settings).run(work)


def test_the_ranks_of_a_host_add_up_exactly_and_other_dtypes_are_not_rounded(ranks):
    def work():
        # The first host's large values cancel. If they were rounded, the small ones would be lost.
        large = torch.arange(300.0) * 16 * [1, -1, 0][roundel.rank()]
        tensors = [large + 7, torch.tensor([1, 1001]), torch.tensor([1 + 1001j])]
        how = {"op": "sum", "compression": Compression.int4, "residual": Residual()}
        floats, integers, others = start.allreduce(tensors, **how).wait()
        torch.testing.assert_close(floats, torch.full((300,), 21.0))
        assert integers.tolist() == [3, 3003] and others.item() == 3 + 3003j

    ranks("aab").run(work)


def test_ranks_without_the_native_core_give_the_same_bits(ranks):
    def work():
        expected = joined(reduce_steps("allreduce", "int4", 2, torch.float16))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "missing", "not built" if roundel.rank() else None)
            assert torch.equal(
                joined(reduce_steps("allreduce", "int4", 2, torch.float16)), expected
            )

    ranks("abc").run(work)


def test_fusion_changes_no_bits(ranks):
    def work():
        def begin(step):
            how = {"compression": Compression.int4, "residual": Residual()}
            return start.allreduce(tensors_of(roundel.rank(), step), in_place=True, **how)

        apart = [begin(step).wait() for step in range(6)]
        together = [handle.wait() for handle in list(map(begin, range(6)))]
        assert torch.equal(joined(apart), joined(together))

    ranks("aabb", **SMALL_CHUNKS).run(work)


def test_an_overflow_reaches_every_rank_and_does_not_stay(ranks):
    def work():
        how = {"compression": Compression.int8, "residual": Residual()}
        for rank, value in enumerate([torch.inf, torch.nan, -torch.inf, 1.0]):
            tensors = [torch.ones(5), torch.ones(1000)]
            tensors[1][333 * rank] = value if rank == roundel.rank() else 1.0
            clean, hit = start.allreduce(tensors, **how).wait()
            assert clean.isfinite().all() and hit.isfinite().all() == (value == 1)
            assert hit[333 * rank].isfinite() == (value == 1)

    ranks("aabb", **SMALL_CHUNKS).run(work)


def test_ranks_that_choose_differently_are_told(ranks):
    def work():
        how = {"compression": [Compression.int8, Compression.int4][roundel.rank()]}
        with pytest.raises(roundel.MismatchError, match=r"(?s)compressions.*int8.*int4"):
            start.allreduce([torch.ones(3)], residual=Residual(), **how).wait()

    ranks("ab").run(work)


@pytest.mark.parametrize("compression", [Compression.int8, Compression.int4], ids=str)
def test_a_call_that_keeps_no_state_refuses_them(alone, compression):
    x = torch.ones(4)
    for call in [
        lambda: roundel.allreduce(x, compression=compression),
        lambda: roundel.allreduce_(x, compression=compression),
        lambda: roundel.grouped_allreduce([x], compression=compression),
        lambda: roundel.reducescatter(x.clone().requires_grad_(), compression=compression),
        lambda: hvd.allreduce(x, compression=compression),
        lambda: compression.compress(x),
    ]:
        with pytest.raises(ValueError, match=f"{compression} carries.*DistributedOptimizer"):
            call()
