"""The pictures of memory: a GPU's stacked bar, and the curve over time."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..memory.log import UNKNOWN
from ..memory.sampler import Sampler
from ..model.units import format_memory
from . import html, terminal

_WIDTH = 760
_SPANS = 250
_TEXT_BAR_WIDTH = 60
_GPU_COLORS = (html.ACCENT, "#e07b39", "#4aa564", "#b565c9", "#d1495b", "#2bb3b1", "#b59a2f", "#8d6e63")
_GRID = "rgba(128,128,128,0.25)"


class Part(NamedTuple):
    """A piece of a GPU's memory."""

    label: str
    size: int | None
    color: str
    letter: str  # stands for the colour in a terminal
    detail: str = ""


class Line(NamedTuple):
    label: str
    color: str
    is_main: bool
    seconds: list[float]
    sizes: list[int]  # or UNKNOWN


def bar_svg(parts: Sequence[Part], total: int) -> str:
    shapes, left, legend_left = [], 0.0, 0
    for part in parts:
        if part.size:
            width = _WIDTH * part.size / total
            shapes.append(
                f'<rect x="{left:.1f}" width="{max(width, 1):.1f}" height="22" fill="{part.color}"/>'
            )
            shapes.append(f'<rect x="{legend_left}" y="30" width="10" height="10" fill="{part.color}"/>')
            shapes.append(_label(legend_left + 14, 39, part.label))
            left += width
            legend_left += 26 + round(5.8 * len(part.label))
    return _svg(44, shapes)


def bar_text(parts: Sequence[Part], total: int) -> str:
    ends = accumulate((part.size or 0 for part in parts), initial=0)
    widths = [right - left for left, right in pairwise(round(end / total * _TEXT_BAR_WIDTH) for end in ends)]
    legend = "  ".join(f"{part.letter} {part.label.lower()}" for part in parts if part.size)
    return f"[{''.join(part.letter * width for part, width in zip(parts, widths, strict=True))}]\n{legend}"


def lines_of(sampler: Sampler) -> list[Line]:
    lines = []
    names = [name for name in sampler.backend.series if name != "active"]
    for position, gpu in enumerate(sampler.log.gpus):
        prefix = f"GPU {'?' if gpu.index is None else gpu.index}: " if len(sampler.log.gpus) > 1 else ""
        for name in names:
            times, sizes = gpu.series[name].outline(_SPANS)
            if max(sizes, default=UNKNOWN) != UNKNOWN:
                seconds = [max(time - sampler.start_ns, 0) / 1e9 for time in times]
                color = _GPU_COLORS[position % len(_GPU_COLORS)]
                lines.append(Line(prefix + name, color, name == names[0], seconds, sizes))
    return lines


def _units(lines: Sequence[Line]) -> tuple[tuple[float, str], tuple[int, str]]:
    longest = max((line.seconds[-1] for line in lines), default=0)
    highest = max((max(line.sizes) for line in lines), default=0)
    return (1, "s") if longest >= 1 else (1e-3, "ms"), (2**30, "GiB") if highest >= 2**30 else (2**20, "MiB")


def plot(lines: Sequence[Line]) -> terminal.Plot:
    picture = html.picture(curve_svg(lines), "GPU memory over time")
    return plotly_figure(lines), {"text/plain": "", "text/html": picture}


def plotly_figure(lines: Sequence[Line]) -> dict[str, Any]:
    """Plotly's JSON, made without importing Plotly, which would take longer than most cells."""
    (tick, time_unit), (step, size_unit) = _units(lines)
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": line.label,
            "x": [round(second / tick * 1e4) / 1e4 for second in line.seconds],
            "y": [None if size == UNKNOWN else round(size / step * 1e4) / 1e4 for size in line.sizes],
            "line": {
                "shape": "hv",
                "color": line.color,
                "width": 1.5,
                "dash": "solid" if line.is_main else "dot",
            },
            "hovertemplate": f"%{{y:,.2f}} {size_unit}",
        }
        for line in lines
    ]
    axis = {"gridcolor": _GRID, "zerolinecolor": _GRID}
    layout = {
        "height": 240,
        "margin": {"l": 70, "r": 20, "t": 30, "b": 30},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"color": html.MUTED, "size": 11},
        "hovermode": "x",
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": {**axis, "ticksuffix": f" {time_unit}"},
        "yaxis": {**axis, "ticksuffix": f" {size_unit}", "rangemode": "tozero"},
    }
    return {"data": traces, "layout": layout}


def curve_svg(lines: Sequence[Line]) -> str:
    (tick, time_unit), (step, _) = _units(lines)
    left, right, top, bottom = 64, _WIDTH - 30, 28, 190
    longest = max(max(line.seconds[-1] for line in lines), 1e-6)
    highest = max(max(max(line.sizes) for line in lines), 2**20)
    shapes = []
    for size in _ticks(highest / step):
        y = round(bottom - (bottom - top) * size * step / highest)
        shapes.append(f'<path d="M{left} {y}H{right}" stroke="{_GRID}"/>')
        shapes.append(_label(left - 6, y + 4, format_memory(size * step), "end"))
    for time in _ticks(longest / tick):
        shapes.append(
            _label(
                left + (right - left) * time * tick / longest, bottom + 16, f"{time:g} {time_unit}", "middle"
            )
        )
    legend_left = left
    across, up = (right - left) / longest, (bottom - top) / highest
    for line in lines:
        path, drawing = f"M{legend_left} 10h18", False
        for second, size in zip(line.seconds, line.sizes, strict=True):
            x, y = left + round(across * second), bottom - round(up * size)
            if size != UNKNOWN:
                path += f"H{x}V{y}" if drawing else f"M{x} {y}"
            drawing = size != UNKNOWN
        stroke = f'fill="none" stroke="{line.color}" stroke-width="1.5"'
        stroke += "" if line.is_main else ' stroke-dasharray="2 3"'
        shapes.append(f'<path d="{path}" {stroke}/>')
        shapes.append(_label(legend_left + 22, 14, line.label))
        legend_left += 36 + 6 * len(line.label)
    return _svg(bottom + 22, shapes)


def _ticks(top: float) -> list[float]:
    """Up to six round numbers from zero."""
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) < 6)
    return [step * count for count in range(int(top / step) + 1)]


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{round(x)}" y="{round(y)}" text-anchor="{anchor}">{html.escape(text)}</text>'


def _svg(height: int, shapes: list[str]) -> str:
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    style = f'font-family="sans-serif" font-size="11" fill="{html.MUTED}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(shapes)}</svg>'
