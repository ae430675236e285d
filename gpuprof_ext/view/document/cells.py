"""What a table holds, whether it ends up in a page or in a terminal."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ...model.source.secrets import mask_credentials
from ...model.units import format_bytes, format_duration, format_share

# Control characters, overrides of the writing direction, and what cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

Unit = Literal["text", "code", "count", "time", "bytes", "rate", "share", "number"]
FORMATS: dict[Unit, Callable[[Any], str]] = {
    "text": str,
    "code": str,
    "count": "{:,}".format,
    "time": format_duration,
    "bytes": format_bytes,
    "rate": lambda rate: format_bytes(rate) + "/s",
    "share": lambda share: format_share(share, 1),
    "number": lambda number: f"{number:,.0f}" if abs(number) >= 99.95 else f"{number:.3g}",
}


class Cell(NamedTuple):
    """Text, with what only a page can show."""

    text: str
    tooltip: str = ""
    bar: float | None = None  # from 0 to 1
    code: bool = False


Grid = Sequence[Sequence[str | Cell]]


def as_cell(value: str | Cell) -> Cell:
    return value if isinstance(value, Cell) else Cell(value)


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters are spelled as Python spells them.

    All that is shown passes here, so this is also where URLs lose their credentials.
    """
    if "://" in text:
        text = mask_credentials(text)
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def plot_text(text: str) -> str:
    """Plotly reads tags, entities and TeX in its labels."""
    return printable(text).translate({ord(sign): f"&#{ord(sign)};" for sign in "&<>$"})


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def file_name(path: str) -> str:
    """The last part of a path from any system, or of a URL, whose query may hold a token."""
    if "://" in path:
        path = mask_credentials(path).partition("?")[0]
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]
