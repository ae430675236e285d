"""The report on a stuck job."""

from collections import defaultdict

from ...analysis.hangs.diagnosis import Hang
from ...model.units import COUNT, counted, naming, numbers
from ..document.page import Page, Text
from ..document.table import Column, Table

_SHOWN = 20


def _verdict(hang: Hang) -> str:
    if hang.culprits:
        verb = "holds" if len(hang.culprits) == 1 else "hold"
        return f"{naming(hang.culprits).capitalize()} {verb} up the job."
    if hang.blocked:
        return "No rank is to blame: all have joined what they wait in. Suspect the network or a GPU."
    return f"No rank waits in a collective, in the dumps of {counted(len(hang.ranks), 'rank')}."


def _explanations(hang: Hang) -> list[str]:
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row in hang.reasons:
        alike[row.reason, row.place].append(row.rank)
    lines = [
        f"{'Each of ' + naming(ranks) if len(ranks) > 1 else naming(ranks).capitalize()} {reason}."
        + (f" It is at {place}." if place else "")
        for (reason, place), ranks in alike.items()
    ]
    if any(len(row.suspects) == sum(len(side.ranks) for side in row.variants) for row in hang.mismatches):
        lines.append("The ranks disagree, and the dumps do not tell which side is wrong.")
    return lines[:_SHOWN]


def _group(name: str, description: str) -> str:
    return name if description in ("", "undefined") else f"{name} ({description})"


def hang_page(hang: Hang) -> Page:
    mismatches = [
        [_group(row.group, row.description), row.seq, side.call, numbers(side.ranks), side.place]
        for row in hang.mismatches
        for side in row.variants
    ]
    waits = [
        [_group(row.group, row.description), row.seq, row.op, *map(numbers, ranks), row.place]
        for row in hang.blocked
        for ranks in [(row.waiting, row.missing, row.without_dump)]
    ]
    without_dump = f"There is no dump of {naming(hang.without_dump)}." if hang.without_dump else ""
    return Page(
        Text("headline", _verdict(hang)),
        Text("paragraph", *_explanations(hang)),
        Text("warning", *hang.warnings, without_dump),
        _table("Mismatched collectives", ["call", "ranks", "at"], mismatches),
        _table("Where ranks wait", ["operation", "waiting", "missing", "no dump", "at"], waits),
    )


def _table(title: str, details: list[str], rows: list[list[object]]) -> Table:
    title += f" (the first {_SHOWN} of {len(rows):,})" if len(rows) > _SHOWN else ""
    columns = [Column("group"), Column("number", COUNT), *(Column(name, optional=True) for name in details)]
    return Table.of(columns, rows[:_SHOWN], title=title)
