"""The report's tables, as plain values. The static report and the viewer both draw from these."""

from typing import Any

from ...analysis.tables.idle import idle_rows
from ...analysis.tables.kernels import copy_charges, copy_rows, kernel_charges, kernel_rows
from ...analysis.tables.lines import LineRow, line_charges, line_rows
from ...analysis.tables.scopes import operator_charges, operator_rows, range_charges, range_rows
from ...analysis.tables.steps import StepRow, step_rows, step_spread
from ...model.events import Events, Listing
from ...model.units import BANDWIDTH, BYTES, COUNT, SHARE, TIME, counted, format_duration, format_share
from ..document.cells import file_name
from ..document.table import CODE, NUMBER, TEXT, Column, Row, Table, values_of
from .module_tree import module_table
from .variants import distinct_labels

_WHOLE_CELL, _CELL_LINES, _OTHER_LINES = 25, 60, 10
_MOST_FUNCTIONS = 8
_GPU_TIME = Column("GPU time", TIME, "gpu_ns", bar=True)
_KERNELS = Column("Kernels", COUNT, "kernels")
_COPIED = Column("Copied", BYTES, "memcpy_bytes", optional=True)
_COUNT = Column("Count", COUNT, "count")
_HOST_TIME = Column("Host time", TIME, "host_ns")
_WITH_CALLS = Column("With calls", TIME, "inclusive_gpu_ns")
_BACKWARD = Column("In backward", TIME, "backward_ns", optional=True)
_TOTAL = Column("Total", TIME, "total_ns", bar=True)


def _table(
    id: str, title: str, columns: list[Column], rows: list[Row], *, shown: int = 10, **more: Any
) -> Table:
    return Table(columns, rows, title, id=id, shown=shown, widest=56, longest=100, **more)


def _kernels(events: Events) -> Table:
    columns = [
        Column("Kernel", TEXT, "label"),
        _TOTAL,
        Column("Share", SHARE, "share"),
        _COUNT,
        Column("Mean", TIME, "mean_ns"),
        Column("Longest", TIME, "max_ns"),
    ]
    kernels = kernel_rows(events, charges := kernel_charges(events))
    labels = distinct_labels({row.name: row.short_name for row in kernels})
    rows = [
        values_of(row, columns, label=labels[row.name], key=charges.row_of[row.name], tooltip=row.name)
        for row in kernels
    ]
    return _table("kernels", "Kernels", columns, rows, charges=charges)


def _copies(events: Events) -> Table:
    charges = copy_charges(events)
    columns = [
        Column("Direction", TEXT, "direction"),
        Column("Memory", TEXT, "route"),
        _TOTAL,
        _COUNT,
        Column("Size", BYTES, "bytes"),
        Column("Bandwidth", BANDWIDTH, "bandwidth"),
        Column("Of unknown size", COUNT, "without_bytes", optional=True),
    ]
    rows = [
        values_of(
            row,
            columns,
            route=f"{row.source} to {row.destination}",
            key=charges.row_of[row.direction, row.source, row.destination],
        )
        for row in copy_rows(events, charges)
    ]
    return _table("copies", "Copies", columns, rows, charges=charges)


def _lines(events: Events) -> Table:
    """The cell, then the costliest lines of other functions, then work without a line, then the rest."""
    columns = [
        Column("Line", TEXT, "place"),
        Column("Source", CODE, "source", optional=True),
        _GPU_TIME,
        _BACKWARD,
        _WITH_CALLS,
        _KERNELS,
        _COPIED,
        Column("GPU idle", TIME, "idle_ns", optional=True),
        Column("Host blocked", TIME, "blocked_ns", optional=True),
    ]
    found = line_rows(events, charges := line_charges(events)) if len(events.stacks) > 1 else []
    if not any(row.line for row in found):
        return _table("lines", "Lines", columns, [])
    if all(row.inclusive_gpu_ns == row.gpu_ns for row in found):
        columns.remove(_WITH_CALLS)
    keys = {(frame.file, frame.line): key for key, frame in enumerate(charges.keys)}

    def values(row: LineRow) -> Row:
        numbers = {name: value or None for name, value in values_of(row, columns, place=None).items()}
        return (
            numbers
            | _place(row)
            | {"functions": row.functions}
            | ({"key": keys[at]} if (at := (row.file, row.line)) in keys else {})
        )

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
    # A line on which the host or the GPU waits can cost as much as one that keeps the GPU busy.
    others.sort(key=lambda row: -max(row.gpu_ns, row.blocked_ns, row.idle_ns))
    # Lines read best in their function's order.
    costliest, functions = others[:_OTHER_LINES], [(row.file, row.function) for row in others]
    costliest.sort(key=lambda row: (functions.index((row.file, row.function)), row.line))
    without_line = [row for row in found if not row.line]
    shown = [*cell[:_CELL_LINES], *map(values, costliest + without_line)]
    lost = sum(max(row.gpu_ns, row.blocked_ns) + row.idle_ns for row in found)
    first = [each for row in shown for each in _with_functions(row, lost)]
    rest = [*cell[_CELL_LINES:], *map(values, others[_OTHER_LINES:])]
    rows = [*first, *(each for row in rest for each in _with_functions(row, lost))]
    caption = ""
    if events.provenance.cut_short or events.provenance.ends_early:
        caption = "The trace ends before the code did, so each line counts only its work until then."
    if unrecorded:
        columns.insert(2, Column("", TEXT, "note"))
        caption += f" From line {min(unrecorded)} on, no GPU work was recorded."
    return _table(
        "lines",
        "Lines",
        columns,
        rows,
        caption=caption,
        shown=len(Table(columns, first).unfolded()),
        charges=charges,
        listing=True,
    )


