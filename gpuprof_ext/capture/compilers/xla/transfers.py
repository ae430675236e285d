"""Lines for JAX's uploads, reads and waits."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from ....model.calls import WAITING_FOR_JAX
from ....model.causes.projection import positions_by
from ....model.events import CALL_KINDS, COLUMNS, DIRECTIONS, UNKNOWN, Events, Indices, Kind, Mask, own_line
from ....model.intervals import Times
from .hlo import Location
from .places import Places
from .ranges import added
from .requests import Request

_StackOf = Callable[[tuple[Location, ...]], int]
# A request that was over this long before the first event had its copy outside the trace.
_LEAD_NS = 20_000_000


def with_transfer_lines(events: Events, requests: list[Request], places: Places) -> Events:
    stacks = list(events.stacks)

    @cache
    def stack_of(lines: tuple[Location, ...]) -> int:
        stack = places.stack_of(lines)
        stacks.extend([stack] * (stack not in stacks))
        return stacks.index(stack)

    requests = [each for each in requests if each.end > events.origin_ns - _LEAD_NS]
    copies = np.flatnonzero(events.is_kind(Kind.MEMCPY) & (events.launch != UNKNOWN))
    copies = copies[np.argsort(events.start[events.launch[copies]], kind="stable")]
    calls, found = events.launch[copies], _requesters(events, copies, requests, stack_of)
    # A jitted call uploads its numpy arguments from C++, with no request.
    unasked = (found == 0) & (events.detail_of("direction", copies) == DIRECTIONS.index("HtoD"))
    found[unasked] = _first_users(events, calls[unasked])
    stack, unplaced = events.stack.copy(), (found > 0) & ~_has_line(events)[copies]
    stack[copies[unplaced]] = stack[calls[unplaced]] = found[unplaced]
    events = _with_waits(replace(events, stack=stack), [each for each in requests if each.waits], stack_of)
    return replace(events, stacks=tuple(stacks))


def _has_line(events: Events) -> Mask:
    return np.array([bool(own_line(each)) for each in events.stacks])[events.stack]


def _requesters(events: Events, copies: Indices, requests: list[Request], stack_of: _StackOf) -> Indices:
    """For each copy, the stack of the latest request for its direction and size that had none yet."""
    found, coming = np.zeros(len(copies), np.intp), sorted(requests, key=lambda each: -each.start)
    unserved: dict[tuple[str, int], list[Request]] = defaultdict(list)
    times = events.start[events.launch[copies]] + events.origin_ns
    columns = (times, events.detail_of("direction", copies), events.detail_of("bytes", copies))
    for at, (time, direction, size) in enumerate(np.stack(columns, axis=1).tolist() if requests else ()):
        while coming and coming[-1].start <= time:
            for copy in (request := coming.pop()).copies:
                unserved[copy].append(request)
        if waiting := unserved[DIRECTIONS[direction], size]:
            found[at] = stack_of(waiting.pop().lines)
    return found


def _first_users(events: Events, uploads: Indices) -> Indices:
    """The stack of the first call that waited for the event which was recorded after each upload."""
    waits = np.flatnonzero(events.is_kind(*CALL_KINDS) & _has_line(events) & (events.linked != UNKNOWN))
    waits = waits[np.argsort(events.start[waits], kind="stable")]
    awaited, first = np.unique(events.linked[waits], return_index=True)
    user = np.zeros(len(events), np.intp)
    user[awaited] = events.stack[waits[first]]
    records = np.flatnonzero(np.array(["EventRecord" in name for name in events.names])[events.name])
    records = records[np.argsort(events.start[records], kind="stable")]
    found, records_on = np.zeros(len(uploads), np.intp), positions_by(events.lane[records])
    for lane, part in positions_by(events.lane[uploads]).items():
        own = records[records_on[lane]]
        found[part] = np.append(user[own], 0)[np.searchsorted(events.start[own], events.end[uploads[part]])]
    return found


def _with_waits(events: Events, waits: list[Request], stack_of: _StackOf) -> Events:
    """As samples with exact ends, on the threads that called CUDA."""
    lanes = {lane.id: at for at, lane in enumerate(events.lanes) if lane.device is None}
    rows = [(each.start, each.end, lanes.get(each.thread, UNKNOWN), stack_of(each.lines)) for each in waits]
    start, end, lane, stack = np.array(sorted(rows), np.int64).reshape(-1, 4).T
    start, end = (np.clip(times - events.origin_ns, 0, events.end.max()) for times in (start, end))
    kept = np.flatnonzero((lane != UNKNOWN) & (start < end))
    for thread, part in positions_by(lane[kept]).items():
        own = kept[part]
        # One wait may be made of others.
        own = own[start[own] >= np.append(0, np.maximum.accumulate(end[own])[:-1])]
        events = added(
            _without_samples_during(events, thread, start[own], end[own]),
            [WAITING_FOR_JAX],
            start=start[own],
            end=end[own],
            kind=np.full(len(own), Kind.SAMPLE),
            name=np.zeros(len(own), np.intp),
            lane=lane[own],
            stack=stack[own],
        )
    return events


def _without_samples_during(events: Events, lane: int, start: Times, end: Times) -> Events:
    """Cuts each of the thread's samples into its pieces between the waits."""
    is_sample = events.is_kind(Kind.SAMPLE) & (events.lane == lane)
    samples, free_from, free_until = np.flatnonzero(is_sample), np.append(0, end), np.append(start, 2**62)
    first = np.searchsorted(free_until, events.start[samples], "right")
    counts = np.maximum(np.searchsorted(free_from, events.end[samples]) - first, 0)
    gap = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    pieces = {each: getattr(events, each)[np.repeat(samples, counts)] for each in COLUMNS}
    pieces["start"] = np.maximum(pieces["start"], free_from[gap])
    pieces["end"] = np.minimum(pieces["end"], free_until[gap])
    return added(events.take(~is_sample), list(events.names), **pieces)
