"""Finding which event depends on which."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..events import UNKNOWN, Events, Indices, Mask


def latest_before(keys: NDArray[Any], times: NDArray[Any], offers: Mask) -> Indices:
    """For each entry, the latest of those that offer the same key and came no later; else UNKNOWN."""
    order = np.lexsort((~offers, times, keys))
    latest = np.maximum.accumulate(np.where(offers[order], np.arange(len(order)), 0))
    found = np.empty(len(order), np.intp)
    found[order] = order[latest]
    return np.where(offers[found] & (keys[found] == keys), found, UNKNOWN)


def with_latest_links(events: Events, index: Indices, keys: NDArray[Any], offers: Mask) -> Events:
    """Among those events, from each that offers nothing to the latest that offered its key."""
    target = latest_before(keys, events.start[index], offers)
    depends = ~offers & (target != UNKNOWN)
    return events.with_links(index[depends], index[target[depends]])


def with_operator_links(events: Events, index: Indices, sequence: NDArray[np.int64]) -> Events:
    """From backward operators to forward ones. Of those that show a number, the last made the node."""
    index, sequence = index[sequence != UNKNOWN], sequence[sequence != UNKNOWN]
    is_backward = np.array(["Backward" in name for name in events.names], bool)[events.name[index]]
    keys = sequence * len(events.processes) + events.process_of(index)
    return with_latest_links(events.with_sequences(index, sequence), index, keys, ~is_backward)