def _with_functions(row: Row, total_ns: int) -> list[Row]:
    """A line, and beneath it the library's functions. It starts open if they tell apart much lost time."""
    functions = row.pop("functions", ())[:_MOST_FUNCTIONS]
    beneath = [
        {
            "source": f"{each.function} ({each.file})",
            "idle_ns": each.idle_ns or None,
            "blocked_ns": each.blocked_ns or None,
            "depth": 1,
        }
        for each in functions
    ]
    lost = sum(each.idle_ns + each.blocked_ns for each in functions)
    return [row | {"open": len(functions) > 1 and 4 * lost > total_ns}, *beneath] if beneath else [row]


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


def _place(row: LineRow) -> Row:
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
    columns = [Column("Range", TEXT, "name"), _GPU_TIME, _BACKWARD, _KERNELS, _COPIED, _COUNT, _HOST_TIME]
    charges = range_charges(events)
    rows = [values_of(row, columns, key=charges.row_of[row.name]) for row in range_rows(events, charges)]
    return _table("ranges", "Ranges", columns, rows, charges=charges)


def _operators(events: Events) -> Table:
    charges = operator_charges(events)
    columns = [
        Column("Operator", TEXT, "name"),
        Column("Input shapes", TEXT, "shapes", optional=True),
        _GPU_TIME,
        _WITH_CALLS,
        _KERNELS,
        _COUNT,
        Column("TFLOP/s", NUMBER, "tflops", optional=True),
    ]
    rows = [
        values_of(row, columns, key=charges.row_of[row.name, row.shapes])
        for row in operator_rows(events, charges)
    ]
    return _table("operators", "Operators", columns, rows, charges=charges)


def _steps(events: Events) -> Table:
    steps = step_rows(events)
    columns = [
        Column("Step", TEXT, "step"),
        Column("Phase", TEXT, "phase", optional=True),
        *_process_column(events),
        Column("Time", TIME, "time_ns", bar=True),
        Column("GPU busy", TIME, "busy_ns"),
        _HOST_TIME,
        _KERNELS,
        _COPIED,
    ]
    rows = [values_of(row, columns, span=(row.start_ns, row.end_ns)) for row in steps]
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
    caption = ""
    if steps and steps[0].inferred_from:
        caption = f"Inferred from {steps[0].inferred_from}. gp.step() marks steps of your own."
        sentence = _generation(steps) or sentence.replace(" steps", " inferred steps", 1)
    return _table("steps", "Steps", columns, rows, caption=caption, verdict=sentence, shown=5)


def _generation(steps: list[StepRow]) -> str:
    prefills, tokens = (
        step_spread([row for row in steps if row.phase == each]) for each in ("prefill", "token")
    )
    if not tokens:
        return ""
    first = f"the prefill took {format_duration(prefills.median_ns)}, and " if prefills else ""
    return (
        f"In generate(), {first}{counted(tokens.count, 'further token')} took "
        f"{format_duration(tokens.median_ns)} each (medians of inferred steps)."
    )


def _idle(events: Events) -> Table:
    streams = [row for row in idle_rows(events) if row.idle_ns]
    causes = [
        Column("Waiting for the host", TIME, "host_ns"),
        Column("Between queued kernels", TIME, "queued_ns"),
        Column("Waiting on another stream", TIME, "other_stream_ns"),
        Column("Cause unknown", TIME, "unknown_ns", optional=True),
    ]
    columns = [
        Column("Stream", TEXT, "place"),
        *_process_column(events),
        Column("Idle", TIME, "idle_ns", bar=True),
        *causes,
    ]
    rows = [values_of(row, columns, place=f"GPU {row.device}, stream {row.stream}") for row in streams]
    caption = ""
    if streams:
        first = streams[0]
        parts = [(getattr(first, cause.field), cause.title.lower()) for cause in causes]
        shares = ", ".join(f"{format_share(ns, first.idle_ns)} {cause}" for ns, cause in parts if ns)
        stream = f"Stream {first.stream}" + (", the busiest," if len(streams) > 1 else "")
        caption = f"{stream} was idle for {format_duration(first.idle_ns)}: {shares}."
    return _table("idle", "Idle time", columns, rows, caption=caption, shown=4)


def _process_column(events: Events) -> list[Column]:
    return [Column("Process", TEXT, "pid")] if len(events.processes) > 1 else []


# The report, in text, in HTML and in the viewer, shows those that have rows.
TABLES = (_lines, module_table, _kernels, _copies, _ranges, _operators, _steps, _idle)
