"""The report's tables, as plain values. The static report and the viewer both draw from these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...analysis.tables.idle import idle_rows
from ...analysis.tables.kernels import copy_rows, kernel_rows
from ...analysis.tables.lines import LineRow, line_rows
from ...analysis.tables.scopes import operator_rows, range_rows
from ...analysis.tables.steps import step_rows, step_spread
from ...model.events import Events, Listing
from ...model.units import format_duration, format_share
from ..document.cells import Unit, file_name
from .variants import distinct_labels

_Row = dict[str, Any]

_WHOLE_CELL, _CELL_LINES, _OTHER_LINES = 25, 60, 10


class Column(NamedTuple):
    field: str
    title: str
    unit: Unit
    bar: bool = False


@dataclass(frozen=True)
class Table:
    """Besides its columns' fields, a row may have a `tooltip`, a `key` by which the viewer finds its
    events, and a `span` of time to zoom to. A value of None is shown as a blank.
    """

    id: str
    title: str
    columns: list[Column]
    rows: list[_Row]
    caption: str = ""
    verdict: str = ""  # a sentence for the top of the report
    shown: int = 10  # the rows of a static report, and of the viewer until more are asked for
    optional: Sequence[str] = field(default=(), repr=False)  # fields to leave out if all are blank

    def __post_init__(self) -> None:
        blank = {name for name in self.optional if not any(row.get(name) for row in self.rows)}
        self.columns[:] = [column for column in self.columns if column.field not in blank]


def report_tables(events: Events) -> list[Table]:
    """Those that have rows."""
    builders = (_lines, _kernels, _copies, _ranges, _operators, _steps, _idle)
    return [table for build in builders if (table := build(events)).rows]


def _kernels(events: Events) -> Table:
    index = {name: number for number, name in enumerate(events.names)}
    columns = [
        Column("label", "Kernel", "text"),
        Column("total_ns", "Total", "time", bar=True),
        Column("share", "Share", "share"),
        Column("count", "Count", "count"),
        Column("mean_ns", "Mean", "time"),
        Column("max_ns", "Longest", "time"),
    ]
    kernels = kernel_rows(events)
    labels = distinct_labels({row.name: row.short_name for row in kernels})
    rows = [
        _values(row, columns, label=labels[row.name], key=index[row.name], tooltip=row.name)
        for row in kernels
    ]
    return Table("kernels", "Kernels", columns, rows)


def _copies(events: Events) -> Table:
    columns = [
        Column("direction", "Direction", "text"),
        Column("route", "Memory", "text"),
        Column("total_ns", "Total", "time", bar=True),
        Column("count", "Count", "count"),
        Column("bytes", "Size", "bytes"),
        Column("bandwidth", "Bandwidth", "rate"),
        Column("without_bytes", "Of unknown size", "count"),
    ]
    rows = [
        _values(
            row,
            columns,
            route=f"{row.source} to {row.destination}",
            key=f"{row.direction} {row.source} {row.destination}",
        )
        for row in copy_rows(events)
    ]
    return Table("copies", "Copies", columns, rows, optional=["without_bytes"])


def _lines(events: Events) -> Table:
    """The cell, then the costliest lines of other functions, then work without a line, then the rest."""
    columns = [
        Column("place", "Line", "text"),
        Column("source", "Source", "code"),
        Column("gpu_ns", "GPU time", "time", bar=True),
        Column("inclusive_gpu_ns", "With calls", "time"),
        Column("kernels", "Kernels", "count"),
        Column("memcpy_bytes", "Copied", "bytes"),
        Column("blocked_ns", "Host blocked", "time"),
    ]
    found = line_rows(events) if len(events.stacks) > 1 else []
    if not any(row.line for row in found):
        return Table("lines", "Lines", columns, [])
    if all(row.inclusive_gpu_ns == row.gpu_ns for row in found):
        columns = [column for column in columns if column.field != "inclusive_gpu_ns"]

    def values(row: LineRow) -> _Row:
        numbers = {name: value or None for name, value in _values(row, columns, place=None).items()}
        return numbers | _place(row) | {"key": f"{row.file}:{row.line}" if row.line else ""}

    listing = events.listing or Listing("", ())
    in_cell = {
        row.line: row for row in found if row.file == listing.file and 0 < row.line <= len(listing.lines)
    }
    unrecorded = _unrecorded_lines(events, listing, in_cell)
    cell = [
        (values(in_cell[number]) if number in in_cell else {})
        | ({"note": "not recorded"} if number in unrecorded else {})
        | {"place": str(number), "source": listing.lines[number - 1].expandtabs(4)}
        for number in _listed_lines(listing, set(in_cell), sorted(unrecorded)[:_OTHER_LINES])
    ]
    others = [row for row in found if row.line and in_cell.get(row.line) is not row]
    # A line on which the host waits can cost as much as one that keeps the GPU busy.
    others.sort(key=lambda row: -max(row.gpu_ns, row.blocked_ns))
    # Lines read best in their function's order.
    costliest, functions = others[:_OTHER_LINES], [(row.file, row.function) for row in others]
    costliest.sort(key=lambda row: (functions.index((row.file, row.function)), row.line))
    without_line = [row for row in found if not row.line]
    shown = [*cell[:_CELL_LINES], *map(values, costliest + without_line)]
    rows = [*shown, *cell[_CELL_LINES:], *map(values, others[_OTHER_LINES:])]
    caption = ""
    if events.provenance.cut_short or events.provenance.ends_early:
        caption = "The trace ends before the code did, so each line counts only its work until then."
    if unrecorded:
        columns.insert(2, Column("note", "", "text"))
        caption += f" From line {min(unrecorded)} on, no GPU work was recorded."
    optional = ["source", "memcpy_bytes", "blocked_ns"]
    return Table("lines", "Lines", columns, rows, caption, shown=len(shown), optional=optional)


def _unrecorded_lines(events: Events, listing: Listing, in_cell: dict[int, LineRow]) -> set[int]:
    """The code after the last statement that the trace reached. Left blank, it would read as idle."""
    if not (events.provenance.cut_short or events.provenance.ends_early):
        return set()
    working = {number: row for number, row in in_cell.items() if row.inclusive_gpu_ns or row.blocked_ns}
    reached = max((number for number, row in working.items() if row.function == "<module>"), default=0)
    return {
        number
        for number, text in enumerate(listing.lines, 1)
        if number > reached and number not in working and text.strip()[:1] not in ("", "#", ")", "]", "}")
    } - ({1} if listing.lines and listing.lines[0].startswith("%%") else set())


def _place(row: LineRow) -> _Row:
    if not row.line:
        return {"place": row.file}
    file = file_name(row.file).removeprefix("Cell ")
    source, is_function = row.source.strip(), row.function not in ("", "<module>")
    return {
        "place": f"{file}:{row.line}" + (f" {row.function}" if is_function and not source else ""),
        "source": source or None,
        "tooltip": f"{row.file}, line {row.line}" + (f", in {row.function}" if is_function else ""),
    }


def _listed_lines(listing: Listing, working: set[int], also: list[int]) -> list[int]:
    """All lines of a short cell; of a long one, those with GPU work and the line before each, and `also`."""
    written = [number for number, text in enumerate(listing.lines, 1) if text.strip()]
    written = [number for number in written if number > 1 or not listing.lines[0].startswith("%%")]
    if len(written) <= _WHOLE_CELL:
        return written
    return [number for number in written if number in working or number + 1 in working or number in also]


def _ranges(events: Events) -> Table:
    columns = [
        Column("name", "Range", "text"),
        Column("gpu_ns", "GPU time", "time", bar=True),
        Column("kernels", "Kernels", "count"),
        Column("memcpy_bytes", "Copied", "bytes"),
        Column("count", "Count", "count"),
        Column("host_ns", "Host time", "time"),
    ]
    rows = [_values(row, columns, key=row.name) for row in range_rows(events)]
    return Table("ranges", "Ranges", columns, rows, optional=["memcpy_bytes"])


def _operators(events: Events) -> Table:
    columns = [
        Column("name", "Operator", "text"),
        Column("shapes", "Input shapes", "text"),
        Column("gpu_ns", "GPU time", "time", bar=True),
        Column("inclusive_gpu_ns", "With calls", "time"),
        Column("kernels", "Kernels", "count"),
        Column("count", "Count", "count"),
        Column("tflops", "TFLOP/s", "number"),
    ]
    rows = [
        _values(row, columns, key=f"{row.name} {row.shapes.replace(' ', '')}")
        for row in operator_rows(events)
    ]
    return Table("operators", "Operators", columns, rows, optional=["shapes", "tflops"])


def _steps(events: Events) -> Table:
    steps = step_rows(events)
    columns = [
        Column("step", "Step", "text"),
        *_process_column(events),
        Column("time_ns", "Time", "time", bar=True),
        Column("busy_ns", "GPU busy", "time"),
        Column("host_ns", "Host time", "time"),
        Column("kernels", "Kernels", "count"),
        Column("memcpy_bytes", "Copied", "bytes"),
    ]
    rows = [_values(row, columns, span=(row.start_ns, row.end_ns)) for row in steps]
    sentence = ""
    if (spread := step_spread(steps)) and spread.count > 1:
        slowest, processes = spread.slowest, len({step.pid for step in steps})
        where, whose = (
            (f", in {processes} processes,", f" of pid {slowest.pid}") if processes > 1 else ("", "")
        )
        sentence = (
            f"{spread.count:,} steps{where} of {format_duration(spread.median_ns)} (median) "
            f"± {format_duration(spread.stdev_ns)} (standard deviation). "
            f"The slowest, step {slowest.step}{whose}, took {format_duration(slowest.time_ns)}."
        )
    return Table("steps", "Steps", columns, rows, verdict=sentence, shown=5, optional=["memcpy_bytes"])


def _idle(events: Events) -> Table:
    streams = [row for row in idle_rows(events) if row.idle_ns]
    causes = [
        Column("host_ns", "Waiting for the host", "time"),
        Column("queued_ns", "Between queued kernels", "time"),
        Column("other_stream_ns", "Waiting on another stream", "time"),
        Column("unknown_ns", "Cause unknown", "time"),
    ]
    columns = [
        Column("place", "Stream", "text"),
        *_process_column(events),
        Column("idle_ns", "Idle", "time", bar=True),
        *causes,
    ]
    rows = [_values(row, columns, place=f"GPU {row.device}, stream {row.stream}") for row in streams]
    caption = ""
    if streams:
        first = streams[0]
        parts = [(getattr(first, cause.field), cause.title.lower()) for cause in causes]
        shares = ", ".join(f"{format_share(ns, first.idle_ns)} {cause}" for ns, cause in parts if ns)
        stream = f"Stream {first.stream}" + (", the busiest," if len(streams) > 1 else "")
        caption = f"{stream} was idle for {format_duration(first.idle_ns)}: {shares}."
    return Table("idle", "Idle time", columns, rows, caption, shown=4, optional=["unknown_ns"])


def _process_column(events: Events) -> list[Column]:
    return [Column("pid", "Process", "text")] if len(events.processes) > 1 else []


def _values(row: Any, columns: list[Column], **given: Any) -> _Row:
    """What is given, and the row's own value for each other column."""
    return {
        column.field: getattr(row, column.field) for column in columns if column.field not in given
    } | given
