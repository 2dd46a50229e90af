"""Each case runs over Gloo and over Roundel, on three ranks, and must return the same."""

import inspect
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp

from tests.support.c10d import default_group, value

CPU = torch.device("cpu")
CASES = []


def case(function):
    CASES.append(function)


def finished(work):
    assert work is None or work.wait() is not False


def reductions(rank, tensor, op):
    """The results of each reducing call on `tensor`, which has three rows."""
    dist.all_reduce(everywhere := tensor.clone(), op)
    dist.all_reduce(later := tensor.clone(), op, async_op=True).wait()
    dist.reduce(at_root := tensor.clone(), 1, op)
    dist.reduce_scatter_tensor(shard := torch.empty_like(tensor[:1]), tensor.clone(), op)
    dist.reduce_scatter(row := torch.empty_like(tensor[0]), list(tensor.clone()), op)
    return everywhere, later, at_root if rank == 1 else None, shard, row


@case
def arithmetic(rank):
    return [
        reductions(rank, value(rank, 3, 1).to(dtype), op)
        for dtype in (torch.float64, torch.bfloat16, torch.int8, torch.int64)
        for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)
    ]


@case
def bitwise(rank):
    noise = torch.randint(-(2**62), 2**62, (3, 5), generator=torch.Generator().manual_seed(rank))
    results = []
    for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        results += [reductions(rank, x, op) for x in (noise, noise.int(), noise.byte(), noise > 0)]
        for odd in (noise[0, 0].clone(), noise[:0].clone()):
            dist.all_reduce(odd, op)
            results.append(odd)
    return results


@case
def bools_and_complex_numbers(rank):
    flags, numbers = value(rank, 3, 2) % 3 == 0, value(rank, 3, 2) * (1 + 2j)
    dist.all_reduce(total := numbers.clone())
    dist.all_gather(rows := list(torch.empty(3, 3, 2, dtype=numbers.dtype)), numbers)
    dist.all_to_all_single(column := torch.empty_like(numbers), numbers)
    return [reductions(rank, flags, op) for op in (ReduceOp.SUM, ReduceOp.MIN)], total, rows, column


@case
def sparse_tensors(rank):
    results = []
    for later in (False, True):
        for dense_axes in ((), (2,)):  # Rank 0 has no entries, and rank 2 has one twice.
            indices = torch.tensor([[3] * rank], dtype=torch.int64)
            tensor = torch.sparse_coo_tensor(
                indices, value(rank, rank, *dense_axes), (5, *dense_axes)
            )
            finished(dist.all_reduce(tensor, async_op=later))
            results.append(tensor.to_dense())
    return results


@case
def coalesced_calls(rank):
    results = []
    for later in (False, True):
        tensors = [value(rank, 2, 3), value(rank), value(rank, 5)]
        lists = [[torch.empty_like(tensor) for tensor in tensors] for _ in range(3)]
        finished(dist.all_gather_coalesced(lists, tensors, async_op=later))
        future = dist.all_reduce_coalesced(tensors, ReduceOp.MAX, async_op=later)
        results += [future.wait() if later else None, tensors, lists]
    return results


def coalescing_blocks(rank, device=None):
    results = []
    for later in (False, True):
        inputs = [value(rank, 3, 2), value(rank, 6)]
        joined, shards = [torch.empty(9, 2), torch.empty(18)], [torch.empty(1, 2), torch.empty(2)]
        for call, *columns in [
            (dist.all_gather_into_tensor, joined, inputs),
            (dist.reduce_scatter_tensor, shards, inputs),
            (dist.all_reduce, inputs),
        ]:
            with dist._coalescing_manager(device=device, async_ops=later) as block:
                for arguments in zip(*columns, strict=True):
                    call(*arguments)
            block.wait()
            results += [tensor.clone() for tensor in columns[0]]
    return results


case(coalescing_blocks)


@case
def coalescing_blocks_with_a_device(rank):
    """Gloo refuses the device, so it runs without."""
    return coalescing_blocks(rank, CPU if dist.get_backend() == "roundel" else None)


