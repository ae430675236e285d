"""Pieces of static reports. They take plain text and return HTML.

Styles are inline, since untrusted notebooks strip <style>, and their colours suit both themes.
"""

import base64
import html
from collections.abc import Collection, Sequence
from itertools import starmap, zip_longest

from .cells import Cell, Grid, as_cell, clip, printable

ACCENT = "#3d8fd9"
MUTED = "#7f8791"
WARNING = "#d98e04"
_RULE = "1px solid rgba(128,128,128,0.25)"
_LONGEST_TOOLTIP = 400
_LONGEST_UNBROKEN = 24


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


def callout(title: str, *lines: str) -> str:
    """A bold title and some lines, set off by a coloured edge."""
    body = "".join(f"<div>{escape(line)}</div>" for line in lines if line)
    return _edged(ACCENT, f"<b>{escape(title)}</b>{body}")


def warning(text: str) -> str:
    return _edged(WARNING, f"<b>Warning:</b> {escape(text)}")


def _edged(color: str, markup: str) -> str:
    return f'<div style="border-left:3px solid {color};padding:2px 10px;margin:6px 0">{markup}</div>'


def picture(svg: str, description: str) -> str:
    """An SVG document as an <img>, which untrusted notebooks keep."""
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return f'<img src="{source}" alt="{escape(description)}" style="max-width:100%;margin:6px 0">'


def table(
    header: Sequence[str], rows: Grid, left: Collection[int] = (0,), remarks: Sequence[Sequence[str]] = ()
) -> str:
    """The columns numbered in `left` hold words; the others hold numbers, and align to the right.

    `remarks` has, for each row, the sentences that go under it.
    """
    sides = ["left" if column in left else "right" for column in range(len(header))]
    titles = [escape(title).replace("_", "_<wbr>") for title in header]
    head = "".join(
        f'<th style="text-align:{side};padding:2px 8px;color:{MUTED}">{title}</th>'
        for title, side in zip(titles, sides, strict=True)
    )
    body = "".join(_row(row, sides, under or ()) for row, under in zip_longest(rows, remarks))
    style = "border-collapse:collapse;table-layout:auto;margin:2px 0;font-size:12px"
    return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _row(row: Sequence[str | Cell], sides: list[str], remarks: Sequence[str]) -> str:
    cells = "".join(starmap(_cell, zip(row, sides, strict=True)))
    markup = f'<tr style="background:transparent;border-top:{_RULE}">{cells}</tr>'
    if remarks:
        style = "text-align:left;padding:0 8px 4px 24px;max-width:760px"
        under = f'<td colspan="{len(row)}" style="{style}">{"".join(map(paragraph, remarks))}</td>'
        markup += f'<tr style="background:transparent">{under}</tr>'
    return markup


def _cell(value: str | Cell, side: str) -> str:
    style = f"text-align:{side};padding:2px 8px"
    if isinstance(value, str) and len(value) <= _LONGEST_UNBROKEN:
        return f'<td style="{style};white-space:nowrap">{escape(value)}</td>'
    cell = as_cell(value)
    is_long = side == "left" and len(cell.text) > _LONGEST_UNBROKEN
    if is_long:  # it gives way, or it would push the numbers out of sight
        style += ";overflow-wrap:anywhere;min-width:160px"
    if cell.code:
        style += ";font-family:monospace;white-space:pre-wrap"
    elif not is_long:
        style += ";white-space:nowrap"
    tooltip = f' title="{escape(clip(cell.tooltip, _LONGEST_TOOLTIP))}"' if cell.tooltip else ""
    bar = ""
    if cell.bar:
        width = max(round(48 * min(cell.bar, 1)), 1)
        bar = f'<div style="float:left;width:{width}px;height:9px;margin:4px {54 - width}px 0 0;'
        bar += f'background:{ACCENT}"></div>'
        style += ";min-width:120px"
    return f'<td style="{style}"{tooltip}>{bar}{escape(cell.text)}</td>'
