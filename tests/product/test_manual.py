"""The code in the manual runs, and prints what the manual says."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.manual import DOCS, blocks, tutorial_files


@pytest.mark.parametrize(
    "section", [pytest.param(n, marks=[] if n == 3 else pytest.mark.long) for n in range(5)]
)
def test_the_tutorial(section, launch, tmp_path, request):
    for typed in blocks("tutorial.md", "console")[section].split("$ ")[1:]:
        command, _, expected = typed.partition("\n")
        words = [sys.executable if word == "python" else word for word in shlex.split(command)]
        (tmp_path / words[-1]).write_text(tutorial_files()[section])
        if words[0] != "roundel":
            assert subprocess.check_output(words, cwd=tmp_path, text=True) == expected
            continue
        where = {}
        if "-H" in words:
            cluster, access = map(request.getfixturevalue, ["cluster", "access"])
            words[2:2], where = access.flags, {"host": cluster.hosts[0], "env": access.env}
        job = launch(*words, **where)
        assert job.wait() == ("mistake" in command), job.stderr
        output = job.stdout + job.stderr
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


def whole_scripts():
    """Every other block of Python that begins with its imports, and starts a job."""
    for page in sorted(set(DOCS.glob("*.md")) - {DOCS / "tutorial.md"}):
        for number, code in enumerate(blocks(page.name, "python")):
            if code.startswith(("import ", "from ")) and re.search(r"\broundel\.init\(", code):
                yield pytest.param(code, id=f"{page.stem}-{number}")


@pytest.mark.long
@pytest.mark.parametrize("code", list(whole_scripts()))
def test_a_script_of_the_guides_runs(code, launch, tmp_path):
    (tmp_path / "train.py").write_text(code)
    size = 1 if "roundel.launch" in code else 4 if "shard_within" in code else 2
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    job = launch("roundel", "run", "-np", size, "train.py", env=quiet)
    assert (job.wait(), job.stderr) == (0, "")
