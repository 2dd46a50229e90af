"""Repeated calls and persistent operations give what first calls do, however ranks mix them."""

import random
import sys
import time

import pytest
import torch

import roundel
from roundel._collectives import start
from roundel._collectives.persistent import PersistentOperation
from tests.support.collectives import assert_same, reduced, sample


def call_in_any_form(choice, kind, tensor, **options):
    form = choice.choice(["blocking", "async", "grouped", "first time"])
    if form == "first time":
        roundel.global_process_set._engine.repeated.clear()
    if form == "grouped":
        return getattr(roundel, f"grouped_{kind}")([tensor], **options)[0]
    if form == "async":
        verb = f"{kind[:-1]}_async_" if kind.endswith("_") else f"{kind}_async"
        return getattr(roundel, verb)(tensor, **options).wait()
    return getattr(roundel, kind)(tensor, **options)


@pytest.mark.parametrize("layout", [2, 3, "aab"])
def test_ranks_may_mix_the_forms_of_a_call(ranks, layout):
    def work():
        rank, size = roundel.rank(), roundel.size()
        common, own = random.Random(0), random.Random(1 + rank)
        for step in range(100):
            kind = common.choice(
                ["allreduce", "allreduce_", "broadcast", "broadcast_", "allgather", "reducescatter"]
            )
            dtype, rows = common.choice([(torch.float32, 5), (torch.int64, 0), (torch.int16, 901)])
            ragged = kind == "allgather" and common.random() < 0.3
            inputs = [sample(r, (rows + r * ragged, 3), dtype, step) for r in range(size)]
            options = {"name": common.choice([None, f"step {step}"])}
            if kind.startswith("broadcast"):
                options["root_rank"] = common.randrange(2)
                expected = inputs[options["root_rank"]]
            elif kind == "allgather":
                expected = torch.cat(inputs)
            else:
                options["op"] = common.choice(["sum", "max"])
                expected = reduced(inputs, options["op"])
                expected = expected.tensor_split(size)[rank] if "scatter" in kind else expected
            tensor = inputs[rank].clone()
            result = call_in_any_form(own, kind, tensor, **options)
            assert_same(result, expected)
            assert result is tensor if kind.endswith("_") else torch.equal(tensor, inputs[rank])

    ranks(layout).run(work)


def test_a_repeated_call_keeps_its_checks(ranks):
    def work():
        rank, x, factor = roundel.rank(), torch.ones(4), torch.tensor(1.0)
        for verb in (roundel.allreduce, roundel.broadcast, roundel.allgather):
            verb(x), verb(x.int())
            with pytest.raises(roundel.MismatchError, match="dtypes"):
                verb(x.int() if rank else x)
            with pytest.raises(TypeError, match="name must be a string"):
                verb(x, name=[])
            with pytest.raises(TypeError, match="meta"):
                verb(x.to("meta"))
            assert verb(torch._neg_view(x))[0] == -1
        return [roundel.allreduce(x, prescale_factor=factor.add_(1))[0].item() for _ in range(2)]

    assert ranks(2).run(work) == [[2, 3]] * 2


def test_a_small_operation_among_many_finishes_with_nobody_waiting(ranks, tmp_path):
    def work():
        x = torch.ones(3)
        for _ in range(50):
            roundel.allreduce_async(x).wait()
        handle = roundel.allreduce_async(x, op="average")
        while roundel.rank() == 0 and not (tmp_path / "done").exists():
            time.sleep(0.001)
        result = handle.wait().tolist()
        (tmp_path / "done").touch()
        return result

    assert ranks(2).run(work) == [[1, 1, 1]] * 2


def test_writing_to_a_tensor_bumps_its_version(ranks):
    def work():
        calls = [
            roundel.allreduce_,
            roundel.broadcast_,
            lambda x: roundel.allreduce_async_(x).wait(),
            lambda x: roundel.broadcast_async_(x).wait(),
            lambda x: roundel.grouped_allreduce_([x]),
            lambda x: roundel.grouped_broadcast_async_([x]).wait(),
            lambda x: start.allgather([torch.ones(2)], outputs=[x]).wait(),
            lambda x: start.reducescatter([torch.ones(8)], outputs=[x]).wait(),
        ]
        for call in calls * 2:
            for x in (torch.ones(4), torch.ones(8)[::2]):
                loss = (torch.ones(4, requires_grad=True) * x).sum()
                call(x)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
                with torch.inference_mode():
                    call(torch.ones(4))

    ranks(2).run(work)


