"""Allreduce inside graphs, and the placement report."""

import numpy as np
import pytest

from tests.horovod.mxnet.support import hvd, mx


def data(rank, *shape):
    return np.random.RandomState(rank).randn(*shape).astype("float32")


@pytest.mark.parametrize(("average", "factor"), [(False, 1), (True, 1 / 3)])
@pytest.mark.parametrize("request_", ["write", "add"])
def test_the_gradient_is_that_of_all_ranks_losses(mxnet_ranks, average, factor, request_):
    def work():
        symbol = hvd.allreduce(mx.sym.var("x"), average, "pool", prescale_factor=2)
        symbol = mx.sym.load_json(symbol.tojson())
        x, gradient = mx.nd.array(data(hvd.rank(), 3, 2)), mx.nd.ones((3, 2))
        executor = symbol.bind(mx.cpu(), [x], [gradient], request_)
        executor.forward(is_train=True)
        executor.backward(mx.nd.array(data(10 + hvd.rank(), 3, 2)))
        return symbol.name, executor.outputs[0].asnumpy().tolist(), gradient.asnumpy().tolist()

    for name, output, gradient in mxnet_ranks(3).run(work):
        assert name == "pool"
        forward, backward = (2 * factor * sum(data(r + k, 3, 2) for r in range(3)) for k in (0, 10))
        np.testing.assert_allclose(output, forward, atol=1e-6)
        np.testing.assert_allclose(gradient, backward + (request_ == "add"), atol=1e-6)


def test_unnamed_branches_pair_up_in_whatever_order_they_run(mxnet_ranks):
    def work():
        if hvd.rank():
            hvd.allreduce(mx.sym.var("never bound"))
        inputs = [mx.sym.var(f"x{i}") for i in range(6)]
        arrays = [mx.nd.full((200, 200), 10 * i + hvd.rank()) for i in range(6)]
        executor = mx.sym.Group([hvd.allreduce(x, False) for x in inputs]).bind(mx.cpu(), arrays)
        for _ in range(5):
            late = arrays[0 if hvd.rank() else -1]
            mx.nd.dot(mx.nd.dot(late, mx.nd.eye(200)), mx.nd.eye(200), out=late)
            assert [y[0, 0].asscalar() for y in executor.forward()] == [
                20 * i + 1 for i in range(6)
            ]

    mxnet_ranks(2).run(work)


@pytest.mark.parametrize("hybridize", [False, True])
def test_in_gluon(mxnet_ranks, hybridize):
    def work():
        block = mx.gluon.nn.HybridLambda(lambda F, x: hvd.allreduce(x * x, False, "square"))
        block.hybridize(hybridize)
        x = mx.nd.array([hvd.rank() + 1])
        x.attach_grad()
        for _ in range(2):
            with mx.autograd.record():
                loss = block(x) * (hvd.rank() + 1)
            loss.backward()
        return [float(array.asscalar()) for array in (block(x), x.grad)]

    assert mxnet_ranks(2).run(work) == [[5, 6], [5, 12]]


def split_module(contexts, groups):
    """Each rank has some columns of the input, and the matching columns of the first layer."""
    x = mx.sym.var("data")
    with mx.AttrScope(ctx_group="first"):
        part = mx.sym.FullyConnected(x, num_hidden=4, no_bias=True, name="split")
    whole = hvd.allreduce(part, average=False, name="join")
    with mx.AttrScope(ctx_group="second"):
        score = mx.sym.FullyConnected(whole, num_hidden=1, no_bias=True, name="head")
    loss = mx.sym.MakeLoss(score, name="loss")
    module = mx.mod.Module(loss, label_names=None, context=contexts, group2ctxs=groups)
    module.bind([("data", (6, 3))])
    return module


@pytest.mark.parametrize("contexts", [1, 2])
def test_a_module_under_group2ctxs(mxnet_ranks, contexts):
    def work():
        rank = hvd.rank()
        groups = {"first": [mx.cpu(2), mx.cpu(3)][:contexts], "second": mx.cpu(4)}
        module = split_module([mx.cpu(i) for i in range(contexts)], groups)
        weights = {"split_weight": data(rank, 4, 3), "head_weight": data(5, 1, 4)}
        module.set_params({name: mx.nd.array(w) for name, w in weights.items()}, {})
        module.forward_backward(mx.io.DataBatch([mx.nd.array(data(10 + rank, 6, 3))]))
        gradient = sum(g.asnumpy() for g in module._exec_group.grad_arrays[0])
        return module.get_outputs()[0].asnumpy().tolist(), gradient.tolist()

    inputs, head = [data(10 + rank, 6, 3) for rank in range(2)], data(5, 1, 4)
    dense = np.hstack(inputs) @ np.hstack([data(rank, 4, 3) for rank in range(2)]).T @ head.T
    for x, (output, gradient) in zip(inputs, mxnet_ranks(2).run(work), strict=True):
        np.testing.assert_allclose(output, dense, atol=1e-5)
        np.testing.assert_allclose(
            gradient, 2 * head.T * x.sum(0), atol=1e-5
        )  # Both ranks' losses.


def test_the_placement_report(mxnet_ranks):
    def work():
        with pytest.raises(ValueError, match=r"Call bind\(\) first"):
            hvd.placement_report(mx.mod.Module(mx.sym.var("data"), label_names=None))
        placed = split_module(mx.cpu(0), {"first": mx.cpu(1), "second": mx.cpu(2)})
        return hvd.placement_report(placed), hvd.placement_report(
            split_module([mx.cpu(0), mx.cpu(1)], None)
        )

    ((report, replicated),) = mxnet_ranks(1).run(work)
    print(report)
    rows = {(row.name, row.kind): row for row in report.modules}
    assert rows["data", "argument"].inputs == ("cpu(0)",)
    assert rows["split_weight", "argument"].weights == ("cpu(1)",)
    assert rows["head_weight", "gradient"].outputs == ("cpu(2)",)
    assert rows["loss_output", "output"].outputs == ("cpu(2)",)
    head = rows["head", "FullyConnected"]
    assert (head.weights, head.inputs, head.outputs) == (("cpu(2)",), ("cpu(1)",), ("cpu(2)",))
    assert [(c.module, c.source, c.target, c.nbytes) for c in report.copies] == [
        ("split", "cpu(0)", "cpu(1)", 72),
        ("head", "cpu(1)", "cpu(2)", 96),
    ]
    assert not replicated.copies
    assert {row.outputs for row in replicated.modules} == {(), ("cpu(0)", "cpu(1)")}


def test_mistakes_in_a_graph(mxnet_ranks):
    def work():
        with pytest.raises(ValueError, match="takes Sum or Average, not Max"):
            hvd.allreduce(mx.sym.var("x"), op=hvd.Max)
        symbol = hvd.allreduce(mx.sym.var("x"), name="pool")
        executor = symbol.bind(mx.cpu(), [mx.nd.ones(hvd.rank() + 1)])
        with pytest.raises(mx.MXNetError):
            executor.forward()[0].asnumpy()
        return float(hvd.allreduce(mx.nd.ones(1)).asscalar())

    assert mxnet_ranks(2).run(work) == [1, 1]
