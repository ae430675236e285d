"""What an export adds so that Holistic Trace Analysis reads all of it. Loading takes both away again."""

import re
from dataclasses import replace

import numpy as np

from ...model.events import Events, Indices, Kind


def correlation_shift(events: Events, rows: int) -> int:
    """HTA narrows its column of correlation ids, then fails to store row numbers in a copy of it."""
    largest = int(events.correlation.max(initial=0))
    return 1_000_000 if any(largest < limit <= rows for limit in (2**7, 2**15)) else 0


def with_unfinished_step(events: Events, launches: Indices) -> Events:
    """HTA drops what is launched after the last step. So, like torch, end with the step that was under way.

    If one is needed, it is appended as the last event.
    """
    steps = np.flatnonzero(events.kind == Kind.STEP)
    if not len(steps) or not len(launches):
        return events
    last = steps[np.argmax(events.end[steps])]
    if events.start[launches].max() <= events.end[last]:
        return events
    numbers = (re.fullmatch(r"ProfilerStep#(\d{1,18})", name) for name in events.names)
    name = f"ProfilerStep#{max((int(number[1]) for number in numbers if number), default=0) + 1}"
    longer = replace(events.take(np.append(np.arange(len(events)), last)), names=(*events.names, name))
    longer.start[-1], longer.end[-1] = events.end[last], events.end[launches].max()
    longer.name[-1], longer.link[-1] = len(events.names), 0
    return longer
