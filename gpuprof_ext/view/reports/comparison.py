"""The report on a comparison, and its chart."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...analysis.compare.changes import Change, ChangeRow, Changes
from ...model.units import TIME, counted, format_bytes, format_duration, format_share
from ..document import drawing
from ..document.cells import clip, plot_text
from ..document.html import ACCENT
from ..document.page import Block, Gap, Page, Plot, Text
from ..document.table import CODE, FIGURE, Cell, Column, Table
from .variants import distinct_labels

_SHOWN = 10
_NEGLIGIBLE = 0.001  # of all the GPU time
_LONGEST_LABEL = 60
_WIDEST_CELL = 2 * _LONGEST_LABEL  # a label, and what tells it from another


def verdict(found: Changes) -> str:
    return f"Simulated: {_verdict(found)}" if found.simulated else _verdict(found)


def _verdict(found: Changes) -> str:
    if found.inconclusive:
        which = "Neither trace holds" if len(found.inconclusive) > 1 else "One trace does not hold"
        return f"No verdict. {which} all the work, so the figures are only of what was recorded."
    time = found.span_ns
    subject = "A step takes" if found.per_step else "The GPU's span is"
    times = f"{subject} {format_duration(time.after)}, against {format_duration(time.before)} before"
    if not (time.before and time.after):
        return f"Nothing to compare. {times}."
    if time.verdict == "same":
        return f"No change. {times}."
    if time.verdict == "noise":
        spread = format_duration(time.spread or 0)
        return f"No change beyond noise. {times}, within the steps' spread of {spread}."
    ratio = max(time.before, time.after) / min(time.before, time.after)
    if ratio >= 2:
        return f"{ratio:,.1f} times {'slower' if time.verdict == 'grew' else 'faster'}. {times}."
    share = format_share(abs(time.after - time.before), time.before)
    return f"{share} {'more' if time.verdict == 'grew' else 'less'} time. {times}."


def comparison_page(found: Changes) -> Page:
    def plot() -> Plot:
        return chart(found), {"text/plain": "A Plotly chart of the tables above."}

    blocks: list[Block] = [
        Text("note", _basis(found)),
        Text("warning", *found.warnings),
        Gap(),
        _totals(found),
    ]
    for noun, rows in _sections(found):
        heading = Text("heading", f"GPU time by {noun}", only_html=True)
        blocks += [Gap(), heading, _table(noun, rows), Text("note", _rest(noun, rows))]
    return Page(
        Text("headline", verdict(found)), *blocks, plot=plot if found.kernels or found.lines else None
    )


def chart(found: Changes) -> dict[str, Any]:
    """Plotly's data and layout: GPU time before and after, for the lines and kernels that changed most."""
    sections = [(noun, _changed(rows) or list(rows[:_SHOWN])) for noun, rows in _sections(found)]
    labels: list[str] = []
    bars: dict[int, ChangeRow] = {}
    for noun, rows in sections:
        labels.append(f"<b>{noun.capitalize()}s</b>")
        bars |= dict(enumerate(rows, len(labels)))
        labels += (plot_text(row.label) for row in rows)

    def series(name: str, color: str, times: list[int]) -> dict[str, Any]:
        return {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": list(bars),
            "x": [time / 1e6 for time in times],
            "marker": {"color": color},
            "hovertext": [f"{name}: {format_duration(time)}" for time in times],
            "hoverinfo": "text",
        }

    ticks = {
        "tickvals": list(range(len(labels))),
        "ticktext": [f"{label} " for label in labels],
        "range": [len(labels) - 0.4, -0.6],
    }
    return drawing.plotly_figure(
        [
            series("before", "#a9b0b8", [row.before_ns for row in bars.values()]),
            series("after", ACCENT, [row.after_ns for row in bars.values()]),
        ],
        height=90 + 24 * len(labels),
        margin={"t": 30, "b": 45, "r": 20},
        xaxis={"title": {"text": f"GPU time{' per step' * found.per_step} (ms)"}, "gridcolor": drawing.GRID},
        yaxis={**ticks, "automargin": True, "zeroline": False, "showgrid": False},
    )