@pytest.mark.parametrize("layout", [2, "aab"])
def test_results_outlast_the_callers_modes(ranks, layout):
    def work():
        verbs = [roundel.allreduce, roundel.broadcast, roundel.allgather, roundel.reducescatter]
        for x in [torch.ones(6, 7), torch.ones(7, 6).T, torch.ones(6).to(torch.float8_e5m2)] * 2:
            with torch.inference_mode(), torch.device("meta"):
                results = [verb(x) for verb in (*verbs, roundel.alltoall)]
                results.append(roundel.allreduce_async(x).wait())
            assert all(result.is_cpu and not result.is_inference() for result in results)
        handle = roundel.allreduce_async(torch.ones(2, requires_grad=True))
        with torch.inference_mode():
            assert handle.wait().requires_grad

    ranks(layout).run(work)


@pytest.mark.parametrize("layout", [1, 3, "aab"])
def test_lists_are_scattered_to_and_gathered_in_given_outputs(ranks, layout):
    def work():
        rank, size = roundel.rank(), roundel.size()
        forms = [((7, 3), torch.float32), ((1,), torch.int64), ((200_003,), torch.float32)]
        for chosen in (forms, [((6, 2), torch.int16)]):
            inputs = [[sample(r, *form, 1) for r in range(size)] for form in chosen]
            wholes = [each[rank].clone() for each in inputs]
            shards = [whole.tensor_split(size)[rank] for whole in wholes]
            start.reducescatter(wholes, op="sum", outputs=shards).wait()
            results, _ = start.allgather(shards, outputs=wholes).wait()
            for result, whole, each in zip(results, wholes, inputs, strict=True):
                assert result is whole
                assert_same(whole, reduced(each, "sum"))

        rows, strided = [r + 1 for r in range(size)], torch.zeros(2, size * (size + 1) // 2).T
        start.allgather(
            [torch.full((2 * rows[rank],), 1.0 * rank)], outputs=[strided], rows=rows
        ).wait()
        assert strided[:, 1].tolist() == [r for r in range(size) for _ in range(r + 1)]
        with pytest.raises(ValueError, match=r"must have 2 elements of torch\.float32"):
            start.reducescatter([torch.ones(2 * size)], outputs=[torch.ones(3)])

    ranks(layout).run(work)


def test_starting_a_persistent_operation_takes_few_python_calls(ranks):
    def work():
        rank, world, calls = roundel.rank(), roundel.global_process_set, []
        lists = [torch.full((n,), 1.0 + rank) for n in (3, 0, 70_001)], [torch.tensor([rank])]
        first = PersistentOperation.allreduce(lists[0], "first", world, "average")
        second = PersistentOperation.allreduce(lists[1], "second", world, "max")

        def count(frame, event, _):
            if event == "call" and frame.f_globals["__name__"].startswith("roundel"):
                calls.append(frame.f_code.co_name)

        for profile in (None, count):
            sys.setprofile(profile)
            assert first.fits(lists[0]) and not second.fits(lists[0])
            earlier = first.start(lists[0], {"step": 1}, blocking=True)
            second.start(lists[1], {"step": 1}, blocking=True).wait()
            earlier.wait()
            sys.setprofile(None)
        assert set(torch.cat(lists[0]).tolist()) == {1.5} and lists[1][0] == 1
        with pytest.raises(roundel.MismatchError, match="values of step"):
            first.start(lists[0], {"step": rank}).wait()
        return len(calls)

    assert max(ranks(2).run(work)) <= 32


@pytest.mark.parametrize("holders", [{0}, {0, 1}])
def test_a_blocking_call_does_not_look_through_the_outstanding_operations(ranks, holders):
    def work():
        tensor, lines = torch.full((3,), 1.0 + roundel.rank()), []

        def start_all():
            return [roundel.allreduce_async(tensor, name=f"late {i}") for i in range(2000)]

        def count(frame, event, _):
            lines[-1] += event == "line"
            return count

        handles = start_all() if roundel.rank() in holders else None
        roundel.barrier()
        for _ in range(9):
            lines.append(0)
            sys.settrace(count)
            roundel.allreduce(tensor)
            sys.settrace(None)
        assert {handle.wait()[0].item() for handle in handles or start_all()} == {1.5}
        return min(lines)

    assert max(ranks(2).run(work)) < 1000
