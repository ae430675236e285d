"""The report as HTML that needs no kernel, no script and no trust."""

from ..document import html
from ..document.cells import clip
from ..timeline.picture import timeline_svg
from .prepared import Prepared
from .text import grid, left_out


def static_report(report: Prepared, css_class: str = "") -> str:
    content, layout = report.content, report.layout
    parts = [html.headline(content.verdict), *map(html.note, content.notes)]
    parts += map(html.warning, content.warnings)
    for finding in content.findings:
        parts.append(html.callout(finding.title, finding.message, clip(finding.place, 200), finding.remedy))
    if layout.bands or layout.events.counters:
        svg, omission = timeline_svg(layout)
        parts.append(html.picture(svg, f"Timeline. {content.verdict}"))
        parts += map(html.note, filter(None, (report.notice, omission)))
    for table in content.tables:
        parts += [html.heading(table.title), table.caption and html.paragraph(table.caption)]
        parts += [html.table(*grid(table)), left_out(table) and html.note(left_out(table))]
    return html.report(*parts, *map(html.note, content.footer), css_class=css_class)
