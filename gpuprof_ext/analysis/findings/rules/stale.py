"""The rule about results that the host may read before they have arrived."""

import re

import numpy as np

from ....model.events import UNKNOWN, Indices, Kind
from ....model.intervals import Times
from ....model.units import counted
from ...tables.groups import NEVER, durations, named, of_kind, split_by
from .. import remedies
from ..evidence import Evidence
from ..finding import Fault

_WAITS_FOR_ALL = re.compile(r"(Device|Ctx|Thread|Event)Synchronize|EventQuery")
# A host function, a callback or a flag that the stream writes tells the host how far the stream has come.
_WAITS_FOR_STREAM = re.compile(r"Stream(Synchronize|Query|AddCallback|WriteValue|BatchMemOp)|LaunchHostFunc")
_JOINS_STREAMS = re.compile(r"Stream(WaitEvent|WaitValue|BatchMemOp)")
_RECORDS_EVENT = re.compile(r"EventRecord")


def unsynced_copy(evidence: Evidence) -> Fault | None:
    """A bug rather than a delay, so one copy is enough. Whatever may have been a wait counts as one."""
    events = evidence.events
    if events.provenance.ends_early:  # the wait may lie beyond the end
        return None
    copies = evidence.copies_going("DtoH", memory="Pinned")
    copies = copies[events.launch[copies] != UNKNOWN]
    copies = copies[named(events, events.launch[copies], lambda name: "Async" in name or "Graph" in name)]
    if not len(copies) or evidence.framework == "jax":  # which hands out no result before it has arrived
        return None
    stale = [
        own[events.start[events.launch[own]] > _last_wait(evidence, lane)]
        for lane, own in split_by(events.lane[copies], copies)
    ]
    copies = np.concatenate([copies[:0], *stale])
    if not len(copies):
        return None
    return evidence.fault(
        "unsynced-copy",
        f"{counted(len(copies), 'async copy', 'async copies')} to pinned host memory had no later wait on "
        "the stream, an event or the device. The host may read stale data.",
        evidence.say(remedies.WAIT_FOR_COPY),
        cost_ns=0,
        change=None,
        always=True,
        culprits=copies,
        weights=durations(events, copies),
    )


def _last_wait(evidence: Evidence, lane: int) -> int:
    """When the last call began that may have waited for a stream."""
    events, stream = evidence.events, evidence.events.lanes[lane].id
    syncs, joins = evidence.calls_named(_WAITS_FOR_STREAM), evidence.calls_named(_JOINS_STREAMS)
    targets = _streams_of(evidence, syncs)
    direct = syncs[(targets == UNKNOWN) | (targets == stream)] if isinstance(stream, int) else syncs
    # A stream that was made to wait for an event, and was then synchronised, passes the wait on.
    synced_at = dict(zip(targets.tolist(), events.start[syncs].tolist(), strict=True))
    synced_at.setdefault(UNKNOWN, max(synced_at.values(), default=NEVER))
    passed_on = [
        own[events.start[own] <= synced_at.get(target, NEVER)]
        for target, own in split_by(_streams_of(evidence, joins), joins)
    ]
    launches = events.launch[evidence.copies[events.lane[evidence.copies] == lane]]
    blocking_copies = launches[np.isin(launches, evidence.waits, kind="table")]
    waits = np.concatenate([direct, blocking_copies, *passed_on, evidence.calls_named(_WAITS_FOR_ALL)])
    records = evidence.calls_named(_RECORDS_EVENT)
    if evidence.is_foreign:  # another profiler may have stopped before the wait for a recorded event
        waits = np.append(waits, records)
    elif events.provenance.collector and not len(records):
        # Joins without any record show a trace that lacks the host functions to which they may lead.
        waits = np.append(waits, joins)
    return int(events.start[waits].max(initial=NEVER))


def _streams_of(evidence: Evidence, calls: Indices) -> Times:
    """The stream that each call names, by its own details or by its synchronisation record."""
    events = evidence.events
    records = of_kind(events, Kind.SYNC)
    records = records[events.launch[records] != UNKNOWN]
    lane_ids = np.array(
        [lane.id if isinstance(lane.id, int) and 0 <= lane.id < 2**31 else UNKNOWN for lane in events.lanes]
    )
    recorded = np.full(len(events), UNKNOWN, np.int64)
    recorded[events.launch[records]] = lane_ids[events.lane[records]]
    own = events.detail_of("stream", calls)
    return np.where(own == UNKNOWN, recorded[calls], own)
