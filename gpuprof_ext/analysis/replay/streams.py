"""What a stream waits for besides its launches: CUDA events, and the legacy default stream."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...model.events import UNKNOWN, Indices, distinct
from .items import Edges, Items, ends_of

_JOIN = re.compile(r"StreamWaitEvent")
_EVENT_WAIT = re.compile(r"Event(Synchronize|Query)")
STREAM_WAIT = re.compile(r"Stream(Synchronize|Query)")


class Joins(NamedTuple):
    to_work: Edges
    to_calls: Edges
    unexplained: Indices  # the calls that made a stream wait for an event of which the trace says nothing


def event_joins(items: Items) -> Joins:
    """An event stands for its stream's last work, and for all that this stream was made to wait for since."""
    events = items.events
    joins, syncs, event_syncs = (items.calls_named(name) for name in (_JOIN, STREAM_WAIT, _EVENT_WAIT))
    if not len(joins) and not len(event_syncs):
        return Joins(Edges.joined(), Edges.joined(), joins)

    def record_of(calls: Indices) -> Indices:
        return items.of_event[events.linked[items.event[calls]]]

    known = (record_of(joins) != UNKNOWN) & (items.queue_named_by(joins) != UNKNOWN)
    unexplained, joins = joins[~known], joins[known]
    event_syncs = event_syncs[(record_of(event_syncs) != UNKNOWN) & items.blocks(event_syncs)]
    records = distinct(record_of(np.append(joins, event_syncs)))
    syncs = syncs[items.blocks(syncs)] if len(joins) else joins
    calls = np.concatenate([records, joins, syncs, event_syncs])
    roles = np.repeat(np.arange(4), [len(records), len(joins), len(syncs), len(event_syncs)])
    queues = items.queue_named_by(calls)
    # Other tools do not name a record's stream. It is usually the one that its thread has just used.
    latest = items.latest_work[calls]
    queues = np.where((queues == UNKNOWN) & (roles == 0) & (latest != UNKNOWN), items.queue[latest], queues)
    last = items.last_launched(queues, items.start[calls])
    heads, stops = (np.append(part, UNKNOWN) for part in (items.bounds[:-1], items.bounds[1:]))
    stream = np.where(queues < len(items.bounds) - 1, queues, UNKNOWN)
    following = np.where(last == UNKNOWN, heads[stream], last + 1)
    following[following >= stops[stream]] = UNKNOWN

    # Each is the latest work of some streams, by stream.
    of_record: dict[int, dict[int, int]] = defaultdict(dict)
    pending: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    to_work: list[tuple[int, int]] = []
    to_calls: list[tuple[int, int]] = []
    columns = np.stack([calls, roles, record_of(calls), queues, last, following])
    for call, role, record, queue, before, after in columns[
        :, np.argsort(items.start[calls], kind="stable")
    ].T.tolist():
        if role == 0:
            of_record[call] = pending[queue, before] | {queue: before}
        elif role == 1:
            awaited = pending[queue, before]
            for other, work in of_record[record].items():
                if other != queue and work > awaited.get(other, UNKNOWN):
                    awaited[other] = work
                    to_work.append((work, after))
        else:
            awaited = pending[queue, before] if role == 2 else of_record[record]
            to_calls += [(work, call) for work in awaited.values()]
    (works, waiting), (others, blocked) = (
        np.array(pairs, np.intp).reshape(-1, 2).T for pairs in (to_work, to_calls)
    )
    return Joins(
        items.possible(Edges(ends_of(works), 2 * waiting).where(waiting != UNKNOWN)),
        Edges(ends_of(others), ends_of(blocked)),
        unexplained,
    )


def inferred_joins(items: Items, held: Indices, unexplained: Indices) -> Edges:
    """Work that was held up, or follows a wait for an unknown event, waited for another stream's last."""
    if not items.has_several_streams:
        return Edges.joined()
    waiting = distinct(np.append(held, _launched_next(items, unexplained)))
    queues, at = items.queue[items.by_end], items.last_ended(items.start[waiting])
    changes = np.append(UNKNOWN, np.flatnonzero(queues[:-1] != queues[1:]))
    elsewhere = changes[np.searchsorted(changes[1:], at)]
    at = np.where(queues[at] == items.queue[waiting], elsewhere, at)
    awaited = items.by_end[at]
    earlier = (items.launched[awaited] <= items.launched[waiting]) | (items.launch[waiting] == UNKNOWN)
    seen = items.possible(Edges(ends_of(awaited), 2 * waiting).where((at != UNKNOWN) & earlier))
    return Edges.joined(seen, _by_the_default_stream(items, seen.where(np.isin(seen.target // 2, held))))


def _launched_next(items: Items, calls: Indices) -> Indices:
    """The first work in each stream of the launch that follows each call."""
    if not len(calls):
        return calls
    launches, launching = items.launches, np.append(np.flatnonzero(items.work_counts), items.calls)
    follows = np.zeros(items.calls + 1, bool)
    follows[launching[np.searchsorted(launching, calls)]] = True
    return launches.target[follows[launches.source // 2]] // 2


def _by_the_default_stream(items: Items, held: Edges) -> Edges:
    """Blocking streams take turns with their GPU's legacy default stream, which has its lowest number.

    No trace has the flag. A stream counts as blocking if it was seen to wait, and never went out of turn.
    """
    lanes = {
        queue: items.events.lanes[items.events.lane[items.event[own.start]]] for queue, own in items.streams()
    }
    default: dict[int | None, int] = {}
    for _, queue in sorted((lane.id, queue) for queue, lane in lanes.items() if isinstance(lane.id, int)):
        default.setdefault(lanes[queue].device, queue)
    low, high = np.sort(items.queue[np.stack(held) // 2], axis=0).astype(np.intp)
    pairs = np.stack(np.divmod(distinct(low * len(items.bounds) + high), len(items.bounds)))
    parts = []
    for one, other in pairs.T.tolist():
        if lanes[one].device == lanes[other].device and default.get(lanes[one].device) in (one, other):
            turns = Edges.joined(_turns(items, one, other), _turns(items, other, one))
            if (items.time[turns.source] <= items.time[turns.target]).all():
                parts.append(turns)
    return items.possible(Edges.joined(*parts))


def _turns(items: Items, one: int, other: int) -> Edges:
    """From work in one stream to what the other was given next. It searches for the shorter stream's."""
    (first, stop), (begin, end) = items.bounds[one : one + 2], items.bounds[other : other + 2]
    given, then = items.launched[first:stop], items.launched[begin:end]
    if len(given) < len(then):
        before, after = np.arange(len(given)), np.searchsorted(then, given, side="right")
        kept = (after < len(then)) & (np.diff(after, append=UNKNOWN) != 0)
    else:
        before, after = np.searchsorted(given, then) - 1, np.arange(len(then))
        kept = np.diff(before, prepend=UNKNOWN) != 0
    return Edges(ends_of(first + before), 2 * (begin + after)).where(kept)
