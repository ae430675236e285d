"""A report that is written once and shown as HTML or as text."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from . import html, terminal
from .cells import Grid, printable

_PLOTLY = "application/vnd.plotly.v1+json"
# The plot would otherwise offer to upload itself.
_PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False, "responsive": True}


class Page:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._html: list[str] = []
        self._plot: Callable[[], tuple[dict[str, Any], str]] | None = None

    def headline(self, text: str) -> "Page":
        return self._add(printable(text), html.headline(text))

    def heading(self, text: str) -> "Page":
        return self._add("\n" + printable(text), html.heading(text))

    def paragraph(self, text: str) -> "Page":
        return self._add(printable(text), html.paragraph(text))

    def note(self, text: str) -> "Page":
        return self._add(printable(text), html.note(text))

    def callout(self, title: str, *lines: str) -> "Page":
        return self._add("\n  ".join(map(printable, (title, *lines))), html.callout(title, *lines))

    def warnings(self, sentences: Sequence[str]) -> "Page":
        for sentence in sentences:
            self._add(f"Warning: {printable(sentence)}", html.warning(sentence))
        return self

    def picture(self, svg: str, description: str, text: str) -> "Page":
        return self._add(text, html.picture(svg, description))

    def table(self, header: Sequence[str], rows: Grid, left: Collection[int]) -> "Page":
        return self._add(terminal.table(header, rows, left, widest=100), html.table(header, rows, left))

    def plot(self, make: Callable[[], tuple[dict[str, Any], str]]) -> "Page":
        """A Plotly figure to go below, with an SVG for where Plotly's renderer is missing."""
        self._plot = make
        return self

    def text(self) -> str:
        return "\n".join(self._text).strip("\n")

    def publish(self) -> None:
        terminal.publish(self.text(), lambda: html.report(*self._html))
        if self._plot and terminal.html_shell():
            from IPython.display import display

            figure, svg = self._plot()
            # The front end brings its own plotly.js, so the output stays small.
            forms = {_PLOTLY: {**figure, "config": _PLOTLY_CONFIG}, "text/plain": ""}
            display({**forms, "text/html": html.picture(svg, "GPU memory over time")}, raw=True)

    def _add(self, text: str, markup: str) -> "Page":
        self._text.append(text)
        self._html.append(markup)
        return self
