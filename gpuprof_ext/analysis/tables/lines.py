"""GPU work and waits per line of the user's code."""

from dataclasses import dataclass, replace

from ...model.events import Events
from ..attribution import Activity, Charges, Sum, by_line

_OWN = {
    "kernels": Sum("count", Activity.KERNEL),
    "gpu_ns": Sum("time"),
    "memcpy_bytes": Sum("bytes", Activity.SIZED_COPY),
    "blocked_ns": Sum("time", Activity.WAIT),
}
_SUMS = _OWN | {f"inclusive_{field}": replace(own, shares="inclusive") for field, own in _OWN.items()}


@dataclass(frozen=True)
class LineRow:
    """The plain fields are the line's own, and add up to the trace's totals.

    The inclusive ones add the user's functions that it called. Work without a line has `line` 0.
    """

    file: str
    line: int
    function: str
    source: str
    kernels: int
    gpu_ns: int  # kernels, copies and memsets
    memcpy_bytes: int
    blocked_ns: int  # the host waited for the GPU
    inclusive_kernels: int
    inclusive_gpu_ns: int
    inclusive_memcpy_bytes: int
    inclusive_blocked_ns: int


def line_charges(events: Events) -> Charges:
    return by_line(events, _SUMS)


def line_rows(events: Events, charges: Charges | None = None) -> list[LineRow]:
    """Most own GPU time first."""
    charges = charges or line_charges(events)
    rows = [
        LineRow(frame.file, frame.line, frame.function, frame.source, **sums)
        for frame, sums in zip(charges.keys, charges.totals(events), strict=True)
        if any(sums.values())
    ]
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.inclusive_gpu_ns, row.file, row.line))
