"""A report that is written once and shown as HTML or as text."""

from collections.abc import Callable, Collection, Sequence

from . import html, terminal
from .cells import Grid, printable


class Page:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._html: list[str] = []
        self._plot: Callable[[], terminal.Plot] | None = None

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

    def plot(self, make: Callable[[], terminal.Plot]) -> "Page":
        """It goes below, and is made only in a notebook."""
        self._plot = make
        return self

    def text(self) -> str:
        return "\n".join(self._text).strip("\n")

    def publish(self) -> None:
        terminal.publish(self.text(), lambda: html.report(*self._html), self._plot)

    def _add(self, text: str, markup: str) -> "Page":
        self._text.append(text)
        self._html.append(markup)
        return self
