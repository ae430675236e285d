"""Pieces of plain-text reports, and the choice between text and HTML."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...model.source.names import running_shell
from .cells import Grid, clip, printable

# A Plotly figure, and by their MIME types the forms for where Plotly's renderer is missing.
Plot = tuple[dict[str, Any], dict[str, str]]

_PLOTLY = "application/vnd.plotly.v1+json"
# The plot would otherwise offer to upload itself.
_PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False, "responsive": True}


def table(header: Sequence[str], rows: Grid, left: Collection[int] = (0,), widest: int = 64) -> str:
    """Aligned columns, as `html.table` takes them. No cell is longer than `widest`."""
    grid = [
        [clip(printable(cell if isinstance(cell, str) else cell.text), widest) for cell in row]
        for row in (header, *rows)
    ]
    widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    layout = "  ".join(f"{{:{'<' if column in left else '>'}{width}}}" for column, width in enumerate(widths))
    return "\n".join([layout.format(*row).rstrip() for row in grid])


def html_shell() -> Any:
    """The running IPython shell if it can show HTML, else None."""
    shell = running_shell()
    return shell if shell and "text/html" in shell.display_formatter.active_types else None


def publish(text: str, html: Callable[[], str], plot: Callable[[], Plot] | None = None) -> None:
    """Show a report: both forms and then any plot in a notebook, and the text alone in a terminal."""
    if shell := html_shell():
        shell.display_pub.publish({"text/plain": text, "text/html": html()}, {})
        if plot:
            # The front end brings its own plotly.js, so the output stays small.
            figure, fallbacks = plot()
            shell.display_pub.publish({_PLOTLY: {**figure, "config": _PLOTLY_CONFIG}, **fallbacks}, {})
    else:
        # Windows gives a file or a pipe a code page, which lacks some characters.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding))
