"""The loader over streams."""

import itertools
import time

import pytest
import torch

import roundel
from roundel import DataLoader
from tests.support.loading import (
    Counting,
    Restarting,
    Stream,
    check_resuming,
    forked,
    global_batches,
    numbers_in,
    record,
)
from tests.support.logs import warnings_of

LENGTHS = 7, 0, 12


def own_numbers(lengths=LENGTHS):
    return range(100 * roundel.rank(), 100 * roundel.rank() + lengths[roundel.rank()])


@pytest.mark.parametrize("workers", [0, 2])
def test_unequal_streams_give_every_sample_once(ranks, workers):
    def work():
        stream = Stream(own_numbers())
        return record(DataLoader(stream, global_batch_size=8, collate_fn=list, **forked(workers)))

    records = ranks(3).run(work)
    batches = global_batches(records)
    assert sorted(numbers_in(batches)) == [*range(7), *range(200, 212)]
    for steps in records:
        for (_, weight, own), batch in zip(steps, batches, strict=True):
            assert own and weight in (0, 3 * len(own) / len(batch))


def test_stopping_at_the_first_dry_rank_and_dropping_short_batches(ranks):
    def work(options):
        return record(DataLoader(Stream(own_numbers([4, 11])), 3, collate_fn=list, **options))

    def numbers(**options):
        return [numbers_in([batch]) for batch in global_batches(job.run(work, options))]

    job = ranks(2)
    assert numbers(stop="first") == [[0, 1, 2, 100, 101, 102], [3, 103, 104, 105]]
    assert numbers(stop="first", drop_last=True) == [[0, 1, 2, 100, 101, 102]]
    assert numbers(drop_last=True)[1:] == [[103, 104, 105], [106, 107, 108]]


@pytest.mark.parametrize("kind", [Stream, Counting, Restarting])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": "first"},
        pytest.param(forked(3), marks=pytest.mark.long),
        pytest.param(forked(2, persistent=True), marks=pytest.mark.long),
    ],
    ids=["plain", "first", "workers", "persistent"],
)
def test_resuming_anywhere_gives_the_rest_of_the_run(ranks, kind, options):
    def work():
        numbers = own_numbers([7, 12])
        return check_resuming(lambda: DataLoader(kind(numbers), 2, collate_fn=list, **options))

    assert len(global_batches(ranks(2).run(work))) >= 6


def test_workers_take_up_their_turns_again(alone):
    check_resuming(
        lambda: DataLoader(Counting(range(10)), 2, num_workers=3, collate_fn=list), 1, every=2
    )


def test_a_stream_with_a_state_is_not_read_again_and_a_look_loses_nothing(alone):
    whole = record(DataLoader(Counting(range(20)), 4, collate_fn=list), 1, states := [])
    for replay, state, reads in (None, states[2][1], 8), (True, replayed_state(), 20):
        loader = DataLoader(stream := Counting(range(20)), 4, collate_fn=list, replay=replay)
        loader.load_state_dict(state)
        assert record(loader) == whole[3:] and stream.reads == reads
    loader = DataLoader(Counting(range(20)), 4, collate_fn=list)
    next(iter(loader))
    assert record(loader) == whole


def replayed_state():
    record(DataLoader(Stream(range(20)), 4), 1, states := [])
    return states[2][1]


def test_a_stream_that_has_become_shorter_is_an_error(alone):
    (loader := DataLoader(Stream(range(5)), 4)).load_state_dict(replayed_state())
    with pytest.raises(ValueError, match="ended after 5 samples, but the saved run had read 12"):
        list(loader)


@pytest.mark.parametrize("kind", [Stream, Counting])
def test_a_split_stream_has_the_same_global_batches_on_any_ranks(ranks, kind):
    def work(state):
        loader = DataLoader(
            kind(range(17)), global_batch_size=5, split_stream=True, collate_fn=list
        )
        if state:
            loader.load_state_dict(state)
        return record(loader, 2, states := []), states[1][1]

    ((alone, state),) = ranks(1).run(work, None)
    records = [steps for steps, _ in ranks(3).run(work, state)]
    assert global_batches(records) == global_batches([alone])[2:]


def test_own_streams_do_not_resume_on_other_ranks_but_between_epochs(ranks):
    def make():
        return DataLoader(Counting(own_numbers([4, 4, 4])), 2, collate_fn=list)

    def save():
        record(make(), 1, states := [])
        return states[0][1], states[-1][1]

    def load(middle, end):
        with pytest.raises(ValueError, match=r"rank 0 of 2.*this is rank \d of 3"):
            make().load_state_dict(middle)
        (loader := make()).load_state_dict(end)
        return [epoch for epoch, _, _ in record(loader, 2)]

    saved = ranks(2).run(save)[0]
    assert ranks(3).run(load, *saved) == [[1, 1]] * 3


