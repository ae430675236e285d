"""Gives every event a pid and a tid under which Perfetto keeps it.

Perfetto drops a slice that partly overlaps another on its track, and keeps only 32 bits of an id.
"""

from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.events import GPU_KINDS, Events, Lane, Mask
from ...model.intervals import Times, pack_rows, reduce_slices
from ...model.provenance import Process
from .header import distinct_rows

_LARGEST_ID = 2**31 - 1
# Above Linux's process and thread ids.
_FIRST_SPARE_ID = 5_000_000


class Layout(NamedTuple):
    track: NDArray[np.intp]  # of each event
    ids: list[tuple[int, int]]  # the pid and tid of each track
    pids: dict[tuple[int, int | None], int]  # by process and device
    metadata: list[dict[str, Any]]  # the events that name them


class _Ids:
    """Grants the wanted id if it is free and small enough, and a spare one otherwise."""

    def __init__(self) -> None:
        self._taken: set[int] = set()
        self._spare = count(_FIRST_SPARE_ID)

    def grant(self, wanted: int | str | None) -> int:
        while isinstance(wanted, str | None) or not 0 <= wanted <= _LARGEST_ID or wanted in self._taken:
            wanted = next(self._spare)
        self._taken.add(int(wanted))
        return int(wanted)


def lay_out(events: Events, has_arrow: Mask) -> Layout:
    row = _rows(events, has_arrow)
    examples, track = distinct_rows(row, events.lane)
    tracks = [(events.lanes[events.lane[example]], int(row[example])) for example in examples]
    owners = {(lane.process, lane.device) for lane, _ in tracks}
    owners |= {(counter.process, counter.device) for counter in events.counters}

    pids = {}
    metadata: list[dict[str, Any]] = []
    free_pids, mark = _Ids(), "Simulated: " if events.provenance.simulated else ""
    # Devices choose first: readers of Kineto's layout take a GPU event's pid for its device.
    for index, device in sorted(owners, key=lambda owner: (owner[1] is None, owner[0], owner[1] or 0)):
        process = events.processes[index]
        pid = pids[index, device] = free_pids.grant(process.pid or None if device is None else device)
        place = index * 1024 + (0 if device is None else device + 1)
        metadata += (
            _metadata("process_name", pid, 0, name=mark + _process_name(process, len(events.processes) > 1)),
            _metadata("process_labels", pid, 0, labels="CPU" if device is None else f"GPU {device}"),
            _metadata("process_sort_index", pid, 0, sort_index=place),
        )

    ids = []
    free_tids: defaultdict[int, _Ids] = defaultdict(_Ids)
    for lane, number in tracks:
        pid = pids[lane.process, lane.device]
        wanted = None if number else lane.id
        # Perfetto reads tid 0 as the pid, so a process has room for only one of the two.
        tid = free_tids[pid].grant(pid if wanted == 0 else wanted)
        tid = 0 if wanted == 0 and tid == pid else tid
        ids.append((pid, tid))
        metadata.append(_metadata("thread_name", pid, tid, name=_track_name(lane, number)))
    return Layout(track, ids, pids, metadata)


def _metadata(what: str, pid: int, tid: int, **args: Any) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "ts": 0, "args": args}


def _process_name(process: Process, one_of_several: bool) -> str:
    name = process.name or "process"
    if not one_of_several:
        return name
    which = f"pid {process.pid}" if process.rank is None else f"rank {process.rank}"
    return f"{name} ({which} on {process.host})" if process.host else f"{name} ({which})"


def _track_name(lane: Lane, row: int) -> str:
    name = f"{'thread' if lane.device is None else 'stream'} {lane.id}"
    if lane.name:
        name = lane.name if str(lane.id) in lane.name else f"{name} ({lane.name})"
    return f"{name}, overlapping {row}" if row else name


def _rows(events: Events, has_arrow: Mask) -> NDArray[np.int32]:
    """0 for the events that nest on their lane's own track; the others get further tracks."""
    rows = np.zeros(len(events), np.int32)
    is_work = events.is_kind(*GPU_KINDS)
    by_lane = np.argsort(events.lane, kind="stable")
    for here in np.split(by_lane, np.flatnonzero(np.diff(events.lane[by_lane])) + 1):
        start, end, work = events.start[here], events.end[here], is_work[here]
        moved = np.zeros(len(here), bool)
        # In a chain of overlapping kernels, every other one can stay.
        moved[work] = pack_rows(start[work], end[work]) > 0
        moved[~moved] = _crossed(start[~moved], end[~moved])
        moved[~moved] = _stealing(start[~moved], end[~moved], has_arrow[here[~moved]])
        rows[here[moved]] = 1 + pack_rows(start[moved], np.maximum(end[moved], start[moved] + 1))
    return rows


def _crossed(start: Times, end: Times) -> Mask:
    """The intervals within which an earlier one ends. Without them, the rest nest."""
    by_end = np.argsort(end)
    ends = end[by_end]
    first, stop = np.searchsorted(ends, start, side="right"), np.searchsorted(ends, end)
    holding = np.flatnonzero(first < stop)
    crossed = np.zeros(len(start), bool)
    crossed[holding] = (
        reduce_slices(np.minimum, start[by_end], first[holding], stop[holding]) < start[holding]
    )
    return crossed


def _stealing(start: Times, end: Times, has_arrow: Mask) -> Mask:
    """An arrow binds to the innermost slice at its time: these would take one meant for another."""
    order = np.lexsort((has_arrow, -end, start))
    arrows_before: NDArray[np.int64] = np.cumsum(has_arrow[order]) - has_arrow[order]
    first_at_that_time = np.searchsorted(start[order], start[order])
    stealing = np.empty(len(start), bool)
    stealing[order] = arrows_before > arrows_before[first_at_that_time]
    return stealing
