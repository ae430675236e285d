"""Which recorded event depends on which."""

import numpy as np

from ...model.causes.links import with_latest_links
from ...model.events import Events, Indices
from ...model.intervals import Times
from .host import Calls


def with_event_links(events: Events, calls: Calls, index: Indices) -> Events:
    """From each wait for a CUDA event to that event's latest record. `index` places the calls."""
    named = calls.event > 0
    return with_latest_links(events, index[named], calls.event[named], calls.named("EventRecord")[named])


def with_forward_links(events: Events, calls: Calls, index: Indices, forward_start: Times) -> Events:
    """From backward calls to the calls that began at those times. A wait keeps its link to its event."""
    order = np.argsort(calls.start, kind="stable")
    backward = np.flatnonzero((forward_start > 0) & (calls.event == 0))
    forward = order[np.minimum(np.searchsorted(calls.start[order], forward_start[backward]), len(order) - 1)]
    found = calls.start[forward] == forward_start[backward]
    return events.with_links(index[backward[found]], index[forward[found]])
