"""Process sets that overlap, over NCCL: every GPU runs their operations in one order."""

import random

import pytest
import torch

import roundel
from tests.gpu.layouts import delay

pytestmark = pytest.mark.gpu


def test_overlapping_sets_in_any_order_and_in_a_graph(fresh):
    def work():
        rank = roundel.rank()
        sets = [roundel.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        own = [s for s in sets if rank in s.ranks]

        def start(process_set, x):
            return roundel.allreduce_async(x, op="sum", process_set=process_set)

        def total(process_set, step=0):
            return sum(2.0**member + step for member in process_set.ranks)

        # Each rank has its own order, from the first step on, in which the sets connect.
        shuffler = random.Random(rank)
        for step in range(20):
            x = torch.full((100_003,), 2.0**rank + step, device="cuda")
            for process_set, handle in [(s, start(s, x)) for s in shuffler.sample(own, 2)]:
                assert handle.wait().eq(total(process_set, step)).all()

        # The second operation could run at once, but its stream is behind the first one's.
        x, side = torch.full((1001,), 2.0**rank, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            delay(0.5)
            delayed = side.record_event()
            start(own[0], x).wait()
        assert start(own[1], x).wait().eq(total(own[1])).all()
        assert delayed.query()
        torch.cuda.synchronize()

        for _ in range(2):  # The second capture must not wait for a stream of the first.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = [handle.wait() for handle in [start(s, x) for s in own]]
            for step in range(3):
                x.fill_(2.0**rank + step)
                graph.replay()
                assert [r[-1].item() for r in results] == [total(s, step) for s in own]

    fresh("halves").run(work, timeout=60)
