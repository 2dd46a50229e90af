"""The optimizer wrapper, the trainer and the registered store, against MXNet in one process."""

import pickle

import numpy as np
import pytest

from tests.horovod.mxnet.support import hvd, mx
from tests.support.logs import logged

SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.05}


def random(seed, *shape):
    return mx.nd.array(np.random.RandomState(seed).randn(*shape))


def batch(step, ranks):
    """Four samples from each of `ranks`."""
    return mx.nd.concat(*(random([step, rank], 4, 3) for rank in ranks), dim=0)


def check(found, expected):
    """The ranks have the same bits, and one process's values."""
    found, expected = ([array.asnumpy() for array in arrays] for arrays in (found, expected))
    assert found
    for own, other, wanted in zip(found, hvd.broadcast_object(found), expected, strict=True):
        np.testing.assert_array_equal(own, other)
        np.testing.assert_allclose(own, wanted, atol=2e-6)


def network(seed, contexts):
    """Its first layer learns its shape in the first forward pass."""
    mx.random.seed(seed)
    net = mx.gluon.nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(mx.gluon.nn.Dense(5, "tanh"), mx.gluon.nn.Dense(2, in_units=5))
    net.initialize(mx.init.Normal(0.5), contexts)
    return net


def train_gluon(net, trainer, ranks, contexts, samples, steps=range(4)):
    for step in steps:
        with mx.autograd.record():
            parts = mx.gluon.utils.split_and_load(batch(step, ranks), contexts)
            losses = [net(part).square().sum() for part in parts]
        mx.autograd.backward(losses)
        trainer.step(samples)
        trainer.set_learning_rate(trainer.learning_rate * 0.8)
    return [p.data(contexts[-1]) for p in net.collect_params().values()]


def gluon_alone(optimizer="sgd", options=SGD):
    net = network(0, mx.cpu())
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, dict(options))
    return train_gluon(net, trainer, range(2), [mx.cpu()], 8)


class Doubling:
    @staticmethod
    def compress(array):
        return array * 2, 2

    @staticmethod
    def decompress(array, ctx):
        return array / ctx


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("way", ["trainer", "compressor", "unwrapped", "optimizer"])
def test_gluon_with_horovod(mxnet_ranks, devices, way):
    def work():
        expected, contexts = gluon_alone(), [mx.cpu(i) for i in range(devices)]
        net = network(hvd.rank(), contexts)
        params, wrapped = net.collect_params(), hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD))
        hvd.broadcast_parameters(params, root_rank=0)
        if way == "trainer":
            trainer = hvd.DistributedTrainer(params, "sgd", SGD, gradient_predivide_factor=2)
        elif way == "compressor":
            trainer = hvd.DistributedTrainer(params, "sgd", SGD, Doubling, prefix="a", num_groups=2)
        elif way == "unwrapped":
            with pytest.warns(UserWarning, match="has been unwrapped"):
                trainer = hvd.DistributedTrainer(params, wrapped)
        else:
            trainer = mx.gluon.Trainer(params, hvd.DistributedOptimizer(wrapped))
        with logged() as messages:
            check(train_gluon(net, trainer, [hvd.rank()], contexts, 4), expected)
        assert not messages

    mxnet_ranks(2).run(work)


@pytest.mark.parametrize(("devices", "on_store"), [(1, None), (2, None), (2, False)])
def test_gluon_with_our_store(mxnet_ranks, devices, on_store):
    def work():
        expected, contexts = gluon_alone(), [mx.cpu(i) for i in range(devices)]
        net = network(hvd.rank(), contexts)
        # A store sends rank 0's weights at the first step, after each rank's first forward pass.
        hvd.broadcast_parameters(params := net.collect_params())
        trainer = mx.gluon.Trainer(params, "sgd", SGD, "roundel_dist_sync", None, on_store)
        check(train_gluon(net, trainer, [hvd.rank()], contexts, 8), expected)

    mxnet_ranks(2).run(work)


