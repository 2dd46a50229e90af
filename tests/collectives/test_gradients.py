"""Each collective's backward against the derivative of the sum of all ranks' losses."""

import pytest
import torch

import roundel

SPLITS = [[1, 0, 4], [2, 2, 1], [0, 5, 0]]
SCALE = {"prescale_factor": -0.5, "postscale_factor": 3.0}
REDUCTIONS = {"average": "mean", "sum": "sum", "min": "amin", "max": "amax", "product": "prod"}


def reduced(xs, op):
    return getattr(torch.stack(xs) * -0.5, REDUCTIONS[op])(0) * 3


# For each: the call on one rank, and what one process computes for rank r from all inputs.
CASES = {
    **{
        f"allreduce {op}": (
            lambda x, r, op=op: roundel.allreduce(x, op=op, **SCALE),
            lambda xs, r, op=op: reduced(xs, op),
        )
        for op in REDUCTIONS
    },
    **{
        f"reducescatter {op}": (
            lambda x, r, op=op: roundel.reducescatter(x, op=op, **SCALE),
            lambda xs, r, op=op: reduced(xs, op).tensor_split(3)[r],
        )
        for op in REDUCTIONS
    },
    "allgather": (
        lambda x, r: roundel.allgather(x[: 2 * r]),
        lambda xs, r: torch.cat([x[: 2 * q] for q, x in enumerate(xs)]),
    ),
    "allgather of scalars": (
        lambda x, r: roundel.allgather(x.sum()),
        lambda xs, r: torch.stack([x.sum() for x in xs]),
    ),
    "broadcast": (lambda x, r: roundel.broadcast(x, 1), lambda xs, r: xs[1]),
    "alltoall": (
        lambda x, r: roundel.alltoall(x, SPLITS[r])[0],
        lambda xs, r: torch.cat([x.split(s)[r] for x, s in zip(xs, SPLITS, strict=True)]),
    ),
    "in place": (lambda x, r: roundel.allreduce_(x * 2), lambda xs, r: sum(xs) * 2 / 3),
    "broadcast in place": (lambda x, r: roundel.broadcast_(x * 2, 2), lambda xs, r: xs[2] * 2),
    "async": (lambda x, r: roundel.allreduce_async(x.t()).wait(), lambda xs, r: sum(xs).t() / 3),
    "grouped": (
        lambda x, r: roundel.grouped_allreduce([x, x.exp(), torch.tensor(r)], op="sum")[1],
        lambda xs, r: sum(x.exp() for x in xs),
    ),
}


def inputs():
    """Whole numbers around zero, so that there are ties and zeros."""
    generator = torch.Generator().manual_seed(5)
    return [
        torch.randint(-2, 3, (5, 2), generator=generator).double().requires_grad_() for _ in "abc"
    ]


def loss(y, rank):
    return (y * (rank + 1) + 0.3).sin().sum()


def test_gradients(trio):
    def work():
        rank = roundel.rank()
        for name, (call, dense) in CASES.items():
            xs = inputs()
            total = sum(loss(dense(xs, r), r) for r in range(3))
            expected = torch.autograd.grad(total, xs[rank], materialize_grads=True)[0]
            actual = torch.autograd.grad(loss(call(xs[rank], rank), rank), xs[rank])[0]
            torch.testing.assert_close(actual, expected, msg=name)

    trio.run(work)


@pytest.mark.parametrize("name", ["allreduce average", "allgather", "alltoall", "broadcast"])
def test_second_derivatives(ranks, name):
    call, dense = CASES[name]

    def work():
        rank, xs = roundel.rank(), inputs()
        total = sum(loss(dense(xs, r), r) for r in range(3))
        firsts = torch.autograd.grad(total, xs, create_graph=True, materialize_grads=True)
        penalty = sum(g.square().sum() for g in firsts)
        expected = torch.autograd.grad(penalty, xs[rank], materialize_grads=True)[0]
        x = xs[rank]
        (first,) = torch.autograd.grad(loss(call(x, rank), rank), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.square().sum(), x)[0], expected)

    ranks(3).run(work)


def test_in_place_on_a_parameter_changes_its_data(ranks):
    def work():
        parameter = torch.nn.Parameter(torch.full((3,), float(roundel.rank())))
        assert roundel.allreduce_(parameter) is parameter and parameter.is_leaf
        return parameter.tolist()

    assert ranks(2).run(work) == [[0.5] * 3] * 2
