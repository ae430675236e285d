"""GPU time before and after, as bars. Each label lies above its bars, and so takes none of their width."""

from collections.abc import Sequence
from typing import Any

from ...analysis.compare.changes import ChangeRow
from ...model.units import format_duration
from ..document import drawing
from ..document.cells import plot_text
from ..document.html import ACCENT

_COLORS = {"before": "#a9b0b8", "after": ACCENT}
_WIDTH, _LONGEST_BAR, _ROW = 720, 600, 44


def _times(row: ChangeRow) -> dict[str, int]:
    return {"before": row.before_ns, "after": row.after_ns}


def chart_svg(rows: Sequence[ChangeRow]) -> str:
    longest, shapes = max(max(row.before_ns, row.after_ns, 1) for row in rows), []
    for number, row in enumerate(rows):
        top = _ROW * number
        shapes.append(drawing.label(0, top + 12, row.label))
        for y, (side, time) in zip((top + 16, top + 28), _times(row).items(), strict=True):
            length = _LONGEST_BAR * time / longest
            shapes.append(f'<rect y="{y}" width="{length:.1f}" height="10" fill="{_COLORS[side]}"/>')
            shapes.append(drawing.label(length + 5, y + 9, f"{format_duration(time)} {side}"))
    return drawing.svg(_WIDTH, _ROW * len(rows), shapes)


def chart_figure(rows: Sequence[ChangeRow], per_step: bool) -> dict[str, Any]:
    """Plotly's data and layout."""
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": side,
            "y": list(range(len(rows))),
            "x": [_times(row)[side] / 1e6 for row in rows],
            "marker": {"color": color},
            "hovertext": [f"{side}: {format_duration(_times(row)[side])}" for row in rows],
            "hoverinfo": "text",
        }
        for side, color in _COLORS.items()
    ]
    above = {"xref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}
    return drawing.plotly_figure(
        bars,
        height=90 + _ROW * len(rows),
        margin={"t": 30, "b": 45, "l": 10, "r": 20},
        bargap=0.5,
        annotations=[{"text": plot_text(row.label), "y": at - 0.22, **above} for at, row in enumerate(rows)],
        xaxis={"title": {"text": f"GPU time{' per step' * per_step} (ms)"}, "gridcolor": drawing.GRID},
        yaxis={"visible": False, "range": [len(rows) - 0.5, -0.8]},
    )
