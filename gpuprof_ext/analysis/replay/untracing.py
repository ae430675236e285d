"""The tracer's own cost, taken out of a graph's times."""

import numpy as np

from ...model.calls import GRAPH_LAUNCH
from ...model.events import UNKNOWN, Indices, Kind
from ...model.intervals import Times
from ...model.provenance import FOLDING, NAMING_PAUSE, TracerCost
from ...model.source.stacks import are_backward
from ..tables.groups import covered_by_tracer, of_kind, split_by
from ..tables.idle import STALL_NS
from .folding import without_folding
from .graph import DISPATCH_NS, Graph, shortened
from .items import Items

# The first call from a stack, which is then stored, costs the tracer as much as so many more launches.
_NEW_STACK = 2
# A launch in the backward pass, which has no Python stack to walk, is taken to cost this share of another's.
_IN_BACKWARD = 2 / 3
# However the tracer's cost was measured, a call and the way to it keep this share of their time.
_LEAST_LEFT = 0.1
# A thread may wake with cold caches, also for the tracer's code. Among its first so many calls,
# this share of each cold launch, and of the way to it, is the tracer's.
_CALLS_AFTER_WAKING, _COLD_COST = 12, 1 / 3


def take_out(cost: TracerCost, graph: Graph, all_gaps: Times, all_own: Times) -> None:
    """Changes these copies of the graph's `gap` and `own` in place."""
    items, events, calls = graph.items, graph.items.events, graph.items.calls
    gap, own = all_gaps[:calls], all_own[:calls]
    launched = items.work_counts
    if (folding := covered_by_tracer(events, FOLDING)).total:
        for times, ends in (gap, items.start), (own, items.end):
            times[:] = without_folding(items, folding, times, ends[:calls])
    at, pauses = np.flatnonzero(gap > DISPATCH_NS), covered_by_tracer(events, NAMING_PAUSE)
    gap[at] = shortened(gap[at], pauses.within(items.start[at] - gap[at], items.start[at]))
    left = np.maximum(1 - _added(items, cost, launched) / np.maximum(gap + own, 1), _LEAST_LEFT)
    if cost.launch_ns:
        left[_cold_after_waking(graph)] *= 1 - _COLD_COST
    gap[:], own[:] = gap * left, own * left
    graphs = items.calls_named(GRAPH_LAUNCH)
    own[graphs] = shortened(own[graphs], cost.node_ns * launched[graphs])
    kernels = items.of_event[of_kind(events, Kind.KERNEL)]
    all_own[kernels] -= np.minimum(all_own[kernels] // 2, cost.kernel_ns)
    if not events.provenance.sliced_from_ns:
        launching = np.flatnonzero(launched)
        first = launching[np.diff(items.queue[launching], prepend=UNKNOWN) != 0]
        own[first] = shortened(own[first], cost.first_launch_ns)


def _added(items: Items, cost: TracerCost, launched: Indices) -> Times:
    """To each call and the way to it."""
    events, calls = items.events, items.calls
    recorded = items.of_event[:-1][events.is_kind(Kind.RUNTIME, Kind.DRIVER)]
    added = cost.call_ns * np.bincount(recorded + 1, minlength=calls + 1)[1:]
    backward = are_backward(events.stacks)[events.stack[items.event[:calls]]]
    added += np.where(backward, round(_IN_BACKWARD * cost.launch_ns), cost.launch_ns) * (launched > 0)
    if not events.provenance.sliced_from_ns:
        new = np.unique(events.stack[items.event[:calls]], return_index=True)[1]
        added[new] += _NEW_STACK * cost.launch_ns
    operators = of_kind(events, Kind.OPERATOR)
    thread_of = {events.lane[items.event[items.bounds[at]]]: at for at in range(items.threads)}
    for lane, own in split_by(events.lane[operators], operators):
        if lane in thread_of:
            first, stop = items.bounds[thread_of[lane] : thread_of[lane] + 2]
            following = np.searchsorted(items.start[first:stop], events.start[own])
            added[first:stop] += cost.operator_ns * np.bincount(following, minlength=stop - first + 1)[:-1]
    return added


def _cold_after_waking(graph: Graph) -> Indices:
    items, woken = graph.items, graph.hand_overs.target // 2
    at = np.minimum(woken[:, None] + np.arange(_CALLS_AFTER_WAKING), items.calls - 1)
    at = at[items.queue[at] == items.queue[woken, None]]
    return np.compress(graph.cold[at] & (graph.gap[at] + graph.own[at] < STALL_NS), at)
