"""Why a stream stood still."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...model.events import GPU_KINDS, UNKNOWN, Events, Indices, Mask
from ...model.intervals import Spans, Times
from ..folding.rows import with_folded
from .groups import covered, in_order, of_kind, split_by

# Launched work that nothing holds back starts within about 10 µs. Twice that is a wait for something else.
LAUNCH_LATENCY_NS = 20_000
# Python and torch need some 10 µs between two launches. A hundred times that is other work.
STALL_NS = 1_000_000


@dataclass(frozen=True)
class IdleRow:
    """One stream, from its first GPU event to its last. The four causes add up to `idle_ns`."""

    pid: int
    device: int
    stream: int | str
    busy_ns: int
    idle_ns: int
    host_ns: int  # the next work had not been launched yet
    queued_ns: int  # between work that was already queued
    other_stream_ns: int  # launched, but held back while another stream ran
    unknown_ns: int  # the next work's launch is not in the trace
    rank: int | None = None


class Gaps(NamedTuple):
    """The pauses within some GPU work, in order of time."""

    start: Times
    end: Times
    previous: Indices  # the work that began last before each gap
    next: Indices  # the work that ends each gap
    ready: Times  # from here on, the host was not the cause

    @property
    def host_ns(self) -> Times:
        return self.ready - self.start

    def touching(self, spans: Spans) -> Mask:
        """Whether each gap overlaps any of the spans."""
        count = len(self.start) + 1
        first = np.searchsorted(self.end, spans.start, side="right")
        beyond = np.searchsorted(self.start, spans.end)
        return np.cumsum(np.bincount(first, minlength=count) - np.bincount(beyond, minlength=count))[:-1] > 0


def gaps_in(events: Events, work: Indices) -> Gaps:
    """`work` is in order of time."""
    start, end = np.maximum.accumulate(events.end[work[:-1]]), events.start[work[1:]]
    paused = end > start
    if events.runs:
        paused &= np.diff(events.window_of(work)) == 0
    start, end = start[paused], end[paused]
    previous, following = work[:-1][paused], work[1:][paused]
    launch = events.launch[following]
    launched = events.end[launch]
    # One graph launch queues all its kernels, however long the call takes to return.
    late = (launch != UNKNOWN) & (launched > start) & (launch != events.launch[previous])
    ready = np.where(late, np.where(end - launched > LAUNCH_LATENCY_NS, launched, end), start)
    return Gaps(start, end, previous, following, ready)


@with_folded("idle", IdleRow, order=lambda row: -row.busy_ns)
def idle_rows(events: Events) -> list[IdleRow]:
    """The busiest stream comes first."""
    rows = []
    work = of_kind(events, *GPU_KINDS)
    for process, own in split_by(events.process_of(work), work):
        running = covered(events, own)
        for index, stream in split_by(events.lane[own], own):
            gaps, lane = gaps_in(events, in_order(events, stream)), events.lanes[index]
            lengths = gaps.end - gaps.start
            known = events.launch[gaps.next] != UNKNOWN
            held = known & (gaps.end - gaps.ready > LAUNCH_LATENCY_NS)
            idle, host, unknown = int(lengths.sum()), int(gaps.host_ns.sum()), int(lengths[~known].sum())
            other = int(running.within(gaps.ready[held], gaps.end[held]).sum())
            busy = covered(events, stream).total
            device = UNKNOWN if lane.device is None else lane.device
            causes = host, idle - host - other - unknown, other, unknown
            owner = events.processes[process]
            rows.append(IdleRow(owner.pid, device, lane.id, busy, idle, *causes, owner.rank))
    return sorted(rows, key=lambda row: -row.busy_ns)
