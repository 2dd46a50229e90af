import pytest
import torch

from roundel._settings import Settings
from roundel.nn import _guard, device_guard
from tests.support.fake_gpus import GPUS


def product(hook=lambda pass_, *tensors: None, **options):
    @device_guard(**options)
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, extras=()):
            hook("forward", a, b)
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, gradient):
            hook("backward", gradient)
            a, b = ctx.saved_tensors
            return gradient * b, gradient * a, None

    return Product.apply


def test_gradients_are_right_and_arrive_contiguous():
    def hook(_, *tensors):
        assert all(tensor.is_contiguous() for tensor in tensors)

    a, b = (torch.randn(3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda a, b: product(hook)(a, b).sum(), (a, b))
    assert torch.autograd.gradgradcheck(product(), (a, b))


def test_bad_arguments_are_refused_by_name_unless_let_off():
    x, elsewhere = torch.ones(2, 2), {"mask": torch.ones(1, device="meta")}
    with pytest.raises(ValueError, match=r"Product: argument b is not contiguous.*\(1, 2\)"):
        product()(x, x.T)
    with pytest.raises(ValueError, match=r"a is on cpu, extras\['mask'\] is on meta"):
        product()(x, x, elsewhere)
    with pytest.raises(ValueError, match="argument a is on cpu, but the kernel needs a cuda"):
        product(device_type="cuda")(x, x)
    with pytest.raises(ValueError, match="argument a is a conjugated"):
        product()(x.cfloat().conj(), x)
    assert product(strided=["b"], anywhere=["extras"])(x, x.T, elsewhere).equal(x)


def test_a_misused_decorator_is_explained():
    with pytest.raises(ValueError, match=r"has no argument 'c'\. It has a, b, extras"):
        product(strided=["c"])
    with pytest.raises(TypeError, match=r"subclass of torch\.autograd\.Function"):
        device_guard(torch.nn.Linear)


def test_the_inputs_gpu_is_current_in_both_passes(topology):
    seen = []
    x = torch.ones(3, requires_grad=True).to(GPUS[2])
    product(lambda *_: seen.append(torch.cuda.current_device()))(x, x).sum().backward()
    assert seen == [2, 2] and torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="a is on cuda:2, b is on cuda:1"):
        product()(x, x.to(GPUS[1]))


def test_a_function_with_setup_context_and_defaults(topology):
    @device_guard
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(x, by=2):
            return x * by

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.by = inputs[1]

        @staticmethod
        def vjp(ctx, gradient):
            return gradient * ctx.by + 10 * torch.cuda.current_device(), None

    x = torch.ones(1, requires_grad=True)
    Scale.apply(x.to(GPUS[1])).sum().backward()
    assert x.grad == 12


@pytest.mark.parametrize(
    ("faulty", "where"),
    [
        ("earlier", "before the forward"),
        ("forward", "in the forward"),
        ("backward", "in the backward"),
    ],
)
def test_debugging_pins_a_fault_and_nothing_waits_without_it(topology, monkeypatch, faulty, where):
    launched = ["earlier"]

    def synchronize(device):
        if faulty in launched:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nAnd so on")

    def run():
        x = torch.ones(3, requires_grad=True).to(GPUS[1])
        product(lambda pass_, *_: launched.append(pass_))(x, x).sum().backward()

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(_guard, "_settings_without_a_job", lambda: Settings(debug=True, rank=5))
    with pytest.raises(
        RuntimeError, match=f"{where} pass of Product, on rank 5, cuda:1: .*illegal"
    ):
        run()
    monkeypatch.setattr(_guard, "_settings_without_a_job", Settings)
    run()
