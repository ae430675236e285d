"""Rules about copies between host and GPU."""

import re

import numpy as np

from ...model.events import MEMORY_KINDS, UNKNOWN, Indices, Kind, Mask
from ...model.intervals import Times
from ...model.units import counted, format_bytes, format_duration
from ..groups import NEVER, durations, named, of_kind, split_by
from .finding import Finding
from .scene import MANY, STALL_NS, Scene

# The driver stages pageable copies. From this size on, that takes longer than the call itself.
SIZEABLE_BYTES = 256 * 1024
# How long such a copy takes at the least; used where a trace gives no sizes.
SIZEABLE_NS = 100_000
# Up to this size the link needs a few µs, less than the call: the time goes to the number of copies.
TINY_BYTES = 64 * 1024
SCALAR_BYTES = 16

_WAITS_FOR_ALL = re.compile(
    r"(Device|Ctx|Thread|Event)Synchronize|EventQuery|LaunchHostFunc|StreamAddCallback"
)
_WAITS_FOR_STREAM = re.compile(r"Stream(Synchronize|Query)")
_JOINS_STREAMS = re.compile(r"StreamWaitEvent")
_RECORDS_EVENT = re.compile(r"EventRecord")


def pageable_copy(scene: Scene) -> Finding | None:
    events = scene.events
    copies = scene.copies_going("HtoD", "DtoH")
    copies = copies[_touches(scene, copies, "Pageable")]
    sizes = events.detail_of("bytes", copies)
    copies = copies[
        np.where(sizes == UNKNOWN, durations(events, copies) >= SIZEABLE_NS, sizes >= SIZEABLE_BYTES)
    ]
    launches = events.launch[copies]
    lost = _beside_no_kernel(scene, copies) + np.where(launches == UNKNOWN, 0, scene.idle_within(launches))
    if not scene.matters(int(lost.sum())):
        return None
    sizes, time = events.detail_of("bytes", copies), int(durations(events, copies).sum())
    moved = "" if (sizes == UNKNOWN).any() else f", {format_bytes(sizes.sum())}"
    moved += f" at {format_bytes(sizes.sum() * 1e9 / time)}/s" if moved and time else ""
    uploads = np.isin(copies, scene.copies_going("HtoD"))
    return scene.finding(
        "pageable-copy",
        f"{counted(len(copies), 'copy', 'copies')} went through pageable host memory{moved}. Such a copy is "
        "staged by the driver and holds up the host, even if it is called async.",
        "Pin the source once, with DataLoader(pin_memory=True) or tensor.pin_memory(), and copy it with "
        "non_blocking=True."
        if 2 * lost[uploads].sum() >= lost.sum()
        else "Copy into one reused buffer from torch.empty(..., pin_memory=True), with buffer.copy_(tensor).",
        cost_ns=int(lost.sum()),
        culprits=copies,
        weights=lost,
    )


