"""Section by section, Horovod's calls on MXNet's arrays."""

import inspect
import subprocess

import numpy as np
import pytest

import roundel
from tests.horovod.mxnet.support import PYTHON, environment, hvd, mx


def same(array, expected):
    assert isinstance(array, mx.nd.NDArray) and array.shape == np.shape(expected)
    np.testing.assert_array_equal(array.asnumpy(), expected)


def test_roundel_imports_under_the_old_numpy(mxnet_ranks):
    def work():
        return np.__version__, roundel.kvstore.create().type, roundel.DistributedOptimizer.__name__

    assert mxnet_ranks(1).run(work) == [("1.23.5", "local", "DistributedOptimizer")]


def test_signatures(mxnet_ranks):
    reduce = "average name priority prescale_factor postscale_factor process_set op"
    scatter = "op name priority process_set prescale_factor postscale_factor"
    expected = {
        "allreduce": f"tensor {reduce}",
        "allreduce_": f"tensor {reduce}",
        "grouped_allreduce": f"tensors {reduce}",
        "grouped_allreduce_": f"tensors {reduce}",
        "allgather": "tensor name priority process_set",
        "grouped_allgather": "tensors name priority process_set",
        "broadcast": "tensor root_rank name priority process_set",
        "broadcast_": "tensor root_rank name priority process_set",
        "alltoall": "tensor splits name priority process_set",
        "reducescatter": f"tensor {scatter}",
        "grouped_reducescatter": f"tensors {scatter}",
        "broadcast_object": "obj root_rank name",
        "allgather_object": "obj name",
        "broadcast_parameters": "params root_rank prefix",
        "DistributedOptimizer": "optimizer gradient_predivide_factor num_groups process_set",
        "DistributedTrainer": "params optimizer optimizer_params compression "
        "gradient_predivide_factor prefix num_groups process_set",
        "init": "comm process_sets",
    }

    def work():
        assert (hvd.size(), hvd.local_rank(), hvd.Sum, hvd.ddl_built()) == (1, 0, 1, False)
        return {n: " ".join(inspect.signature(getattr(hvd, n)).parameters) for n in expected}

    assert mxnet_ranks(1).run(work) == [expected]


@pytest.mark.parametrize(
    "dtype",
    ["uint8", "int8", "int32", "int64", "float16", "float32", "float64"],
)
def test_allreduce(mxnet_ranks, dtype):
    def work():
        base, context = np.arange(15).reshape(5, 3), mx.cpu(hvd.rank())
        own = mx.nd.array(base << hvd.rank(), context, dtype)
        total = hvd.allreduce(own, average=False, name="x", priority=3)
        same(total, base * 7)
        assert (total.dtype, total.context) == (own.dtype, context)
        same(hvd.allreduce(own, op=hvd.Max), base * 4)
        assert hvd.allreduce_(own[1:3], op=hvd.Min).shape == (2, 3)
        same(own[1:3], base[1:3])
        same(own[3:], base[3:] << hvd.rank())

    mxnet_ranks(3).run(work)


def test_averages_factors_and_groups(mxnet_ranks):
    def work():
        own = [mx.nd.full(3, hvd.rank() + 1), mx.nd.full((1, 2), 60000, dtype="float16")]
        first, second = hvd.grouped_allreduce(own)
        same(first, [1.5] * 3)
        same(second, [[60000] * 2])
        assert hvd.grouped_allreduce_(own, prescale_factor=4, postscale_factor=0.125)[0] is own[0]
        same(own[0], [0.75] * 3)

    mxnet_ranks(2).run(work)


