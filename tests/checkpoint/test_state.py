"""A checkpoint keeps all that `state_dict()` holds, and loads wherever that would."""

import collections
import copy
import itertools
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import roundel
from roundel import checkpoint
from roundel.checkpoint import CheckpointError
from tests.support.sharded import Net, assert_same_weights, train

WRAPPED_VERSION_1 = Path(__file__).parent / "wrapped_v1"


def assert_equal(actual, expected):
    torch.testing.assert_close(
        list(actual.parameters()), list(expected.parameters()), rtol=0, atol=0
    )


class Lookahead(torch.optim.Optimizer):
    """Its two inner optimizers have groups of one size, and its slow weights are in a list."""

    def __init__(self, parameters, backwards=False):
        halves = [parameters[i::2][:: -1 if backwards else 1] for i in (0, 1)]
        self.inner = [torch.optim.Adam(half, 0.1) for half in halves]
        self.param_groups = [optimizer.param_groups[0] for optimizer in self.inner]
        self.fast = [*halves[0], *halves[1]]
        self.slow, self.steps = [p.detach().clone() for p in self.fast], 0

    def zero_grad(self):
        for optimizer in self.inner:
            optimizer.zero_grad()

    @torch.no_grad()
    def step(self):
        for optimizer in self.inner:
            optimizer.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.fast, strict=True) if self.steps % 2 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        inner = [optimizer.state_dict() for optimizer in self.inner]
        return {"inner": inner, "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, saved):
        for optimizer, state in zip(self.inner, saved["inner"], strict=True):
            optimizer.load_state_dict(state)
        self.slow, self.steps = saved["slow"], saved["steps"]


def test_inner_optimizers_pair_by_name_and_are_sharded_again(ranks, tmp_path):
    def resume(sharded):
        model = Net(sharded, seed=1)
        optimizer = Lookahead(list(model.parameters()), backwards=True)
        checkpoint.load(tmp_path, model, optimizer)
        checkpoint.save(tmp_path, model, optimizer)
        return model, optimizer

    optimizer = Lookahead(list((model := Net(False)).parameters()))
    train(model, optimizer, range(3))
    checkpoint.save(tmp_path, model, optimizer)
    ranks(3).run(lambda: resume(True) and None)
    train(*(resumed := resume(False)), [3, 4])
    train(model, optimizer, [3, 4])
    assert_same_weights(resumed[0], model, 0)


def test_everything_in_an_optimizers_state_dict_survives(tmp_path):
    options = {"dtype": torch.bfloat16, "device": torch.device("cpu"), "seen": {1, (2, "a")}}
    other = {"k": 5, 99: b"\0a", "last": collections.deque([1j], 3), "none": b""}

    def build(order):
        model, temperature = nn.Embedding(4, 2, sparse=True), nn.Parameter(torch.rand(()))
        named = [("table", model.weight), ("temperature", temperature)][::order]
        return model, temperature, torch.optim.SGD(named, 0.1, momentum=0.9)

    model, temperature, old = build(1)
    (model(torch.tensor([1])) * temperature).sum().backward()
    old.step()
    old.param_groups[0].update(options)
    old.state.update(other)
    old.register_state_dict_post_hook(lambda _, d: d | {"top": {0: 0.5}, "own": {temperature: 7}})
    checkpoint.save(tmp_path, model, old)

    (fresh, its_temperature, new), given = build(-1), {}
    new.register_load_state_dict_pre_hook(lambda _, saved: given.update(saved))
    checkpoint.load(tmp_path, fresh, new)
    assert new.param_groups[0].items() >= options.items()
    assert new.param_groups[0]["param_names"] == ["temperature", "table"]
    assert {key: new.state[key] for key in other} == other and new.state["last"].maxlen == 3
    assert given["top"] == {0: 0.5} and given["own"][its_temperature] == 7
    assert its_temperature == temperature
    torch.testing.assert_close(new.state[its_temperature], old.state[temperature])
    torch.testing.assert_close(new.state[fresh.weight], old.state[model.weight])


class Own(nn.Module):
    """It has a submodule called `module`, and both have a `weight`."""

    def __init__(self, wrap):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.module = wrap(nn.Linear(2, 2))


def wrapped(seed, wrappers):
    choose = random.Random(seed)

    def wrap(module):
        for wrapper in choose.sample(wrappers, choose.randint(0, len(wrappers))):
            module = wrapper(module)
        return module

    torch.manual_seed(seed)
    model = wrap(nn.Sequential(wrap(Own(wrap)), wrap(nn.BatchNorm1d(2))))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def assert_loads(path, target, source):
    checkpoint.load(path, *target)
    assert_equal(target[0], source[0])
    torch.testing.assert_close(*(x[1].state_dict()["state"] for x in (target, source)))


WRAPPERS = [
    lambda module: torch.compile(module, backend="eager"),
    lambda module: roundel.nn.DataParallel(module, ["cpu"]),
    checkpoint_wrapper,
]


def test_wrappers_come_and_go_at_any_depth(tmp_path):
    models = [wrapped(seed, WRAPPERS) for seed in range(12)] + [wrapped(12, [])]
    for source, target in itertools.pairwise(models):
        checkpoint.save(tmp_path, *source)
        assert_loads(tmp_path, target, source)
        nn.init.normal_(next(target[0].parameters()))


def test_version_1_loads_across_wrappers():
    """Release 0.1.0 saved `wrapped(5, WRAPPERS)`. Never write it again."""
    for seed, wrappers in [(5, WRAPPERS), (1, []), (2, WRAPPERS)]:
        nn.init.zeros_(next((target := wrapped(seed, wrappers))[0].parameters()))
        assert_loads(WRAPPED_VERSION_1, target, wrapped(5, []))


def test_distributed_data_parallel_is_a_wrapper_and_a_users_module_is_not(ranks, tmp_path):
    def work():
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        checkpoint.save(tmp_path, model := nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))
        torch.distributed.destroy_process_group()
        checkpoint.load(tmp_path, plain := nn.Linear(2, 2))
        assert_equal(plain, model)

    ranks(1).run(work)
    with pytest.raises(CheckpointError, match=r'It lacks "module\.bias"'):
        checkpoint.load(tmp_path, nn.ModuleDict({"module": nn.Linear(2, 2)}))


