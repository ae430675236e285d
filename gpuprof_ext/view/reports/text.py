"""The report as plain text."""

from ...analysis.tables.summary import summarize
from ...model.events import Events
from ...model.units import counted
from ..document import terminal
from ..document.cells import FORMATS, Cell, clip, printable
from .content import Content, report_content, verdict_of
from .trace_tables import Table

_LONGEST_CELL = 100


def verdict(events: Events) -> str:
    """One sentence, such as ``GPU busy 38% of 412 ms: 4,320 kernels, 12 copies (48 MB)``."""
    return verdict_of(events, summarize(events))


def text_report(events: Events) -> str:
    return as_text(report_content(events))


def as_text(content: Content) -> str:
    blocks = [_lines(content.verdict, *content.notes, *(f"Warning: {text}" for text in content.warnings))]
    for finding in content.findings:
        details = (f"  {text}" for text in (finding.place, finding.remedy) if text)
        blocks.append(_lines(f"{finding.title}: {finding.message}", *details))
    for table in content.tables:
        parts = _lines(table.title, table.caption), terminal.table(*grid(table), widest=56), left_out(table)
        blocks.append("\n".join(filter(None, parts)))
    return "\n\n".join([*blocks, _lines(*content.footer)])


def grid(table: Table) -> tuple[list[str], list[list[Cell]], set[int]]:
    """The arguments of `html.table` and `terminal.table`, for the rows that a static report shows."""
    rows = table.rows[: table.shown]
    cells: list[list[Cell]] = [[] for _ in rows]
    for position, column in enumerate(table.columns):
        most = max(row.get(column.field) or 0 for row in rows) if column.bar else 0
        for row, line in zip(rows, cells, strict=True):
            value = row.get(column.field)
            text = "" if value is None else clip(FORMATS[column.unit](value), _LONGEST_CELL)
            tooltip = "" if position else row.get("tooltip", "")
            line.append(Cell(text, tooltip, value / most if value and most else None, column.unit == "code"))
    words = {position for position, column in enumerate(table.columns) if column.unit in ("text", "code")}
    return [column.title for column in table.columns], cells, words


def left_out(table: Table) -> str:
    if len(table.rows) <= table.shown:
        return ""
    return f"and {counted(len(table.rows) - table.shown, 'more row')}: see trace.{table.id}()"


def _lines(*lines: str) -> str:
    return "\n".join(printable(line) for line in lines if line)