def small_copies(scene: Scene) -> Finding | None:
    events, gaps = scene.events, scene.gaps
    copies = scene.copies_going("HtoD", "DtoH")
    sizes = events.detail_of("bytes", copies)
    tiny = (sizes != UNKNOWN) & (sizes <= TINY_BYTES)
    # Reading one number and waiting for it is .item(), which frequent-sync reports.
    reads_scalar = (
        (sizes <= SCALAR_BYTES) & np.isin(copies, scene.copies_going("DtoH")) & _awaited(scene, copies)
    )
    copies = copies[tiny & ~reads_scalar]
    if len(copies) < MANY:
        return None
    starved_for = np.zeros(len(events), np.int64)
    starved_for[gaps.next] = np.where(scene.starved_ns < STALL_NS, scene.starved_ns, 0)
    lost = _beside_no_kernel(scene, copies) + starved_for[copies]
    if not scene.matters(int(lost.sum())):
        return None
    sizes = events.detail_of("bytes", copies)
    return scene.finding(
        "small-copies",
        f"{len(copies):,} copies between host and GPU moved only {format_bytes(sizes.sum())}, typically "
        f"{format_bytes(float(np.median(sizes)))} each, and took {format_duration(lost.mean())} apiece.",
        "Gather them on one side, with torch.stack or torch.cat, and copy once. Keep constants on the GPU.",
        cost_ns=int(lost.sum()),
        culprits=copies,
        weights=lost,
        zoom=scene.stretch(copies, MANY // 2),
    )


def unsynced_copy(scene: Scene) -> Finding | None:
    """A bug rather than a delay, so one copy is enough. Whatever may have been a wait counts as one."""
    events = scene.events
    if events.provenance.ends_early:  # the wait may lie beyond the end
        return None
    copies = scene.copies_going("DtoH")
    copies = copies[_touches(scene, copies, "Pinned") & (events.launch[copies] != UNKNOWN)]
    copies = copies[named(events, events.launch[copies], lambda name: "Async" in name or "Graph" in name)]
    stale = [
        own[events.start[events.launch[own]] > _last_wait(scene, lane)]
        for lane, own in split_by(events.lane[copies], copies)
    ]
    copies = np.concatenate([copies[:0], *stale])
    if not len(copies):
        return None
    return scene.finding(
        "unsynced-copy",
        f"{counted(len(copies), 'async copy', 'async copies')} to pinned host memory had no later wait on "
        "the stream, an event or the device. The host may read stale data.",
        "Call torch.cuda.current_stream().synchronize() before reading the result.",
        cost_ns=0,
        culprits=copies,
        weights=durations(events, copies),
    )


def _touches(scene: Scene, copies: Indices, memory: str) -> Mask:
    source, destination = (scene.events.detail_of(side, copies) for side in ("source", "destination"))
    return np.asarray((source == MEMORY_KINDS.index(memory)) | (destination == MEMORY_KINDS.index(memory)))


def _beside_no_kernel(scene: Scene, copies: Indices) -> Times:
    """The part of each copy that no kernel hid."""
    events = scene.events
    return durations(events, copies) - scene.computing.within(events.start[copies], events.end[copies])


def _awaited(scene: Scene, copies: Indices) -> Mask:
    """Whether each copy's call, or the call right after it, is a wait."""
    waiting = np.zeros(len(scene.events) + 1, bool)  # the spare entry answers for an unknown launch
    waiting[scene.waits] = True
    waiting[scene.calls[:-1]] |= waiting[scene.calls[1:]]
    return waiting[scene.events.launch[copies]]


def _last_wait(scene: Scene, lane: int) -> int:
    """When the last call began that may have waited for a stream."""
    events, stream = scene.events, scene.events.lanes[lane].id
    syncs, joins = scene.calls_named(_WAITS_FOR_STREAM), scene.calls_named(_JOINS_STREAMS)
    targets = _streams_of(scene, syncs)
    direct = syncs[(targets == UNKNOWN) | (targets == (stream if isinstance(stream, int) else targets))]
    # A stream that was made to wait for an event, and was then synchronised, passes the wait on.
    synced_at = dict(zip(targets.tolist(), events.start[syncs].tolist(), strict=True))
    joined = _streams_of(scene, joins)
    passed_on = [
        own[events.start[own] <= synced_at.get(target, max(synced_at.values()) if target == UNKNOWN else -1)]
        for target, own in (split_by(joined, joins) if synced_at else ())
    ]
    launches = events.launch[scene.copies[events.lane[scene.copies] == lane]]
    blocking_copies = np.intersect1d(launches, scene.waits)
    # Where a trace shows events being recorded, one after the copy is there to be waited for.
    others = scene.calls_named(_WAITS_FOR_ALL), scene.calls_named(_RECORDS_EVENT)
    waits = np.concatenate([direct, blocking_copies, *passed_on, *others])
    return int(events.start[waits].max(initial=NEVER))


def _streams_of(scene: Scene, calls: Indices) -> Times:
    """The stream that each call names, by its own details or by its synchronisation record."""
    events = scene.events
    records = of_kind(events, Kind.SYNC)
    records = records[events.launch[records] != UNKNOWN]
    lane_ids = np.array(
        [lane.id if isinstance(lane.id, int) and 0 <= lane.id < 2**31 else UNKNOWN for lane in events.lanes]
    )
    recorded = np.full(len(events), UNKNOWN, np.int64)
    recorded[events.launch[records]] = lane_ids[events.lane[records]]
    own = events.detail_of("stream", calls)
    return np.where(own == UNKNOWN, recorded[calls], own)
