"""Taking merged Events apart again."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .events import Events


def by_process(events: Events) -> Iterator[Events]:
    """Each process that has events, on its own and on the same clock. Losses and warnings go to all."""
    if len(events.processes) == 1:
        yield events
        return
    owner = events.process_of()
    for process in np.unique(owner).tolist():
        part = events.take(owner == process)
        lanes, lane = np.unique(part.lane, return_inverse=True)
        yield replace(
            part,
            lane=lane.astype(np.int32),
            lanes=tuple(events.lanes[index]._replace(process=0) for index in lanes),
            counters=tuple(replace(c, process=0) for c in events.counters if c.process == process),
            processes=(events.processes[process],),
        )
