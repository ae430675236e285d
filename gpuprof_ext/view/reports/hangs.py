"""The report on a stuck job."""

from collections import defaultdict

from ...analysis.hangs.diagnosis import Hang
from ...model.units import counted, naming, numbers
from ..document import html
from ..document.cells import printable
from ..document.ranks_tables import Table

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


def _warnings(hang: Hang) -> list[str]:
    return hang.warnings + (
        [f"There is no dump of {naming(hang.without_dump)}."] if hang.without_dump else []
    )


def _group(name: str, description: str) -> str:
    return name if description in ("", "undefined") else f"{name} ({description})"


def _tables(hang: Hang) -> list[Table]:
    mismatches = [
        [_group(row.group, row.description), f"{row.seq:,}", side.call, numbers(side.ranks), side.place]
        for row in hang.mismatches
        for side in row.variants
    ]
    waits = [
        [
            _group(row.group, row.description),
            f"{row.seq:,}",
            row.op,
            *map(numbers, (row.waiting, row.missing, row.without_dump)),
            row.place,
        ]
        for row in hang.blocked
    ]
    return [
        _table(title, header.split(", "), rows)
        for title, header, rows in (
            ("Mismatched collectives", "group, number, call, ranks, at", mismatches),
            ("Where ranks wait", "group, number, operation, waiting, missing, no dump, at", waits),
        )
        if rows
    ]


def _table(title: str, header: list[str], rows: list[list[str]]) -> Table:
    title += f" (the first {_SHOWN} of {len(rows):,})" if len(rows) > _SHOWN else ""
    return Table(title, header, rows[:_SHOWN], set(header) - {"number"})


def hang_text(hang: Hang) -> str:
    lines = [_verdict(hang), *_explanations(hang), *(f"Warning: {text}" for text in _warnings(hang))]
    return "\n\n".join(["\n".join(map(printable, lines)), *(table.as_text() for table in _tables(hang))])


def hang_html(hang: Hang) -> str:
    return html.report(
        html.headline(_verdict(hang)),
        *map(html.paragraph, _explanations(hang)),
        *map(html.warning, _warnings(hang)),
        *(table.as_html() for table in _tables(hang)),
    )
