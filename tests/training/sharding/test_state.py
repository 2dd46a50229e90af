"""Saving and loading a sharded optimizer: as parts, as a whole, and in checkpoints."""

import copy
import io

import pytest
import torch
from torch import optim

import roundel
from roundel import checkpoint
from tests.support.optimizer_shards import Model, Normalized, adamw, outcome, train, wrap
from tests.support.training import assert_same_bits, submitted

KINDS = {
    "masters": (lambda: Model(torch.bfloat16), adamw, {"master_weights": True}),
    "whole tensors": (Model, lambda model: optim.Adafactor(model.parameters()), {}),
    "sparse": (lambda: Model(sparse=True), lambda model: optim.SGD(model.parameters(), 1, 0.9), {}),
}


def build(kind="masters", **options):
    make_model, make, more = KINDS[kind]
    return (model := make_model()), wrap(make(model), model, **more, **options)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_checkpoint_loads_on_any_ranks_sharded_or_not(ranks, tmp_path):
    def save(kind, options):
        train(*(pair := build(kind, **options)), 2)
        with submitted() as names:
            checkpoint.save(tmp_path / kind, *pair)
        assert not any("full_state_dict" in str(name) for name in names)
        return outcome(*pair)

    def load(kind, options):
        checkpoint.load(tmp_path / kind, *(pair := build(kind, **options)))
        found = copy.deepcopy(outcome(*pair))
        train(*pair, 1, first=2)
        return found, outcome(*pair)

    job = ranks("aab")
    choices = [
        {"shard": "gradients"},
        {"shard": "state", "shard_within": "host"},
        {"shard": "state"},
    ]
    saved = {kind: job.run(save, kind, each)[0] for kind, each in zip(KINDS, choices, strict=True)}
    sizes = [file.stat().st_size for file in sorted(tmp_path.glob("masters/*.safetensors"))]
    assert len(sizes) == 3 and min(sizes) > sum(sizes) / 5
    job = ranks(2)
    for kind in KINDS:
        results = job.run(load, kind, {}) + job.run(load, kind, {"shard": "state"})
        assert_same_bits([saved[kind], *(found for found, _ in results)])
        torch.testing.assert_close(results[2][1], results[0][1])
    make_model, make, _ = KINDS["whole tensors"]
    checkpoint.load(tmp_path / "whole tensors", model := make_model(), plain := make(model))
    assert_same_bits([saved["whole tensors"], outcome(model, plain)])
    saved = job.run(save, "masters", {})[0]
    assert_same_bits([saved, ranks(4).run(load, "masters", {"shard": "gradients"})[3][0]])


def test_a_part_is_made_alone_and_loads_only_where_it_belongs(ranks):
    def work():
        train(*(pair := build(shard="gradients")), 2)
        with submitted() as names:
            part = through_a_file(pair[1].state_dict())
        assert not names
        model, optimizer = build(shard="state")
        model.load_state_dict(pair[0].state_dict())
        optimizer.load_state_dict(part)
        for each in pair, (model, optimizer):
            train(*each, 1, first=2)
        assert_same_bits([outcome(*pair), outcome(model, optimizer)])

        first = roundel.broadcast_object(part)
        with pytest.raises(ValueError, match=r"only part 0 of 2 .* needs the whole"):
            build()[1].load_state_dict(first)
        with pytest.raises(ValueError, match="parameter groups"):
            adamw(model).load_state_dict(first)
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            copy.deepcopy(optimizer)
        if roundel.rank():
            with pytest.raises(ValueError, match=r"holds part 1 of 2.*full_state_dict"):
                optimizer.load_state_dict(first)
        else:
            optimizer.load_state_dict(first)
        with pytest.raises(roundel.MismatchError, match="rank 0 holds only its part"):
            roundel.broadcast_optimizer_state(optimizer)
        with pytest.raises(roundel.MismatchError, match="count of steps and loads"):
            train(model, optimizer, 1)

    ranks(2).run(work)


def test_the_whole_state_loads_anywhere_and_from_one_rank(ranks):
    def work():
        train(*(pair := build(shard="state")), 2)
        whole = pair[1].full_state_dict(root_rank=1)
        assert (whole is None) == (roundel.rank() != 1)
        for shard in None, "gradients":
            model, optimizer = build(shard=shard, compression=roundel.Compression.int8)
            model.load_state_dict(pair[0].state_dict())
            if whole:
                optimizer.load_state_dict(through_a_file(whole))
                optimizer.param_groups[0]["lr"] = 0.5
            for _ in range(2):
                roundel.broadcast_optimizer_state(optimizer, 1)
                assert_same_bits([outcome(*pair), outcome(model, optimizer)])
            assert optimizer.param_groups[0]["lr"] == 0.5
            train(model, optimizer, 1)
        with pytest.raises(ValueError, match="root_rank is 3"):
            optimizer.full_state_dict(3)

    ranks(3).run(work)


