"""The times of a graph, and the ways in which a remedy can change them."""

from collections.abc import Callable
from copy import copy

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...model.events import UNKNOWN, Indices
from ...model.intervals import Spans, Times, union
from ..tables.idle import STALL_NS
from .crowding import crowds_of
from .graph import DISPATCH_NS, Graph, shortened
from .network import ABSENT
from .untracing import take_out

# A whole operation, with its Python and its part in autograd, takes a slow host up to this long.
_OPERATION_NS = 60_000
# An optimizer or zero_grad() takes up to this long to go through a model's tensors.
_BOOKKEEPING_NS = 3 * STALL_NS
# Other work leaves the host's caches cold: for some times its length, up to a limit, this share goes to that.
_COLD_SHARE, _LONGEST_COLD_NS = 0.25, 2_500_000
# The share is larger where a launch's own length shows the cold.
_COLDER_SHARE = 0.5
# So long after attaching, so much of the host's work goes to settling, as after any sleep.
_SETTLING_NS, _SETTLING_SHARES = (0, 10_000_000, 50_000_000), (_COLD_SHARE, 0.03, 0)


class Plan:
    """It starts without the tracer's cost. Its methods take indices of events, and change it in place."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.items = graph, graph.items
        self.gap, self.own = graph.gap.copy(), graph.own.copy()
        self.latency, self.join_lag = graph.latency.copy(), graph.join_lag.copy()
        # Whether a call waits for the GPU as it did, and a collective for the other ranks.
        self.waiting, self.removed = np.ones(len(self.own), bool), np.zeros(len(self.own), bool)
        self._warmed = np.zeros(self.items.calls, np.float32)  # of each call's time
        self._crowds = crowds_of(graph)
        source = self.items.events.provenance
        if cost := source.tracer_cost:
            take_out(cost, graph, self.gap, self.own)
            if cost.first_launch_ns and not source.sliced_from_ns and not source.begins_late:
                self._settle()
        # The host's mean time for a call and the way to it, apart from other work.
        times = self.gap[: self.items.calls] + self.own[: self.items.calls]
        self.pace_ns = float(np.minimum(times, _OPERATION_NS * 2).sum() / max(len(times), 1))

    def changed(self, *changes: "Change") -> "Plan":
        plan = copy(self)
        vars(plan).update(
            {name: value.copy() for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        )
        for change in changes:
            change(plan)
        for crowd in self._crowds:
            crowd.ease(self.own, plan.own, plan.gap, plan.latency, plan.join_lag)
        return plan

    def speed_up(self, work: Indices, factor: ArrayLike, fixed_ns: ArrayLike = 0) -> None:
        """Kernels or copies run so many times as fast, but for a fixed part of each."""
        at = self.items.of_event[work]
        fixed = np.minimum(self.own[at], fixed_ns)
        self.own[at] = fixed + (self.own[at] - fixed) / np.asarray(factor)

    def hold_to(self, work: Indices, most_ns: ArrayLike) -> None:
        """Kernels take at most so long. Remedies that replace the same kernel then do not multiply."""
        at = self.items.of_event[work]
        self.own[at] = np.minimum(self.own[at], most_ns)

    def hide(self, collectives: Indices, left_ns: ArrayLike = 0) -> None:
        """They hold up their own rank for no longer than this, and wait for no other."""
        at = self.items.of_event[collectives]
        self.own[at], self.waiting[at] = np.minimum(self.own[at], left_ns), False

    def remove(self, events: Indices, dispatch_ns: int = DISPATCH_NS) -> None:
        """Work with its launches, or calls with their waits, and up to so much of the way to each call."""
        at = self._items_of(events)
        work, calls = at[at >= self.items.calls], at[at < self.items.calls]
        self.own[work], self.removed[work] = 0, True
        self.gap[work] = np.maximum(self.gap[work] - self.graph.usual_gap, 0)
        # A graph's launch stays for as long as any of its kernels does.
        needed = np.zeros(self.items.calls + 1, bool)
        needed[UNKNOWN] = needed[self.items.launch[self.items.calls :][~self.removed[self.items.calls :]]] = (
            True
        )
        calls = np.append(calls, self.items.launch[work])
        calls = calls[~needed[calls]]
        self.own[calls], self.waiting[calls], self.removed[calls] = 0, False, True
        self.gap[calls] = np.maximum(self.gap[calls] - dispatch_ns, 0)

    def fuse(self, kernels: Indices, groups: Indices) -> None:
        """The kernels of each group become its first, which takes the time of them all."""
        at = self.items.of_event[kernels]
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        total = np.bincount(group, self.own[at])
        self.remove(np.delete(kernels, first), _OPERATION_NS)
        self._clear_between(self.items.launch[at], group)
        self.own[at[first]] = total

    def delay(self, kernels: Indices, by_ns: Times) -> None:
        """The way to the launch of each gets longer."""
        calls = self.items.launch[self.items.of_event[kernels]]
        self.gap[calls[calls != UNKNOWN]] += by_ns[calls != UNKNOWN]

    def stop_waiting(self, calls: Indices) -> None:
        """These calls only queue their work, and return."""
        self.waiting[self._items_of(calls)] = False
        self.shorten(calls)

    def shorten(self, calls: Indices) -> None:
        """Apart from any wait, these calls take no longer than a launch."""
        at = self._items_of(calls)
        self.own[at] = np.minimum(self.own[at], DISPATCH_NS)
        theirs = np.isin(self.graph.launches.source, 2 * at, kind="table")
        self.latency[theirs] = np.minimum(self.latency[theirs], DISPATCH_NS)

    def hasten_after(self, calls: Indices, by_ns: Times | int) -> None:
        """The way from each of these calls to the next gets shorter."""
        at = self.items.of_event[calls] + 1
        known = (at > 0) & ~self.items.is_first[at]
        self.gap[at[known]] = shortened(self.gap[at[known]], np.broadcast_to(by_ns, len(at))[known])

    def capture(self, calls: Indices, node_ns: int, gap_ns: int) -> None:
        """These calls become a graph's nodes, at so much host time each and with such gaps on the GPU."""
        at = self._items_of(calls)
        self.own[at], self.waiting[at] = np.minimum(self.own[at], node_ns), False
        self.gap[at[self.gap[at] < _BOOKKEEPING_NS]] = 0
        captured = np.zeros(len(self.own), bool)
        captured[at] = True
        work = self.items.work[captured[self.items.launch[self.items.calls :]]]
        self.gap[work] = np.minimum(self.gap[work], gap_ns)
        theirs = captured[self.graph.launches.source // 2]
        self.latency[theirs] = np.minimum(self.latency[theirs], DISPATCH_NS)

    def skip(self, spans: Spans, *, but: Indices | None = None) -> None:
        """What the host did in these stretches of the recording is not done, and no stream is held up.

        A stall also loses the part of it that the GPU's work hid. `but` are calls that stay.
        """
        items, graph = self.items, self.graph
        own = self.own[: items.calls]
        kept = self._items_of(items.event[:0] if but is None else but)
        saved = own[kept]
        for times, recorded, ends in (
            (self.gap, graph.gap, items.start),
            (own, graph.own[: items.calls], items.end[: items.calls]),
            (self.latency, graph.latency, items.time[graph.launches.target]),
            (self.join_lag, graph.join_lag, items.time[graph.joins.target]),
        ):
            at = np.flatnonzero(times > DISPATCH_NS)
            inside = spans.within(ends[at] - recorded[at], ends[at])
            times[at] = np.maximum(np.where(inside >= STALL_NS // 2, 0, times[at] - inside), DISPATCH_NS)
        own[kept] = saved
        self.warm_after(spans)

    def warm_after(self, spans: Spans, reach: int = 2) -> None:
        """The host no longer comes back from these stretches of the recording with cold caches."""
        items, calls = self.items, self.items.calls
        cold = union(spans.end, spans.end + np.minimum(reach * (spans.end - spans.start), _LONGEST_COLD_NS))
        start, end = items.start[:calls] - self.graph.gap[:calls], items.end[:calls]
        at = np.flatnonzero((end - start < STALL_NS) & (start < cold.end.max(initial=0)))
        shares = np.where(self.graph.cold[at], _COLDER_SHARE, _COLD_SHARE)
        self._warm(at, shares * cold.within(start[at], end[at]) / np.maximum(end[at] - start[at], 1))

    def speed_up_host(self, spans: Spans, thread: int, factor: float) -> None:
        """What a thread did in these stretches takes less time, where that was more than to launch."""
        items, recorded = self.items, self.graph.gap
        at = np.flatnonzero(recorded[: items.calls] >= STALL_NS // 2)
        at = at[items.events.lane[items.event[at]] == thread]
        inside = np.minimum(spans.within(items.start[at] - recorded[at], items.start[at]), self.gap[at])
        self.gap[at] += (inside / factor).astype(np.int64) - inside

    def _warm(self, at: Indices, shares: NDArray[np.float64]) -> None:
        """These calls, and the ways to them, lose such shares. Of several, only the largest counts."""
        left = np.minimum((1 - shares) / (1 - self._warmed[at]), 1)
        self.gap[at], self.own[at] = self.gap[at] * left, self.own[at] * left
        self._warmed[at] = np.maximum(self._warmed[at], shares)

    def _clear_between(self, launches: Indices, groups: Indices) -> None:
        """What the host did within a group goes with it, but for stalls, waits and the launches that stay."""
        items, order = self.items, np.lexsort((launches, groups))
        since, until = launches[order[:-1]], launches[order[1:]]
        near = (np.diff(groups[order]) == 0) & (since != UNKNOWN) & (items.queue[since] == items.queue[until])
        calls = np.arange(items.calls)
        at = np.flatnonzero(union(since[near], until[near]).within(calls - 1, calls))
        at = at[self.removed[at] | ((items.work_counts[at] == 0) & ~items.blocks(at))]
        at = at[self.gap[at] + self.own[at] < STALL_NS // 2]
        self.gap[at] = self.own[at] = 0

    def _items_of(self, events: Indices) -> Indices:
        at = self.items.of_event[events]
        return np.compress(at != UNKNOWN, at)

    def _settle(self) -> None:
        """Attaching lets the thread sleep. It wakes with cold caches, and regains its pace by and by."""
        since = self.items.start[: self.items.calls] - self.graph.origin
        at = np.flatnonzero(since < _SETTLING_NS[-1])
        at = at[self.gap[at] + self.own[at] < STALL_NS]
        self._warm(at, np.interp(since[at], _SETTLING_NS, _SETTLING_SHARES))

    def lengths(self) -> tuple[Times, Times]:
        """The step to each node, and the weight of each of the graph's edges."""
        graph, steps = self.graph, np.empty(2 * len(self.own), np.int64)
        steps[::2], steps[1::2] = self.gap, self.own
        steps[graph.hand_overs.target] = 0
        steps[2 * self.items.bounds[:-1]] += graph.origin
        # Work that begins during its call, and the return from a wait, come sooner as that call gets shorter.
        calls, early = graph.waits.target // 2, graph.early_launches
        waits = np.where(self.waiting[calls], self._scaled(graph.wait_lag, calls), ABSENT)
        weights = np.concatenate([self.latency, self.join_lag, waits, self.gap[graph.hand_overs.target // 2]])
        weights[early] = self._scaled(weights[early], graph.launches.source[early] // 2)
        return steps, weights

    def _scaled(self, times: Times, calls: Indices) -> Times:
        share = (self.own[calls] + 1) / (self.graph.own[calls] + 1)
        return np.where(times > 0, times * share, times).astype(np.int64)


Change = Callable[[Plan], None]