def test_gluon_resumes_from_our_stores_state(mxnet_ranks, tmp_path):
    def work():
        expected, net = gluon_alone("nadam", {"learning_rate": 0.01}), network(0, mx.cpu())
        params, own = net.collect_params(), ([hvd.rank()], [mx.cpu()], 8)
        trainer = mx.gluon.Trainer(params, "nadam", {"learning_rate": 0.01}, "roundel_dist_sync")
        train_gluon(net, trainer, *own, range(2))
        trainer.save_states(str(tmp_path / "state"))
        trainer = mx.gluon.Trainer(params, "nadam", None, "roundel_dist_sync")
        trainer.load_states(str(tmp_path / "state"))
        check(train_gluon(net, trainer, *own, range(2, 4)), expected)

    mxnet_ranks(2).run(work)


def fit_module(seed, ranks, contexts, kvstore, optimizer="sgd", prepare=lambda module: None):
    hidden = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=5, name="a"))
    loss = mx.sym.MakeLoss(mx.sym.square(mx.sym.FullyConnected(hidden, num_hidden=2, name="b")))
    module = mx.mod.Module(loss, label_names=None, context=[mx.cpu(i) for i in range(contexts)])
    module.bind([("data", (4 * len(ranks), 3))])
    mx.random.seed(seed)
    module.init_params(mx.init.Normal(0.5))
    prepare(module)
    module.init_optimizer(kvstore, optimizer, SGD)
    module._optimizer.set_lr_mult({"a_weight": 0})
    module._optimizer.set_wd_mult({})
    for step in range(4):
        module.forward_backward(mx.io.DataBatch([batch(step, ranks)]))
        module.update()
    return [*module.get_params()[0].values()]


@pytest.mark.parametrize("contexts", [1, 2])
def test_a_module_with_our_store_in_place_of_dist_sync(mxnet_ranks, contexts):
    def work():
        found = fit_module(hvd.rank(), [hvd.rank()], contexts, "roundel_dist_sync_device")
        check(found, fit_module(0, range(2), 1, None))

    mxnet_ranks(2).run(work)


@pytest.mark.parametrize(("contexts", "kvstore"), [(1, None), (2, "device")])
def test_a_modules_names_reach_the_wrapped_optimizer(mxnet_ranks, contexts, kvstore):
    def share(module):
        arguments, auxiliary = module.get_params()
        hvd.broadcast_parameters(arguments)
        module.set_params(arguments, auxiliary)

    def work():
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(rescale_grad=1 / 4, **SGD))
        found = fit_module(hvd.rank(), [hvd.rank()], contexts, kvstore, optimizer, share)
        check(found, fit_module(0, range(2), 1, None))

    mxnet_ranks(2).run(work)


@pytest.mark.parametrize("way", ["store", "trainer"])
def test_sparse_gradients_touch_only_their_rows(mxnet_ranks, way):
    def train(make_trainer, ids, samples):
        table = mx.gluon.nn.Embedding(6, 2, sparse_grad=True)
        table.initialize(mx.init.One())
        trainer = make_trainer(table.collect_params(), "sgd", SGD)
        for _ in range(2):
            with mx.autograd.record():
                loss = table(mx.nd.array(ids)).square().sum()
            loss.backward()
            trainer.step(samples)
        return [table.weight.data()]

    def work():
        ids = [[0, 2], [2, 5]][hvd.rank()]
        if way == "store":
            found = train(lambda *args: mx.gluon.Trainer(*args, "roundel_dist_sync"), ids, 4)
        else:
            found = train(hvd.DistributedTrainer, ids, 2)
        check(found, train(mx.gluon.Trainer, [0, 2, 2, 5], 4))
        assert (found[0][[1, 3, 4]].asnumpy() == 1).all()

    mxnet_ranks(2).run(work)


def test_the_stores_other_methods(mxnet_ranks):
    def work():
        store, rank = mx.kv.create("roundel_dist_sync"), hvd.rank()
        assert (store.type, store.rank, store.num_workers) == ("roundel_dist_sync", rank, 2)
        store.init("rows", (mx.nd.arange(4) + 1 + rank).reshape(4, 1).tostype("row_sparse"))
        out = mx.nd.sparse.zeros("row_sparse", (4, 1))
        store.row_sparse_pull("rows", out, row_ids=mx.nd.array([3, 1, 3]))
        assert (out.indices.asnumpy().tolist(), out.data.asnumpy().tolist()) == ([1, 3], [[2], [4]])

        def update(key, summed, stored):
            stored -= summed

        store._set_updater(update)
        store.set_gradient_compression({"type": "2bit", "threshold": 0.5})
        store.init("w", mx.nd.zeros(1))
        for expected in (0, -1):
            store.pushpull("w", value := mx.nd.array([0.3]))
            assert value.asscalar() == expected
        store._barrier()
        with pytest.raises(ValueError, match="would reduce that sum again"):
            store.set_optimizer(hvd.DistributedOptimizer(mx.optimizer.SGD()))

    mxnet_ranks(2).run(work)


