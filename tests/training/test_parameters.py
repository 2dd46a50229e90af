"""Parameters that move between optimizers, are replaced or added, or are listed in other orders."""

import gc
import random
from functools import partial

import pytest
import torch
from torch import nn

import horovod.torch as hvd
import roundel
from tests.support.training import (
    Net,
    OneProcess,
    Rank,
    assert_same_bits,
    equals_one_process,
    loss_of,
    snapshot,
    train,
)


@pytest.mark.parametrize("op", ["average", "sum"])
def test_random_moves_replacements_and_additions(ranks, op):
    def run(who, seed):
        dice = random.Random(seed)

        def new(value=None):
            # What is added has this rank's own values, and must get the first rank's.
            own = torch.full([dice.choice([1, 3, 17])], dice.random() + who.ranks[0]).double()
            return nn.Parameter(own if value is None else value.detach().clone())

        sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.5)
        wrap = partial(who.wrap, op=op, bucket_bytes=dice.choice([1, 10**6]), check_every=3)
        optimizers = [wrap(sgd([new(), new()])) for _ in range(3)]
        for _ in range(8):
            source, target = dice.sample(optimizers, 2)
            held = source.param_groups[0]["params"]
            match dice.randrange(7):
                case 0 if len(held) > 1:
                    target.add_param_group({"params": [held.pop()]})
                case 1 if len(held) > 1:
                    target.param_groups[0]["params"].append(held.pop())
                case 2:
                    held[:] = [new(p) for p in held]
                case 3:
                    held.append(new())
                case 4:
                    target.add_param_group({"params": [new()], "lr": 0.01})
                case 5:
                    optimizers[optimizers.index(source)] = wrap(sgd(list(held)))
                    del source
                    gc.collect(0)
            everything = [p for o in optimizers for g in o.param_groups for p in g["params"]]
            for optimizer in optimizers:
                optimizer.zero_grad()
            joined = who.total if op == "sum" else who.mean
            joined(lambda r, ps=everything: sum((p * (r + 1)).sin().sum() for p in ps)).backward()
            nn.utils.clip_grad_norm_(everything, 1.0)
            for optimizer in optimizers:
                optimizer.step()
        return [p.detach() for p in everything]

    equals_one_process(ranks(3), lambda who: [run(who, seed) for seed in range(8)])


def test_a_parameter_that_comes_after_the_forward_pass_with_other_values_is_an_error(ranks):
    def work():
        old, new = nn.Parameter(torch.ones(1)), nn.Parameter(torch.full([1], 1.0 + roundel.rank()))
        optimizer = Rank().wrap(torch.optim.SGD([old], 0.1))
        for _ in range(3):
            old.sum().backward()
            optimizer.step()
        optimizer.param_groups[0]["params"].append(new)
        loss = (old + new).square().sum()
        optimizer.zero_grad()
        loss.backward()
        with pytest.raises(
            roundel.MismatchError, match=r"(?s)step 3.*parameter 1.*broadcast_param"
        ):
            optimizer.step()

    ranks(2).run(work)


def test_a_group_that_only_one_rank_adds_is_named(ranks):
    def work():
        model, who = Net(), Rank()
        optimizer = who.wrap(torch.optim.SGD(model.body.parameters(), 0.1), model)
        with pytest.raises(roundel.MismatchError, match=r'"head\.bias" differs'):
            if roundel.rank():
                optimizer.add_param_group({"params": [model.head.bias]})
            train(who, model, optimizer, 1)

    ranks(2).run(work)


def test_copying_equal_values_leaves_a_forward_pass_usable(ranks):
    def loop(who):
        model = Net()
        loss = who.mean(partial(loss_of, model, 0))
        optimizer = who.wrap(torch.optim.SGD(model.body.parameters(), 0.1), model)
        optimizer.add_param_group({"params": model.head.parameters()})
        loss.backward()
        return snapshot(model, optimizer)

    equals_one_process(ranks(2), loop)


def test_an_optimizer_with_another_op_is_forgotten_once_it_is_discarded(ranks):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        who.wrap(torch.optim.SGD(model.head.parameters(), 0.1), op="sum")
        return train(who, model, optimizer, 2)

    equals_one_process(ranks(2), loop)


