import copy
import dataclasses
import threading
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundel
from roundel.nn import DataParallel, SyncBatchNorm, data_parallel
from tests.support.batch_norm import check_split, close, randomized
from tests.support.fake_gpus import GPUS
from tests.support.modules import Call, Net, check_training, two_branches

convert = SyncBatchNorm.convert_sync_batchnorm


@pytest.mark.parametrize("replicas", [1, 2, 4])
@pytest.mark.parametrize("rows", [0, 1, 5, 8])
def test_it_equals_the_plain_module(replicas, rows):
    check_training(
        DataParallel(Net(), ["cpu"] * replicas), Net(), torch.randn(rows, 3), negate=True
    )


def test_around_one_layer_along_another_axis_and_as_a_function():
    x, layer = torch.randn(4, 5, 3), nn.GRU(3, 2)
    for actual in (
        DataParallel(layer, ["cpu", "cpu"], dim=1)(x),
        data_parallel(layer, x, ["cpu"] * 3, dim=1),
    ):
        torch.testing.assert_close(actual, layer(x))
    x = torch.randn(5, 3)
    actual = data_parallel(Net(), (x.clone(),), ["cpu", "cpu"], module_kwargs={"negate": True})
    torch.testing.assert_close(actual, -Net()(x))


def test_it_stands_in_for_pytorchs():
    model = DataParallel(Net())
    assert isinstance(model, nn.DataParallel) and model.device_ids == [torch.device("cpu")]
    assert list(model.state_dict()) == list(nn.DataParallel(Net()).state_dict())
    assert copy.deepcopy(model)(torch.ones(2, 3)).shape == (2, 3)
    with pytest.raises(AttributeError, match=r"use \.module\.first"):
        _ = model.first


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("make", [torch.jit.script, nn.utils.parametrizations.weight_norm])
def test_scripted_and_parametrized_modules(make):
    def build():
        return make(randomized(nn.Linear(3, 2)))

    check_training(DataParallel(build(), ["cpu", "cpu"]), build(), torch.randn(5, 3))


def test_structures_are_split_and_joined():
    Pair = namedtuple("Pair", "left right")

    @dataclasses.dataclass(frozen=True)
    class Result:
        pair: Pair
        loss: torch.Tensor
        note: str | None

    def forward(_, batch, scale):
        assert len(batch["x"][0]) < 5 and batch["words"].pop() == "a"
        return Result(Pair(batch["x"][0] * scale, None), batch["x"][0].sum(), "same")

    x = torch.arange(5.0)
    model = DataParallel(Call(forward), ["cpu", "cpu"])
    result = model(UserDict(x=[x], words=["a"]), scale=torch.tensor(2))
    assert result.pair.left.equal(2 * x) and result.pair.right is None
    assert result.loss.tolist() == [3, 7] and result.note == "same"


def test_replicas_inherit_the_callers_modes():
    def forward(self, x):
        return self.layer(x), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    model, x = DataParallel(Call(forward, layer=nn.Linear(2, 2)), ["cpu", "cpu"]), torch.ones(4, 2)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        y, *modes = model(x)
    assert y.dtype == torch.float16 and modes == [False, False]
    with torch.inference_mode():
        assert model(x)[1:] == (False, True)


def test_only_the_first_replica_updates_buffers():
    layer = nn.BatchNorm1d(1, momentum=1.0)
    DataParallel(layer, ["cpu", "cpu"])(torch.tensor([[1.0], [3.0], [50.0], [70.0]]))
    assert layer.running_mean == 2 and layer.num_batches_tracked == 1


def looped():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    ("forward", "argument", "message"),
    [
        (
            None,
            torch.ones(1, 3),
            r"args\[0\], of shape \(5, 3\): 2\n  args\[1\], of shape \(1, 3\): 1",
        ),
        (None, looped(), "contains itself"),
        (lambda _, x, y: {"n": len(x)}, 0, r"join output\['n'\].\n  replica 0: 3\n  replica 1: 2"),
        (lambda _, x, y: x.T, 0, r"along axis 0.\n  replica 0: \(3, 3\)\n  replica 1: \(3, 2\)"),
        (lambda _, x, y: list(x), 0, r"replica 1: list with \[0, 1\]"),
    ],
)
def test_what_cannot_be_split_or_joined_is_named(forward, argument, message):
    with pytest.raises(ValueError, match=message):
        DataParallel(Call(forward), ["cpu", "cpu"])(torch.ones(5, 3), argument)


def test_unfit_modules_and_ids_are_explained():
    class Misspelt(nn.Module):
        def foward(self, x):
            return x

    x, two = torch.ones(4, 3), ["cpu", "cpu"]
    with pytest.raises(NotImplementedError, match=r"Misspelt has none\. Check the spelling"):
        DataParallel(Misspelt(), two)(x)
    with pytest.raises(NotImplementedError, match="only holds modules"):
        DataParallel(nn.ModuleList(), two)(x)
    with pytest.raises(TypeError, match=r"instance of nn\.Module"):
        DataParallel(Net)
    with pytest.raises(ValueError, match="no size yet"):
        DataParallel(nn.LazyLinear(2), two)(x)
    with pytest.raises(TypeError, match="cannot split a PackedSequence"):
        DataParallel(nn.GRU(3, 2), two)(nn.utils.rnn.pack_sequence([x, x]))
    for ids in ([], "0,1", 2):
        with pytest.raises(ValueError, match="must list devices"):
            DataParallel(Net(), ids)
    for bad in ("gpu", 1.0, True, None):
        with pytest.raises(ValueError, match=r"device_ids\[1\] is .*, but must be a device"):
            DataParallel(Net(), ["cpu", bad])


