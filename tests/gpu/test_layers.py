import pytest
import torch
from torch import nn

import roundel
from roundel.nn import DataParallel, SyncBatchNorm, place, placement_report
from roundel.nn._data_parallel.replicas import Broadcast
from tests.support.batch_norm import check_split, close
from tests.support.modules import Call, Net, Residual, chain, check_training, two_branches

pytestmark = pytest.mark.gpu
convert = SyncBatchNorm.convert_sync_batchnorm


def check_formats(rows, **options):
    for trailing in [(), (3,), (2, 3, 2)]:
        check_split(rows, trailing, dtype=torch.float64, tolerance=1e-9, **options)
    check_split(rows, (1, 1), affine=False, momentum=None, **options)
    for layout in (torch.contiguous_format, torch.channels_last):
        for dtype, tolerance in {
            torch.float32: 1e-4,
            torch.half: 4e-3,
            torch.bfloat16: 3e-2,
        }.items():
            check_split(rows, (3, 5), layout=layout, dtype=dtype, tolerance=tolerance, **options)
        check_split(rows, (17, 19), layout=layout, offset=1e4, tolerance=1e-2, **options)


@pytest.mark.parametrize("ids", [[0, 0, 0], [0, "cpu"]])
def test_sync_batch_norm_over_replicas(alone, ids):
    check_formats([7], device="cuda", wrap=lambda layer: DataParallel(layer, ids))


def test_sync_batch_norm_over_ranks_and_replicas(ranks):
    def work():
        device = roundel.device()
        for rows in ([5, 2], [0, 4]):
            check_formats(rows, device=device)
        check_split([1, 1], device=device, dtype=torch.float64)
        check_split([5, 1], (3,), device=device, wrap=lambda m: DataParallel(m, [device] * 2))

    ranks(2).run(work)


def test_sync_batch_norm_waits_on_the_host_only_to_refuse_a_batch_of_one(ranks):
    def work():
        device = roundel.device()
        layer, x = SyncBatchNorm(3, momentum=None).to(device), torch.randn(4, 3, device=device)
        with pytest.raises(ValueError, match="more than 1 value"):
            layer(x[: roundel.rank()])
        layer(x).sum().backward()
        torch.cuda.set_sync_debug_mode("error")
        layer(x.requires_grad_()).square().sum().backward()
        torch.cuda.set_sync_debug_mode("default")

    ranks(2).run(work)


@pytest.mark.parametrize("ids", [[0], [0, 0], [0, "cpu", 0], ["cpu", 0, 0]])
@pytest.mark.parametrize("rows", [1, 7])
def test_data_parallel_equals_the_plain_module(ids, rows):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_training(
            DataParallel(Net().to(ids[0]), ids), Net(), torch.randn(rows, 3), negate=True
        )
        model = DataParallel(convert(two_branches()).to(ids[0]), ids)
        check_training(model, two_branches(), torch.randn(rows + 2, 3).double())


@pytest.mark.parametrize("ids", [[0, 0], ["cpu", 0, 0]])
@pytest.mark.filterwarnings("error:RNN module weights")
def test_replicas_of_a_recurrent_or_compiled_layer_use_their_own_weights(ids):
    layer, x = nn.LSTM(3, 2).double(), torch.randn(4, 6, 3).double()
    expected = layer(x)[0]
    close(DataParallel(layer.to(ids[0]), ids, dim=1)(x)[0], expected, 1e-9)
    compiled = torch.compile(Net().to(ids[0]), backend="eager")
    check_training(DataParallel(compiled, ids), Net(), torch.randn(7, 3))


def test_replicas_use_the_callers_stream():
    model = Call(lambda _, x: (x, torch.cuda.current_stream().cuda_stream))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert DataParallel(model, [0, 0])(torch.ones(2))[1] == stream.cuda_stream


def test_the_coalesced_broadcast_and_its_gradients():
    gpu = torch.device("cuda", 0)
    used, rare, unused = (torch.randn(n, device=gpu, requires_grad=True) for n in (3, 4, 5))
    copies = Broadcast.apply([gpu] * 3, used, rare, unused, torch.arange(2, device=gpu))
    assert copies[4].equal(used) and copies[7].tolist() == [0, 1]
    (copies[0].sum() + 2 * copies[4].sum() + 5 * copies[5].sum()).backward()
    assert used.grad.tolist() == [3] * 3 and rare.grad.tolist() == [5] * 4 and unused.grad is None


def test_an_index_past_the_last_gpu_shows_the_uuids():
    uuid = torch.cuda.get_device_properties(0).uuid
    with pytest.raises(ValueError, match=f"(?s)cuda:0 is .* in nvidia-smi.*GPU-{uuid}"):
        DataParallel(Net(), [0, torch.cuda.device_count()])
    with pytest.raises(ValueError, match=r"first device, cuda:0, but .* is on cpu"):
        DataParallel(Net(), [0, 0])(torch.ones(4, 3))


def test_placement_across_host_and_gpu():
    model = place(Residual(), {"stem.0": 0, "stem.0.1": "cpu", "blocks": "cuda"})
    check_training(model, Residual(), torch.randn(4, 3))


@pytest.mark.parametrize("inference", [False, True])
def test_the_report_finds_hidden_copies(inference):
    def forward(self, x):
        y = self.body(x)
        y.sum().item()
        y.tolist()
        return y[torch.tensor([1, 0])] + torch.tensor([1.0, 2.0, 3.0], device="cuda")

    model = Call(forward, body=place(chain(2), {"": 0, "0": "cpu"}))
    with torch.inference_mode(inference):
        report = placement_report(model, torch.ones(2, 3))
    assert [(c.module, c.source, c.target, c.nbytes) for c in report.copies] == [
        ("body.1", "cpu", "cuda:0", 24),
        ("", "cuda:0", "cpu", 4),
        ("", "cuda:0", "cpu", 24),
        ("", "cpu", "cuda:0", 16),
        ("", "cpu", "cuda:0", 12),
    ]
