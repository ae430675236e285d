"""GPU work and waits per line of the user's code."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...model.beyond.folded import Total
from ...model.calls import blocking_calls
from ...model.events import GPU_KINDS, Events, Frame
from ...model.source.callees import library_function
from ...model.source.stacks import as_run
from ..attribution import Activity, Charges, Lines, Sum, by_stack
from ..chip.loads import Bound
from ..chip.measured import totals_with_use
from ..folding.rows import folded_totals, whole_rows, with_folded
from .groups import durations, sum_by
from .starving import idle_by_stack

_OWN = {
    "kernels": Sum("count", Activity.KERNEL),
    "gpu_ns": Sum("time"),
    "memcpy_bytes": Sum("bytes", Activity.SIZED_COPY),
    "blocked_ns": Sum("time", Activity.WAIT),
}
_SUMS = _OWN | {f"inclusive_{name}": replace(own, shares="inclusive") for name, own in _OWN.items()}
_SUMS |= {f"{each}_ns": Sum("time", shares=f"own {each}") for each in ("forward", "backward")}


@dataclass(frozen=True)
class FunctionRow:
    """The part of a line's idle time and waits that was seen within one function of a library."""

    file: str
    function: str
    idle_ns: int
    blocked_ns: int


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
    forward_ns: int  # all that is not backward's
    backward_ns: int
    idle_ns: int  # the GPU had nothing to do
    memcpy_bytes: int
    blocked_ns: int  # the host waited for the GPU
    inclusive_kernels: int
    inclusive_gpu_ns: int
    inclusive_memcpy_bytes: int
    inclusive_blocked_ns: int
    functions: tuple[FunctionRow, ...] = field(default=(), repr=False)  # costliest first
    tensor_share: float | None = None  # these three with --counters
    dram_share: float | None = None
    bound: Bound | None = None


def line_charges(events: Events) -> Charges:
    charged = np.flatnonzero(events.is_kind(*GPU_KINDS) | blocking_calls(events))
    return by_stack(events, charged, Lines().of, _SUMS)


def _order(row: LineRow) -> tuple[int, int, str, int]:
    return -row.gpu_ns, -row.inclusive_gpu_ns, row.file, row.line


@with_folded("lines", LineRow, order=_order)
def line_rows(events: Events, charges: Charges | None = None) -> list[LineRow]:
    """Most own GPU time first."""
    charges = charges or line_charges(events)
    lines = Lines({(frame.file, frame.line): frame for frame in charges.keys})
    idle, functions = _host_times(events, charges, lines)
    earlier: dict[tuple[object, ...], list[Total]] = defaultdict(list)
    for total in folded_totals(events, "functions"):
        earlier[total.labels.get("within_file"), total.labels.get("within_line")].append(total)
    totals: dict[Frame, dict[str, Any]] = dict.fromkeys(idle, dict.fromkeys(_SUMS, 0))
    totals |= zip(charges.keys, totals_with_use(events, charges), strict=True)
    rows = [
        LineRow(
            line.file,
            line.line,
            line.function,
            line.source,
            idle_ns=idle[line],
            functions=_with_folded(earlier.get(line[:2]), functions.get(line, ())),
            **sums,
        )
        for line, sums in totals.items()
        if idle[line] or any(sums.values())
    ]
    return sorted(rows, key=_order)


def _with_folded(earlier: list[Total] | None, own: tuple[FunctionRow, ...]) -> tuple[FunctionRow, ...]:
    if not earlier:
        return own
    rows = whole_rows("callees", FunctionRow, own, earlier)
    return tuple(sorted(rows, key=lambda row: -row.idle_ns - row.blocked_ns))


def _host_times(
    events: Events, charges: Charges, lines: Lines
) -> tuple[Counter[Frame], dict[Frame, tuple[FunctionRow, ...]]]:
    waits = charges.charged[charges.activities[charges.classes] == int(Activity.WAIT)]
    blocked = sum_by(events.stack[waits], durations(events, waits), len(events.stacks))
    times, idle = np.stack([idle_by_stack(events), blocked], 1), Counter[Frame]()
    within: dict[Frame, dict[Frame, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in np.flatnonzero(times.any(1)).tolist():
        stack = as_run(events.stacks[index])
        line = lines.of(stack)[-1]
        idle[line] += int(times[index, 0])
        if function := library_function(stack):
            within[line][function].append(index)
    functions = {}
    for line, called in within.items():
        rows = (FunctionRow(at.file, at.function, *times[own].sum(0).tolist()) for at, own in called.items())
        functions[line] = tuple(
            sorted(rows, key=lambda row: (-row.idle_ns - row.blocked_ns, row.function, row.file))
        )
    return idle, functions