def test_calls_keep_their_place_among_queued_operations(mxnet_ranks):
    def work():
        array, seen = mx.nd.full((300, 300), hvd.rank()), []
        for _ in range(10):
            array += 1
            seen.append(mx.nd.dot(array, mx.nd.ones((300, 300))))
            hvd.allreduce_(array, average=False)
        return [product[-1, -1].asscalar() / 300 for product in seen]

    later = [2 ** (step + 1) + 2**step // 2 - 1 for step in range(1, 10)]
    assert mxnet_ranks(2).run(work) == [[1, *later], [2, *later]]


def test_allgather_alltoall_and_reducescatter(mxnet_ranks):
    def work():
        rank = hvd.rank()
        own = mx.nd.full((rank + 1, 2), rank)
        same(hvd.allgather(own)[:, 0], [0, 1, 1, 2, 2, 2])
        same(hvd.grouped_allgather([own, mx.nd.array([rank])])[1], [0, 1, 2])

        rows = mx.nd.arange(3) + 10 * rank
        same(hvd.alltoall(rows), [rank, 10 + rank, 20 + rank])
        for splits in ([0, 1, 2], mx.nd.array([0, 1, 2], dtype="int32")):
            result, received = hvd.alltoall(rows, splits)
            same(result, [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank])
            same(received, [rank] * 3)
            assert received.dtype == np.int32

        same(hvd.reducescatter(mx.nd.arange(4) + rank), [[1, 2], [3], [4]][rank])
        same(hvd.grouped_reducescatter([mx.nd.ones(2)], hvd.Sum)[0], [[3], [3], []][rank])

    mxnet_ranks(3).run(work)


def test_broadcast_objects_and_process_sets(mxnet_ranks):
    def work():
        rank, odd = hvd.rank(), hvd.add_process_set([0, 2])
        own = mx.nd.full(2, rank)
        same(hvd.broadcast(own, 1), [1, 1])
        same(own, [rank, rank])
        if odd.included():
            same(hvd.allreduce(own, process_set=odd), [1, 1])
            assert hvd.broadcast_(own, 2, process_set=odd) is own
        same(own, [1, 1] if rank == 1 else [2, 2])
        assert hvd.broadcast_object({"rank": rank}, 2) == {"rank": 2}
        assert hvd.allgather_object(rank, "ranks") == [0, 1, 2]

    mxnet_ranks(3).run(work)


def test_bool_sparse_and_numpy_style_arrays(mxnet_ranks):
    def work():
        flags = mx.np.array([hvd.rank(), 0], dtype="bool")
        same(hvd.allreduce(flags, op=hvd.Max), [True, False])
        same(hvd.broadcast_(flags, 1), [True, False])
        scalar = hvd.allreduce(mx.np.array(hvd.rank() + 1.0))
        assert isinstance(scalar, mx.np.ndarray)
        same(scalar, 1.5)
        with pytest.raises(ValueError, match="a scalar has none"):
            hvd.reducescatter(scalar)
        rows = mx.nd.one_hot(mx.nd.array([hvd.rank()]), 3).T.tostype("row_sparse")
        same(hvd.allreduce_(rows, op=hvd.Sum), [[1], [1], [0]])
        assert rows.stype == "row_sparse"

    mxnet_ranks(2).run(work)


def test_compression_methods(mxnet_ranks):
    def work():
        small, ctx = hvd.Compression.fp16.compress(mx.nd.array([1 / 3]))
        return small.dtype.__name__, hvd.Compression.fp16.decompress(small, ctx).dtype.__name__

    assert mxnet_ranks(1).run(work) == [("float16", "float32")]


def test_mistakes_are_named_and_the_job_goes_on(mxnet_ranks):
    def work():
        with pytest.raises(RuntimeError, match=r'"w" has different shapes.*\n.*\(1,\)\n.*\(2,\)'):
            hvd.allreduce(mx.nd.ones(hvd.rank() + 1), name="w")
        with pytest.raises(TypeError, match="takes MXNet arrays, not ndarray"):
            hvd.allreduce(np.ones(2))
        with pytest.raises(TypeError, match="takes a list of arrays"):
            hvd.grouped_allreduce(mx.nd.ones(2))
        with pytest.raises(ValueError, match="Pass only op"):
            hvd.allreduce(mx.nd.ones(2), average=True, op=hvd.Sum)
        with pytest.raises(RuntimeError, match="3 rows do not divide among 2"):
            hvd.alltoall(mx.nd.ones(3))
        with pytest.raises(ValueError, match="must be integers"):
            hvd.alltoall(mx.nd.ones(2), mx.nd.ones(2))
        same(hvd.allreduce(mx.nd.ones(1)), [1])

    mxnet_ranks(2).run(work)


EXIT_WITH_WORK_QUEUED = """
import mxnet as mx
import horovod.mxnet as hvd

hvd.init()
store = mx.kvstore.create("device")
store.set_optimizer(hvd.DistributedOptimizer(mx.optimizer.SGD(momentum=0.9)))
weights = [mx.nd.ones((500, 500), mx.cpu(device)) for device in range(2)]
store.init(0, weights[0])
graph = hvd.allreduce(mx.sym.var("x"), name="last").bind(mx.cpu(), {"x": weights[0]})
for _ in range(10):
    store.push(0, [mx.nd.dot(weight, weight) / 1e4 for weight in weights])
    store.pull(0, weights)
for _ in range(10):
    graph.forward()
if hvd.rank() == 0:
    print("result", graph.outputs[0].shape, graph.outputs[0].asnumpy().max() < 1)
"""


def test_a_job_exits_cleanly_without_waitall():
    launch = [PYTHON, "-m", "roundel", "run", "-np", "2", PYTHON, "-c", EXIT_WITH_WORK_QUEUED]
    done = subprocess.run(launch, env=environment(), capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    assert "result (500, 500) True" in done.stdout
