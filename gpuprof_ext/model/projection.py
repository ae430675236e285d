"""From scopes on host threads to the GPU work that was launched inside them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .events import COLUMNS, GPU_KINDS, UNKNOWN, Events, Indices, Kind


def work_by_launch(events: Events) -> Indices:
    """The GPU events whose host call is in the trace, in the order of those calls."""
    work = np.flatnonzero(events.is_kind(*GPU_KINDS) & (events.launch != UNKNOWN))
    return work[np.argsort(events.start[events.launch[work]], kind="stable")]


def calling_lanes(events: Events, calls: Indices) -> NDArray[np.int32]:
    """The thread for which each of the launches, given in order of time, was made.

    Autograd's threads work for the thread that waits in backward(), which is the last other one to have
    launched anything: backward() begins by filling in the first gradient.
    """
    is_autograd = np.array(["autograd" in lane.name for lane in events.lanes], bool)
    # Older traces name no threads, but their operators give autograd's away.
    in_engine = np.array([name.startswith("autograd::engine") for name in events.names], bool)
    is_autograd[events.lane[in_engine[events.name]]] = True
    lanes, processes = events.lane[calls], events.process_of(calls)
    for process in range(len(events.processes)):
        own = np.flatnonzero(processes == process)
        latest = np.maximum.accumulate(np.where(is_autograd[lanes[own]], UNKNOWN, own))
        lanes[own] = lanes[np.where(latest == UNKNOWN, own, latest)]
    return lanes


def with_gpu_ranges(events: Events) -> Events:
    """Add a GPU_RANGE for each range and step, on each stream where it launched work, spanning that work."""
    scopes = np.flatnonzero(events.is_kind(Kind.RANGE, Kind.STEP))
    if not len(scopes):
        return events
    scopes = scopes[np.argsort(events.start[scopes], kind="stable")]
    work = work_by_launch(events)
    calls = events.launch[work]
    lanes, callers, processes = events.lane[calls], calling_lanes(events, calls), events.process_of(calls)
    parts = [events]
    for lane in np.unique(events.lane[scopes]).tolist():
        own = scopes[events.lane[scopes] == lane]
        is_step = events.kind[own] == Kind.STEP
        parts += _projected(events, own[~is_step], work[(lanes == lane) | (callers == lane)])
        parts += _projected(events, own[is_step], work[processes == events.lanes[lane].process])
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS
    }
    return replace(events, **columns)


def _projected(events: Events, scopes: Indices, work: Indices) -> list[Events]:
    """The columns of the scopes' GPU ranges, stream by stream."""
    parts = []
    for stream in np.flatnonzero(np.bincount(events.lane[work])) if len(scopes) else ():
        own = work[events.lane[work] == stream]
        edges = np.column_stack([events.start[scopes], events.end[scopes]])
        bounds = np.searchsorted(events.start[events.launch[own]], edges)
        used = bounds[:, 0] < bounds[:, 1]
        # reduceat takes each pair of bounds as a slice; the spare entry makes the last bound a valid index.
        own, pairs = np.append(own, 0), bounds[used].ravel()
        parts.append(
            Events.of(
                start=np.minimum.reduceat(events.start[own], pairs)[::2],
                end=np.maximum.reduceat(events.end[own], pairs)[::2],
                kind=np.full(used.sum(), Kind.GPU_RANGE),
                name=events.name[scopes[used]],
                lane=np.full(used.sum(), stream),
            )
        )
    return parts
