"""TensorFlow's collectives and their gradients. Each rank has one thread to run graphs on."""

import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from roundel._job.lifecycle import current_job
from tests.horovod.tensorflow.modes import EVERY_VERSION, compiled, modules

pytestmark = EVERY_VERSION
MODES = pytest.mark.parametrize("mode", ["eager", "function", "session"])


@MODES
@pytest.mark.parametrize("name", [None, "named"])
def test_results(trio, mode, name):
    def work():
        tf, hvd = modules()
        rank, base = hvd.rank(), np.arange(10.0).reshape(5, 2)
        dtypes = [tf.uint8, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64]

        def step(x):
            return {
                "sums": hvd.grouped_allreduce(
                    [tf.cast(x, d) for d in dtypes], op=hvd.Sum, name=name
                ),
                "mean": hvd.allreduce(x[4, 1], prescale_factor=3, name=name),
                "empty": hvd.allreduce(x[:0], name=name),
                "max": hvd.allreduce(x, op=hvd.Max, compression=hvd.Compression.fp16, name=name),
                "gathered": hvd.allgather(x[:rank], name=name),
                "flags": hvd.grouped_allgather([rank == 1, x[0]], name=name),
                "root's": hvd.broadcast(x, 2, name=name),
                "equal": hvd.alltoall(x[:3], name=name),
                "uneven": hvd.alltoall(x, [1, 0, 4], name=name),
                "share": hvd.reducescatter(x, op=hvd.Sum, name=name),
                "shares": hvd.grouped_reducescatter([x * 3]),
                "place": [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
            }

        step = compiled(step, mode)
        for _ in range(2):
            got = step(tf.constant(base * 2**rank))
            for total, dtype in zip(got["sums"], dtypes, strict=True):
                assert total.dtype == dtype
                assert_array_equal(tf.cast(total, tf.float64), base * 7)
            assert got["mean"].shape == () and got["mean"] == 63 and got["empty"].shape == (0, 2)
            assert_array_equal(got["max"], base * 4)
            assert_array_equal(got["gathered"], [*base[:1] * 2, *base[:2] * 4])
            assert_array_equal(got["flags"][0], [False, True, False])
            assert_array_equal(got["root's"], base * 4)
            assert_array_equal(got["equal"], [base[rank] * k for k in (1, 2, 4)])
            rows = [base[:1], base[:0], base[1:]][rank]
            assert_array_equal(got["uneven"][0], np.concatenate([rows * k for k in (1, 2, 4)]))
            assert_array_equal(got["uneven"][1], np.full(3, len(rows), "int32"), strict=True)
            assert_array_equal(got["share"], base[2 * rank : 2 * rank + 2] * 7)
            assert_array_equal(got["shares"][0], got["share"])
            assert_array_equal(got["place"], [rank, 3, rank, 3])

    trio.run(work)


@pytest.mark.parametrize("mode", ["eager", "function", "session", "tape outside"])
def test_gradients(trio, mode):
    def work():
        tf, hvd = modules()
        rank = hvd.rank()
        xs = [tf.ones(n) for n in (3, 3, rank + 1, (), 3, 3, 4, 4, 2)]

        def forward(xs):
            results = [
                hvd.allreduce(xs[0]),
                hvd.allreduce(xs[1], op=hvd.Sum, postscale_factor=2, name="sum"),
                hvd.allgather(xs[2]),
                hvd.allgather(xs[3]),
                hvd.broadcast(xs[4], 1),
                hvd.alltoall(xs[5], [2, 0, 1])[0],
                hvd.reducescatter(xs[6]),
                hvd.reducescatter(xs[7], op=hvd.Sum),
                hvd.grouped_allreduce([xs[8], tf.constant(1)], op=hvd.Sum)[0],
            ]
            ramps = [tf.range(tf.size(y), dtype=y.dtype) + 1 for y in results]
            return sum(tf.reduce_sum(y * r) for y, r in zip(results, ramps, strict=True)) * 2**rank

        inner = compiled(forward, "function" if mode == "tape outside" else "eager")

        def gradients(*xs):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                loss = inner(xs)
            return tape.gradient(loss, xs)

        ramp, mean = np.arange(1, 7), 7 / 3
        expected = [
            ramp[:3] * mean,
            ramp[:3] * 14,
            np.split(ramp, [1, 3])[rank] * mean,
            ramp[rank] * mean,
            ramp[:3] * mean * (rank == 1),
            [2 * rank + 1, 2 * rank + 2, 4 * (rank + 1)],
            [1, 2, 2, 4],
            [3, 6, 6, 12],
            ramp[:2] * 7,
        ]
        actual = compiled(gradients, "eager" if mode == "tape outside" else mode)(*xs)
        for got, wanted in zip(actual, expected, strict=True):
            assert_allclose(got, wanted, rtol=1e-6)

    trio.run(work)


@pytest.mark.parametrize("mode", ["function", "session"])
def test_named_chains_in_any_order_cannot_starve_the_one_thread(trio, mode):
    def work():
        tf, hvd = modules()
        order = np.random.default_rng(hvd.rank()).permutation(8).tolist()

        def step(x):
            results = {}
            for i in order:
                first = hvd.allreduce(x + i, op=hvd.Sum, name=f"first {i}")
                results[i] = hvd.allreduce(first * i, op=hvd.Sum, name=f"second {i}")
                if i == 3:
                    results[-1] = hvd.allreduce(x)
            return results

        step = compiled(step, mode)
        for x in range(10):
            got = {i: int(y) for i, y in step(tf.constant(x + hvd.rank())).items()}
            assert got == {i: 9 * i * (x + 1 + i) for i in range(8)} | {-1: x + 1}

    trio.run(work, timeout=100)


@pytest.mark.parametrize("name", [None, pytest.param("one name", marks=pytest.mark.long)])
def test_program_order_holds_through_branches_loops_and_retracing(pair, name):
    def work():
        tf, hvd = modules()
        rank, weight, engine = hvd.rank(), tf.Variable(1.0), current_job("test").world

        @tf.function
        def inner(x):
            return hvd.allreduce(x * weight, op=hvd.Sum, name=name, ignore_name_scope=True)

        def late(value):  # Ready long after the others.
            return value + 0 * tf.reduce_sum(tf.linalg.expm(tf.eye(20) * weight))

        @tf.function
        def step(x):
            x = tf.reduce_max(x)
            a = inner(late(x) if rank else x)
            b = tf.cond(x > 0, lambda: inner(10 * (x if rank else late(x))), lambda: x)
            c = 0.0
            for i in tf.range(3.0):
                c = 100 * c + inner(x + i)
            inner(x)  # Its result is unused, and it runs all the same.
            return a, b, c

        for length in (1, 2, 3):  # Only rank 1 traces again.
            before = engine.activity().settled
            assert_array_equal(step(tf.fill([length**rank], 1.0 + rank)), [3, 30, 30507])
            assert engine.activity().settled - before == 6

    pair.run(work, timeout=100)


def test_gradients_of_one_named_call_made_twice_are_kept_apart(pair):
    def work():
        tf, hvd = modules()
        inner = tf.function(lambda x: hvd.allreduce(x, name="x"), autograph=False)
        outer = tf.function(lambda a, b: inner(a) + 10 * inner(b), autograph=False)
        for _ in range(5):
            xs = [tf.ones(()), tf.ones(())]
            with tf.GradientTape() as tape:
                tape.watch(xs)
                loss = outer(*xs) * (1 + 2 * hvd.rank())
            assert_array_equal(tape.gradient(loss, xs), [2, 20])

    pair.run(work, timeout=100)


@MODES
def test_sparse_tensors_and_process_sets(trio, mode):
    def work():
        tf, hvd = modules()
        rank, ends = hvd.rank(), hvd.add_process_set([0, 2])
        assert hvd.mpi_ops._basics._get_process_set_ids_and_ranks() == {0: [0, 1, 2], 1: [0, 2]}
        assert [int(hvd.process_set_included_op(n)) for n in (1, 9)] == [rank != 1, -2]
        if rank == 1:
            with pytest.raises(ValueError, match="not in the process set"):
                hvd.allreduce(1.0, process_set=ends)
            return

        def step():
            slices = tf.IndexedSlices(
                tf.ones((rank + 1, 2)), tf.range(rank + 1), tf.constant([4, 2])
            )
            return hvd.allreduce(slices, process_set=ends), hvd.broadcast(rank, 2, process_set=ends)

        mean, root = compiled(step, mode)()
        assert isinstance(mean, tf.IndexedSlices) and root == 2
        assert_array_equal(tf.convert_to_tensor(mean)[:, 0], [1, 0.5, 0.5, 0])

    trio.run(work)


@MODES
def test_an_average_of_integer_slices_is_a_true_division(pair, mode):
    def work():
        tf, hvd = modules()

        def step(dtype, op):
            slices = tf.IndexedSlices(tf.constant([3 + 2 * hvd.rank()], dtype), tf.constant([0]))
            return hvd.allreduce(slices, op=op).values

        for dtype, quotient in [(tf.int8, "float32"), (tf.int32, "float64"), (tf.int64, "float64")]:
            means, sums = compiled(lambda d=dtype: [step(d, hvd.Average), step(d, hvd.Sum)], mode)()
            assert means.dtype == quotient and sums.dtype == dtype
            assert_array_equal([means, tf.cast(sums, quotient)], [[1.5, 2.5], [3, 5]])

    pair.run(work)


@MODES
def test_inputs_are_left_alone_whatever_their_dtype_and_shape(pair, mode):
    """A graph reduces in place where it can. `shared` is needed again, and `own` is not."""

    def work():
        tf, hvd = modules()
        random, factor = np.random.default_rng(7), 1 + hvd.rank()
        kinds = [
            "int8",
            "int16",
            "uint32",
            "int64",
            "float16",
            "float64",
            "complex64",
            "complex128",
        ]
        shapes = [random.integers(4, size=random.integers(4)) for _ in kinds]
        bases = [random.integers(9, size=s).astype(k) for s, k in zip(shapes, kinds, strict=True)]
        bases.append(random.integers(9, size=300_001).astype("float32"))

        def step(*xs):
            shared, own = [x + x for x in xs], [x + x + x for x in xs]
            sums = hvd.grouped_allreduce([*shared, *own, *xs], op=hvd.Sum)
            with tf.control_dependencies(sums):
                return [*sums, *(x + x for x in shared), hvd.broadcast(xs[-1], 1), xs[-1] + 0]

        step, inputs = compiled(step, mode), [tf.constant(base * factor) for base in bases]
        wanted = [b * k for k in (6, 9, 3, 4 * factor) for b in bases]
        for _ in range(2):
            expected = [*wanted, bases[-1] * 2, bases[-1] * factor]
            for got, value in zip(step(*inputs), expected, strict=True):
                assert_array_equal(got, value)

    pair.run(work)


@MODES
def test_join(trio, mode):
    def work():
        _, hvd = modules()
        step = compiled(lambda: (hvd.allreduce(3.0), hvd.allreduce(6.0, name="six")), mode)
        means = [[*map(float, step())] for _ in range(hvd.rank())]
        assert compiled(hvd.join, mode)() == 2
        return [*means, [*map(float, step())]]

    assert trio.run(work) == [[[3, 6]], [[2, 4], [3, 6]], [[2, 4], [1, 2], [3, 6]]]


def test_errors_name_the_mistake_and_leave_the_job_usable(pair):
    def work():
        tf, hvd = modules()
        from horovod.common.exceptions import HorovodInternalError

        x = tf.ones(2 + hvd.rank())
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"rank 1: \(3,\)") as caught:
            hvd.allreduce(x)
        assert isinstance(caught.value, HorovodInternalError)
        for mode, name in itertools.product(["eager", "function", "session"], [None, "w"]):
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"rank 1: \(3,\)"):
                compiled(functools.partial(hvd.allreduce, name=name), mode)(x)
            with pytest.raises(tf.errors.InvalidArgumentError, match="root_rank is 5"):
                compiled(functools.partial(hvd.broadcast, root_rank=5, name=name), mode)(x)
            with pytest.raises(tf.errors.InvalidArgumentError, match="tensor of string"):
                compiled(hvd.allgather, mode)(tf.constant(["text"]))
        with pytest.raises(ValueError, match="Pass only op"):
            hvd.allreduce(x, average=True, op=hvd.Sum)
        with pytest.raises(ValueError, match="jit_compile=False"):
            tf.function(hvd.allreduce, jit_compile=True)(x)
        with pytest.raises(RuntimeError, match="is for sessions"):
            hvd.broadcast_global_variables(0)
        with pytest.raises(ImportError, match="not part of Roundel"):
            import horovod.tensorflow.data.compute_service  # noqa: F401
        assert hvd.broadcast_object_fn(1)(hvd.rank()) == 1
        assert hvd.allgather_object(hvd.rank()) == [0, 1]

    pair.run(work)
