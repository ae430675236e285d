"""Pieces of static reports. They take plain text and return HTML.

Styles are inline, since untrusted notebooks strip <style>, and their colours suit both themes.
"""

import base64
import html
from collections.abc import Collection, Sequence

from .cells import Cell, Grid, as_cell, clip, printable

ACCENT = "#3d8fd9"
MUTED = "#7f8791"
WARNING = "#d98e04"
_RULE = "1px solid rgba(128,128,128,0.25)"
_LONGEST_TOOLTIP = 400


def escape(text: str) -> str:
    """Safe between tags and in a quoted attribute."""
    return html.escape(printable(text))


def report(*parts: str, css_class: str = "") -> str:
    """The frame around a report's parts, which are HTML."""
    # MathJax would otherwise typeset whatever lies between two dollar signs.
    classes = f"gpuprof-report tex2jax_ignore mathjax_ignore {css_class}".strip()
    return f'<div class="{classes}" style="font-size:13px;line-height:1.45">{"".join(parts)}</div>'


def headline(text: str) -> str:
    return f'<div style="font-size:16px;font-weight:600;margin:4px 0">{escape(text)}</div>'


def heading(text: str) -> str:
    return f'<div style="font-weight:600;margin:14px 0 2px">{escape(text)}</div>'


def paragraph(text: str) -> str:
    return f'<div style="margin:3px 0">{escape(text)}</div>'


def note(text: str) -> str:
    """Small print."""
    return f'<div style="font-size:12px;color:{MUTED};margin:4px 0">{escape(text)}</div>'


def callout(title: str, *lines: str, color: str = ACCENT) -> str:
    """A bold title and some lines, set off by a coloured edge."""
    body = "".join(f"<div>{escape(line)}</div>" for line in lines if line)
    style = f"border-left:3px solid {color};padding:2px 10px;margin:6px 0"
    return f'<div style="{style}"><b>{escape(title)}</b>{body}</div>'


def warning(text: str) -> str:
    style = f"border-left:3px solid {WARNING};padding:2px 10px;margin:6px 0"
    return f'<div style="{style}"><b>Warning:</b> {escape(text)}</div>'


def picture(svg: str, description: str) -> str:
    """An SVG document as an <img>, which untrusted notebooks keep."""
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return f'<img src="{source}" alt="{escape(description)}" style="max-width:100%;margin:6px 0">'


def table(header: Sequence[str], rows: Grid, left: Collection[int] = (0,)) -> str:
    """The columns numbered in `left` hold words; the others hold numbers, and align to the right."""
    sides = ["left" if column in left else "right" for column in range(len(header))]
    head = "".join(
        f'<th style="text-align:{side};padding:2px 8px;color:{MUTED}">{escape(title)}</th>'
        for title, side in zip(header, sides, strict=True)
    )
    body = "".join(
        f'<tr style="background:transparent;border-top:{_RULE}">'
        + "".join(_cell(as_cell(value), side) for value, side in zip(row, sides, strict=True))
        + "</tr>"
        for row in rows
    )
    style = "border-collapse:collapse;table-layout:auto;margin:2px 0;font-size:12px"
    return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cell(cell: Cell, side: str) -> str:
    style = f"text-align:{side};padding:2px 8px"
    if cell.code:
        style += ";font-family:monospace;white-space:pre-wrap"
    elif side == "right":
        style += ";white-space:nowrap"
    tooltip = f' title="{escape(clip(cell.tooltip, _LONGEST_TOOLTIP))}"' if cell.tooltip else ""
    bar = ""
    if cell.bar:
        width = max(round(48 * min(cell.bar, 1)), 1)
        bar = f'<div style="float:left;width:{width}px;height:9px;margin:4px {54 - width}px 0 0;'
        bar += f'background:{ACCENT}"></div>'
        style += ";min-width:120px"
    return f'<td style="{style}"{tooltip}>{bar}{escape(cell.text)}</td>'
