"""The optimizer on CUDA tensors: N ranks equal one process."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import roundel
from roundel._log import log
from tests.support.training import check_gradients_that_change_their_layout

pytestmark = pytest.mark.gpu


def network(seed):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(45, 7), nn.Linear(7, 1)]
    return nn.Sequential(*layers).to(roundel.device(), memory_format=torch.channels_last)


def batch(step, dtype):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(roundel.size(), 4, 3, 5, 5, generator=generator).to("cuda", dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def wrapped(model, **options):
    return roundel.DistributedOptimizer(sgd(model), model, bucket_bytes=512, **options)


def train(model, optimizer, batches):
    for inputs in batches:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu()


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float64, {}, 1e-12),
        (torch.float64, {"compression": "fp16"}, 1e-3),
        (torch.bfloat16, {"master_weights": True}, 2e-2),
    ],
    ids=["plain", "compressed", "master-weights"],
)
def test_training_on_a_side_stream_equals_one_process(anywhere, dtype, options, tolerance):
    def work():
        more = {"compression": getattr(roundel.Compression, options.get("compression", "none"))}
        with torch.cuda.stream(torch.cuda.Stream()):
            model = network(roundel.rank()).to(dtype)
            optimizer = wrapped(model, **options | more)
            alone, batches = copy.deepcopy(model).double(), [batch(n, dtype) for n in range(4)]
            ours = train(model, optimizer, [x[roundel.rank()] for x in batches])
            expected = train(alone, sgd(alone), [x.flatten(0, 1).double() for x in batches])
        torch.testing.assert_close(ours.double(), expected, rtol=0, atol=tolerance)
        return ours

    first, *others = anywhere.run(work)
    assert all(torch.equal(first, other) for other in others)


def test_gradients_may_change_their_layout(anywhere):
    def work():
        check_gradients_that_change_their_layout(roundel.device())

    anywhere.run(work)


class Uncompressed:
    compress = staticmethod(lambda tensor: (tensor, None))
    decompress = staticmethod(lambda tensor, _: tensor)


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": False}, {"compression": Uncompressed}],
    ids=["early", "fused", "own"],
)
def test_a_nan_is_traced_to_its_rank_and_parameter(anywhere, options):
    def work():
        model = network(0)
        optimizer = wrapped(model, **options)
        with mock.patch.object(log, "warning") as warning:
            for step in range(5):
                if step == 2 and roundel.rank() == roundel.size() - 1:
                    model[3].bias.register_hook(lambda grad: grad / 0)
                train(model, optimizer, [batch(step, torch.float32)[roundel.rank()]])
        return [call.args[1] for call in warning.call_args_list]

    messages, *silent = anywhere.run(work)
    assert len(messages) == (anywhere.size > 1) and not any(silent)  # Alone, nothing is sent.
    assert all(f'"3.bias" is not finite on rank {len(silent)}, in step 2' in m for m in messages)


def test_an_overflow_on_one_rank_makes_all_skip_the_step(anywhere):
    def work():
        model, scaler = network(roundel.rank()), torch.amp.GradScaler(init_scale=16)
        optimizer, moved = wrapped(model), []
        for step in range(3):
            before = model[0].weight.detach().clone()
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(batch(step, torch.float32)[roundel.rank()]).square().mean()
            scaler.scale(loss * (1e30 if step == 1 and roundel.rank() == 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append(not torch.equal(before, model[0].weight))
        assert moved == [True, False, True] and scaler.get_scale() == 8
        assert not optimizer._tracker.finite.alarmed(wait=True)

    anywhere.run(work)
