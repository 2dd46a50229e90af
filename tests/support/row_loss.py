"""Checks of the loss with three products, which the CPU, Triton's interpreter and a GPU share."""

import torch
from torch import nn
from torch.nn import functional

import roundel
from roundel._kernels.softmax import rows as twin
from roundel._kernels.softmax.objective import Objective
from tests.support.sharded import assert_close, dense_loss


class AsOnAGpu(roundel.nn.ShardedClassifier):
    """Multiplies in 16 bits on the CPU too, where the layer itself would use float32."""

    def _operand_dtype(self):
        return self.weight.dtype


def text_like(rows, words, width, dtype, device, learnt):
    """A head and a batch whose words follow Zipf's law, so that a few occur in every block."""
    torch.manual_seed(0)
    linear = nn.Linear(width, words, bias=False)
    labels = torch.multinomial(1 / torch.arange(1.0, words + 1), rows, replacement=True)
    features = torch.randn(rows, width) + learnt * linear.weight.detach()[labels]
    return linear.to(device, dtype), features.to(device, dtype), labels.to(device)


def dense_in_16_bits(features, labels, weight, softcap=None):
    logits = functional.linear(features, weight).float()
    return functional.cross_entropy(
        softcap * (logits / softcap).tanh() if softcap else logits, labels
    )


def errors(linear, features, labels, scale, peer=dense_in_16_bits, softcap=None, recompute=False):
    """Relative errors against float64, ours and the peer's, of three gradients.

    They are the features', the weight's, and that of the words which are no row's label. The
    labels' rows would hide the loss of the small terms in those.
    """

    def gradients(loss, *tensors):
        tensors = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(
            scale * loss(tensors[0], labels, tensors[1], softcap=softcap), tensors
        )

    exact = gradients(dense_loss, features.double(), linear.weight.double())
    theirs = gradients(peer, features, linear.weight)
    head = AsOnAGpu.from_linear(linear, softcap=softcap, recompute=recompute)
    own = features.tensor_split(roundel.size())[roundel.rank()].clone().requires_grad_()
    (scale * head(own, labels.tensor_split(roundel.size())[roundel.rank()])).backward()
    ours = (
        roundel.allgather(own.grad).double() / roundel.size(),
        roundel.allgather(head.weight.grad),
    )
    absent = torch.ones_like(linear.weight[:, 0], dtype=torch.bool).index_fill_(0, labels, False)

    def three(found):
        pairs = [*zip(found, exact, strict=True), (found[1][absent], exact[1][absent])]
        return [((x - y).norm() / y.norm()).item() for x, y in pairs]

    return three(ours), three(theirs)


def check_errors(device, rows, words, width, peer=dense_in_16_bits):
    for dtype, scale, learnt, softcap in [
        (torch.bfloat16, 1.0, 0, None),
        (torch.bfloat16, 1 / 3, 30, 30.0),
        (torch.float16, 2.0**16, 0, None),
        (torch.float16, 1.0, 30, None),
    ]:
        problem = text_like(rows, words, width, dtype, device, learnt)
        ours, theirs = errors(*problem, scale, peer, softcap)
        assert all(a <= 3 * b for a, b in zip(ours, theirs, strict=True)), (dtype, ours, theirs)


def check_against_the_twins(kernels, device):
    """On one shard, and on the middle one of three. Rows span one tile or several."""
    for held, dtype, biased, objective, tolerance in [
        (1, torch.float32, False, Objective(), 1e-5),
        (8192 + 77, torch.float32, True, Objective(0.1, 0.01, 5.0), 1e-5),
        (1001, torch.float32, True, Objective(softcap=1e4), 1e-5),
        (2 * 8192, torch.float16, False, Objective(z_loss=1e-4), 1e-3),
        (50_257, torch.bfloat16, False, Objective(), 8e-3),
    ]:
        torch.manual_seed(held)
        logits = (3 * torch.randn(5, held)).to(device, dtype)
        logits[0, 0] = 25  # This row has learnt, and its gradient must not cancel.
        bias = torch.randn(held).to(device) if biased else None
        for shards in (1, 3):
            targets = torch.tensor([0, held - 1, held // 2, *[0 if shards == 1 else -1] * 2])
            others = torch.rand(2, 4, 5).to(device)
            others[:, 3, :3] = 0

            def gather(summary, others=others):
                return torch.stack([others[0], summary, others[1]])

            for magnify in (None, 256.0):
                results = []
                for module in (kernels, twin):
                    scratch = twin.new_logits(logits, 5, held)
                    scratch._base.fill_(torch.nan)  # The padding may hold anything.
                    block = twin.Rows(
                        scratch.copy_(logits), bias, targets.to(device), shards * held, objective
                    )
                    summaries = module.cross_entropy_(
                        block, gather if shards > 1 else None, magnify
                    )
                    results.append((summaries.flatten(0, 1), scratch))
                (summaries, gradient), (expected_summaries, expected) = results
                torch.testing.assert_close(summaries, expected_summaries, rtol=1e-4, atol=1e-12)
                for row, wanted in zip(gradient, expected, strict=True) if magnify else ():
                    assert_close(row, wanted.double(), tolerance)
        for factor in torch.tensor([1, 1 / 3], device=device):
            kernels.scale_(scaled := logits.clone(), factor)
            assert_close(scaled, logits.double() * factor.item(), tolerance)
