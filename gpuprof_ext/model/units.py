"""Durations, sizes and counts, to and from the text that people read and type."""

import re
from decimal import Decimal
from typing import SupportsFloat

from .errors import OptionError

_NS_PER = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9, "sec": 10**9}
_NS_PER |= {"m": 60 * 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
_BYTES_PER = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_QUANTITY = re.compile(r"\s*([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*([^\W\d]+)\s*")
# Leaves room to add a quantity to an epoch time in an int64.
_LARGEST = 2**61


def _parse(text: str, units: dict[str, int], what: str, examples: str) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in units:
        raise OptionError(f"{text!r} is not a {what}: give a number and a unit, such as {examples}.")
    value = round(Decimal(match[1]) * units[match[2].lower()])
    if value > _LARGEST:
        raise OptionError(f"{text!r} is too large for a {what}: give one such as {examples}.")
    return value


def parse_duration(text: str) -> int:
    """Nanoseconds in text such as ``500ms`` or ``1.5 s``."""
    return _parse(text, _NS_PER, "duration", "250us, 500ms, 1.5s or 2m")


def parse_size(text: str) -> int:
    """Bytes in text such as ``128MB`` or ``1 GiB``."""
    return _parse(text, _BYTES_PER, "size", "64MB or 1GiB")


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    """Three significant digits, in the largest unit that keeps the number at 1 or more."""
    for unit in units:
        if abs(value) < step - 0.5 or unit == units[-1]:
            break
        value /= step
    return f"{value:,.0f} {unit}" if abs(value) >= 99.95 else f"{value:.3g} {unit}"


def format_duration(ns: SupportsFloat) -> str:
    return _scaled(float(ns), 1000, ("ns", "µs", "ms", "s"))


def format_bytes(size: float) -> str:
    """Decimal units, as transfers and bandwidths are quoted."""
    return _scaled(size, 1000, ("B", "kB", "MB", "GB", "TB"))


def format_memory(size: float) -> str:
    """Binary units, as nvidia-smi and torch quote memory."""
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_share(part: float, whole: float) -> str:
    """A percentage that reads 0% or 100% only when that is exact."""
    share = 100 * part / whole if whole else 0.0
    if 0 < share < 0.1:
        return "<0.1%"
    if 99.9 < share < 100:
        return ">99.9%"
    return f"{share:.1f}%" if 0 < share < 9.95 or 99 < share < 100 else f"{share:.0f}%"


def counted(count: int, noun: str, plural: str = "") -> str:
    """``1 kernel``, ``4,320 kernels``."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
