"""What the reports' pictures and plots share. Their colours suit both themes."""

from typing import Any

from .html import MUTED, escape

GRID = "rgba(128,128,128,0.25)"


def svg(width: int, height: int, shapes: list[str], rendering: str = "auto") -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    style = f'font-family="sans-serif" font-size="11" shape-rendering="{rendering}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(shapes)}</svg>'


def label(x: float, y: float, text: str, anchor: str = "start", color: str = MUTED) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(text)}</text>'


def plotly_figure(data: list[dict[str, Any]], **layout: Any) -> dict[str, Any]:
    """Plotly's JSON, made without importing Plotly, which would take longer than most cells."""
    clear = dict.fromkeys(("paper_bgcolor", "plot_bgcolor"), "rgba(0,0,0,0)")
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    return {"data": data, "layout": {**clear, "font": {"color": MUTED}, "legend": legend, **layout}}
