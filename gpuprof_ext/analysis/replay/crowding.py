"""Kernels that waited for room on their GPU, before they began or while they ran."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.events import Indices, Kind
from ...model.intervals import Times, union
from ...model.kernel_names import is_communication
from ..tables.breakdown import kind_of
from ..tables.groups import classify, named, split_by
from .graph import Graph


class _Waits(NamedTuple):
    """Stretches of the recording, each with its place in one of a plan's arrays."""

    at: Indices
    start: Times
    end: Times
    ns: Times  # of the stretch, what went to other streams' kernels


class Crowd:
    """The kernels of one GPU's streams. As some get faster, they leave room to the others sooner."""

    def __init__(self, graph: Graph, kernels: Indices) -> None:
        items, self._kernels = graph.items, kernels
        start, end = items.start[kernels], items.end[kernels]
        self._order = np.argsort(times := np.append(start, end), kind="stable")
        self._times = times[self._order]
        busy, in_crowd = union(start, end), np.zeros(len(items), bool)
        in_crowd[kernels] = True

        def before(waiting: Indices, lags: Times) -> _Waits:
            at = np.flatnonzero(in_crowd[waiting] & (lags > 2 * graph.usual_gap))
            until = items.start[waiting[at]]
            since = until - lags[at]
            return _Waits(at, since, until, np.minimum(busy.within(since, until), lags[at] - graph.usual_gap))

        self._before = (
            before(np.arange(len(items)), graph.gap),
            before(graph.launches.target // 2, graph.latency),
            before(graph.joins.target // 2, graph.join_lag),
        )
        # An elementwise kernel's grid tells its work, so a faster launch shows that this one was held up.
        grids = items.events.detail_of("grid", items.event[kernels]).clip(0)
        alike, examples = classify(items.events.name[items.event[kernels]], *grids.T)
        fastest = (end - start)[examples]
        np.minimum.at(fastest, alike, end - start)
        beside = self._integral(np.ones(len(kernels)), start, end) - (end - start)
        held = np.minimum(end - start - fastest[alike], beside.astype(np.int64))
        chosen = named(items.events, items.event[kernels], lambda name: kind_of(name) == "elementwise")
        chosen &= (held > 0) & grids.all(axis=1)
        self._during = _Waits(kernels[chosen], start[chosen], end[chosen], held[chosen])

    def ease(self, unchanged: Times, own: Times, gap: Times, latency: Times, join_lag: Times) -> None:
        """Shortens all but the first in place, by the share of time that the kernels beside them lost."""
        lost = np.maximum(unchanged - own, 0) / np.maximum(unchanged, 1)
        for times, waits in zip((gap, latency, join_lag), self._before, strict=True):
            times[waits.at] -= np.minimum(self._saved(waits, lost), times[waits.at])
        at = self._during.at
        eased = np.maximum(unchanged[at] - self._saved(self._during, lost, itself=True), 0)
        own[at] = np.where(own[at] > unchanged[at], own[at], np.minimum(own[at], eased))

    def _saved(self, waits: _Waits, lost: NDArray[np.float64], itself: bool = False) -> Times:
        at, start, end, ns = waits
        gone, whole = (
            self._integral(weights[self._kernels], start, end) - itself * (end - start) * weights[at * itself]
            for weights in (lost, np.ones(len(lost)))
        )
        return np.rint(ns * np.clip(gone / np.maximum(whole, 1), 0, 1)).astype(np.int64)

    def _integral(self, weights: NDArray[np.float64], start: Times, end: Times) -> NDArray[np.float64]:
        """Over each stretch, of the weights of the kernels that are running."""
        running = np.cumsum(np.append(weights, -weights)[self._order])
        sums = np.append(0, np.cumsum(running[:-1] * np.diff(self._times)))
        first = self._times[0]
        since, until = (np.interp(each - first, self._times - first, sums) for each in (start, end))
        return np.asarray(until - since)


def crowds_of(graph: Graph) -> list[Crowd]:
    """One for each GPU that computed in several streams. Collectives keep to a few multiprocessors."""
    items, events = graph.items, graph.items.events
    if len(items.bounds) - 1 - items.threads < 2:
        return []
    work = items.event[items.calls :]
    kernels = items.work[(events.kind[work] == Kind.KERNEL) & ~named(events, work, is_communication)]
    devices = np.array([lane.device or 0 for lane in events.lanes])[events.lane[items.event[kernels]]]
    groups = (own for _, own in split_by(devices, kernels))
    return [Crowd(graph, own) for own in groups if items.queue[own[0]] != items.queue[own[-1]]]
