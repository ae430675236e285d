"""GPU work and waits per line of the user's code. Work is charged to its launch, however late it ran."""

from dataclasses import dataclass

import numpy as np

from ...model.calls import blocking_calls
from ...model.events import GPU_KINDS, Events, Frame, user_frames
from .groups import Counts, amounts, durations, of_kind, sum_by, sums_by

NO_LINE = Frame("(no line)", 0, "")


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


def line_rows(events: Events) -> list[LineRow]:
    """Most own GPU time first."""
    work, waits = of_kind(events, *GPU_KINDS), np.flatnonzero(blocking_calls(events))
    count = len(events.stacks)
    blocked = sum_by(events.stack[waits], durations(events, waits), count)
    totals = np.column_stack([sums_by(events.stack[work], amounts(events, work), count), blocked])

    lines: dict[tuple[str, int], tuple[Frame, Counts]] = {}
    for stack in np.flatnonzero(totals.any(axis=1)):
        frames = user_frames(events.stacks[stack]) or [NO_LINE]
        # A recursive call passes one line many times, and is charged to it once.
        for place, frame in {(frame.file, frame.line): frame for frame in reversed(frames)}.items():
            own, inclusive = lines.setdefault(place, (frame, np.zeros((2, totals.shape[1]), np.int64)))[1]
            inclusive += totals[stack]
            if place == (frames[-1].file, frames[-1].line):
                own += totals[stack]
    rows = [
        LineRow(frame.file, frame.line, frame.function, frame.source, *sums.ravel().tolist())
        for frame, sums in lines.values()
    ]
    return sorted(rows, key=lambda row: (-row.gpu_ns, -row.inclusive_gpu_ns, row.file, row.line))
