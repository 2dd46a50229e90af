"""Graphs, sessions and optimizers of `tf.compat.v1`, against one process."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.horovod.tensorflow.modes import EVERY_VERSION, modules
from tests.support.logs import logged

pytestmark = EVERY_VERSION


@contextlib.contextmanager
def graph(style="v2"):
    """A new graph. The style "v1" has the variables and control flow of `disable_v2_behavior`."""
    tf, hvd = modules()
    v1 = tf.compat.v1
    if style == "v1":
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.variable_scope("", use_resource=style == "v2"):
            yield v1, hvd
    finally:
        v1.enable_control_flow_v2()


def model(tf, seed):
    """The input and the loss of a model with a sparse, a dense and an unused variable."""
    random = np.random.default_rng(seed)
    table = tf.get_variable("table", initializer=random.normal(size=(11, 3)))
    scale = tf.get_variable("scale", initializer=random.normal(size=3))
    tf.get_variable("unused", initializer=random.normal(size=1))
    ids = tf.placeholder(tf.int64, [None])
    return ids, tf.reduce_mean((tf.gather(table, ids) * scale - 1) ** 2)


@pytest.mark.parametrize("style", ["v1", "v2"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_monitored_session_equals_one_process(pair, style, passes):
    def work():
        batches = np.random.default_rng(1).integers(11, size=(4, 6))

        def train(distributed):
            with graph(style) as (tf, hvd):
                ids, loss = model(tf, hvd.rank() if distributed else 1)
                optimizer, hooks = tf.train.AdamOptimizer(0.1), []
                if distributed:
                    hooks = [hvd.BroadcastGlobalVariablesHook(1)]
                    optimizer = hvd.DistributedOptimizer(
                        optimizer,
                        backward_passes_per_step=passes,
                        average_aggregated_gradients=True,
                    )
                gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
                assert gradients[2] is None
                clipped = [gradients[0], tf.clip_by_norm(gradients[1], 0.5), None]
                step = tf.train.get_or_create_global_step()
                train_op = optimizer.apply_gradients(zip(clipped, variables, strict=True), step)
                assert optimizer.get_slot(variables[0], "m") in optimizer.variables()
                rows = (
                    batches[:, hvd.rank() :: 2] if distributed else batches.reshape(4 // passes, -1)
                )
                with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
                    for row in rows:
                        session.run(train_op, {ids: row})
                    values = session.run({v.op.name: v for v in tf.global_variables()})
                assert values.pop("global_step") == len(rows)
                return values

        with logged() as messages:
            actual, expected = train(True), train(False)
        assert list(actual) == list(expected) and not messages
        for name, value in expected.items():
            assert_allclose(actual[name], value, rtol=1e-6, atol=1e-9)
        return {name: np.asarray(value).tolist() for name, value in actual.items()}

    first, second = pair.run(work)
    assert first == second


def test_only_what_is_fetched_runs_in_whatever_order_it_was_built(trio):
    def work():
        with graph() as (tf, hvd):
            rank, ends = hvd.rank(), hvd.add_process_set([0, 2])
            xs = [tf.constant(10.0**i * (rank + 1)) for i in range(4)]
            if rank == 0:
                hvd.allreduce(xs[0] * 2)
            among_ends = hvd.allreduce(xs[0], process_set=ends) if rank != 1 else tf.constant(2.0)
            order = np.random.default_rng(rank).permutation(4)
            means = {int(i): hvd.allreduce(xs[i]) for i in order}
            again = [hvd.allreduce(xs[i], op=hvd.Sum, name="twice") for i in (0, 1)]
            slopes = [tf.gradients(means[1] * k * (rank + 1), xs[1])[0] for k in (1, 5)]
            with tf.Session() as session:
                assert session.run(means[3]) == 2000
                for _ in range(3):
                    got = session.run([among_ends, means, again, slopes])
                    assert got == [2, {0: 2, 1: 20, 2: 200, 3: 2000}, [6, 60], [2, 10]]
                assert hvd.broadcast_object(rank, 2, session) == 2
                assert hvd.broadcast_object_fn(1, session)([rank]) == [1]
                assert hvd.allgather_object(rank, session) == [0, 1, 2]

    trio.run(work, timeout=100)


@pytest.mark.parametrize("style", ["v1", "v2"])
def test_branches_loops_functions_and_variables(pair, style):
    def work():
        with graph(style) as (tf, hvd):
            x, taken = tf.constant(1.0 + hvd.rank()), tf.placeholder(tf.bool, [])
            branch = tf.cond(taken, lambda: hvd.allreduce(x) * 2, lambda: x)
            _, loop = tf.while_loop(
                lambda i, _: i < 3, lambda i, y: (i + 1, hvd.allreduce(y * x)), (0, x)
            )
            inner = tf.function(lambda y: hvd.allreduce(y, op=hvd.Sum))(x)
            variables = [tf.get_variable(f"v{i}", initializer=x * i) for i in (1, 2)]
            sent, read = hvd.broadcast_(variables, 1), hvd.allreduce(variables[0], op=hvd.Sum)
            with tf.Session() as session:
                session.run(tf.global_variables_initializer())
                assert session.run([branch, loop, inner], {taken: True}) == [3, 5.625, 3]
                assert session.run(branch, {taken: False}) == 1 + hvd.rank()
                assert session.run(read) == 3 and session.run(variables[0]) == 1 + hvd.rank()
                assert session.run(sent) == session.run(variables) == [2, 4]
                session.run(hvd.broadcast_variables([], 0))

    pair.run(work, timeout=100)


def test_two_optimizers_in_one_run_local_variables_and_the_replica_check(pair):
    def work():
        with graph() as (tf, hvd), logged() as messages:
            rank, steps = hvd.rank(), []
            a, b, own = (tf.get_variable(name, initializer=0.0) for name in ("a", "b", "own"))
            for variables in ([a], [b, own]):
                optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
                optimizer.register_local_var(own)
                steps.append(optimizer.minimize(-sum(variables) * (1 + rank), var_list=variables))
            with tf.Session() as session:
                session.run(tf.global_variables_initializer())
                for _ in range(4):
                    session.run(steps[:: 1 - 2 * rank])
                assert session.run([a, b, own]) == [6, 6, 2 + 2 * rank] and not messages
                session.run(b.assign(rank))
                for _ in range(12):
                    session.run(steps)
            assert len(messages) == 1 and "variable 0 (b:0)" in messages[0]
            forgetful = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
            forgetful.apply_gradients([(tf.gradients(a * a, a)[0], a)])
            assert "in place of tf.gradients()" in messages[1]

    pair.run(work, timeout=100)


def test_ranks_with_fewer_batches_join(pair):
    def work():
        with graph() as (tf, hvd):
            weight = tf.get_variable("weight", initializer=0.0)
            optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
            step, join = optimizer.minimize(-2 * weight), hvd.join()
            with tf.Session() as session:
                session.run(weight.initializer)
                for _ in range(1 + 9 * hvd.rank()):
                    session.run(step)
                return int(session.run(join)), float(session.run(weight))

    assert pair.run(work, timeout=100) == [(1, 2), (1, 11)]


def test_an_optimizer_of_version_1_works_eagerly_too(pair):
    def work():
        tf, hvd = modules()
        for wrap in (lambda step: step, tf.function):
            weight, count = tf.Variable(0.0), tf.Variable(0, dtype=tf.int64)
            plain = tf.compat.v1.train.MomentumOptimizer(1.0, 0.5)
            optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
            assert optimizer._optimizer is plain

            def step(optimizer=optimizer, weight=weight, count=count):
                optimizer.minimize(lambda: -weight * (1 + hvd.rank()), count, [weight])

            step, seen = wrap(step), []
            for _ in range(4):
                step()
                seen.append(float(weight))
            assert seen == [0, 3, 3, 7.5] and count == 4

    pair.run(work)


@pytest.mark.parametrize("style", ["v1", "v2"])
def test_a_state_rolls_back_and_syncs_a_finalized_graph(pair, style):
    def work():
        with graph(style) as (tf, hvd):
            start = tf.constant([1.0, 2.0]) * (1 + hvd.rank())
            variables = [tf.get_variable(name, initializer=start) for name in "ab"]
            change = [variable.assign_add([i, i]) for i, variable in enumerate(variables, 1)]
            initialize = tf.global_variables_initializer()
            with pytest.raises(ValueError, match="needs the session"):
                hvd.elastic.TensorFlowState()
            with tf.Session() as session:
                session.graph.finalize()
                session.run(initialize)
                state = hvd.elastic.TensorFlowState(batch=hvd.rank())
                state.sync()
                session.run(change)
                state.batch += 1
                state.commit()
                for _ in range(2):
                    session.run(change)
                    state.batch += 1
                    state.restore()
                    assert_array_equal(session.run(variables), [[2, 3], [3, 4]])
                    assert state.batch == 1

    pair.run(work)


def test_a_hook_serves_several_sessions_and_loss_scaling_skips_on_all_ranks(pair):
    def work():
        with graph() as (tf, hvd):
            weight = tf.get_variable("weight", initializer=1.0 + hvd.rank())
            slope = tf.placeholder(tf.float32, [])
            optimizer = tf.mixed_precision.MixedPrecisionLossScaleOptimizer(
                hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0)), "dynamic"
            )
            step, hook = optimizer.minimize(-slope * weight), hvd.BroadcastGlobalVariablesHook(1)
            scaffold = tf.train.Scaffold()
            for _ in range(2):
                with tf.train.MonitoredTrainingSession(scaffold=scaffold, hooks=[hook]) as session:
                    for slopes in ([1, np.inf], [1, 3]):
                        session.run(step, {slope: slopes[hvd.rank()]})
                    assert session.run(weight) == 4

    pair.run(work)


def test_a_saved_graph_opens_and_only_its_collectives_refuse_to_run(pair):
    def work():
        with graph() as (tf, hvd):
            tf.identity(hvd.allreduce(tf.constant(3.0, name="x")), "mean")
            saved = tf.train.export_meta_graph()
        for node in saved.graph_def.node:
            if node.op == "RoundelCall":
                node.attr["token"].i ^= 2**61  # As in another process.
        with graph(), tf.Session() as session:
            tf.train.import_meta_graph(saved)
            assert session.run("x:0") == 3
            with pytest.raises(tf.errors.UnimplementedError, match="saved and loaded"):
                session.run("mean:0")

    pair.run(work)
