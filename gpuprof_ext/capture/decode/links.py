"""Which recorded event depends on which."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.events import UNKNOWN, Events, Indices, Mask
from ...model.intervals import Times
from .host import Calls


def latest_before(keys: NDArray[Any], times: NDArray[Any], offers: Mask) -> Indices:
    """For each entry, the latest of those that offer the same key and came no later; else UNKNOWN."""
    order = np.lexsort((~offers, times, keys))
    latest = np.maximum.accumulate(np.where(offers[order], np.arange(len(order)), 0))
    found = np.empty(len(order), np.intp)
    found[order] = order[latest]
    return np.where(offers[found] & (keys[found] == keys), found, UNKNOWN)


def _linked(events: Events, index: Indices, keys: NDArray[Any], offers: Mask) -> Events:
    target = latest_before(keys, events.start[index], offers)
    depends = ~offers & (target != UNKNOWN)
    return events.with_links(index[depends], index[target[depends]])


def with_event_links(events: Events, calls: Calls, index: Indices) -> Events:
    """From each wait for a CUDA event to that event's latest record. `index` places the calls."""
    named = calls.event > 0
    return _linked(events, index[named], calls.event[named], calls.named("EventRecord")[named])


def with_operator_links(events: Events, index: Indices, sequence: NDArray[np.int64]) -> Events:
    """From backward operators to forward ones. Of those that show a number, the last made the node."""
    index, sequence = index[sequence != UNKNOWN], sequence[sequence != UNKNOWN]
    is_backward = np.array(["Backward" in name for name in events.names], bool)[events.name[index]]
    return _linked(events.with_sequences(index, sequence), index, sequence, ~is_backward)


def with_forward_links(events: Events, calls: Calls, index: Indices, forward_start: Times) -> Events:
    """From backward calls to the calls that began at those times. A wait keeps its link to its event."""
    order = np.argsort(calls.start, kind="stable")
    backward = np.flatnonzero((forward_start > 0) & (calls.event == 0))
    forward = order[np.minimum(np.searchsorted(calls.start[order], forward_start[backward]), len(order) - 1)]
    found = calls.start[forward] == forward_start[backward]
    return events.with_links(index[backward[found]], index[forward[found]])
