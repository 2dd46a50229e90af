"""Tables for the terminal."""

from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _plain(value: object) -> Text:
    """Users' text stays text: no markup, and no control characters."""
    return Text(printable(str(value)))


def print_table(
    title: str,
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    words: Collection[str] = (),
) -> None:
    """The first column and those named in `words` are set to the left, and figures to the right."""
    table = Table(title=_plain(title), title_justify="left", box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        figures = index and column not in words
        table.add_column(_plain(column), justify="right" if figures else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table)
