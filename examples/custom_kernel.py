"""An element-wise product in CUDA C++, made safe to call with `roundel.nn.device_guard`.

    python examples/custom_kernel.py
    ROUNDEL_DEBUG=1 python examples/custom_kernel.py --plant-bug backward

It needs a GPU and nvcc. The second command makes the kernel write out of bounds, and the error
then names the function, the pass, the rank and the device.
"""

import argparse
import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import roundel

# Like any kernel, it trusts its pointers, and runs on whichever device is current.
SOURCE = """
__global__ void product(const float* a, const float* b, float* out, long n, long shift) {
  long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
  if (i < n) out[i + shift] = a[i] * b[i];
}

extern "C" const char* launch(float* a, float* b, float* out, long n, long shift, cudaStream_t s) {
  if (n) product<<<(n + 255) / 256, 256, 0, s>>>(a, b, out, n, shift);
  cudaError_t error = cudaGetLastError();
  return error ? cudaGetErrorString(error) : nullptr;
}
"""

SHIFT = {"forward": 0, "backward": 0}  # Anything but zero is a bug.


@functools.cache
def compiled():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "product.cu"), Path(folder, "product.so")
        source.write_text(SOURCE)
        options = ["-arch=native", "-lineinfo", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *options, source, "-o", library], check=True)
        launch = ctypes.CDLL(library).launch
    launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 2 + [ctypes.c_void_p]
    launch.restype = ctypes.c_char_p
    return launch


def multiply(a, b, shift):
    out = torch.empty_like(a)
    stream = torch.cuda.current_stream().cuda_stream
    if error := compiled()(a.data_ptr(), b.data_ptr(), out.data_ptr(), a.numel(), shift, stream):
        raise RuntimeError(error.decode())
    return out


@roundel.nn.device_guard(device_type="cuda")
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        if a.shape != b.shape or {a.dtype, b.dtype} != {torch.float32}:
            raise ValueError("Product takes two float32 tensors of one shape.")
        ctx.save_for_backward(a, b)
        return multiply(a, b, SHIFT["forward"])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return multiply(gradient, b, SHIFT["backward"]), multiply(gradient, a, SHIFT["backward"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plant-bug", choices=SHIFT, help="write out of bounds in this pass")
    if faulty := parser.parse_args().plant_bug:
        SHIFT[faulty] = 2**40
    if not torch.cuda.is_available() or not shutil.which("nvcc"):
        sys.exit("This example needs a GPU, and nvcc on the PATH.")

    roundel.init()
    a, b = (torch.randn(37, 53, device=roundel.device(), requires_grad=True) for _ in range(2))
    product = Product.apply(a, b)
    product.sum().backward()
    torch.testing.assert_close((product, a.grad, b.grad), (a * b, b, a))
    print(f"The product and its gradients are right on {a.device}.")

    for mistake in [(a, b.cpu()), (a.T, b.T)]:
        try:
            Product.apply(*mistake)
        except ValueError as error:
            print("Refused:", error)


if __name__ == "__main__":
    main()
