"""Rows: a list of dataclasses that displays as a table."""

from dataclasses import fields
from typing import Any, TypeVar

from ..model.units import counted, format_bytes, format_duration
from . import html, terminal
from .cells import Cell, clip

Row = TypeVar("Row")
_SHOWN = 50
_WIDEST = 120


class Rows(list[Row]):
    """A plain list. Its table is headed by the rows' field names, and shows the first 50."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Rows(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return "\n".join([terminal.table(*self._table()), *self._rest()]) if self else "[]"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        if not self:
            return html.report(html.note("No rows."))
        return html.report(html.table(*self._table()), *map(html.note, self._rest()))

    def _table(self) -> tuple[list[str], list[list[Cell]], set[int]]:
        names = [field.name for field in fields(self[0]) if field.repr]
        values = [[getattr(row, name) for name in names] for row in self[:_SHOWN]]
        words = {
            column for row in values for column, value in enumerate(row) if isinstance(value, str | tuple)
        }
        return names, [list(map(_cell, names, row)) for row in values], words

    def _rest(self) -> list[str]:
        return [f"and {counted(len(self) - _SHOWN, 'more row')}"] if len(self) > _SHOWN else []


def _cell(name: str, value: Any) -> Cell:
    """A field's name gives its unit."""
    if value is None:
        return Cell("")
    if isinstance(value, bool) or not isinstance(value, int | float):
        text = str(value).strip()
        return Cell(clip(text, _WIDEST), tooltip=text if len(text) > _WIDEST else "")
    if name.endswith("_ns"):
        return Cell(format_duration(value))
    if name.endswith("bandwidth"):
        return Cell(format_bytes(value) + "/s")
    if name.endswith("bytes"):
        return Cell(format_bytes(value))
    return Cell(f"{value:.3g}" if isinstance(value, float) and abs(value) < 100 else f"{value:,.0f}")
