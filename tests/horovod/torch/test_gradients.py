"""Horovod's gradient conventions, as measured on its release 0.28.1."""

import pytest
import torch
from torch.testing import assert_close

import horovod.torch as hvd


def _incoming(*shape):
    """The gradient that reaches each rank's result."""
    generator = torch.Generator().manual_seed(1)
    return torch.randn(hvd.size(), *shape, generator=generator, dtype=torch.float64)


def _gradient(function, rows, incoming):
    x = torch.full([rows], 1.0 + hvd.rank(), dtype=torch.float64, requires_grad=True)
    result = function(x)
    (result if isinstance(result, torch.Tensor) else result[0]).backward(incoming)
    return x.grad


@pytest.mark.parametrize(
    ("op", "reduce"), [(hvd.Average, torch.mean), (hvd.Sum, torch.sum), (hvd.Max, torch.amax)]
)
def test_allreduce_applies_the_same_op_and_factors(ranks, op, reduce):
    def work():
        g, options = _incoming(5), {"op": op, "prescale_factor": 2, "postscale_factor": 3}
        for function in (
            lambda x: hvd.allreduce(x, **options),
            lambda x: hvd.grouped_allreduce([x, torch.tensor(1)], **options),
        ):
            assert_close(_gradient(function, 5, g[hvd.rank()]), reduce(g, 0) * 6)

    ranks(3).run(work)


def test_allgather_and_broadcast_give_the_mean(ranks):
    def work():
        r, g = hvd.rank(), _incoming(3)
        for function in (hvd.allgather, lambda x: hvd.grouped_allgather([x, torch.tensor([1])])):
            assert_close(_gradient(function, r, g[r]), g.mean(0).split([0, 1, 2])[r])
        assert_close(_gradient(lambda x: hvd.broadcast(x, 1), 3, g[r]), g.mean(0) * (r == 1))

    ranks(3).run(work)


@pytest.mark.parametrize(("op", "factor"), [(hvd.Average, 1), (hvd.Sum, 3)])
def test_reducescatter_gathers(ranks, op, factor):
    def work():
        g, options = _incoming(4)[0], {"op": op, "prescale_factor": 2, "postscale_factor": 3}
        for function in (
            lambda x: hvd.reducescatter(x, **options),
            lambda x: hvd.grouped_reducescatter([x], **options),
        ):
            assert_close(_gradient(function, 4, g.split([2, 1, 1])[hvd.rank()]), g * 6 * factor)

    ranks(3).run(work)


def test_alltoall_sends_gradients_back(ranks):
    def work():
        r = hvd.rank()
        incoming = torch.tensor([[1.0], [2.0, 3.0, 4.0, 5.0, 6.0]][r], dtype=torch.float64)
        return _gradient(lambda x: hvd.alltoall(x, [[1, 2], [0, 3]][r]), 3, incoming).tolist()

    assert ranks(2).run(work) == [[1, 2, 3], [4, 5, 6]]


def test_the_divisor_is_the_size_of_the_process_set(ranks):
    def work():
        ends, g = hvd.add_process_set([0, 2]), _incoming(2)
        if ends.included():
            gradient = _gradient(lambda x: hvd.allgather(x, process_set=ends), 1, g[hvd.rank()])
            assert_close(gradient[0], g[::2].mean(0)[ends.rank()])

    ranks(3).run(work)


def test_an_expanded_gradient_and_a_result_changed_in_place_are_fine(ranks):
    def work():
        x = torch.ones(4, requires_grad=True)
        for function in (hvd.allreduce, hvd.allgather, hvd.reducescatter, hvd.alltoall):
            function(x).mul_(2).sum().backward()
        return x.grad.tolist()

    assert ranks(2).run(work) == [[8] * 4] * 2


def test_async_and_in_place_forms_stay_outside_autograd(ranks):
    """A script that logs such a result on one rank must not start a collective in backward."""

    def work():
        x = torch.full([2], 1.0 + hvd.rank(), requires_grad=True)
        for start in (hvd.allreduce_async, hvd.allgather_async, hvd.reducescatter_async):
            assert not hvd.synchronize(start(x)).requires_grad
        y = hvd.allreduce_(x * 2)
        assert y.tolist() == [3, 3]
        if hvd.rank() == 0:
            y.sum().backward()
            assert x.grad.tolist() == [2, 2]
        assert hvd.broadcast_(x, 1).tolist() == [2, 2] and x.is_leaf

    ranks(2).run(work)


def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(ranks):
    def work():
        batch, weights = _incoming(2, 7, 3, 2)[0]
        own = slice(*[(0, 2), (2, 7)][hvd.rank()])
        outcomes = []
        for kind, rows in ((hvd.SyncBatchNorm, own), (torch.nn.BatchNorm1d, slice(None))):
            layer, x = kind(3, 1e-3, 0.2).double(), batch.clone().requires_grad_()
            y = layer(x[rows])
            (y * weights[rows]).sum().backward()
            outcomes.append((x.grad[own], layer.state_dict()))
        assert_close(*outcomes)

    ranks(2).run(work)
