"""Roundel as a user gets it: installed elsewhere, running the README and the examples."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ROUNDEL = [sys.executable, "-m", "roundel"]


def output_of(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(way, folder):
    """Make an environment that borrows PyTorch and the rest, but not Roundel."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":  # By way of the source archive, which must therefore be whole.
        output_of(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
        (source,) = folder.glob("roundel-*-abi3-*.whl")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    output_of(*pip, "install", "--no-deps", "--ignore-installed", source, cwd=folder)


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_digits_example_from_an_installed_copy(way, tmp_path):
    install(way, folder := tmp_path)
    python = folder / "bin/python"
    where = "import horovod.torch as h, roundel._kernels._core as c; print(h.__file__, c.__file__)"
    assert output_of(python, "-c", where, cwd=folder).count(str(folder)) == 2
    assert (folder / "bin/horovodrun").exists()
    run = [folder / "bin/roundel", "run", "-np", "2", "--tag", "others"]
    last = output_of(*run, python, ROOT / "examples/digits.py", cwd=folder).splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy: ([01]\.\d\d)", last)[1]) >= 0.97


def test_the_readmes_example_prints_what_the_readme_says(tmp_path):
    text = (ROOT / "README.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", text, re.S)[1])
    command, *expected = re.search(r"```console\n\$ (.*?)```", text, re.S)[1].splitlines()
    words = [sys.executable if word == "python" else word for word in command.split()[1:]]
    assert sorted(output_of(*ROUNDEL, *words, cwd=tmp_path).splitlines()) == sorted(expected)