def test_attributes_are_the_wrapped_optimizers(mxnet_ranks):
    def work():
        inner = mx.optimizer.SGD(rescale_grad=0.5)
        wrapper = hvd.DistributedOptimizer(inner)
        wrapper.lr, wrapper.wd = 3, 4
        copy = pickle.loads(pickle.dumps(wrapper))
        assert type(copy) is hvd.DistributedOptimizer
        return [(each.learning_rate, each.wd, each.rescale_grad) for each in (inner, wrapper, copy)]

    assert mxnet_ranks(2).run(work) == [[(3, 4, 0.5)] * 3] * 2


@pytest.mark.parametrize("name", ["sgd", "nag", "signum", "adam"])
def test_multi_precision_gets_the_float32_average(mxnet_ranks, name):
    def run(optimizer, dtype, gradient):
        updater, weight = mx.optimizer.get_updater(optimizer), mx.nd.ones(2, dtype=dtype)
        for _ in range(3):
            updater(0, mx.nd.array(gradient, dtype=dtype), weight)
        return weight.asnumpy(), updater.states[0]

    def work():
        def make():
            momentum = {} if name == "adam" else {"momentum": 0.5}
            return mx.optimizer.create(name, multi_precision=True, **momentum)

        # The mean of the first is not a float16, and the sum of the second overflows one.
        own = [1 + hvd.rank() * 2**-10, 60000]
        weight, state = run(hvd.DistributedOptimizer(make()), "float16", own)
        expected, _ = run(make(), "float32", [1 + 2**-11, 60000])
        np.testing.assert_array_equal(state[name in ("sgd", "nag")].asnumpy(), expected)
        np.testing.assert_allclose(weight, expected, rtol=2**-10)

    mxnet_ranks(2).run(work)


def test_ranks_that_start_apart_are_reported_once(mxnet_ranks):
    def work():
        store = mx.kvstore.create("device")
        store.set_optimizer(hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD)))
        store.init(["same", "apart"], [mx.nd.ones(3), random(hvd.rank(), 3)])
        with logged() as messages:
            for key in ["same", "apart"] * 3:
                store.push(key, [mx.nd.ones(3, mx.cpu(device)) for device in range(2)])
        return messages

    for (message,) in mxnet_ranks(2).run(work):
        assert 'Replicas differ in the parameter "apart"' in message
        assert "rank 1:" in message and "broadcast_parameters()" in message


def test_drift_is_reported_within_ten_updates(mxnet_ranks):
    def work():
        weight, optimizer = mx.nd.ones(1001), hvd.DistributedOptimizer(mx.optimizer.SGD())
        with logged() as messages:
            for update in range(19):
                if update == 9:
                    assert not messages
                    weight[100:] += hvd.rank()
                optimizer.update(0, weight, random(hvd.rank(), 1001), None)
        return messages

    for (message,) in mxnet_ranks(2).run(work):
        assert 'Replicas differ in the parameter "0"' in message


def test_only_the_root_knows_its_shapes(mxnet_ranks):
    def work():
        net = network(hvd.rank(), mx.cpu())
        if hvd.rank() == 1:
            net(batch(0, [0]))
        hvd.broadcast_parameters(net.collect_params(), root_rank=1)
        check([net(batch(0, [0]))], [network(1, mx.cpu())(batch(0, [0]))])
        with pytest.raises(ValueError, match="takes a dict or a ParameterDict, not list"):
            hvd.broadcast_parameters([mx.nd.ones(1)])

    mxnet_ranks(2).run(work)


def test_a_rank_outside_the_process_set_trains_alone(mxnet_ranks):
    def work():
        pair, weight = hvd.add_process_set([0, 2]), mx.nd.zeros(1)
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1), process_set=pair)
        optimizer.update(0, weight, mx.nd.array([hvd.rank() ** 2]), None)
        return float(weight.asscalar())

    assert mxnet_ranks(3).run(work) == [-2, -1, -2]