@case
def functional_collectives(rank):
    world, own, other = dist.group.WORLD, value(rank, 3, 2), value(rank, 6)
    results = [
        functional.all_reduce(own, "max", world),
        functional.all_reduce(own.long(), "bxor", world),
        functional.broadcast(own, 1, world),
        functional.all_gather_tensor(own, 1, world),
        functional.reduce_scatter_tensor(own, "sum", 0, world),
        functional.all_to_all_single(own, [rank] * 3, [0, 1, 2], world),
        functional.permute_tensor(other, [1, 2, 0], world),
        *functional.all_reduce_coalesced([own, other], "sum", world),
        *functional.all_gather_into_tensor_coalesced([own, other], world),
        *functional.reduce_scatter_tensor_coalesced([own, other], "sum", [0, 0], world),
    ]
    dist.all_reduce(unwaited := functional.all_reduce(own, "sum", world))
    return [result + 0 for result in (*results, unwaited)]


@case
def differentiable_collectives(rank):
    own = value(rank, 3, 2).requires_grad_()
    results = [
        differentiable.all_reduce(own),
        differentiable.broadcast(own, 1),
        torch.stack(differentiable.all_gather(own)),
        differentiable.all_to_all_single(torch.empty(3, 2), own),
        differentiable.reduce_scatter(torch.empty(2), list(own)),
    ]
    return [(x.detach(), torch.autograd.grad(x.square().sum(), own)) for x in results]


@case
def moving_data(rank):
    own, results = value(rank, 3, 2), []
    for later in (False, True):
        outputs = torch.zeros(6, 3, 3, 2)
        outputs[0, 0], outputs[5, rank] = own, own
        works = [
            dist.broadcast(outputs[0, 0], 2, async_op=later),
            dist.all_gather(list(outputs[1]), own, async_op=later),
            dist.gather(own, list(outputs[2]) if rank == 1 else None, 1, async_op=later),
            dist.scatter(outputs[3, 0, 0], list(own) if rank == 2 else None, 2, async_op=later),
            dist.all_to_all_single(outputs[4, 0], own, async_op=later),
            dist.all_gather_into_tensor(outputs[5].view(9, 2), outputs[5, rank], async_op=later),
        ]
        for work in reversed(works):
            finished(work)
        results.append(outputs)
    return results


@case
def a_shard_in_place_and_empty_tensors(rank):
    whole = value(rank, 6)
    dist.reduce_scatter_tensor(shard := whole[2 * rank : 2 * rank + 2], whole)
    dist.all_gather_into_tensor(scalars := torch.empty(3), value(rank, 1))
    dist.all_gather_into_tensor(nothing := torch.empty(0), torch.empty(0))
    dist.all_reduce(nothing)
    dist.broadcast(nothing, 0)
    return shard, scalars, nothing


@case
def objects(rank):
    dist.all_gather_object(everyone := [None] * 3, "x" * rank)
    dist.gather_object({rank}, at_root := [None] * 3 if rank == 1 else None, 1)
    dist.scatter_object_list(mine := [None], [0, (1,), "two"], 2)
    dist.broadcast_object_list(chosen := [rank, b"y" * rank], 1)
    message = [rank]
    if rank == 0:
        dist.send_object_list(message, 2)
    elif rank == 2:
        assert dist.recv_object_list(message, 0) == 0
    return repr([everyone, at_root, mine, chosen, message])


@case
def messages(rank):
    first, second = torch.empty(5), torch.empty(30_001)
    ops = [dist.P2POp(dist.isend, value(rank, len(x)), (rank + 1) % 3) for x in (first, second)]
    ops += [dist.P2POp(dist.irecv, x, (rank - 1) % 3) for x in (first, second)]
    for work in dist.batch_isend_irecv(ops):
        work.wait(timedelta(minutes=1))
    early = dist.irecv(first, 0, tag=7) if rank == 1 else None
    dist.barrier()  # It must not wait for that message.
    finished(dist.isend(value(9, 5), 1, tag=7) if rank == 0 else early)
    return first, second


