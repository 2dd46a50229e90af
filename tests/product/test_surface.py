"""The public surface is a promise: it is pinned, and all of it is documented."""

import argparse
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

from roundel._settings import Settings
from tests.product import surface

ROOT = Path(__file__).parents[2]


def test_names_signatures_and_flags_are_as_pinned():
    """Pin an addition with `python -m tests.product.surface`. Never remove or change a line."""
    assert list(surface.lines()) == surface.PINNED.read_text().splitlines()


def test_the_reference_has_every_name_and_every_setting():
    text = (ROOT / "docs/reference.md").read_text()
    entries = set(re.findall(r"^::: (\S+)$", text, re.M))
    for name, value in surface.names():
        if inspect.isclass(value) or inspect.isfunction(value):
            assert name in entries and vars(value).get("__doc__", value.__doc__), name
    text = (ROOT / "docs/settings.md").read_text()
    assert [f.name for f in dataclasses.fields(Settings) if f"`{f.name.upper()}`" not in text] == []


def test_every_command_and_option_has_help():
    for parser in surface.parsers():
        assert parser.description and parser.format_help()
        options = [a for a in parser._actions if not isinstance(a, argparse._SubParsersAction)]
        assert all(action.help for action in options), parser.prog


def test_links_between_the_docs_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    for page in pages:
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, (page.name, target, anchor)


def test_every_page_is_in_the_navigation_and_on_the_first_page():
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    assert set(re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())) == pages
    assert set(re.findall(r"[\w-]+\.md", (ROOT / "docs/index.md").read_text())) == pages - {
        "index.md"
    }


def test_the_back_end_is_registered_when_pytorch_is_imported_later():
    program = (
        "import roundel, torch, torch.distributed as dist;"
        "dist.init_process_group('roundel', store=dist.HashStore(), rank=0, world_size=1);"
        "dist.all_reduce(x := torch.ones(1)); print(dist.get_backend(), x.item(), roundel.Sum.name)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"roundel 1.0 Sum\n"


def test_importing_loads_no_compiler_no_launcher_and_no_other_framework():
    heavy = ["torch._dynamo", "triton", "tensorflow", "keras", "mxnet", "ray", "mpi4py", "rich"]
    heavy += ["roundel._launch"]
    program = f"import sys, horovod.torch, roundel; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
