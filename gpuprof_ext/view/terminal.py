"""Pieces of plain-text reports, and the choice between text and HTML."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..model.source_names import running_shell
from .cells import Grid, clip, printable


def table(header: Sequence[str], rows: Grid, left: Collection[int] = (0,), widest: int = 64) -> str:
    """Aligned columns, as `html.table` takes them. No cell is longer than `widest`."""
    texts = ([cell if isinstance(cell, str) else cell.text for cell in row] for row in (header, *rows))
    grid = [[clip(printable(text), widest) for text in row] for row in texts]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join(
        "  ".join(
            text.ljust(width) if column in left else text.rjust(width)
            for column, (text, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in grid
    )


def html_shell() -> Any:
    """The running IPython shell if it can show HTML, else None."""
    shell = running_shell()
    return shell if shell and "text/html" in shell.display_formatter.active_types else None


def publish(text: str, html: Callable[[], str]) -> None:
    """Show one output: both forms in a notebook, and the text alone in a terminal."""
    if html_shell():
        from IPython.display import display

        display({"text/plain": text, "text/html": html()}, raw=True)
    else:
        # Windows gives a file or a pipe a code page, which lacks some characters.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding))
