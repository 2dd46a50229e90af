"""The loader over map-style data sets."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import roundel
from roundel import DataLoader, MismatchError
from tests.support.loading import (
    Augmented,
    check_moving,
    check_resuming,
    forked,
    global_batches,
    noise,
    numbers_in,
    record,
)
from tests.support.logs import warnings_of


def test_global_batches_and_their_augmentation_are_those_of_one_rank(ranks):
    choose = random.Random(3)
    cases = [
        (choose.randrange(1, 30), choose.randrange(1, 12), n % 2, n % 3 == 0) for n in range(30)
    ]

    def work():
        records = []
        for length, total, shuffle, drop_last in [*cases, (0, 2, False, False)]:
            options = {"shuffle": shuffle, "drop_last": drop_last, "seed": total}
            loader = DataLoader(
                Augmented(length), global_batch_size=total, collate_fn=list, **options
            )
            records.append(record(loader, 2))
            assert len(records[-1]) == 2 * len(loader)
        return records

    (alone,) = ranks(1).run(work)
    for (length, total, _, drop_last), steps in zip(cases, alone, strict=False):
        numbers = numbers_in(batch for epoch, _, batch in steps if epoch == 1)
        assert len(set(numbers)) == len(numbers) == length - drop_last * (length % total)
    for size in 2, 5:
        for expected, *records in zip(alone, *ranks(size).run(work), strict=True):
            assert global_batches(records) == global_batches([expected])
            assert all(batch for steps in records for _, _, batch in steps)


def test_weights_give_the_gradient_of_the_global_batch(ranks):
    x = torch.randn(11, 3, dtype=torch.double, generator=torch.Generator().manual_seed(0))

    def work():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2).double()
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        loader = DataLoader(x, global_batch_size=5, shuffle=True)
        for _ in loader.epochs(2):
            for batch in loader:
                optimizer.zero_grad()
                (model(batch).square().mean() * loader.weight).backward()
                optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(ranks(3).run(work), ranks(1).run(work) * 3)


def test_a_script_that_ignores_the_weight_of_a_filler_is_warned_once(ranks):
    def work():
        careless, careful = DataLoader(range(5), 2), DataLoader(range(5), 2)
        said = warnings_of(lambda: [*careless, *careless, *record(careful)])
        return sum("has not read loader.weight" in message for message in said)

    assert ranks(2).run(work) == [0, 1]


def test_each_epoch_and_seed_has_its_own_order_and_noise(alone):
    def passes(**options):
        loader = DataLoader(Augmented(20), 20, shuffle=True, collate_fn=list, **options)
        return [next(iter(loader)) for _ in range(2)]

    batches = passes() + passes(seed=1) + passes(generator=torch.Generator().manual_seed(2))
    assert len({tuple(numbers_in([batch])) for batch in batches}) == 6
    assert len({value for batch in batches for _, value in batch}) == 120
    assert passes(seed=2) == batches[4:]


@pytest.mark.parametrize(
    "options",
    [{}, forked(2), forked(1, persistent=True) | {"in_order": False}],
    ids=["no workers", "workers", "persistent"],
)
def test_resuming_anywhere_gives_the_rest_of_the_run(ranks, options):
    def work(options):
        def make():
            subset = data.Subset(Augmented(12), range(1, 12))
            return DataLoader(subset, 2, shuffle=True, collate_fn=list, **options)

        return check_resuming(make, every=2 if options else 1)

    job = ranks(2)
    assert job.run(work, options) == job.run(work, {})


def test_resuming_on_other_ranks_reads_only_what_is_left(ranks):
    def work(state, **options):
        loader = DataLoader(dataset := Augmented(23), shuffle=True, collate_fn=list, **options)
        if state:
            loader.load_state_dict(state)
            assert loader.position == 2
        steps = record(loader, 1, states := [])
        assert states[-2][1]["batches"] == len(loader)
        return steps, states[1][1], dataset.reads

    records, states, _ = zip(*ranks(2).run(lambda: work(None, batch_size=4, seed=5)), strict=True)
    assert states[0] == states[1]
    rest = global_batches(records)[2:]
    job = ranks(3)
    records, _, reads = zip(*job.run(lambda: work(states[0], global_batch_size=8)), strict=True)
    assert global_batches(records) == rest
    assert sorted(itertools.chain(*reads)) == sorted(numbers_in(rest))
    records, _, _ = zip(*job.run(lambda: work(states[0], batch_size=1)), strict=True)
    assert numbers_in(global_batches(records)) == numbers_in(rest)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_random_state_is_left_alone(alone, workers):
    def draws(iterate):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        sampler = data.RandomSampler(range(4))
        loader = DataLoader(Augmented(4), 1, sampler=sampler, num_workers=workers)
        return [noise() for _ in (loader if iterate else range(4))] + [noise()]

    assert draws(True) == draws(False)


SAMPLERS = {
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(9), 13)},
    "own generator": lambda: {
        "sampler": data.RandomSampler(range(9), generator=torch.Generator().manual_seed(1))
    },
    "batches": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(range(9)), 4, False)},
    "uneven batches": lambda: {"batch_sampler": [[3], [], [0, 1, 2, 4, 5]]},
}


def test_samplers_give_the_order_for_all_ranks(ranks):
    def work():
        def make(options):
            size = {"global_batch_size": 4} if "sampler" in options else {}
            return DataLoader(Augmented(9), collate_fn=list, **size, **options)

        return [check_resuming(lambda f=f: make(f())) for f in SAMPLERS.values()]

    for name, alone, *records in zip(
        SAMPLERS, *ranks(1).run(work), *ranks(3).run(work), strict=True
    ):
        assert global_batches(records) == global_batches([alone])
        first, second = ([numbers_in([b]) for e, _, b in alone if e == n] for n in range(2))
        assert (first == second) == (name == "uneven batches")


def test_endless_samplers_unbatched_samples_and_batched_reads(alone):
    endless = DataLoader(range(3), 2, sampler=itertools.cycle(range(3)), collate_fn=list)
    assert list(itertools.islice(endless, 3)) == [[0, 1], [2, 0], [1, 2]]
    assert [x.tolist() for x in DataLoader(np.eye(2), batch_size=None)] == [[1, 0], [0, 1]]

    class Table(Augmented):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert [x.tolist() for x in DataLoader(data.Subset(Table(9), [1, 2, 3]), 2)] == [[-1, -2], [-3]]


def test_how_passes_and_epochs_are_counted(alone):
    def make():
        return DataLoader(range(6), 2, shuffle=True, collate_fn=list)

    states = []
    whole = [batch for _, _, batch in record(make(), 3, states)]
    loader = make()
    assert [*loader, *loader, *loader] == whole  # Without epochs(), each pass is an epoch.
    assert [batch for _, _, batch in record(loader, 3)] == whole  # Those passes do not count.
    assert list(loader.epochs(3)) == [] and list(loader.epochs(5)) == [3, 4]

    loader.load_state_dict(states[0][1])
    next(iter(loader))  # A look at one batch loses nothing.
    assert [batch for _, _, batch in record(loader, 3)] == whole[1:]

    loader.load_state_dict(states[2][1])  # Saved on the last batch: the epoch's end is yet to run.
    assert [(epoch, len(list(loader))) for epoch in loader.epochs(2)] == [(0, 0), (1, 3)]
    loader.load_state_dict(states[3][1])
    assert list(loader.epochs(2)) == [1]

    loader.load_state_dict(states[4][1])
    loader.set_epoch(1)
    assert list(loader) == whole[4:6]
    loader.set_epoch(0)
    assert list(loader) == whole[:3]

    loader = make()
    assert [next(iter(loader)) for _ in loader.epochs(3)] == whole[::3]  # As `break` would.


def test_one_rank_may_look_at_a_batch_and_a_process_set_has_its_own_loader(ranks):
    def work():
        pair = roundel.add_process_set([0, 2])
        if not pair.included():
            return next(iter(DataLoader(range(9), 2))).tolist()
        loader = DataLoader(range(5), 2, process_set=pair)
        return [(batch.tolist(), loader.weight) for batch in loader]

    assert ranks(3).run(work) == [[([0, 1], 1), ([4], 2)], [2, 3], [([2, 3], 1), ([4], 0)]]


def test_ranks_that_disagree_are_told_what_differs(ranks):
    def work():
        rank = roundel.rank()
        for loader, words in [
            (DataLoader(range(8 + rank), 2), "rank 1: 9 samples"),
            (DataLoader(range(8), 2 + rank), "the global batch size differs"),
            (DataLoader(range(8), 2, shuffle=True, seed=rank), "the seed differs"),
            (DataLoader(range(8), 2, sampler=range(rank, 8, 2)), "order for all ranks together"),
        ]:
            with pytest.raises(MismatchError, match=words):
                list(loader)

    ranks(2).run(work)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one of"),
        ({"batch_size": 2, "global_batch_size": 4}, "exactly one of"),
        ({"global_batch_size": 0}, "must be 1 or more"),
        ({"batch_size": 2, "seed": -1}, "must not be negative"),
        ({"batch_size": 2, "stop": "never"}, "stop must be"),
        ({"batch_size": 2, "shuffle": True, "sampler": [0]}, "mutually exclusive"),
        ({"batch_size": 2, "sampler": data.DistributedSampler(range(4), 2, 0)}, "a second time"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(range(4), **options)


def test_an_option_that_could_not_take_effect_cannot_be_assigned():
    with pytest.raises(ValueError, match="collate_fn cannot be changed"):
        DataLoader(range(4), 2).collate_fn = list


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(alone):
    record(DataLoader(range(6), 2), 1, states := [])
    loader = DataLoader(range(7), 2)
    for state, words in (states[0][1], "6 samples.*7 samples"), ({"version": 2}, "upgrade"):
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(state)
    assert (loader.epoch, loader.position) == (0, 0)
    loader.load_state_dict(states[-1][1])  # Between epochs, the data set may change.
    assert loader.epoch == 1


def test_batches_move_to_the_device(alone):
    check_moving("meta")
    with torch.device("meta"):  # As a default device, it must not upset the loader.
        assert [x.device.type for x in DataLoader(range(2), 1)] == ["meta"] * 2
    assert check_moving(roundel.device()).tolist() == [3, 4, 5]
