"""The modules as a tree, in which repeated siblings are one row that opens."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from ....analysis.tables.modules import Modules, Pattern, Place
from ....model.events import Events
from ....model.units import COUNT, TIME
from ...document.table import TEXT, Column, Row, Table
from .columns import USE

_SHOWN = 16
# A sibling that takes this many times the usual is shown beside its folded row.
_OUTLIER = 2
_MOST_OUTLIERS = 3


class _Node(NamedTuple):
    row: Row
    children: list["_Node"]


def module_table(events: Events) -> Table:
    columns = [
        Column("Module", TEXT, "name"),
        Column("Type", TEXT, "type"),
        Column("GPU time", TIME, "gpu_ns", bar=True),
        Column("Forward", TIME, "forward_ns"),
        Column("Backward", TIME, "backward_ns"),
        Column("Kernels", COUNT, "kernels"),
        Column("Calls", COUNT, "calls"),
        *USE,
    ]
    modules = Modules(events)
    _open_costliest(roots := _tree(modules))
    rows = list(_flattened(roots, 0))
    if not any(row.get("backward_ns") for row in rows):
        del columns[3:5]
    return Table(
        columns, rows, "Modules", id="modules", shown=_SHOWN, widest=72, longest=100, charges=modules.charges
    )


def _tree(modules: Modules) -> list[_Node]:
    members: dict[Pattern, list[Place]] = defaultdict(list)
    within: dict[Pattern, list[Pattern]] = defaultdict(list)
    for place in sorted(modules.places, key=lambda place: -modules.totals[place]["gpu_ns"]):
        members[modules.pattern(place)].append(place)
    for pattern in sorted(members, key=lambda pattern: -modules.totals[pattern]["gpu_ns"]):
        within[pattern[:-1]].append(pattern)

    def single(place: Place, among_models: bool = False) -> Row:
        row = modules.row(place)
        name = f"{row.model}: {row.name}" if among_models and place.path else row.name
        own = {"name": name if place.path else row.model, "type": row.type, "calls": row.calls or None}
        return {**modules.totals[place], **own, "key": modules.charges.row_of[place]}

    def node(pattern: Pattern, children: list[_Node]) -> _Node:
        places = members[pattern]
        if len(places) == 1:
            return _Node(single(places[0]), children)
        among_models = len({place.model for place in places}) > 1
        each = [_Node(single(place, among_models), []) for place in places]
        # The members and the children are two views of one time, and a flame graph takes only one.
        for one in each:
            one.row["again"] = bool(children)
        usual = median_low(one.row["gpu_ns"] for one in each)
        outliers = [one for one in each if one.row["gpu_ns"] > _OUTLIER * usual][:_MOST_OUTLIERS]
        if rest := each[len(outliers) :] if children or outliers else []:
            title = f"the other {len(rest):,}" if outliers else f"each of the {len(rest):,}"
            each = [*outliers, *children, *(rest if len(rest) == 1 else [_Node({"name": title}, rest)])]
        own = {
            "name": f"{_shared_name(places)}, {len(places):,} times",
            "type": pattern[-1][1],
            "calls": sum(modules.calls[place] for place in places) or None,
            "key": modules.charges.row_of[pattern],
        }
        return _Node(modules.totals[pattern] | own, each)

    nodes: dict[Pattern, _Node] = {}
    for pattern in sorted(members, key=len, reverse=True):
        nodes[pattern] = node(pattern, [nodes[child] for child in within[pattern]])
    return [nodes[pattern] for pattern in within[()]]


def _shared_name(places: list[Place]) -> str:
    levels = zip(*(place.path for place in places), strict=True)
    parts = (names[0] if len(set(names)) == 1 else names[0].rstrip("0123456789") + "*" for names in levels)
    return ".".join(parts) or places[0].name


def _open_costliest(roots: list[_Node]) -> None:
    """As many as a report has room for."""
    closed, room = list(roots), _SHOWN - len(roots)
    while closed:
        closed.sort(key=lambda node: node.row.get("gpu_ns", 0))
        row, children = closed.pop()
        if "key" in row and 0 < len(children) <= room:
            row["open"], room = True, room - len(children)
            closed += children


def _flattened(nodes: list[_Node], depth: int) -> Iterator[Row]:
    for row, children in nodes:
        yield ({"open": False} if children else {}) | row | {"depth": depth}
        yield from _flattened(children, depth + 1)
