"""Titled tables for the reports on ranks and hangs, in which a column that is all blank is left out."""

from collections.abc import Collection, Sequence

from . import html, terminal


class Table:
    """The columns titled in `words` hold words, and the others hold numbers."""

    def __init__(
        self, title: str, header: Sequence[str], rows: Sequence[Sequence[str]], words: Collection[str]
    ) -> None:
        used = [column for column in range(len(header)) if any(row[column] for row in rows)]
        self._title = title
        self._header, *self._rows = ([row[column] for column in used] for row in (header, *rows))
        self._left = [column for column, name in enumerate(self._header) if name in words]

    def __bool__(self) -> bool:
        return bool(self._rows)

    def as_text(self) -> str:
        return f"{self._title}\n{terminal.table(self._header, self._rows, self._left, widest=100)}"

    def as_html(self) -> str:
        return html.heading(self._title) + html.table(self._header, self._rows, self._left)
