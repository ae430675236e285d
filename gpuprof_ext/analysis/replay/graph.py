"""What waited for what, and how much of each recorded time was not waiting."""

from functools import cached_property

import numpy as np

from ...model.events import Indices, Mask
from ...model.intervals import Times
from ..tables.idle import LAUNCH_LATENCY_NS
from .items import Edges, Items
from .streams import event_joins, inferred_joins
from .threads import hand_overs
from .waits import awaited_work, behind_host_functions, queue_limits

# What Python and torch need on the way to one call. A longer pause before it holds other work too.
DISPATCH_NS = 10_000
# For a trace that never shows them: from a launch's return to its kernel, and between two queued kernels.
_LATENCY_NS, _GAP_NS = 3_000, 1_500
_CALL_NS = 5_000
# A launch of so many times the usual length found the host's caches cold.
_COLD_LAUNCH = 2
# Enough to find a median.
_MOST_LOOKED_AT = 10_000


class Graph:
    """Of one process with GPU work. Replayed as it stands, it gives every item its recorded time.

    Whatever held an item up last answers for all of its delay. Its other causes get their usual lag, so that
    their slack is free to go.
    """

    def __init__(self, items: Items) -> None:
        self.items, time = items, items.time
        self.own = items.end - items.start  # a call's time apart from waiting; the length of work
        self.origin = int(items.start[items.is_first].min())
        self.gap = items.pauses(len(items), self.origin)
        self.launches, self.hand_overs = items.launches, hand_overs(items)
        self.gap[self.hand_overs.target // 2] = time[self.hand_overs.target] - time[self.hand_overs.source]
        joins = event_joins(items)
        self._weigh_streams(joins.to_work, joins.unexplained)
        self._weigh_waits(joins.to_calls)

    @property
    def usual_launch(self) -> int:
        """The length of a call that launches work, which tells the host's pace."""
        return _usual(self.own[self.launches.source // 2], _CALL_NS)

    @cached_property
    def cold(self) -> Mask:
        """For each call, whether it launched one piece of work, and took much longer than usual for that."""
        items = self.items
        cold: Mask = (items.work_counts == 1) & (self.own[: items.calls] > _COLD_LAUNCH * self.usual_launch)
        cold[cold] = ~items.blocks(np.flatnonzero(cold))
        return cold

    def edges(self, offset: int) -> Edges:
        """All of them, with the nodes numbered from `offset`."""
        source, target = Edges.joined(self.launches, self.joins, self.waits, self.hand_overs)
        return Edges(np.add(source, offset, out=source), np.add(target, offset, out=target))

    def _weigh_streams(self, joins: Edges, unexplained: Indices) -> None:
        items, launches = self.items, self.launches
        gaps, is_first = self.gap[items.calls :], items.is_first[items.calls :]  # here, only work is counted
        time, work = items.time, launches.target // 2 - items.calls
        delay, gap = time[launches.target] - time[launches.source], gaps[work]
        returned, later = launches.source % 2 == 1, ~is_first[work]
        self.early_launches = np.flatnonzero(~returned)  # whose work began during the call
        latency = _usual(delay[returned & (delay < gap) & later], _LATENCY_NS)
        self.usual_gap = _usual(gap[(delay > gap + LAUNCH_LATENCY_NS) & later], _GAP_NS)
        self.latency = np.minimum(delay, np.where(returned, latency, latency + _CALL_NS))
        handed_over = np.searchsorted(work, items.handed_over - items.calls)
        self.latency[handed_over] = delay[handed_over]

        # How much later than each cause allows the work began.
        by_stream = np.maximum(gaps - self.usual_gap, 0)
        by_stream[is_first] = np.iinfo(np.int64).max
        late = by_stream.copy()
        late[work] = np.minimum(late[work], delay - self.latency)

        def take_in(edges: Edges) -> Times:
            slack = time[edges.target] - time[edges.source]
            lag: Times = np.minimum(slack, self.usual_gap)
            np.minimum.at(late, edges.target // 2 - items.calls, slack - lag)
            return lag

        lag = take_in(joins)
        held = items.work[late > self.usual_gap + latency]
        inferred = inferred_joins(items, held, unexplained)
        self.joins, self.join_lag = Edges.joined(joins, inferred), np.append(lag, take_in(inferred))

        slack, joined = time[self.joins.target] - time[self.joins.source], self.joins.target // 2
        np.copyto(self.join_lag, slack, where=slack - self.join_lag == late[joined - items.calls])
        np.copyto(self.latency, delay, where=delay - self.latency == late[work])
        free = by_stream > late
        gaps[free], gaps[free & is_first] = self.usual_gap, 0

    def _weigh_waits(self, by_events: Edges) -> None:
        items, time = self.items, self.items.time
        full, limits, usual = queue_limits(items)
        behind, more_limits, usual_behind = behind_host_functions(items)
        held = Edges.joined(awaited_work(items, by_events), full)
        self.waits = Edges.joined(held, behind, limits, more_limits)
        slack = time[self.waits.target] - time[self.waits.source]
        of_held, of_behind, of_limits = np.split(slack, np.cumsum([len(held.target), len(behind.target)]))
        np.minimum.at(self.own, held.target // 2, np.maximum(of_held, 0))
        np.minimum.at(self.own, behind.target // 2, np.maximum(of_behind, 0))
        # A host function can make room during a call, although its work had ended before that began.
        lags = np.minimum(of_held, self.own[held.target // 2]), of_behind, np.minimum(of_limits, 0)
        self.wait_lag = np.concatenate(lags)
        self.own[full.target // 2], self.own[behind.target // 2] = usual, usual_behind


def shortened(times: Times, by_ns: Times | int) -> Times:
    """None gets shorter than a dispatch, unless it already was."""
    left: Times = np.maximum(times - by_ns, np.minimum(times, DISPATCH_NS))
    return left


def _usual(times: Times, otherwise: int) -> int:
    times = times[:: len(times) // _MOST_LOOKED_AT + 1]
    times = times[times <= LAUNCH_LATENCY_NS]
    return int(np.median(times)) if len(times) else otherwise