def test_a_replicas_error_keeps_its_type_and_releases_those_that_wait():
    def forward(self, x):
        return self.norm(x) if len(x) == 3 else {}["key"]

    before = threading.active_count()
    with pytest.raises(KeyError) as caught:
        DataParallel(Call(forward, norm=SyncBatchNorm(3)), ["cpu", "cpu"])(torch.ones(5, 3))
    assert caught.value.__notes__ == ["Raised in replica 1 on cpu."]
    assert threading.active_count() == before


@pytest.mark.parametrize("nested", [False, True])
def test_sync_batch_norm_pools_replicas_without_a_job(nested):
    inner = DataParallel(convert(two_branches()), ["cpu"] * 3)
    model, reference = DataParallel(inner, ["cpu"] * (1 + nested)), two_branches()
    check_training(model, reference, torch.randn(7, 3).double())
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_works_around_the_replicas_and_is_refused_inside(reentrant):
    def checkpointed(module):
        def forward(self, x):
            return checkpoint(self.inner, x.requires_grad_(), use_reentrant=reentrant)

        return Call(forward, inner=module)

    x, two = torch.randn(7, 3).double(), ["cpu", "cpu"]
    check_training(checkpointed(DataParallel(convert(two_branches()), two)), two_branches(), x)
    with pytest.raises(RuntimeError, match="checkpointing around DataParallel, not inside"):
        DataParallel(checkpointed(convert(two_branches())), two)(x).sum().backward()


def test_sync_batch_norm_pools_replicas_and_ranks(ranks):
    def work():
        for rows in ([7, 1, 0], [1, 1, 2], [4, 5, 3]):
            check_split(rows, (2,), wrap=lambda layer: DataParallel(layer, ["cpu"] * 3))
            # The ranks' graphs differ, since they use different numbers of replicas.
            model, reference = DataParallel(convert(two_branches()), ["cpu"] * 3), two_branches()
            x = torch.randn(sum(rows), 3, generator=torch.Generator().manual_seed(0)).double()
            model(x.split(rows)[roundel.rank()]).sin().sum().backward()
            reference(x).sin().sum().backward()
            assert model.module.last.weight.grad is None
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                if theirs.grad is not None:
                    close(roundel.allreduce(ours.grad, op=roundel.Sum), theirs.grad, 1e-8)

    ranks(3).run(work)


def test_a_rank_that_skips_the_model_is_named_not_waited_for(ranks):
    def work():
        model = DataParallel(nn.Sequential(SyncBatchNorm(3)), ["cpu", "cpu"])
        with pytest.raises(roundel.DeadlockError, match=r'0: allgather "SyncBatchNorm module\.0"'):
            roundel.barrier() if roundel.rank() else model(torch.ones(4, 3))

    ranks(2).run(work)


def test_replicas_that_part_ways_are_named():
    model = Call(lambda self, x: self.norm(x) if len(x) == 3 else x, norm=SyncBatchNorm(3))
    message = (
        "replica 0 on cpu: waits in SyncBatchNorm module.norm\n  replica 1 on cpu: has returned"
    )
    with pytest.raises(roundel.MismatchError, match=message):
        DataParallel(model, ["cpu", "cpu"])(torch.ones(5, 3))


@pytest.mark.parametrize("bad", [3, -1, "cuda:3", "cuda:256"])
def test_a_bad_index_lists_the_gpus_with_their_uuids(topology, bad):
    with pytest.raises(ValueError, match="sees 3 GPUs") as caught:
        DataParallel(Net(), [0, bad])
    assert "cuda:0 is Model (GPU 2 in nvidia-smi, 0000:02:00.0, GPU-u2)" in str(caught.value)


def test_a_module_on_the_wrong_gpu_is_refused_before_any_copy(topology):
    model = DataParallel(Net().to(GPUS[0]), [1, 2])
    topology.copies.clear()
    with pytest.raises(ValueError, match=r"first device, cuda:1, but Net's .* is on cuda:0"):
        model(torch.ones(4, 3))
    assert not topology.copies and not topology.probes


@pytest.mark.parametrize("ids", [[0, 1, 2], [2, 0], [1, "cpu", 1, 0, 0], [1]])
def test_distinct_gpus_equal_the_plain_module(topology, ids):
    model = DataParallel(Net().to(GPUS[ids[0]]), ids, output_device=2)
    check_training(model, Net(), torch.randn(9, 3))
    assert model(torch.ones(9, 3)).device == GPUS[2] and len(topology.probes) == 1
    assert topology.broadcasts == (2 if len(ids) in (2, 3) else 0)


def test_each_replica_runs_with_its_gpu_current(topology):
    model = DataParallel(Call(lambda _, x: x + torch.cuda.current_device()), [2, 0, 1])
    assert model(torch.zeros(3)).tolist() == [2, 0, 1]


def test_a_broken_pair_is_avoided_in_both_passes(topology, caplog):
    topology.broken = {("cuda:1", "cuda:0")}
    model = DataParallel(Net().to(GPUS[0]))
    check_training(model, Net(), torch.randn(9, 3))
    assert ("cuda:0", "cuda:2") in topology.copies and not topology.broadcasts
    assert not {("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")} & set(topology.copies)
    assert caplog.text.count("cuda:1 to cuda:0: bytes arrived wrong") == 1
