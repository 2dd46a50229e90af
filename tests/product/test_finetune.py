"""examples/finetune.py, with a tiny model and with a pretrained one."""

import contextlib
import io
import itertools
import os
import random
import re
import runpy
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import roundel
from tests.support.launcher import ROOT, is_gone, wait_until

SCRIPT = ROOT / "examples/finetune.py"
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


def prepare(folder):
    """A tiny model with dropout, one without, and 45 lines of unequal length."""
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name, rate in ("noisy", 0.1), ("plain", 0.0):
        transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder / name)
        dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], rate)
        config = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2, **dropout)
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / name)
    choose = random.Random(0)
    lines = (" ".join(WORDS[: choose.randint(2, 8)]) + "\r\n\r\n" for _ in range(45))
    (folder / "my notes.txt").write_text("".join(lines), encoding="utf-16")


def finetune(folder, output, flags, stop_at=None):
    """Run the script on this rank, and return what it prints or its exit status.

    The 41 training samples leave a last batch of one, and a last step of one batch.
    """
    steps = itertools.count(1)

    def signal_the_last_rank(*_):
        if next(steps) == stop_at and roundel.rank() == roundel.size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    common = "--block 8 --lr 0.02 --epochs 3 --batch 5 --accumulate 2 --save-every 4"
    sys.argv = ["finetune.py", "my notes.txt", "--output", output, *f"{common} {flags}".split()]
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        register_optimizer_step_post_hook(signal_the_last_rank),
    ):
        try:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        except SystemExit as stop:
            return stop.code
    return printed.getvalue()


def perplexities(output):
    return tuple(map(float, re.search(r"perplexity: (\S+) -> (\S+)", output).groups()))


def weights(folder):
    return load_file(folder / "model.safetensors")


def start(fresh_ranks, folder, layout):
    job = fresh_ranks(layout)
    job.run(lambda: roundel.rank() or prepare(folder))
    return job


def check_stop_and_resume(job, folder, flags):
    whole = job.run(finetune, folder, "whole", flags)[0]
    before, after = perplexities(whole)
    assert after < before / 3
    assert job.run(finetune, folder, "broken", flags, 6) == [143] * job.size
    resumed = job.run(finetune, folder, "broken", flags)[0]
    assert re.search("resumed at step [678] of 15", resumed)
    assert perplexities(resumed) == (before, after)
    torch.testing.assert_close(
        weights(folder / "broken"), weights(folder / "whole"), rtol=0, atol=0
    )


def test_a_run_that_is_stopped_ends_with_the_same_weights(fresh_ranks, tmp_path):
    check_stop_and_resume(start(fresh_ranks, tmp_path, 2), tmp_path, "--model noisy")


@pytest.mark.long
def test_so_does_one_with_every_option_on_two_hosts(fresh_ranks, tmp_path):
    job = start(fresh_ranks, tmp_path, "aab")
    flags = "--model noisy --shard gradients --shard-vocabulary --compression int8"
    check_stop_and_resume(job, tmp_path, flags)


@pytest.mark.long
def test_the_weights_depend_on_neither_the_ranks_nor_the_sharding(fresh_ranks, tmp_path):
    (alone,) = start(fresh_ranks, tmp_path, 1).run(finetune, tmp_path, "alone", "--model plain")
    for number, (first, second) in enumerate(
        [
            ("", "--shard state"),
            ("--shard state --shard-vocabulary", "--shard gradients --shard-vocabulary"),
            ("--shard gradients --shard-vocabulary", ""),
        ]
    ):
        output = f"run{number}"
        assert fresh_ranks(3).run(finetune, tmp_path, output, f"--model plain {first}", 6)[0] == 143
        printed = fresh_ranks(2).run(finetune, tmp_path, output, f"--model plain {second}")[0]
        assert perplexities(printed) == perplexities(alone)
        got, expected = weights(tmp_path / output), weights(tmp_path / "alone")
        # The keys' bias has no effect, so Adam makes steps out of its gradient's rounding errors.
        for tensors in got, expected:
            tensors["transformer.h.0.attn.c_attn.bias"][16:32] = 0
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_distilgpt2_is_stopped_resumed_and_learns(launch, tmp_path):
    import transformers

    animals = ["otter", "heron", "badger", "old grey wolf", "hare"]
    lines = (f"Ledger {n}: the {animals[n % 5]} paid {n % 3} acorns.\n" for n in range(50))
    (tmp_path / "notes.txt").write_text("".join(lines))
    options = "--batch 5 --save-every 3 --lr 3e-4 --workers 1 --shard gradients --shard-vocabulary"
    command = ["roundel", "run", "-np", 2, sys.executable, SCRIPT, "notes.txt", *options.split()]

    job = launch(*command)
    first = tmp_path / "finetuned/checkpoints"
    wait_until(lambda: first.exists() or is_gone(job.pid), 400)
    processes = job.tree()
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and all(map(is_gone, processes)), job.stderr

    job = launch(*command)
    job.succeed()
    before, after = perplexities(job.stdout)
    assert "resumed at step" in job.stdout and after < before / 10
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned")
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    assert len(tuned.lm_head.weight) == 50_257