@case
def a_message_from_the_only_other_rank(rank):
    ends, own = dist.new_group([0, 2]), value(rank, 3, 2) if rank else value(rank, 6)
    if rank == 2:
        dist.send(own, 0, ends)
    return dist.recv(own, group=ends) if rank == 0 else None, own


@case
def work_objects(rank):
    work = dist.all_reduce(own := value(rank, 5), async_op=True)
    assert work.wait(timedelta(minutes=1)) and work.wait(timedelta(0))
    work.synchronize()
    polled = dist.all_gather(rows := list(torch.empty(3, 5)), value(rank, 5), async_op=True)
    while not polled.is_completed():
        pass
    chained = dist.broadcast(value(rank, 2), 1, async_op=True).get_future()
    doubled = chained.then(lambda done: done.value()[0] * 2).wait()
    states = work.is_completed(), work.is_success()
    return states, own, work.result(), rows, doubled


@case
def a_barrier_completes_earlier_calls(rank):
    rows, bits = torch.zeros(40, 3, 1), torch.tensor([1 << rank])
    for row in rows:
        dist.all_gather(list(row), value(rank, 1), async_op=True)
    dist.all_reduce(bits, ReduceOp.BOR, async_op=True)
    dist.barrier(async_op=True).wait()
    return rows, bits


@case
def methods_of_the_group(rank):
    group, tensors = dist.group.WORLD, list(value(rank, 5, 2))
    group.allreduce(tensors[0]).wait()
    group.allreduce([tensors[1]], ReduceOp.MAX).wait()
    group.allreduce(tensors[2], op=ReduceOp.MIN).wait()
    group.broadcast(tensors[3], 2).wait()
    group.broadcast([tensors[4]]).wait()
    group.barrier().wait()
    return tensors, repr([group.group_name, group.group_desc, group.rank(), group.size()])


@case
def subgroups(rank):
    results = []
    own, _ = dist.new_subgroups_by_enumeration([[0, 2], [1]], group_desc="ends")
    assert own.group_desc == "ends"
    groups = [own, dist.new_subgroups(1)[0], dist.new_group([1, 2], backend="gloo")]
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:  # Not in older releases.
        groups.append(dist.new_group([2, 0, 1], sort_ranks=False))
    for group in groups:
        if (size := dist.get_world_size(group)) > 0:
            dist.all_gather_into_tensor(joined := torch.empty(2 * size), value(rank, 2), group)
            dist.reduce_scatter_tensor(shard := torch.empty(2), value(rank, 2 * size), group=group)
            dist.broadcast(first := value(rank, 2), group=group, group_src=0)
            results.append((joined, shard, first))
    return results


@case
def inference_mode(rank):
    with torch.inference_mode():
        own, joined = value(rank, 3), torch.empty(9)
        dist.all_reduce(own)
        work = dist.all_gather_into_tensor(joined, own, async_op=True)
    work.wait()
    dist.broadcast(own, 1)
    return own, joined


@case
def autograd_does_not_see_a_write(rank):
    """Tensor-parallel layers reduce tensors that have been saved for the backward pass."""
    weight = value(rank, 3).requires_grad_()
    saved = weight.tanh()
    dist.all_reduce(saved)
    dist.all_reduce(saved, async_op=True).wait()
    dist.broadcast(saved, 0)
    dist.all_reduce(weight)
    return torch.autograd.grad(saved.sum(), weight), weight.detach(), weight._version


def spelled(result):
    """`result` with its tensors as plain values, which pytest can compare and show."""
    if isinstance(result, torch.Tensor):
        return result.dtype, result.shape, result.tolist()
    return [*map(spelled, result)] if isinstance(result, list | tuple) else result


def test_same_results_as_over_gloo(trio):
    def work():
        results = {}
        for backend in ("gloo", "roundel"):
            with default_group(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Many of these calls are deprecated.
                results[backend] = [spelled(function(dist.get_rank())) for function in CASES]
        for function, theirs, ours in zip(CASES, *results.values(), strict=True):
            assert ours == theirs, function.__name__

    trio.run(work)
