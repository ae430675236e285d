"""The rule about a host that keeps stopping for its GPU."""

import re
from functools import partial

import numpy as np

from ....model.events import UNKNOWN, Indices, Kind
from ....model.units import format_duration
from ...replay.plan import Plan
from ...tables.groups import covered, durations, named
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
    waits, _, blocked, stops = evidence.stops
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
        evidence.say(_remedy(evidence)),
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


def _remedy(evidence: Evidence) -> remedies.Remedy:
    events, gaps = evidence.events, evidence.gaps
    _, gap, blocked, _ = evidence.stops
    causes = {
        remedies.FIXED_SIZES: named(events, gaps.next[gap], _SELECTING.search),
        remedies.UPLOAD_WITHOUT_WAITING: np.isin(gaps.previous[gap], evidence.copies_going("HtoD")),
    }
    if "memcpy" in (events.provenance.activities or ["memcpy"]):
        causes[remedies.DO_NOT_SYNCHRONIZE] = events.kind[gaps.previous[gap]] != Kind.MEMCPY
    fitting = (remedy for remedy, its in causes.items() if 2 * blocked[its].sum() > blocked.sum())
    return next(fitting, remedies.READ_LATER)
