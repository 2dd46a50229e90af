"""Reads the code out of the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)


def tutorial_files():
    """The file that the reader has just written, for each of the tutorial's console blocks."""
    alone, together, mistake, loop = blocks("tutorial.md", "python")
    resuming = re.sub(r"^for epoch .*?\n\n", loop + "\n", together, flags=re.S | re.M)
    assert "saver.step()" in resuming
    return [alone, together, mistake, resuming, resuming]
