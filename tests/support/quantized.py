"""Checks of the 8-, 4- and 2-bit kernels and sums that hold on every device."""

import itertools

import torch

import roundel
from roundel._collectives import start
from roundel._kernels import quantize as kernels
from roundel._kernels.residual import Residual
from tests.support.training import Net, batch

FORMATS = [*kernels.FORMATS.values(), kernels.two_bits(0.3)]
LEVELS = {"int8": 127, "int4": 7}
LENGTHS = [1, 0, 127, 1000, 129, 3001]


def awkward_blocks(form, seed):
    """Blocks of every size of number, and then of zeros, ties, extremes and overflows."""
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randn(41, form.block, generator=generator)
    blocks[:25] *= 10.0 ** torch.linspace(-42, 37, 25)[:, None]
    blocks[25], blocks[26] = 0.0, -0.0
    blocks[27] = torch.arange(form.block) % (2 * form.levels + 1) / 2
    for row, value in enumerate([3.3e38, 3.4e38, torch.inf, -torch.inf, torch.nan], start=28):
        blocks[row, (seed + 37 * row) % form.block] = value
    return blocks.view(-1)


def same_bits(a, b):
    """Any NaN counts as any other."""
    a, b = a.cpu(), b.cpu()
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(
        a.nan_to_num().view(torch.int32), b.nan_to_num().view(torch.int32)
    )


def check_against_the_twins(implementation, device):
    """Three uses of one residual, with guards after the outputs, and then sums of the packets."""
    for form in FORMATS:
        length = len(awkward_blocks(form, 0))
        nbytes = form.nbytes(length)
        packets = torch.full((3 * nbytes + 2,), 9, dtype=torch.uint8, device=device)
        residual, expected = torch.full((length + 2,), 9.0, device=device), torch.empty(length)
        for use, packet in enumerate(packets[:-2].split(nbytes)):
            values, twin = awkward_blocks(form, use), torch.empty(nbytes, dtype=torch.uint8)
            own = residual[1:-1]
            implementation.quantize(values.to(device), own if use else None, own, packet, form)
            kernels.quantize_in_torch(values, expected if use else None, expected, twin, form)
            assert torch.equal(packet.cpu(), twin) and same_bits(own, expected)
        assert packets[-2:].tolist() == residual[[0, -1]].tolist() == [9, 9]
        for count, add in itertools.product([1, 3], [False, True]):
            terms, expected = packets[: count * nbytes], torch.full((length,), 0.1)
            total = torch.full((length + 2,), 0.1, device=device)
            implementation.dequantize(terms, total[1:-1], form, add=add)
            kernels.dequantize_in_torch(terms.cpu(), expected, form, add=add)
            assert same_bits(total[1:-1], expected) and total[0] == total[-1] == 0.1


def tensors_of(rank, step=0, dtype=torch.float32):
    """Each has another size of number."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    values = [
        torch.randn(n, generator=generator) * 100.0 ** (1 - i % 3) for i, n in enumerate(LENGTHS)
    ]
    return [tensor.to(dtype) for tensor in values]


def mean_of(size, step=0, dtype=torch.float32):
    everyone = [tensors_of(rank, step, dtype) for rank in range(size)]
    return [torch.stack(same).double().mean(0) for same in zip(*everyone, strict=True)]


def reduce_steps(kind, name, steps, dtype=torch.float32, device="cpu"):
    """This rank's results of `steps` reductions that share a residual."""
    residual, results = Residual(), []
    for step in range(steps):
        own = [tensor.to(device) for tensor in tensors_of(roundel.rank(), step, dtype)]
        options = {"compression": getattr(roundel.Compression, name), "residual": residual}
        results.append([x.cpu() for x in getattr(start, kind)(own, **options).wait()])
        residual.commit()
    return results


def join_shards(by_rank):
    """The ranks' results of reduce-scatters, as those of allreduces."""
    return [list(map(torch.cat, zip(*step, strict=True))) for step in zip(*by_rank, strict=True)]


def assert_errors_do_not_add_up(results, size, name, dtype=torch.float32):
    """After any number of steps, the sum of the results is within one rounding of the truth."""
    errors = [0] * len(LENGTHS)
    for step, tensors in enumerate(results):
        for i, (result, mean) in enumerate(zip(tensors, mean_of(size, step, dtype), strict=True)):
            assert (result.dtype, result.shape) == (dtype, mean.shape)
            errors[i] = errors[i] + result - mean
            # The hosts' shares of a mean add up to no more than a value can be: 5 deviations.
            bound = 5 * (1 / LEVELS[name] + torch.finfo(dtype).eps * step) * 100.0 ** (1 - i % 3)
            assert errors[i].abs().le(bound).all()
    assert errors[-1].count_nonzero() > 0.9 * LENGTHS[-1]


def quantized_net(name="int4", device="cpu", kind=torch.optim.SGD, arguments=None, **options):
    """A float32 model in several buckets, and its wrapped optimizer."""
    model = Net().to(device, torch.float32)
    optimizer = kind(model.parameters(), lr=0.05, **arguments or {})
    options = {"bucket_bytes": 200, "overlap": True} | options
    compression = getattr(roundel.Compression, name)
    return model, roundel.DistributedOptimizer(optimizer, model, compression=compression, **options)


def own_loss(model, step):
    x = batch(step, roundel.rank()).to(model.head.weight)
    return (model(x) - x[:, :3]).square().mean()


def train_steps(model, optimizer, steps):
    """Returns all the weights."""
    for step in steps:
        optimizer.zero_grad()
        own_loss(model, step).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def assert_follows(weights, exact, tolerance=0.03):
    """They have moved as the `exact` weights have, but for a little rounding."""
    assert 0 < (weights - exact).norm() < tolerance * (exact - weights_of(Net().float())).norm()


def train_through_overflows(fused, device="cpu", **options):
    """One rank overflows in many steps in a row, so that the scale falls a long way."""

    def run(name):
        model, optimizer = quantized_net(name, device, arguments={"fused": fused}, **options)
        scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=2.0**20)
        for step in range(30):
            model.zero_grad()
            loss = own_loss(model, step)
            if 4 <= step < 16 and roundel.rank() == step % roundel.size():
                loss = loss + model.head.bias[0] * torch.inf
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**8
        return weights_of(model)

    assert_follows(weights := run("int4"), run("none"))
    return weights


def check_a_resumed_run_is_the_unbroken_one(folder, device="cpu", **options):
    """The save comes after a step that was skipped, and before its gradients are cleared."""
    model, optimizer = quantized_net("int4", device, torch.optim.Adam, **options)
    train_steps(model, optimizer, range(3))
    optimizer.zero_grad()
    own_loss(model, 99).backward()
    roundel.checkpoint.save(folder, model, optimizer)
    expected = train_steps(model, optimizer, range(3, 6))
    model, optimizer = quantized_net("int4", device, torch.optim.Adam, **options)
    roundel.checkpoint.load(folder, model, optimizer)
    assert torch.equal(train_steps(model, optimizer, range(3, 6)), expected)
    return expected