@pytest.mark.parametrize("names", ["model", "param_names", "horovod"])
def test_state_pairs_by_name_when_ranks_list_parameters_in_other_orders(ranks, names):
    def start(rank, wrapped=True):
        torch.manual_seed(0)
        made = [(name, nn.Parameter(torch.randn(3).double())) for name in "abcd"]
        random.Random(rank).shuffle(made)
        model = nn.ParameterDict()
        for name, parameter in made:
            model[name] = parameter
        given = made if names == "param_names" else [p for _, p in made]
        optimizer = torch.optim.Adam(given, 0.1)
        if wrapped and names == "horovod":
            hvd.DistributedOptimizer(optimizer, made, op=hvd.Sum, groups=2)
        elif wrapped:
            Rank(bucket_bytes=30).wrap(optimizer, model if names == "model" else None, op="sum")
        return model, optimizer

    def step(model, optimizer, members):
        optimizer.zero_grad()
        terms = [(model[n] * (r + ord(n))).sin().sum() for n in "abcd" for r in members]
        sum(terms).backward()
        optimizer.step()

    def result(model, optimizer):
        return {name: (p.detach(), optimizer.state[p]) for name, p in model.items()}

    def work():
        model, optimizer = start(rank := roundel.rank())
        for _ in range(3 - rank):
            step(model, optimizer, [rank])
        roundel.join()
        step(model, optimizer, [rank])
        return result(model, optimizer)

    model, optimizer = start(0, wrapped=False)
    for members in [0, 1, 2], [0, 1], [0], [0, 1, 2]:
        step(model, optimizer, members)
    assert_same_bits(results := ranks(3).run(work))
    torch.testing.assert_close(results[0], result(model, optimizer))


def test_groups_in_another_order_keep_their_own_options(ranks):
    def work():
        model, rank = Net(), roundel.rank()
        groups = [
            {"params": list(model.head.named_parameters("head")), "lr": 0.1 + rank},
            {"params": list(model.body.named_parameters("body")), "lr": 0.2 + rank},
        ]
        optimizer = torch.optim.SGD(groups[:: -1 if rank else 1])
        roundel.broadcast_optimizer_state(optimizer)
        return [(group["param_names"][0], group["lr"]) for group in optimizer.param_groups]

    expected = [("head.weight", 0.1), ("body.0.weight", 0.2)]
    assert ranks(2).run(work) == [expected, expected[::-1]]


