"""The waits of a loop, at which the GPU runs out of work."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...model.causes.projection import calling_lanes
from ...model.events import UNKNOWN, Indices, Mask
from ...model.intervals import Times
from ..replay.graph import DISPATCH_NS
from ..tables.groups import durations, in_order, launches_of, sum_by

if TYPE_CHECKING:
    from .evidence import Evidence


class Stops(NamedTuple):
    waits: Indices
    gap: Indices  # in which each returned
    blocked_ns: Times  # the host's time that each lost
    times: Times  # at which the queue ran empty


def repeated_waits(evidence: "Evidence", least: int) -> Stops:
    """Those that emptied the queue, at least so often from one stack."""
    events, gaps, waits = evidence.events, evidence.gaps, evidence.waits
    if not len(gaps.start) or not len(waits):
        return Stops(waits[:0], waits[:0], gaps.start[:0], gaps.start[:0])
    gap = np.minimum(np.searchsorted(gaps.end, events.end[waits]), len(gaps.end) - 1)
    emptied = (gaps.start[gap] <= events.end[waits]) & (events.end[waits] <= gaps.end[gap])
    if evidence.has_threads:
        emptied &= _hold_up_launches(evidence, waits)
    waits, gap = waits[emptied], gap[emptied]
    # One .item() is a copy and a synchronisation, which return in the same gap.
    first = np.diff(gap, prepend=UNKNOWN) != 0
    stacks = events.stack[waits]
    in_loop = sum_by(stacks, first, len(events.stacks))[stacks] >= least
    waits, gap, first = waits[in_loop], gap[in_loop], first[in_loop]
    # A read costs the host its copy's call too, and the way there through Python.
    copied = gaps.previous[gap]
    reading = (
        first
        & np.isin(copied, evidence.copies_going("DtoH"), kind="table")
        & (events.launch[copied] != UNKNOWN)
    )
    asked = np.where(reading, events.start[events.launch[copied]], events.start[waits])
    lost = (
        durations(events, waits)
        + np.clip(events.start[waits] - asked, 0, DISPATCH_NS)
        + reading * DISPATCH_NS
    )
    # An upload's own time belongs to the rules on copies; only its wait for earlier kernels counts here.
    uploading = np.isin(copied, evidence.copies_going("HtoD"), kind="table")
    behind_kernels = evidence.computing.within(events.start[waits], events.end[waits])
    return Stops(waits, gap, np.where(uploading, behind_kernels, lost), np.sort(gaps.start[gap[first]]))


def _hold_up_launches(evidence: "Evidence", waits: Indices) -> Mask:
    """Whether each wait is on the thread that launches the next kernel, unlike one that collects output."""
    events = evidence.events
    launches = in_order(events, launches_of(events, evidence.kernels))
    if not len(launches):
        return np.ones(len(waits), bool)
    following = np.minimum(np.searchsorted(events.start[launches], events.end[waits]), len(launches) - 1)
    threads = calling_lanes(events, np.append(waits, launches[following]))
    same: Mask = threads[: len(waits)] == threads[len(waits) :]
    return same
