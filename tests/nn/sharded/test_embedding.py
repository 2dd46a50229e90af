"""`ShardedEmbedding` against `nn.Embedding`, alone and tied to a classifier."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import roundel
from roundel.nn import ShardedClassifier, ShardedEmbedding
from tests.support.sharded import assert_close, check_embedding, own_rows


@pytest.mark.parametrize("size", [1, 3])
def test_random_tables_and_batches(ranks, size):
    def work():
        for seed in range(20):
            draw = random.Random(seed)
            words, rows = draw.choice([1, 2, 7, 101]), [draw.choice([0, 1, 9]) for _ in range(size)]
            check_embedding(words, rows, draw.choice([None, 0, -1]), seed)

    ranks(size, slot_bytes=256).run(work)


@pytest.mark.parametrize(("hosts", "spread"), [(3, roundel.global_process_set), ("aabb", "host")])
def test_a_tied_pair_trains_and_loads_as_the_dense_one(ranks, tmp_path, hosts, spread):
    def build(seed):
        torch.manual_seed(seed)
        options = {"process_set": spread, "dtype": torch.float64}
        pair = ShardedEmbedding(13, 5, 4, **options), ShardedClassifier(5, 13, **options)
        pair[1].weight = pair[0].weight
        return nn.ModuleList([*pair, nn.Linear(5, 5, dtype=torch.float64)])

    def work():
        embedding, head, middle = model = build(0)
        table, dense = embedding.to_embedding(), build(0)[2]
        reference = torch.optim.SGD([table.weight, *dense.parameters()], 0.3)
        optimizer = roundel.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.3), model)
        mine = own_rows([5, 0, 7] if hosts == 3 else [5, 0, 4, 3])
        for ids, labels in torch.randint(13, (3, 2, 12)):
            head(middle(embedding(ids[mine])), labels[mine]).backward()
            functional.cross_entropy(dense(table(ids)) @ table.weight.T, labels).backward()
            for stepper in (optimizer, reference):
                stepper.step()
                stepper.zero_grad()
        assert_close(middle.weight, dense.weight)
        roundel.checkpoint.save(tmp_path, model)
        roundel.checkpoint.load(tmp_path, fresh := build(1))
        assert fresh[0].weight is fresh[1].weight
        assert_close(fresh[1].to_linear().weight, table.weight)

    ranks(hosts).run(work)


def test_a_seed_gives_one_normal_table_on_any_number_of_ranks(ranks):
    def work():
        torch.manual_seed(0)
        return ShardedEmbedding(1001, 600, padding_idx=-2).to_embedding().weight.detach()

    (whole,) = ranks(1).run(work)
    assert all(torch.equal(table, whole) for table in ranks(3).run(work))
    assert not whole[999].any() and abs(whole.std() - 1) < 0.01 and whole.max() > 4


def test_mistakes_are_named_on_every_rank(ranks):
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    def work():
        embedding, good = ShardedEmbedding(7, 3), torch.tensor([0, 6])
        for bad, message in [
            (torch.tensor([7]), "rank 1: the id 7 is out of range .* from 0 to 6"),
            (torch.tensor([-100]), "rank 1: the id -100 is out of range"),
            (good.float(), "rank 1: ids must be a tensor of integers"),
            ([1], "rank 1: ids must be a tensor of integers, not list"),
        ]:
            with pytest.raises(ValueError, match=message):
                embedding(bad if roundel.rank() == 1 else good)
        assert embedding(good.int()).shape == (2, 3)
        with pytest.raises(TypeError, match="no forward"):
            ShardedEmbedding.from_embedding(Scaled(7, 3))
        with pytest.raises(ValueError, match="does not support max_norm"):
            ShardedEmbedding.from_embedding(nn.Embedding(7, 3, max_norm=1))
        with pytest.raises(ValueError, match="padding_idx 7 is out of range"):
            ShardedEmbedding(7, 3, 7)
        sets = [roundel.add_process_set(members) for members in ([0, 2], [1, 3])]
        head = ShardedClassifier(3, 8, process_set=sets[roundel.rank() % 2])
        with pytest.raises(ValueError, match="the same process_set"):
            head.weight = ShardedEmbedding(8, 3, process_set="host").weight

    ranks("aabb").run(work)
