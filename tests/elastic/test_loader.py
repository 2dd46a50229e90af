"""`roundel.DataLoader` in jobs whose workers come and go."""

import os
import signal

import pytest

import roundel
from tests.elastic.training import worker
from tests.support.forked import run_elastic
from tests.support.loading import Augmented, Counting, forked, global_batches, record

LOADERS = {
    "indexed": lambda **options: roundel.DataLoader(Augmented(23), shuffle=True, **options),
    "split": lambda **options: roundel.DataLoader(
        Counting(range(23)), split_stream=True, **options
    ),
}


def train(make):
    """Worker 0 dies in the third step. The run goes on until its successor has had an epoch."""
    roundel.init()
    loader = make()

    @roundel.elastic.run
    def loop(state):
        for _ in loader.epochs(10**6):
            for batch in loader:
                if (len(state.batches), worker()) == (2, 0):
                    os.kill(os.getpid(), signal.SIGKILL)
                parts = roundel.allgather_object(batch if loader.weight else [])
                state.batches.append([sample for part in parts for sample in part])
                state.commit()
            state.whole_epochs += roundel.size() == 3
            if state.whole_epochs == 2:
                return loader.epoch + 1, state.batches

    return loop(roundel.elastic.TorchState(loader=loader, batches=[], whole_epochs=0))


@pytest.mark.parametrize(("kind", "workers"), [("indexed", 1), ("split", 0)])
def test_the_global_batches_are_those_of_an_unbroken_run(ranks, kind, workers):
    def make():
        return LOADERS[kind](
            global_batch_size=5, collate_fn=list, **forked(workers, persistent=True)
        )

    results, _ = run_elastic(lambda: train(make), 3, min_ranks=2)
    epochs = results[0][0]
    expected = global_batches(ranks(1).run(lambda: record(make(), epochs)))
    assert results == [(epochs, expected)] * 3


@pytest.mark.long
def test_with_a_stream_on_each_rank_the_epoch_begins_again():
    class ByRank(Counting):
        def own(self):
            return self.numbers[roundel.rank() :: roundel.size()]

    def make():
        return roundel.DataLoader(ByRank(range(23)), 2, collate_fn=list)

    results, _ = run_elastic(lambda: train(make), 3, min_ranks=2)
    numbers = [number for batch in results[0][1] for number, _ in batch]
    assert sorted(numbers[:12]) == list(range(12)) and numbers[12] == 0
    assert sorted(numbers[-23:]) == list(range(23))
