"""Whole scripts under horovodrun: those of the guide, and others in the styles of old ones."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.side_workers import ROOT, side_python

pytestmark = pytest.mark.long

SCRIPTS = Path(__file__).with_name("scripts")
GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tensorflow.md").read_text(), re.DOTALL)


@pytest.fixture(params=["installed", "2.15"])
def python(request):
    return side_python("keras2") if request.param == "2.15" else sys.executable


def printed(job):
    return [line.partition("<stdout>:")[2] for line in job.succeed()]


@pytest.mark.parametrize("script", GUIDE, ids=["tape", "session", "elastic"])
def test_the_guides_scripts_print_what_it_says(launch, tmp_path, python, script):
    (tmp_path / "train.py").write_text(script)
    expected = script.strip().rpartition("# ")[2]
    assert printed(launch("horovodrun", "-np", 2, python, "train.py")) == [expected] * 2


def test_an_estimator_equals_one_process(launch):
    job = launch("horovodrun", "-np", 2, side_python("keras2"), SCRIPTS / "estimator.py")
    assert printed(job) == ["steps 8"] * 2


def test_the_survivors_of_a_killed_rank_go_on_in_their_sessions(launch, python):
    flags = ["-np", 3, "--min-np", 2, "-H", "localhost:3", "--blacklist-cooldown-range", 600, 600]
    job = launch("horovodrun", *flags, python, SCRIPTS / "elastic_session.py")
    assert printed(job) == ["sizes 3 2 weight 25.0"] * 2  # Five steps of three, and five of two.
