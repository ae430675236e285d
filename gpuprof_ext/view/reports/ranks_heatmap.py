"""Each rank's time as a heatmap: a picture for the report, and a Plotly figure."""

from typing import Any

from ...analysis.ranks.balance import RankRow, Ranks
from ...model.units import format_duration, format_share
from ..document.drawing import label, svg
from ..document.html import ACCENT, MUTED, WARNING

MEASURES = {
    "compute": "compute_ns",
    "communication": "comm_ns",
    "overlap": "overlap_ns",
    "idle": "idle_ns",
    "waits for others": "waited_ns",
}
_LEFT, _TOP, _ROW, _WIDEST, _WIDEST_CELL, _NARROWEST_LABEL = 110, 22, 24, 800, 64, 36
_MOST_COLUMNS = 256
_STRAGGLER = "#d6453d"


def share(row: RankRow, name: str) -> float:
    return min(getattr(row, name) / row.span_ns, 1.0) if row.span_ns else 0.0


def _columns(job: Ranks) -> list[list[RankRow | int]]:
    """A missing rank keeps its place, as a number."""
    slots: dict[int, RankRow | int] = {rank: rank for rank in job.missing[: 16 * len(job.ranks)]}
    slots |= {row.rank: row for row in job.ranks}
    ordered = [slots[rank] for rank in sorted(slots)]
    each = -(-len(ordered) // _MOST_COLUMNS)
    return [ordered[first : first + each] for first in range(0, len(ordered), each)]


def heatmap_svg(job: Ranks) -> str:
    """A column that stands for several ranks shows the most unusual of them, so that no outlier is lost."""
    columns = _columns(job)
    width = min(_WIDEST / len(columns), _WIDEST_CELL)
    gap = 1 if width > 8 else 0
    stragglers = {row.rank for row in job.stragglers}
    parts = [label(_LEFT - 8, _TOP - 7, "rank", "end")]
    for line, (title, name) in enumerate(MEASURES.items()):
        y = _TOP + line * _ROW
        usual = sorted(share(row, name) for row in job.ranks)[len(job.ranks) // 2]
        parts.append(label(_LEFT - 8, y + 16, title, "end"))
        for place, column in enumerate(columns):
            x, rows = _LEFT + place * width, [row for row in column if isinstance(row, RankRow)]
            shown = max(rows, key=lambda row: abs(share(row, name) - usual), default=None)
            color = MUTED if not shown else WARNING if name in ("idle_ns", "waited_ns") else ACCENT
            opacity = 0.06 + 0.94 * share(shown, name) if shown else 0.15
            parts.append(
                f'<rect x="{x:.2f}" y="{y}" width="{width - gap:.2f}" height="{_ROW - 1}" '
                f'fill="{_on_white(color, opacity)}"/>'
            )
            if width >= _NARROWEST_LABEL:
                text = format_share(getattr(shown, name), shown.span_ns) if shown else "–"
                parts.append(label(x + width / 2, y + 16, text, "middle", "#111"))
    bottom = _TOP + len(MEASURES) * _ROW
    every = 2 ** int(_NARROWEST_LABEL // width).bit_length() if width < 20 else 1
    for place, column in enumerate(columns):
        x, ranks = _LEFT + (place + 0.5) * width, [getattr(row, "rank", row) for row in column]
        if place % every == 0:
            parts.append(label(x, _TOP - 7, str(ranks[0]), "middle"))
        if stragglers.intersection(ranks):
            parts.append(f'<path d="M{x:.1f} {bottom + 2}l5 8h-10z" fill="{_STRAGGLER}"/>')
    legend = "Shares of each rank's span." + (" The triangles mark stragglers." if stragglers else "")
    if len(columns[0]) > 1:
        legend += f" A column shows the most unusual of {len(columns[0])} ranks."
    parts.append(label(_LEFT, bottom + 24, legend))
    return svg(_LEFT + max(round(width * len(columns)) + 16, 360), bottom + 30, parts, "crispEdges")


def _on_white(color: str, opacity: float) -> str:
    """Opaque, so that the numbers read the same in a dark theme."""
    return "#" + "".join(f"{round(255 - (255 - part) * opacity):02x}" for part in bytes.fromhex(color[1:]))


def heatmap_figure(job: Ranks) -> Any:
    import plotly.graph_objects as go

    heatmap = go.Heatmap(
        x=[str(row.rank) for row in job.ranks],
        y=list(MEASURES),
        z=[[share(row, name) for row in job.ranks] for name in MEASURES.values()],
        text=[[format_duration(getattr(row, name)) for row in job.ranks] for name in MEASURES.values()],
        hovertemplate="rank %{x}, %{y}: %{text} (%{z:.1%})<extra></extra>",
        colorscale="Blues",
        zmin=0,
        zmax=1,
        colorbar={"tickformat": ".0%", "title": {"text": "of its span"}},
    )
    axes = {"xaxis": {"title": {"text": "rank"}, "type": "category"}, "yaxis": {"autorange": "reversed"}}
    return go.Figure(heatmap, {"height": 300, "margin": {"t": 20}, **axes})