def _basis(found: Changes) -> str:
    if found.inconclusive and not found.per_step:
        return "The figures are totals of each trace."
    if found.per_step:
        caveat = " One step cannot tell noise from change." if found.span_ns.spread is None else ""
        return f"Per step: {counted(found.before_steps, 'step')} before, {found.after_steps:,} after.{caveat}"
    which = "Only one trace has steps" if found.before_steps or found.after_steps else "There are no steps"
    remedy = "--iterations N or gp.step() gives steps."
    return f"{which}, so whole traces are compared and noise is unknown. {remedy}"


def _count(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() or value >= 100 else f"{value:.3g}"


def _totals(found: Changes) -> Table:
    def row(title: str, change: Change, unit: Callable[[float], str]) -> list[str]:
        percent = f"{change.fraction:+,.1%}" if abs(change.fraction or 0) >= 0.0005 else ""
        return [title, unit(change.before), unit(change.after), percent, change.verdict]

    rows = [
        row("Step time" if found.per_step else "Span", found.span_ns, format_duration),
        row("GPU busy", found.busy_ns, format_duration),
        row("Launches", found.launches, _count),
        row("Kernels", found.kernel_count, _count),
        row("Bytes copied", found.memcpy_bytes, format_bytes),
    ]
    figures = [Column(title, FIGURE) for title in ("before", "after", "change")]
    return Table.of([Column(""), *figures, Column("")], rows)


def _sections(found: Changes) -> Iterator[tuple[str, Sequence[ChangeRow]]]:
    """Lines and kernels, with the labels that are shown: short, and no two alike."""
    lines, kernels = (
        [replace(row, label=clip(row.label, _LONGEST_LABEL)) for row in rows]
        for rows in (found.lines, found.kernels)
    )
    if lines:
        uses = Counter(row.label for row in lines)
        placed = [f"{row.label} ({row.name})" if uses[row.label] > 1 else row.label for row in lines]
        yield "line", list(_labelled(lines, placed))
    if kernels:
        labels = distinct_labels({row.name: row.label for row in kernels})
        yield "kernel", list(_labelled(kernels, [labels[row.name] for row in kernels]))


def _labelled(rows: Sequence[ChangeRow], labels: Sequence[str]) -> Iterator[ChangeRow]:
    """Labels that are still alike get numbers."""
    seen: Counter[str] = Counter()
    for row, label in zip(rows, labels, strict=True):
        seen[label] += 1
        yield replace(row, label=f"{label} #{seen[label]}" if seen[label] > 1 else label)


def _changed(rows: Sequence[ChangeRow]) -> list[ChangeRow]:
    least = _NEGLIGIBLE * sum(max(row.before_ns, row.after_ns) for row in rows)
    changed = [row for row in rows if row.verdict not in ("same", "noise")]
    return [row for row in changed if row.verdict in ("came", "went") or abs(row.change_ns) >= least][:_SHOWN]


def _table(noun: str, rows: Sequence[ChangeRow]) -> Table:
    columns = [Column(noun, CODE), Column("before", TIME), Column("after", TIME)]
    columns += [Column("change", FIGURE), Column("kernels", FIGURE), Column("")]
    grid = [
        [
            Cell(row.label, tooltip=row.name),
            row.before_ns if row.verdict != "came" else None,
            row.after_ns if row.verdict != "went" else None,
            "+" * (row.change_ns > 0) + format_duration(row.change_ns),
            f"{_count(row.before_kernels)} → {_count(row.after_kernels)}",
            row.verdict,
        ]
        for row in _changed(rows)
    ]
    return Table.of(columns, grid, widest=_WIDEST_CELL)


def _rest(noun: str, rows: Sequence[ChangeRow]) -> str:
    if rows and rows[0].verdict == "unknown":
        hidden = len(rows) - len(_changed(rows))
        return f"Not shown: {counted(hidden, noun)} with less difference." if hidden else ""
    steady = sum(row.verdict in ("same", "noise") for row in rows)
    smaller = len(rows) - steady - len(_changed(rows))
    sentences = [f"{counted(smaller, f'more {noun}')} changed by less."] if smaller else []
    if smaller and not _changed(rows):
        sentences = [f"{counted(smaller, noun)} changed by under {_NEGLIGIBLE:.1%} of the GPU time."]
    sentences += [f"{counted(steady, noun)} stayed the same or within noise."] if steady else []
    return " ".join(sentences)
