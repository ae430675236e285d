"""What the replay adds to a report: the untraced time, the gain of all remedies, and the critical path."""

from ....analysis.findings import Diagnosis
from ....analysis.replay.path import Path, PathRow
from ....analysis.replay.retime import retimed
from ....analysis.replay.simulator import Outcome, Simulator
from ....analysis.tables.steps import step_rows, step_spread
from ....model.events import Events
from ....model.units import TIME, format_duration, format_share
from ...document.cells import file_name
from ...document.page import Page, Text
from ...document.table import CODE, TEXT, Column, Table, values_of
from .columns import line_place, trace_table


def untraced_time(simulator: Simulator | None) -> str:
    if not simulator or not (source := simulator.events.provenance).tracer_cost or source.simulated:
        return ""
    return f"Untraced, it would take about {format_duration(simulator.untraced.wall_ns)}."


def cost_left_in(simulator: Simulator | None) -> str:
    if not simulator or simulator.events.provenance.tracer_cost:
        return ""
    return "The profiler's own cost is not known, so it is still in these times and gains."


def all_remedies(diagnosis: Diagnosis) -> str:
    if not diagnosis.simulator or not diagnosis.findings:
        return ""
    before, after = diagnosis.simulator.untraced.wall_ns, diagnosis.with_all_remedies()
    if after.wall_ns >= before:
        return ""
    which = "this remedy" if len(diagnosis.findings) == 1 else "all these remedies"
    return f"With {which}, a replay goes {_from_to(before, after.wall_ns)}. {_limit(after, 'Then')}".strip()


def replay_page(outcome: Outcome, changed: str, after: Events) -> Page:
    simulator = outcome.simulator
    before_ns = simulator.untraced.wall_ns
    if not changed:
        how = "untraced" if simulator.events.provenance.tracer_cost else "with nothing changed"
        recorded = f"against {format_duration(simulator.recorded_ns)} as recorded"
        sentence = f"{how}, the trace would take {format_duration(before_ns)}, {recorded}"
    else:
        old, new = step_spread(step_rows(retimed(simulator.untraced))), step_spread(step_rows(after))
        subject = "the trace would go"
        if old and new and old.count > 1:
            subject = f"a step would go {_from_to(old.median_ns, new.median_ns)}, and the trace"
        sentence = f"{changed}, {subject} {_from_to(before_ns, outcome.wall_ns)}"
    return Page(
        Text("headline", f"Simulated: {sentence}."),
        Text("note", _limit(outcome, "Then" if changed else "There"), cost_left_in(simulator)),
        Text("warning", *simulator.events.warnings),
    )


def path_table(path: Path | None) -> Table:
    columns = [
        Column("Line", TEXT, "place"),
        Column("Source", CODE, "source", optional=True),
        Column("On the path", TIME, "path_ns", bar=True),
        Column("Host", TIME, "host_ns"),
        Column("GPU", TIME, "gpu_ns"),
    ]
    rows = path.rows() if path else []
    rows *= any(row.line for row in rows)
    host, whole = sum(row.host_ns for row in rows), sum(row.path_ns for row in rows)
    return trace_table(
        "critical_path",
        "Critical path",
        columns,
        [values_of(row, columns, place=None) | line_place(row) for row in rows],
        caption=f"The chain that sets the time: {format_share(host, whole)} of it is the host's.",
        shown=5,
    )


def _from_to(before_ns: int, after_ns: int) -> str:
    return f"from {format_duration(before_ns)} to {format_duration(after_ns)}"


def _limit(outcome: Outcome, opening: str) -> str:
    """Which side sets the time, and where."""
    rows = Path(outcome).rows()
    host, gpu = sum(row.host_ns for row in rows), sum(row.gpu_ns for row in rows)
    if not rows:
        return ""

    def own(row: PathRow) -> int:
        return row.host_ns if host > gpu else row.gpu_ns

    top, side = max(rows, key=own), "the host" if host > gpu else "the GPU's work"
    sentence = f"{opening} {side} sets {format_share(max(host, gpu), host + gpu)} of the time"
    if not top.line:
        return f"{sentence}."
    share = format_share(own(top), host + gpu)
    return f"{sentence}, and line {top.line} of {file_name(top.file)} alone {share}."