def test_a_part_does_not_serve_in_a_job_of_another_size(ranks, tmp_path):
    def begin():
        train(*(pair := build(shard="state")), 1)
        checkpoint.save(tmp_path / "saved", *pair)
        roundel._kept = pair
        return outcome(*pair)

    def go_on():
        pair = vars(roundel).pop("_kept")
        with pytest.raises(RuntimeError, match=r"of 3 .* of 2.*checkpoint.load"):
            pair[1].full_state_dict()
        checkpoint.load(tmp_path / "saved", *pair)
        return outcome(*pair)

    job = ranks(3)
    saved = job.run(begin)
    job.run(lambda: roundel.rank() == 2 and vars(roundel).pop("_kept") and None)
    assert_same_bits(saved + ranks(2).run(go_on))


def test_wrapping_again_keeps_the_part(ranks):
    def work():
        expected, (model, optimizer) = build(), build()
        train(*expected, 3)
        for first, shard in enumerate([None, "state", "gradients"]):
            train(model, wrap(optimizer, model, shard=shard), 1, first)
        assert_same_bits([outcome(*expected), outcome(model, optimizer)])
        with pytest.raises(ValueError, match="wrapped again only with shard="):
            wrap(optimizer, model)

    ranks(2).run(work)


class Twice(Normalized):
    def step(self, closure=None):
        return closure(), closure()


class Around(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters := list(parameters))
        self.inner = optim.SGD(parameters)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (optim.LBFGS, {"shard": "state"}, "LBFGS cannot be sharded.*all parameters at once"),
        (Around, {"shard": "gradients"}, "Around cannot be sharded.*holds another"),
        (optim.SGD, {"shard": True}, 'must be "state" or "gradients", not True'),
        (optim.SGD, {"shard": "state", "shard_within": "node"}, "ProcessSet or"),
        (optim.SGD, {"shard_within": "host"}, "needs shard="),
        (optim.SGD, {"shard": "state", "op": roundel.Adasum}, "Adasum cannot be sharded"),
    ],
)
def test_what_cannot_be_sharded_is_refused(alone, kind, options, words):
    optimizer = kind((model := Model()).parameters())
    with pytest.raises(ValueError, match=words):
        wrap(optimizer, model, **options)
    assert type(optimizer) is kind


def test_mistakes_get_errors(ranks):
    def work():
        optimizer = wrap(adamw(model := Model()), model, shard="gradients")
        model.loss(0).backward()
        grad = model.table.weight.grad
        assert grad.shape == (101, 24) and "table.weight" in repr(grad)
        for use in [torch.sum, torch.flatten, torch.zeros(101, 24).add_, lambda g: g.norm(dim=0)]:
            with pytest.raises(RuntimeError, match=r"roundel\.nn\.clip_grad_norm_"):
                use(grad)
        with optimizer.no_sync():
            model.loss(1).backward()
        with pytest.raises(RuntimeError, match=r"Call optimizer\.synchronize\(\)"):
            roundel.nn.clip_grad_norm_(model.parameters(), 1)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        roundel.keep_local(model.scale)
        with pytest.raises(ValueError, match='"scale" became rank-local'):
            optimizer.full_state_dict()

        model = Model()
        first = wrap(optim.SGD(model.body.parameters()), model, shard="gradients")
        _second = wrap(adamw(model), model, shard="gradients")
        model.loss(0).backward()
        with pytest.raises(ValueError, match="divided for another optimizer"):
            first.step()

        optimizer = wrap(Twice((model := Model()).parameters()), model, shard="state")
        with pytest.raises(RuntimeError, match="calls its closure twice"):
            optimizer.step(lambda: model.loss(0).backward())
        assert model.table.weight.shape == (101, 24)

        model = Model()
        optimizer = wrap(adamw(model), model, shard=["state", None][roundel.rank()])
        with pytest.raises(roundel.MismatchError, match="values of shard"):
            model.loss(0).backward()

    ranks(2).run(work)


def test_a_norm_on_one_rank_alone_is_an_error(fresh_ranks):
    def work():
        optimizer = wrap(adamw(model := Model()), model, shard="gradients")
        model.loss(0).backward()
        with pytest.raises(roundel.DeadlockError, match="the norms of sharded gradients"):
            model.scale.grad.norm() if roundel.rank() else optimizer.step()

    fresh_ranks(2).run(work)
