"""Rows as totals that add up, and back."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ...model.beyond.folded import Label, Total
from ...model.events import Events

_Row = TypeVar("_Row")
_More = ParamSpec("_More")
Totals = dict[tuple[Label, ...], Total]


class _Shape(NamedTuple):
    """A table's fields. Any other whole number in a row is a sum."""

    identity: tuple[str, ...]
    labels: tuple[str, ...] = ()


_SHAPES = {
    "kernels": _Shape(("name",), ("short_name",)),
    "copies": _Shape(("direction", "source", "destination")),
    "breakdown": _Shape(("kind",)),
    "lines": _Shape(("file", "line"), ("function", "source")),
    "ranges": _Shape(("name",)),
    "operators": _Shape(("name", "shapes")),
    "idle": _Shape(("pid", "rank", "device", "stream")),
    # These are no tables of their own.
    "functions": _Shape(("within_file", "within_line", "file", "function")),
    "callees": _Shape(("file", "function")),  # the functions of one line
    "calls": _Shape(("model", "instance", "name")),
    "devices": _Shape(("device",)),
    "summary": _Shape(()),
}
_JOINED: dict[str, Callable[[int, int], int]] = {"min_ns": min, "max_ns": max}


def total_of(table: str, values: Mapping[str, Any]) -> Total:
    named = (*_SHAPES[table].identity, *_SHAPES[table].labels)
    sums = {name: value for name, value in values.items() if type(value) is int and name not in named}
    # A bandwidth cannot be added, but the time in which it held can.
    if values.get("bandwidth") and table == "copies":
        sums["sized_ns"] = round(values["bytes"] / values["bandwidth"] * 1e9)
    sums.pop("mean_ns", None)
    return Total({name: values[name] for name in named}, sums)


def add_up(table: str, totals: Iterable[Total], into: Totals | None = None) -> Totals:
    into = {} if into is None else into
    for labels, sums in totals:
        known = into.setdefault(_key(table, labels), Total(labels, {}))
        for name, value in sums.items():
            join = _JOINED.get(name, int.__add__)
            known.sums[name] = join(known.sums[name], value) if name in known.sums else value
    return into


def _key(table: str, labels: Mapping[str, Any]) -> tuple[Label, ...]:
    return tuple(labels.get(name) for name in _SHAPES[table].identity)


def folded_totals(events: Events, table: str) -> Iterator[Total]:
    return (total for folded in events.folded for total in folded.tables.get(table, ()))


def whole_rows(
    table: str, row_type: type[_Row], rows: Iterable[_Row], earlier: Iterable[Total]
) -> list[_Row]:
    """What is no sum, such as a counter's reading, stays that of the timeline."""
    own = {_key(table, vars(row)): row for row in rows}
    totals = add_up(table, [*(total_of(table, vars(row)) for row in own.values()), *earlier])
    declared = fields(row_type)  # type: ignore[arg-type]
    blank = {each.name: 0 if each.type is int else None for each in declared if each.default is MISSING}
    whole_ns = sum(total.sums.get("total_ns", 0) for total in totals.values())
    found = []
    for key, (labels, sums) in totals.items():
        values: dict[str, Any] = {**labels, **sums}
        if table == "kernels":
            total_ns = sums.get("total_ns", 0)
            values |= {
                "mean_ns": round(total_ns / (sums.get("count") or 1)),
                "share": total_ns / (whole_ns or 1),
            }
        if sums.get("sized_ns"):
            values["bandwidth"] = sums.get("bytes", 0) / sums["sized_ns"] * 1e9
        values = {each.name: values[each.name] for each in declared if each.name in values}
        row: Any = own.get(key)
        found.append(replace(row, **values) if row else row_type(**blank | values))
    return found


def with_folded(
    table: str, row_type: type[_Row], order: Callable[[_Row], Any]
) -> Callable[
    [Callable[Concatenate[Events, _More], list[_Row]]], Callable[Concatenate[Events, _More], list[_Row]]
]:
    """Makes a table cover the folded records too. Its rows are then sorted anew."""

    def decorate(
        rows_of: Callable[Concatenate[Events, _More], list[_Row]],
    ) -> Callable[Concatenate[Events, _More], list[_Row]]:
        @functools.wraps(rows_of)
        def whole(events: Events, /, *args: _More.args, **kwargs: _More.kwargs) -> list[_Row]:
            rows = rows_of(events, *args, **kwargs)
            if not events.folded:
                return rows
            rows = whole_rows(table, row_type, rows, folded_totals(events, table))
            return sorted(rows, key=order)

        return whole

    return decorate
