"""What a table holds, whether it ends up in a page or in a terminal."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Control characters, overrides of the writing direction, and what cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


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
    """One line that cannot steer a terminal: control characters are spelled as Python spells them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
