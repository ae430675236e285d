"""Rows: a list of dataclasses that displays as a table. The names of their fields say how."""

import shutil
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from ...model.units import counted, format_memory
from . import html, terminal
from .cells import FORMATS, Cell, clip, file_name, printable

Row = TypeVar("Row")

_SHOWN = 50
_WIDEST, _NARROWEST = 64, 20  # of a column of words
_WIDTH_WITHOUT_TERMINAL = 120

_IDENTIFIERS = ("pid", "rank", "device", "stream", "step", "line")
_SENTENCES = ("message", "advice", "note")  # these go under their row
_SHORT_NAMES = ("short_name", "label")  # either stands in for `name`
_MINOR = ("inclusive_kernels", "inclusive_memcpy_bytes", "inclusive_blocked_ns")
# By the ending of a field's name; the first that fits counts.
_UNITS: dict[str, Callable[[Any], str]] = {
    "_ns": FORMATS["time"],
    "share": FORMATS["share"],
    "bandwidth": FORMATS["rate"],
    "without_bytes": FORMATS["count"],
    "memcpy_bytes": FORMATS["bytes"],
    "_bytes": format_memory,
    "bytes": FORMATS["bytes"],
    "": FORMATS["number"],
}


class Rows(list[Row]):
    """A plain list. Its table shows the first 50 rows, and names the fields that it leaves out."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Rows(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        if not self:
            return "[]"
        width = max(shutil.get_terminal_size((_WIDTH_WITHOUT_TERMINAL, 0)).columns, 2 * _NARROWEST)
        rows, names = self[:_SHOWN], _columns(self)
        header, *lines = _fitted(rows, names, width)
        text = [header]
        for row, line in zip(rows, lines, strict=True):
            text.append(line)
            for sentence in _sentences(row):
                text += (f"    {part}" for part in textwrap.wrap(printable(sentence), width - 4))
        return "\n".join([*text, *(textwrap.fill(note, width) for note in _notes(self, names))])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        if not self:
            return html.report(html.note("No rows."))
        rows, names = self[:_SHOWN], _columns(self)
        table = html.table(names, *_grid(rows, names), remarks=list(map(_sentences, rows)))
        return html.report(table, *map(html.note, _notes(self, names)))


def _fields(rows: Sequence[Any]) -> list[str]:
    return [field.name for field in fields(rows[0]) if field.repr and field.name not in _SENTENCES]


def _sentences(row: Any) -> list[str]:
    return [sentence for name in _SENTENCES if (sentence := getattr(row, name, ""))]


def _columns(rows: Sequence[Any]) -> list[str]:
    """The fields that are worth their room in the rows that are shown."""
    values = {name: [getattr(row, name) for row in rows[:_SHOWN]] for name in _fields(rows)}

    def is_telling(name: str) -> bool:
        if name in _MINOR or (name == "name" and values.keys() & _SHORT_NAMES):
            return False
        if name == "function" and any(values.get("source", ())):
            return False
        if name.startswith("inclusive_"):
            return values[name] != values[name.removeprefix("inclusive_")]
        return any(_cell(row, name).text for row in rows[:_SHOWN])

    return list(filter(is_telling, values))


def _notes(rows: Sequence[Any], columns: list[str]) -> list[str]:
    notes = [f"and {counted(len(rows) - _SHOWN, 'more row')}"] if len(rows) > _SHOWN else []
    others = [name for name in _fields(rows) if name not in columns]
    return notes + ([f"Other fields: {', '.join(others)}"] if others else [])


def _fitted(rows: Sequence[Any], names: list[str], width: int) -> list[str]:
    """The lines of a table whose words are cut as far as it takes to fit, within reason."""
    cells, words = _grid(rows, names)
    for widest in range(_WIDEST, _NARROWEST - 1, -2):
        lines = terminal.table(names, cells, words, widest).split("\n")
        if max(map(len, lines)) <= width:
            break
    return lines


def _grid(rows: Sequence[Any], names: list[str]) -> tuple[list[list[Cell]], set[int]]:
    """The cells, and the columns that hold words."""
    words = {
        column
        for column, name in enumerate(names)
        if any(isinstance(getattr(row, name), str | tuple) for row in rows)
    }
    return [[_cell(row, name) for name in names] for row in rows], words


def _cell(row: Any, name: str) -> Cell:
    value = getattr(row, name)
    if value is None or (name == "line" and not value):
        return Cell("")
    if name in _IDENTIFIERS:
        return Cell(str(value))
    if isinstance(value, int | float):
        return Cell(next(write for ending, write in _UNITS.items() if name.endswith(ending))(value))
    whole = str(value).strip()
    text = clip(file_name(whole) if name == "file" else whole, _WIDEST)
    whole = row.name if name in _SHORT_NAMES else whole
    return Cell(text, tooltip="" if whole == text else whole)
