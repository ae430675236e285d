"""A row for the steps as they are timed, where the host's own marks would tell another story."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...analysis.tables.groups import of_kind
from ...model.events import COLUMNS, GPU_KINDS, UNKNOWN, Events, Kind, Lane
from ..document.table import Row

# By this share of a step, its end may differ from its mark's without a row of its own.
_ALIKE = 0.1


def with_timed_steps(events: Events, steps: Sequence[Row]) -> Events:
    """`steps` are the rows of their table. The new events come last, so the others keep their indices."""
    if not steps or not len(work := of_kind(events, *GPU_KINDS)):
        return events
    start, end = np.array([row["span"] for row in steps], np.int64).T
    marked = np.sort(events.end[events.kind == Kind.STEP])
    if len(marked) == len(steps) and (abs(np.sort(end) - marked) <= _ALIKE * np.median(end - start)).all():
        return events
    used = sorted(events.lanes[lane][:2] for lane in np.flatnonzero(np.bincount(events.lane[work])))
    lanes = {
        (events.processes[process].pid, events.processes[process].rank): Lane(process, device, UNKNOWN)
        for process, device in reversed(used)
    }
    numbers = {owner: len(events.lanes) + at for at, owner in enumerate(lanes)}
    added = Events.of(
        start=start,
        end=end,
        kind=np.full(len(steps), Kind.STEP),
        name=len(events.names) + np.arange(len(steps)),
        lane=np.array([numbers.get(row["owner"], UNKNOWN) for row in steps]),
    )
    columns: dict[str, Any] = {
        name: np.append(getattr(events, name), getattr(added, name)[added.lane != UNKNOWN])
        for name in COLUMNS
    }
    names = (*events.names, *(f"ProfilerStep#{row['step']}" for row in steps))
    return replace(events, **columns, names=names, lanes=(*events.lanes, *lanes.values()))
