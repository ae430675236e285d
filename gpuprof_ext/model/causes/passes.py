"""From what ran in a backward pass to the forward operation that it belongs to."""

import numpy as np

from ..events import UNKNOWN, Events, Indices, Kind
from ..intervals import innermost
from .projection import positions_by

# A recomputation or a higher derivative has its forward operation within another backward pass.
_MOST_NESTED = 4


def innermost_of(events: Events, scopes: Indices, which: Indices) -> Indices:
    """For each of the host's events, the innermost of the scopes on its thread at its start, or UNKNOWN."""
    found, on_lane = np.full(len(which), UNKNOWN, np.intp), positions_by(events.lane[which])
    for lane, part in positions_by(events.lane[scopes]).items():
        own, asking = scopes[part], on_lane[lane]
        at = innermost(events.start[own], events.end[own], events.start[which[asking]])
        found[asking] = np.append(own, UNKNOWN)[at]
    return found


def forward_of(events: Events, launches: Indices, hops: int = _MOST_NESTED) -> Indices:
    """For each launch, the forward pass's call or operator; UNKNOWN unless it is a backward pass's."""
    found = np.full(len(launches), UNKNOWN, np.intp)
    if len(events.links) == 1:
        return found
    nodes = np.flatnonzero((events.kind == Kind.OPERATOR) & (events.linked != UNKNOWN))
    left, at = np.arange(len(launches)), launches
    for _ in range(hops):
        earlier = events.linked[at]
        if len(nodes):
            node = innermost_of(events, nodes, at)
            earlier = np.where((earlier == UNKNOWN) & (node != UNKNOWN), events.linked[node], earlier)
        left, at = left[earlier != UNKNOWN], earlier[earlier != UNKNOWN]
        found[left] = at
    return found
