"""Time and GPU work per step."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...model.causes.projection import positions_by, work_by_launch
from ...model.events import UNKNOWN, Events, Indices, Kind, Mask
from ...model.intervals import Times
from .groups import amounts, busy_by, of_kind, reached_before, split_by, sum_by
from .idle import LAUNCH_LATENCY_NS
from .inferred import INFERRED_FROM, PHASE, with_inferred_steps

_NUMBER = re.compile(r"#([0-9]{1,18})$")
# An argument of a step, so that an export keeps it.
_CUT = "Cut by a slice"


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
    inferred_from: str = ""  # what repeats, where no step was marked
    phase: str = ""  # under generate(), "prefill" or "token"
    rank: int | None = None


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
    deviation = round(float(np.std(times, ddof=1))) if len(rows) > 1 else 0
    fastest, slowest = rows[times.index(min(times))], rows[times.index(max(times))]
    return StepSpread(len(rows), round(float(np.median(times))), deviation, fastest, slowest)


class Steps(NamedTuple):
    """The steps of each process in order of time, and the GPU work that they launched."""

    marks: Indices  # the STEP events
    begun: Times
    done: Times
    work: Indices
    step: Indices  # of each of `work`, into `marks`


def _by_step(events: Events) -> tuple[Indices, Indices, Indices]:
    """The steps of each process in order of time, the work launched in any, and the step of each of that.

    Work belongs to the step during which any thread of its process launched it.
    """
    marks = of_kind(events, Kind.STEP)
    marks = marks[np.lexsort((events.start[marks], events.process_of(marks)))]
    start, end = events.start[marks], events.end[marks]
    work = work_by_launch(events) if len(marks) else marks
    step, work_of = np.full(len(work), UNKNOWN, np.intp), positions_by(events.process_of(work))
    for process, own in positions_by(events.process_of(marks)).items():
        launched = events.start[events.launch[work[work_of[process]]]]
        latest = own[np.searchsorted(start[own], launched, side="right") - 1]
        within = (start[latest] <= launched) & (launched < end[latest])
        step[work_of[process]] = np.where(within, latest, UNKNOWN)
    return marks, work[step != UNKNOWN], step[step != UNKNOWN]


def steps_of(events: Events) -> Steps:
    marks, work, step = _by_step(events)
    start, end, processes = events.start[marks], events.end[marks], events.process_of(marks)
    in_first = (np.diff(processes, prepend=-1) != 0)[step]
    for first, own in split_by(step[in_first], work[in_first]):
        start[first] += _backlog_ns(events, own)
    np.maximum.at(end, step, events.end[work])
    begun = np.maximum(start, reached_before(processes, end))
    if events.provenance.sliced_from_ns is not None:
        begun = np.maximum(begun, events.provenance.sliced_from_ns)
    return Steps(marks, begun, np.maximum(begun, end), work, step)


def step_rows(events: Events) -> list[StepRow]:
    """In order of time, one process after the other."""
    marks, begun, done, work, step = steps_of(events := with_inferred_steps(events))
    args = [events.arg_sets[index] for index in events.args[marks].tolist()]
    figures = np.column_stack(
        [
            begun,
            done,
            done - begun,
            events.duration_in_slice(marks),
            *(sum_by(step, amount, len(marks)) for amount in amounts(events, work)),
            busy_by(events, step, work, len(marks)),
        ]
    )
    numbers = (_NUMBER.search(events.names[name]) for name in events.name[marks].tolist())
    owners = (events.processes[process] for process in events.process_of(marks).tolist())
    rows = []
    for position, (number, owner, own, row) in enumerate(
        zip(numbers, owners, args, figures.tolist(), strict=True)
    ):
        row += own.get(INFERRED_FROM, ""), own.get(PHASE, ""), owner.rank
        rows.append(StepRow(int(number[1]) if number else position, owner.pid, *row))
    return rows


def with_cut_steps_marked(events: Events, start: int, end: int) -> Events:
    """Only before a slice is taken can the steps that it will cut be told from whole ones."""
    steps = steps_of(events)
    cut = steps.marks[(events.start[steps.marks] < start) | (steps.done > end)]
    used, which = np.unique(events.args[cut], return_inverse=True)
    args = events.args.copy()
    args[cut] = len(events.arg_sets) + which
    marked = ({**events.arg_sets[index], _CUT: True} for index in used)
    return replace(events, args=args, arg_sets=(*events.arg_sets, *marked))


def is_cut(events: Events, marks: Indices) -> Mask:
    return np.array([_CUT in events.arg_sets[index] for index in events.args[marks]], bool)


def _backlog_ns(events: Events, work: Indices) -> int:
    """How long the first step's first work queued behind earlier work, such as an untraced warm-up."""
    first = work[np.argmin(events.start[work])]
    queued = int(events.start[first] - events.end[events.launch[first]])
    return queued if queued > LAUNCH_LATENCY_NS else 0
