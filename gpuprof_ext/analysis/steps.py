"""Time and GPU work per step."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, stdev

import numpy as np

from ..model.events import UNKNOWN, Events, Indices, Kind
from ..model.projection import work_by_launch
from .groups import amounts, covered, in_order, of_kind, split_by
from .idle import LAUNCH_LATENCY_NS


@dataclass(frozen=True)
class StepRow:
    """A step is done when the host has left it and the GPU has run all that it launched.

    It is timed from its start, or from when the step before was done if that is later. So its time is
    true also when the host runs far ahead of the GPU.
    """

    step: int
    pid: int
    start_ns: int
    end_ns: int
    time_ns: int
    host_ns: int  # the time that the host spent in it
    kernels: int
    gpu_ns: int  # the sum of its kernels, copies and memsets
    memcpy_bytes: int
    busy_ns: int  # their union


@dataclass(frozen=True)
class StepSpread:
    count: int
    median_ns: int
    stdev_ns: int
    fastest: StepRow
    slowest: StepRow


def step_spread(rows: Sequence[StepRow]) -> StepSpread | None:
    if not rows:
        return None
    times = [row.time_ns for row in rows]
    deviation = round(stdev(times)) if len(rows) > 1 else 0
    fastest, slowest = rows[times.index(min(times))], rows[times.index(max(times))]
    return StepSpread(len(rows), round(median(times)), deviation, fastest, slowest)


def step_of(events: Events) -> Indices:
    """For each GPU event, the step during which any thread of its process launched it; else UNKNOWN."""
    found = np.full(len(events), UNKNOWN, np.intp)
    marks = in_order(events, of_kind(events, Kind.STEP))
    if len(marks):
        work = work_by_launch(events)
        work_of = dict(split_by(events.process_of(work), work))
        for process, steps in split_by(events.process_of(marks), marks):
            own = work_of.get(process, work[:0])
            launched = events.start[events.launch[own]]
            latest = np.searchsorted(events.start[steps], launched, side="right") - 1
            inside = (latest >= 0) & (launched < events.end[steps[latest]])
            found[own[inside]] = steps[latest[inside]]
    return found


def step_rows(events: Events) -> list[StepRow]:
    """In order of time, one process after the other."""
    return list(timed_steps(events, step_of(events)).values())


def timed_steps(events: Events, step: Indices) -> dict[int, StepRow]:
    """The row of each STEP event, given `step_of(events)`."""
    marks = in_order(events, of_kind(events, Kind.STEP))
    work = np.flatnonzero(step != UNKNOWN)
    work_of = dict(split_by(step[work], work))
    rows = {}
    for process, steps in split_by(events.process_of(marks), marks):
        done = None
        for position, mark in enumerate(steps.tolist()):
            own = work_of.get(mark, work[:0])
            start, end = int(events.start[mark]), int(events.end[mark])
            begun = start + _backlog_ns(events, own) if done is None else max(start, done)
            done = max(begun, int(events.end[own].max(initial=end)))
            number = re.search(r"#([0-9]{1,18})$", events.names[events.name[mark]])
            kernels, gpu_ns, copied = amounts(events, own).sum(axis=1).tolist()
            rows[mark] = StepRow(
                step=int(number[1]) if number else position,
                pid=events.processes[process].pid,
                start_ns=begun,
                end_ns=done,
                time_ns=done - begun,
                host_ns=end - start,
                kernels=kernels,
                gpu_ns=gpu_ns,
                memcpy_bytes=copied,
                busy_ns=covered(events, own).total,
            )
    return rows


def _backlog_ns(events: Events, work: Indices) -> int:
    """How long the first step's first work queued behind earlier work, such as an untraced warm-up."""
    if not len(work):
        return 0
    first = work[np.argmin(events.start[work])]
    queued = int(events.start[first] - events.end[events.launch[first]])
    return queued if queued > LAUNCH_LATENCY_NS else 0
