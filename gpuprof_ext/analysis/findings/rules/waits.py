"""The rule about a host that keeps stopping for its GPU."""

import re
from functools import partial

import numpy as np

from ....model.causes.projection import calling_lanes
from ....model.events import UNKNOWN, Indices, Kind, Mask
from ....model.intervals import Times
from ....model.units import format_duration
from ...replay.graph import DISPATCH_NS
from ...replay.plan import Plan
from ...tables.groups import covered, durations, in_order, launches_of, named, sum_by
from .. import remedies, speeds
from ..evidence import LEAST_COST_NS, LOOP, MANY, NOTICEABLE, SUBSTANTIAL, Evidence
from ..finding import Fault
from ..places import function_of, line_groups

# A read of up to this size, or this long where sizes are unknown, is a loss or a flag rather than a result.
_SMALL_READ_BYTES, _SMALL_READ_NS = 4096, 5_000
# torch's nonzero, on which indexing by a mask rests, reads a count and then goes on with these kernels.
_SELECTING = re.compile(r"DeviceCompactInit|DeviceSelectSweep")
_NONZERO = re.compile(rf"{_SELECTING.pattern}|NonZeroOp")


def frequent_sync(evidence: Evidence) -> Fault | None:
    """Without the waits, host and GPU would work side by side. So they cost the smaller of the time that
    the host spent in them, and the time that the GPU then starved."""
    events, gaps = evidence.events, evidence.gaps
    waits, blocked, stops = repeated_waits(evidence)
    if len(stops) < LOOP:
        return None
    period = int(np.median(np.diff(stops)))
    during = (gaps.end > events.end[waits[0]]) & (gaps.start < stops[-1] + period)
    # Allocations have a rule of their own.
    allocating = covered(events, evidence.allocator_calls).within(gaps.start[during], gaps.ready[during])
    starved = int(np.maximum(evidence.starved_ns[during] - allocating, 0).sum())
    cost = min(int(blocked.sum()), starved)
    # A tight loop of waits is judged by its own time, however much other work the trace holds.
    loop = period * len(stops)
    tight = len(stops) >= MANY and evidence.matters(loop) and cost >= max(LEAST_COST_NS, SUBSTANTIAL * loop)
    if not (tight or evidence.matters(cost)):
        return None
    function = function_of(events, waits, blocked)
    return evidence.fault(
        "frequent-sync",
        f"The host stopped for the GPU {len(stops):,} times, for about {format_duration(blocked.sum())} in "
        f"all. Each stop emptied the queue, and the GPU went without work for "
        f"{format_duration(starved)} in all." + (function and f" Most of the waiting was in {function}."),
        evidence.say(_remedy(evidence, waits, blocked)),
        cost_ns=cost,
        change=partial(_without_waits, evidence, waits),
        least_gain=min(NOTICEABLE, NOTICEABLE * loop / evidence.span_ns if tight else 1),
        culprits=waits,
        weights=blocked,
        zoom=evidence.stretch(waits, LOOP),
        mirrored=True,
    )


def _without_waits(evidence: Evidence, culprits: Indices, plan: Plan) -> None:
    """All waits of the culprits' lines go, even those that found the queue full, with their reads."""
    events = evidence.events
    waits = evidence.waits[np.isin(events.stack[evidence.waits], events.stack[culprits], kind="table")]
    waits = waits[np.isin(events.name[waits], events.name[culprits]) | (events.stack[waits] > 0)]
    reads = evidence.copies_going("DtoH")
    sizes, launches = events.detail_of("bytes", reads), events.launch[reads]
    small = np.where(sizes == UNKNOWN, durations(events, reads) <= _SMALL_READ_NS, sizes <= _SMALL_READ_BYTES)
    awaited = np.isin(launches, waits) | np.isin(evidence.waits_after(launches), waits)
    plan.stop_waiting(np.append(waits, launches[awaited]))
    selecting = evidence.kernels[named(events, evidence.kernels, _NONZERO.search)]
    lines = line_groups(events, np.append(selecting, culprits))
    selecting = selecting[np.isin(lines[: len(selecting)], lines[len(selecting) :], kind="table")]
    plan.remove(np.concatenate([waits, reads[small & awaited], selecting]))
    plan.hasten_after(waits, speeds.RETURN_FROM_WAIT_NS)


def repeated_waits(evidence: Evidence) -> tuple[Indices, Times, Times]:
    """The waits in loops that emptied the queue, the time lost in each, and when the queue ran empty."""
    events, gaps, waits = evidence.events, evidence.gaps, evidence.waits
    if not len(gaps.start) or not len(waits):
        return waits[:0], gaps.start[:0], gaps.start[:0]
    gap = np.minimum(np.searchsorted(gaps.end, events.end[waits]), len(gaps.end) - 1)
    emptied = (gaps.start[gap] <= events.end[waits]) & (events.end[waits] <= gaps.end[gap])
    if evidence.has_threads:
        emptied &= _hold_up_launches(evidence, waits)
    waits, gap = waits[emptied], gap[emptied]
    # One .item() is a copy and a synchronisation, which return in the same gap.
    first = np.diff(gap, prepend=UNKNOWN) != 0
    stacks = events.stack[waits]
    in_loop = sum_by(stacks, first, len(events.stacks))[stacks] >= LOOP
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
    return waits, np.where(uploading, behind_kernels, lost), np.sort(gaps.start[gap[first]])


def _hold_up_launches(evidence: Evidence, waits: Indices) -> Mask:
    """Whether each wait is on the thread that launches the next kernel, unlike one that collects output."""
    events = evidence.events
    launches = in_order(events, launches_of(events, evidence.kernels))
    if not len(launches):
        return np.ones(len(waits), bool)
    following = np.minimum(np.searchsorted(events.start[launches], events.end[waits]), len(launches) - 1)
    threads = calling_lanes(events, np.append(waits, launches[following]))
    same: Mask = threads[: len(waits)] == threads[len(waits) :]
    return same


def _remedy(evidence: Evidence, waits: Indices, blocked: Times) -> remedies.Remedy:
    events, gaps = evidence.events, evidence.gaps
    gap = np.searchsorted(gaps.end, events.end[waits])
    causes = {
        remedies.FIXED_SIZES: named(events, gaps.next[gap], _SELECTING.search),
        remedies.UPLOAD_WITHOUT_WAITING: np.isin(gaps.previous[gap], evidence.copies_going("HtoD")),
    }
    if "memcpy" in (events.provenance.activities or ["memcpy"]):
        causes[remedies.DO_NOT_SYNCHRONIZE] = events.kind[gaps.previous[gap]] != Kind.MEMCPY
    fitting = (remedy for remedy, its in causes.items() if 2 * blocked[its].sum() > blocked.sum())
    return next(fitting, remedies.READ_LATER)
