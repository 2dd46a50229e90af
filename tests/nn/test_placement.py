import copy
import itertools
import pickle
import random

import pytest
import torch
from torch import nn

from roundel.nn import DataParallel, place, placement_report
from roundel.nn._placement.report import Copy, ModulePlacement
from tests.support.fake_gpus import GPUS
from tests.support.modules import Call, Residual, chain, check_training


def test_any_placement_computes_what_one_device_does(topology):
    topology.broken = {("cuda:0", "cuda:2")}
    chance, model = random.Random(0), Residual()
    names = [name for name, _ in model.named_modules()]
    for _ in range(30):
        devices = {name: chance.choice(GPUS) for name in ["", *chance.sample(names, 4)]}
        place(model, devices).zero_grad()
        check_training(model, Residual(), torch.randn(4, 3))
        for name, parameter in model.named_parameters():
            owner = max((n for n in devices if not n or name.startswith(n + ".")), key=len)
            assert parameter.device == devices[owner]


def test_tensors_go_straight_through_a_sequential(topology):
    model = place(chain(4), {"0": 0, "1": 1, "2": 1, "3": 2})
    topology.copies.clear()
    assert model(torch.ones(2, 3)).device == GPUS[0]
    hops = ["cpu", "cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert topology.copies == list(itertools.pairwise(hops))


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(topology):
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 3), torch.ones(1, 3)])
    moved = place(nn.Identity(), {"": 1})(packed)
    assert moved.data.device == GPUS[1] and moved.batch_sizes is packed.batch_sizes


def test_a_placed_model_can_be_copied_and_pickled():
    model = place(chain(), {"1": "meta", "2": "meta", "": "meta"})
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(torch.ones(2, 3)).is_meta


def test_mistakes_are_refused_before_anything_moves(topology):
    model = Residual()
    model.blocks[1].weight = model.stem[2][0].weight
    model.again = nn.ModuleList([model.stem[1]])
    for devices, message in [
        ({"stem": 0, "block": 1}, "no submodule 'block'. Did you mean 'blocks'"),
        ({"stem": 0, "blocks": 7}, "the device of 'blocks' is 7, but this process sees 3 GPUs"),
        ({"stem": 0}, "'stem.2.0.weight' and 'blocks.1.weight' are one tensor"),
        ({"stem.1": 0}, "'stem.1' and 'again.0' are one module"),
    ]:
        with pytest.raises(ValueError, match=message):
            place(model, devices)
    assert not topology.copies


def test_the_report_shows_devices_and_copies_whoever_makes_them():
    def forward(self, x):
        y = self.body(x)
        return y + x.to("meta") + torch.empty(2, 3, device="meta").copy_(x) + x[0, 0].item()

    model = Call(
        forward, body=place(chain(2), {"0": "cpu", "1": "meta", "": "meta"}), idle=chain(1)
    )
    report = placement_report(model, x=torch.ones(2, 3))
    cpu, meta = ("cpu",), ("meta",)
    assert report.modules == (
        ModulePlacement("", "Call", (), cpu, meta),
        ModulePlacement("body", "Sequential", (), cpu, meta),
        ModulePlacement("body.0", "Linear", cpu, cpu, cpu),
        ModulePlacement("body.1", "Linear", meta, meta, meta),
        ModulePlacement("idle.0", "Linear", cpu),
    )
    assert report.copies == tuple(Copy(name, "cpu", "meta", 24) for name in ("body.1", "", ""))
    assert str(report).splitlines()[-6:] == [
        "idle.0   Linear      cpu      -       -",
        "",
        "copy in  from  to    times  bytes each",
        "body.1   cpu   meta  1      24",
        "(model)  cpu   meta  2      24",
        "3 copies, 72 bytes.",
    ]


def test_the_report_sees_into_replicas():
    model = DataParallel(Call(lambda _, x: x + 0 * x.to("meta").numel()), ["cpu", "cpu"])
    copies = placement_report(model, torch.ones(3)).copies
    assert sorted((c.module, c.nbytes) for c in copies) == [("module", 4), ("module", 8)]


def test_a_failed_report_leaves_nothing_behind():
    model = chain()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        placement_report(model, torch.ones(2, 4))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not torch._C._len_torch_dispatch_stack()
    assert str(placement_report(model, torch.ones(3))).endswith("No copies between devices.")