def test_fillers_come_from_within_the_process_set(ranks):
    def work():
        pair = roundel.add_process_set([1, 2])
        if pair.included():
            loader = DataLoader(Stream(own_numbers()), 12, process_set=pair)
            return [(numbers.tolist(), loader.weight) for numbers, _ in loader]

    assert ranks(3).run(work)[1:] == [[(list(range(200, 212)), weight)] for weight in (0, 2)]


def test_samples_that_are_read_twice_or_dropped_get_a_warning(ranks):
    class Undivided(torch.utils.data.IterableDataset):
        def __init__(self, first):
            self.first = first

        def __iter__(self):
            return iter(torch.arange(4.0) + self.first)

    def work():
        own = Undivided(10 * roundel.rank())
        loaders = [
            DataLoader(own, 2),
            DataLoader(Undivided(0), 2),
            DataLoader(own, 2, split_stream=True),
            DataLoader(own, 2, **forked(2)),
        ]
        return [warnings_of(lambda loader=loader: record(loader, 2)) for loader in loaders]

    sound, (repeated,), (dropped,), (by_workers,) = ranks(2).run(work)[0]
    assert not sound and "Pass split_stream=True" in repeated
    assert "drops most of them" in dropped and "get_worker_info" in by_workers


@pytest.mark.long
def test_a_checkpointer_gives_each_rank_its_place_in_a_hugging_face_stream(ranks, tmp_path):
    def work():
        import datasets

        def part(numbers):
            return datasets.Dataset.from_dict({"n": list(numbers)}).to_iterable_dataset(2)

        def start():
            parts = [part(own_numbers([6, 13])), part(range(1000, 1005 + roundel.rank()))]
            stream = datasets.interleave_datasets(parts, [0.7, 0.3], seed=roundel.rank())
            loader = DataLoader(stream, 2, collate_fn=list, **forked(2))
            model = torch.nn.Linear(1, 1)
            return loader, roundel.checkpoint.Checkpointer(
                tmp_path, model, loader=loader, signals=()
            )

        whole = record(start()[0], 2)
        loader, saver = start()
        for _ in itertools.islice(loader, 3):
            saver.step()
        saver.save()
        loader, saver = start()
        assert saver.resume() and record(loader, 2) == whole[3:]

    ranks(2).run(work)


class SharedEpoch(torch.utils.data.IterableDataset):
    """Like Hugging Face's streams, but so slow to set the epoch that workers surely overlap."""

    def __init__(self):
        self.epoch = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        difference = epoch - self.epoch
        time.sleep(0.1)
        self.epoch += difference

    def __iter__(self):
        yield self.epoch.item(), torch.utils.data.get_worker_info().id


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_share_their_epoch_all_get_the_right_one(ranks, persistent):
    def work():
        return record(DataLoader(SharedEpoch(), 1, collate_fn=list, **forked(2, persistent)), 2)

    assert global_batches(ranks(1).run(work)) == [[(0, 0)], [(0, 1)], [(1, 0)], [(1, 1)]]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.long)])
def test_hugging_face_streams(ranks, workers):
    def work():
        import datasets
        from datasets.distributed import split_dataset_by_node

        table = datasets.Dataset.from_dict({"n": list(range(23))})

        def make(change, split):
            stream = change(table.to_iterable_dataset(num_shards=4))
            if not split:
                stream = split_dataset_by_node(stream, roundel.rank(), roundel.size())
            return DataLoader(stream, 3, collate_fn=list, split_stream=split, **forked(workers))

        def filtered(stream):
            return stream.filter(lambda row: row["n"] > 6).map(lambda row: {"m": -row["n"]})

        def shuffled(stream):
            return stream.shuffle(seed=1, buffer_size=5)

        cases = (filtered, False), (shuffled, False), (filtered, True)
        mapped = record(DataLoader(table, 3, shuffle=True, collate_fn=list), 2)
        return [*(check_resuming(lambda case=case: make(*case)) for case in cases), mapped]

    for first, *records in zip([7, 0, 7, 0], *ranks(2).run(work), strict=True):
        numbers = [row["n"] for batch in global_batches(records) for row in batch]
        assert sorted(numbers) == sorted([*range(first, 23)] * 2)