def test_lazy_modules_load_and_nothing_lasting_is_an_inference_tensor(tmp_path):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, lazy)]

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(3))[0].sum().backward()
        optimizer.step()

    step(model, optimizers[0])
    with torch.inference_mode():
        checkpoint.save(tmp_path, model, optimizers[0], extra=torch.ones(1))
        assert not checkpoint.load(tmp_path, lazy, optimizers[1]).is_inference()
        checkpoint.load(tmp_path, for_inference := copy.deepcopy(model))
    assert_equal(for_inference, model)
    step(model, optimizers[0])
    step(lazy, optimizers[1])
    assert_equal(lazy, model)


class Upgraded(nn.Module):
    """Takes what an `nn.Linear` has saved."""

    _version = 2

    def __init__(self, outputs):
        super().__init__()
        self.kernel = nn.Parameter(torch.zeros(3, outputs))
        self.bias = nn.Parameter(torch.zeros(2))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[prefix + "kernel"] = state.pop(prefix + "weight").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_load_hooks_may_rename_and_reshape(tmp_path):
    checkpoint.save(tmp_path, nn.Sequential(old := nn.Linear(3, 2)))
    checkpoint.load(tmp_path, WRAPPERS[1](nn.Sequential(WRAPPERS[0](new := Upgraded(2)))))
    assert torch.equal(new.kernel, old.weight.T)

    def shorten(module, state, prefix, *_):
        state.update({key: value[:1] for key, value in state.items()})

    (short := nn.Sequential(nn.Linear(3, 1))).register_load_state_dict_pre_hook(shorten)
    checkpoint.load(tmp_path, short)
    assert torch.equal(short[0].weight, old.weight[:1])

    with pytest.raises(CheckpointError, match=r"size mismatch for 0\.kernel"):
        checkpoint.load(tmp_path, nn.Sequential(misfit := Upgraded(5)))
    assert not misfit.bias.any()


def test_optimizer_state_follows_a_parameter_that_a_load_hook_renames(tmp_path):
    def rename(module, state, *_):
        for key in [key for key in state if key.startswith("old")]:
            state[key.replace("old", "new")] = state.pop(key)

    old, new = (nn.ModuleDict({name: Own(lambda x: x)}) for name in ("old", "new"))
    new.register_load_state_dict_pre_hook(rename)
    optimizer = torch.optim.Adam(old.parameters())
    sum(parameter.square().sum() for parameter in old.parameters()).backward()
    optimizer.step()
    checkpoint.save(tmp_path, old, optimizer)

    before = copy.deepcopy(new)
    with pytest.raises(CheckpointError, match="the one given is SGD"):
        checkpoint.load(tmp_path, new, torch.optim.SGD(new.parameters()))
    assert_equal(new, before)
    checkpoint.load(tmp_path, new, other := torch.optim.Adam(list(new.parameters())[::-1]))
    for saved, loaded in zip(old.parameters(), new.parameters(), strict=True):
        torch.testing.assert_close(other.state[loaded], optimizer.state[saved], rtol=0, atol=0)
