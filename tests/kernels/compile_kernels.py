"""Compiles the Triton kernels in the place of launching them, and prints their needs.

The argument is the compute capability: 90 for Hopper, or 80 for Ampere.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from roundel._kernels.packing import PaddedList
from roundel._kernels.quantize import FORMATS, two_bits
from roundel._kernels.reduction import Reduction
from roundel._kernels.softmax.objective import Objective
from roundel._kernels.softmax.plain import Block
from roundel._kernels.softmax.rows import Rows, new_logits

CAPABILITY = int(sys.argv[1])


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def report(kernel):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(kernel.asm["ptx"])
        target = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", source]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    needs = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"(\d+) bytes spill stores", said.stderr)[1]),
        "serialized": "serialized" in said.stderr,
    }
    print(json.dumps(needs))


def compile_instead(function, grid):
    return lambda *args, **options: report(function.warmup(*args, grid=grid, **options))


def softmax(kernels, dtype, width, gain=False, bias=False):
    features, weight = torch.zeros(301, width, dtype=dtype), torch.zeros(1001, width, dtype=dtype)
    gain, bias = (torch.ones(1001) if wanted else None for wanted in (gain, bias))
    block = Block(features, weight, gain, bias, torch.zeros(301, dtype=torch.int64), 0)
    kernels.summarize(block, with_total=bias is not None)
    kernels.differentiate(block, torch.zeros(4, 301))


def row_softmax(kernels, dtype, classes, objective, gather=None):
    logits = new_logits(torch.empty(0, dtype=dtype), 3, classes)
    bias = torch.zeros(classes) if objective.smoothing else None
    block = Rows(logits, bias, torch.zeros(3, dtype=torch.int64), classes, objective)
    kernels.cross_entropy_(block, gather, 1.0)


def main():
    triton.runtime.driver.set_active(Driver())
    from roundel._kernels import packing_triton, quantize_triton
    from roundel._kernels.softmax import resident, rows_triton, tiled

    triton.runtime.KernelInterface.__getitem__ = compile_instead
    triton.compiler.CompiledKernel.__getitem__ = lambda kernel, _: report(kernel) or mock.Mock()
    torch.cuda.device = lambda _: contextlib.nullcontext()
    tiled.processors = lambda _: 132

    row_softmax(rows_triton, torch.bfloat16, 50_257, Objective())
    row_softmax(
        rows_triton, torch.float16, 64_000, Objective(0.1, 1e-4, 30.0), lambda x: x.repeat(4, 1, 1)
    )
    rows_triton.scale_(torch.zeros(1024, dtype=torch.bfloat16), torch.ones(()))
    if CAPABILITY < 90:
        return
    softmax(resident, torch.bfloat16, 512)
    softmax(resident, torch.bfloat16, 512, gain=True)
    softmax(resident, torch.float16, 504, bias=True)
    softmax(resident, torch.float16, 8)
    softmax(tiled, torch.bfloat16, 1024)
    packer, padded = packing_triton.TritonPacker(), PaddedList([torch.ones(5), torch.ones(9000)])
    flat, flags = torch.empty(padded.length).half(), torch.zeros(2, dtype=torch.int32)
    packer.pack(padded, 0, flat, Reduction(prescale=0.5), flags)
    packer.unpack(padded, 0, [flat, flat], Reduction(divisor=2))
    packer.scan(padded, flags)
    values = torch.zeros(1024)
    for form in (*FORMATS.values(), two_bits(0.5)):
        packet = torch.zeros(form.nbytes(len(values)), dtype=torch.uint8)
        quantize_triton.quantize(values, values if form.bits < 8 else None, values, packet, form)
        quantize_triton.dequantize(packet, values, form, add=form.bits < 8)


if __name__ == "__main__":
    main()
