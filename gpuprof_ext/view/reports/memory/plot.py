"""The pictures of memory: a GPU's stacked bar, and the curve over time."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import add
from typing import Any, Literal, NamedTuple

import numpy as np

from ....memory.sampling.log import UNKNOWN
from ....memory.summary import Summary
from ...document import drawing, html
from ...document.cells import plot_text
from ...document.drawing import GRID, label, svg
from ...document.page import Picture, Plot

_WIDTH = 760
_TEXT_BAR_WIDTH = 60
_HELD_ON = 1.01
_GPU_COLORS = (html.ACCENT, "#e07b39", "#4aa564", "#b565c9", "#d1495b", "#2bb3b1", "#b59a2f", "#8d6e63")
# Each kind's label, colour and letter.
KINDS = {
    "parameters": ("Parameters and buffers", html.ACCENT, "#"),
    "gradients": ("Gradients", "#4aa564", "="),
    "optimizer": ("Optimizer state", "#b565c9", "o"),
    "activations": ("Activations", "#e07b39", "+"),
    "other": ("Other", "#a5adb8", "."),
}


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
    style: Literal["solid", "dot", "area"]  # areas lie on top of each other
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


def lines_of(summary: Summary) -> list[Line]:
    """With several GPUs, the kinds are those of the one with the highest peak."""
    lines = []
    fullest = max(summary.gpus, key=lambda gpu: gpu.main.peak or 0, default=None)
    for position, gpu in enumerate(summary.gpus):
        prefix = f"GPU {'?' if gpu.device is None else gpu.device}: " if len(summary.gpus) > 1 else ""
        stack = gpu.stack if gpu is fullest and gpu.peak else None
        for kind, (title, color, _) in KINDS.items():
            if stack and any(sizes := stack.parts.get(kind, [])):
                lines.append(Line(prefix + title.lower(), color, "area", stack.seconds, sizes))
        for name, course in gpu.courses.items():
            is_drawn = name == "active" or (stack and name == "allocated")
            if not is_drawn and max(course.sizes, default=UNKNOWN) != UNKNOWN:
                color = html.MUTED if stack else _GPU_COLORS[position % len(_GPU_COLORS)]
                style: Any = "solid" if course is gpu.main else "dot"
                lines.append(Line(prefix + name, color, style, course.seconds, course.sizes))
    return list(map(_held_on, lines))


def _held_on(line: Line) -> Line:
    """Or the last value would have no width, and where memory runs out that is the peak."""
    return line._replace(
        seconds=[*line.seconds, line.seconds[-1] * _HELD_ON], sizes=[*line.sizes, line.sizes[-1]]
    )


def _on_top_of_each_other(lines: Sequence[Line]) -> list[Line]:
    piled: list[Line] = []
    for line in lines:
        below = piled[-1].sizes if piled and piled[-1].style == line.style == "area" else None
        piled.append(line._replace(sizes=list(map(add, line.sizes, below))) if below else line)
    return piled


class _Axes:
    """How far the lines reach, and in which units to say so."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.longest, self.highest = 1e-6, 2**20
        for line in _on_top_of_each_other(lines):
            self.longest, self.highest = max(self.longest, line.seconds[-1]), max(self.highest, *line.sizes)
        self.tick, self.time_unit = (1.0, "s") if self.longest >= 1 else (1e-3, "ms")
        self.step, self.size_unit = (2**30, "GiB") if self.highest >= 2**30 else (2**20, "MiB")


def picture(lines: Sequence[Line]) -> Picture:
    return Picture(curve_svg(lines), "GPU memory over time")


def plot(lines: Sequence[Line]) -> Plot:
    return plotly_figure(lines), {"text/plain": "", "text/html": html.markup(picture(lines))}


def plotly_figure(lines: Sequence[Line]) -> dict[str, Any]:
    axes = _Axes(lines)
    tick, step = axes.tick, axes.step
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": plot_text(line.label),
            "x": np.round(np.divide(line.seconds, tick), 4).tolist(),
            "y": [None if size < 0 else size for size in _rounded(line.sizes, step)],
            "hovertemplate": f"%{{y:,.2f}} {axes.size_unit}",
        }
        | (
            {
                "stackgroup": "kinds",
                "fillcolor": line.color,
                "line": {"shape": "hv", "color": line.color, "width": 0},
            }
            if line.style == "area"
            else {"line": {"shape": "hv", "color": line.color, "width": 1.5, "dash": line.style}}
        )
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
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        xaxis={**axis, "ticksuffix": f" {axes.time_unit}"},
        yaxis={**axis, "ticksuffix": f" {axes.size_unit}", "rangemode": "tozero"},
    )


def _rounded(sizes: list[int], unit: int) -> list[float]:
    array = np.array(sizes, float)
    return list(np.where(array == UNKNOWN, UNKNOWN, np.round(array / unit, 4)).tolist())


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
    drawn: list[str] = []
    for line in _on_top_of_each_other(lines):
        path = _path(np.round(left + np.multiply(line.seconds, across)), line.sizes, bottom, up)
        if line.style == "area":
            path = f"M{legend_left + 8} 5h10v10h-10z{path}V{bottom}H{left + round(across * line.seconds[0])}z"
            drawn.insert(0, f'<path d="{path}" fill="{line.color}"/>')
        else:
            dashes = ' stroke-dasharray="2 3"' * (line.style == "dot")
            stroke = f'fill="none" stroke="{line.color}" stroke-width="1.5"{dashes}'
            drawn.append(f'<path d="M{legend_left} 10h18{path}" {stroke}/>')
        shapes.append(label(legend_left + 22, 14, line.label))
        legend_left += 32 + round(5.6 * len(line.label))
    return svg(_WIDTH, bottom + 22, shapes + drawn)


def _path(across: Any, sizes: list[int], bottom: int, up: float) -> str:
    """In steps, and without the points that change nothing."""
    array = np.array(sizes, float)
    heights = np.where(array == UNKNOWN, -1, bottom - np.round(array * up)).astype(int)
    shown = np.append(np.flatnonzero(np.diff(heights, prepend=-1)), len(sizes) - 1)
    points = zip(
        across[shown].astype(int).tolist(),
        heights[shown].tolist(),
        [-1, *heights[shown].tolist()],
        strict=False,
    )
    return "".join(
        f"M{x} {y}" if before < 0 <= y else f"H{x}V{y}" if y >= 0 else f"H{x}" * (before >= 0)
        for x, y, before in points
    )


def _ticks(top: float) -> list[float]:
    """Up to six round numbers from zero."""
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) < 6)
    return [step * count for count in range(int(top / step) + 1)]
