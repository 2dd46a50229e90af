"""The kernels that round to 8, 4 and 2 bits."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from roundel._kernels import native, quantize
from tests.support.quantized import awkward_blocks, check_against_the_twins

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("isa", native.core.isas())
def test_every_instruction_set_gives_the_twins_bits(isa):
    native.choose_isa(isa)
    try:
        check_against_the_twins(quantize, "cpu")
    finally:
        native.choose_isa("auto")


@pytest.mark.long
def test_tritons_interpreter_gives_the_twins_bits():
    program = "from roundel._kernels import quantize_triton\n"
    program += "from tests.support.quantized import check_against_the_twins\n"
    program += "check_against_the_twins(quantize_triton, 'cpu')"
    command = [ROOT / ".venv-triton/bin/python", "-c", program]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("form", quantize.FORMATS.values(), ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_value_becomes_the_nearest_level_and_the_rest_is_kept(form, seed):
    values = awkward_blocks(form, seed)
    packet = torch.empty(form.nbytes(len(values)), dtype=torch.uint8)
    quantize.quantize(values, None, left := torch.empty_like(values), packet, form)
    quantize.dequantize(packet, sent := torch.empty_like(values), form)
    values, left, sent = (x.view(-1, form.block) for x in (values, left, sent))
    peaks = values.abs().amax(1, keepdim=True)
    fit = peaks[:, 0] <= torch.finfo(torch.bfloat16).max
    assert torch.equal(left[fit], (values - sent)[fit])
    assert (left.abs() <= peaks.clamp(min=1e-30) * (0.505 / form.levels))[fit].all()
    assert (~fit).sum() == 4 and sent[~fit].isnan().all() and not left[~fit].any()