class Lookahead(torch.optim.Optimizer):
    """Has an inner optimizer, a top-level key of its own, and an entry of no parameter."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.01)
        super().__init__(self.inner.param_groups, {"kind": torch.float32})
        self.clock = 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.clock += 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", p.to(self.param_groups[0]["kind"], copy=True))
            if (self.clock + self.state["calls"]) % 4 == 0:
                p.copy_(slow.lerp_(p.to(slow.dtype), 0.5))

    def state_dict(self):
        return super().state_dict() | {"clock": self.clock, "inner": self.inner.state_dict()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.load_state_dict(saved["inner"])
        self.clock, self.inner.param_groups = saved["clock"], self.param_groups


@pytest.mark.parametrize("how", ["broadcast", "join", "elastic"])
def test_all_that_state_dict_holds_survives(ranks, how):
    def work():
        model, who, rank = Net(), Rank(), roundel.rank()
        optimizer = Lookahead(list(model.parameters())[:: -1 if rank else 1])
        if how == "join":
            who.wrap(optimizer, model)
        if rank == 0:
            train(who, model, optimizer, 3)
        if how != "join":
            state = roundel.elastic.TorchState(model, optimizer)
        with torch.inference_mode():
            if how == "elastic":
                state.sync()
            elif how == "join":
                roundel.join()
            else:
                hvd.broadcast_optimizer_state(optimizer, 0, model)
        if how == "broadcast":
            roundel.broadcast_parameters(model)
        who.wrap(optimizer, model)
        if how == "elastic":
            state.commit()
            train(who, model, optimizer, 1)
            state.restore()
        assert optimizer.state[model.head.bias]["slow"].dtype == torch.float32
        return train(who, model, optimizer, 3)["weights"], optimizer.clock

    model = Net()
    train(OneProcess(1), model, optimizer := Lookahead(model.parameters()), 3)
    expected = train(OneProcess(2), model, optimizer, 3)["weights"], 6
    torch.testing.assert_close(ranks(2).run(work), [expected] * 2)


def test_a_wrapper_that_shares_its_groups_goes_on_sharing_them(ranks):
    class Delegating(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, saved):
            self.inner.load_state_dict(saved)

    def work():
        rates = [0.1 + roundel.rank(), 0.2, torch.tensor(0.25 + roundel.rank())]
        groups = zip([[], Net().parameters(), []], rates, strict=True)
        outer = Delegating(torch.optim.SGD([{"params": p, "lr": lr} for p, lr in groups]))
        roundel.broadcast_optimizer_state(outer)
        outer.param_groups[1]["lr"] = 0.5
        rates[2] *= 3
        return [group["lr"] for group in outer.inner.param_groups]

    assert ranks(2).run(work) == [[0.1, 0.5, 0.75]] * 2


def test_what_comes_with_an_added_group_is_copied_or_reduced(ranks):
    def loop(who):
        model = Net()
        optimizer = who.wrap(torch.optim.SGD(model.body.parameters(), 0.1), model)
        who.mean(partial(loss_of, model, 0)).backward()
        optimizer.add_param_group({"params": model.head.parameters()})  # They have gradients.
        optimizer.step()
        torch.manual_seed(who.ranks[0])
        model.body.append(nn.Linear(7, 7).double())
        model.body[-1].weight.requires_grad_(False)
        optimizer.add_param_group({"params": [model.body[-1].bias]})
        return train(who, model, optimizer, 2)

    equals_one_process(ranks(2), loop)


def test_elastic_state_covers_added_groups_and_parameters_of_no_model(ranks):
    def start(who):
        model, gain = Net(), nn.Parameter(torch.ones(1).double())
        model.body.requires_grad_(False)
        optimizer = who.wrap(torch.optim.Adam([*model.head.parameters(), gain], 0.01), model)
        return model, gain, optimizer

    def grow(model, optimizer):
        optimizer.add_param_group({"params": model.body.requires_grad_().parameters(), "lr": 0.1})

    def step(who, model, gain, optimizer):
        optimizer.zero_grad()
        (who.mean(partial(loss_of, model, 0)) * gain).sum().backward()
        optimizer.step()
        return snapshot(model, optimizer), gain.detach()

    def work():
        model, gain, optimizer = start(who := Rank())
        state = roundel.elastic.TorchState(model, optimizer)
        for _ in range(2):  # The first time is rolled back.
            state.restore()
            step(who, model, gain, optimizer)
            grow(model, optimizer)
            step(who, model, gain, optimizer)
        if roundel.rank():  # As a new worker would be.
            state.restore()
        state.sync()
        return step(who, model, gain, optimizer)

    model, gain, optimizer = start(who := OneProcess(2))
    step(who, model, gain, optimizer)
    grow(model, optimizer)
    step(who, model, gain, optimizer)
    torch.testing.assert_close(ranks(2).run(work), [step(who, model, gain, optimizer)] * 2)


def test_join_copies_a_schedule_and_a_scaler_and_says_so_otherwise(ranks):
    def run(who, counts, join):
        model = Net().float()
        optimizer = who.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for _ in range(2):
            for step in range(counts):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, step, 0)).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
            join(schedule, scaler)
        return snapshot(model, optimizer)["weights"], schedule.last_epoch, scaler.get_scale()

    def work():
        with pytest.raises(TypeError, match="state_dict"):
            roundel.join(state=[3])
        counts = 5 - 2 * roundel.rank()
        with pytest.raises(roundel.MismatchError, match=r"join\(state=\[scheduler\]\)"):
            run(Rank(), counts, lambda _, scaler: roundel.join(state=scaler))
        return run(Rank(), counts, lambda *state: roundel.join(state=state))

    torch.testing.assert_close(ranks(2).run(work), [run(OneProcess(1), 5, lambda *_: None)] * 2)
