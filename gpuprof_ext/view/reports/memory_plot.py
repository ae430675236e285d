"""The pictures of memory: a GPU's stacked bar, and the curve over time."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ...memory.sampling.log import UNKNOWN
from ...memory.sampling.sampler import Sampler
from ..document import drawing, html
from ..document.drawing import GRID, label, svg
from ..document.page import Picture, Plot

_WIDTH = 760
_SPANS = 250
_TEXT_BAR_WIDTH = 60
_GPU_COLORS = (html.ACCENT, "#e07b39", "#4aa564", "#b565c9", "#d1495b", "#2bb3b1", "#b59a2f", "#8d6e63")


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
            shapes.append(label(legend_left + 14, 39, part.label))
            left += width
            legend_left += 26 + round(5.8 * len(part.label))
    return svg(_WIDTH, 44, shapes)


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


class _Axes:
    """How far the lines reach, and in which units to say so."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.longest, self.highest = 1e-6, 2**20
        for line in lines:
            self.longest, self.highest = max(self.longest, line.seconds[-1]), max(self.highest, *line.sizes)
        self.tick, self.time_unit = (1.0, "s") if self.longest >= 1 else (1e-3, "ms")
        self.step, self.size_unit = (2**30, "GiB") if self.highest >= 2**30 else (2**20, "MiB")


def plot(lines: Sequence[Line]) -> Plot:
    picture = html.markup(Picture(curve_svg(lines), "GPU memory over time"))
    return plotly_figure(lines), {"text/plain": "", "text/html": picture}


def plotly_figure(lines: Sequence[Line]) -> dict[str, Any]:
    axes = _Axes(lines)
    tick, step = axes.tick, axes.step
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
            "hovertemplate": f"%{{y:,.2f}} {axes.size_unit}",
        }
        for line in lines
    ]
    axis = {"gridcolor": GRID, "zerolinecolor": GRID}
    return drawing.plotly_figure(
        traces,
        height=240,
        margin={"l": 70, "r": 20, "t": 30, "b": 30},
        font={"color": html.MUTED, "size": 11},
        hovermode="x",
        showlegend=True,
        xaxis={**axis, "ticksuffix": f" {axes.time_unit}"},
        yaxis={**axis, "ticksuffix": f" {axes.size_unit}", "rangemode": "tozero"},
    )


def curve_svg(lines: Sequence[Line]) -> str:
    axes = _Axes(lines)
    left, right, top, bottom = 64, _WIDTH - 30, 28, 190
    across, up = (right - left) / axes.longest, (bottom - top) / axes.highest
    shapes = []
    for size in _ticks(axes.highest / axes.step):
        y = bottom - round(up * size * axes.step)
        shapes.append(f'<path d="M{left} {y}H{right}" stroke="{GRID}"/>')
        shapes.append(label(left - 6, y + 4, f"{size:g} {axes.size_unit}", "end"))
    for time in _ticks(axes.longest / axes.tick):
        x = left + round(across * time * axes.tick)
        shapes.append(label(x, bottom + 16, f"{time:g} {axes.time_unit}", "middle"))
    legend_left = left
    for line in lines:
        path, is_down = f"M{legend_left} 10h18", False
        for second, size in zip(line.seconds, line.sizes, strict=True):
            x, y = left + round(across * second), bottom - round(up * size)
            if size != UNKNOWN:
                path += f"H{x}V{y}" if is_down else f"M{x} {y}"
            is_down = size != UNKNOWN
        stroke = f'fill="none" stroke="{line.color}" stroke-width="1.5"'
        stroke += "" if line.is_main else ' stroke-dasharray="2 3"'
        shapes.append(f'<path d="{path}" {stroke}/>')
        shapes.append(label(legend_left + 22, 14, line.label))
        legend_left += 36 + 6 * len(line.label)
    return svg(_WIDTH, bottom + 22, shapes)


def _ticks(top: float) -> list[float]:
    """Up to six round numbers from zero."""
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) < 6)
    return [step * count for count in range(int(top / step) + 1)]
