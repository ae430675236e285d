"""What follows from a file's events, whichever profiler wrote them."""

from dataclasses import replace

import numpy as np

from ..model.causes.projection import with_gpu_ranges
from ..model.events import GPU_KINDS, UNKNOWN, Events, Kind, blank_details
from ..model.source.masking import without_secrets
from ..model.units import counted, format_duration
from .chrome.records import integer
from .stacks import with_stacks


def finish(events: Events) -> Events:
    warnings: list[str] = []
    return without_secrets(with_gpu_ranges(with_causes(events, warnings)).warn(*warnings))


def with_causes(events: Events, warnings: list[str]) -> Events:
    """Give GPU work its stack, and say where its launch is missing or comes too late."""
    on_gpu = events.is_kind(*GPU_KINDS)
    work = np.flatnonzero(on_gpu & (events.launch != UNKNOWN))
    early = events.start[events.launch[work]] - events.start[work]
    if count := int((early > 0).sum()):
        warnings.append(
            f"{counted(count, 'GPU event')} began before being launched, by up to "
            f"{format_duration(int(early.max()))}: the clocks of the host and the GPU disagree."
        )
    if not len(events):
        warnings.append("The file holds no timed events.")
    losses = replace(events.losses, without_launch=int(on_gpu.sum()) - len(work))
    return replace(with_stacks(events), losses=losses)


def with_waited_streams(events: Events) -> Events:
    """Tell a synchronising call its stream, which only the sync record that it caused knows."""
    streams = np.array([integer(lane.id, UNKNOWN) for lane in events.lanes], np.int64)
    syncs = np.flatnonzero((events.kind == Kind.SYNC) & (events.launch != UNKNOWN))
    syncs = syncs[streams[events.lane[syncs]] != UNKNOWN]
    if not len(syncs):
        return events
    rows = blank_details(len(streams))
    rows["stream"] = streams
    detail = events.detail.copy()
    detail[events.launch[syncs]] = len(events.details) + events.lane[syncs]
    return replace(events, detail=detail, details=np.concatenate((events.details, rows)))


def untimed_warning(count: int) -> list[str]:
    return [f"Left out {counted(count, 'event')} without a valid start or duration."] if count else []
