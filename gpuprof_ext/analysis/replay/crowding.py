"""Kernels that waited for room on their GPU, before they began or while they ran."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.events import Indices, Kind
from ...model.intervals import Times, union
from ...model.kernel_names import is_communication
from ..tables.breakdown import kind_of
from ..tables.groups import classify, named, split_by_device
from .graph import Graph

_Floats = NDArray[np.float64]


class _Stretches:
    """Of the recording, placed once among the sorted starts and ends of a crowd's kernels."""

    def __init__(self, times: Times, start: Times, end: Times) -> None:
        bounds = np.stack([start, end]).clip(times[0], times[-1])
        self._after = np.searchsorted(times, bounds, side="right") - 1
        self._by = bounds - times[self._after]

    def integral(self, running: _Floats, sums: _Floats) -> _Floats:
        since, until = sums[self._after] + running[self._after] * self._by
        return np.asarray(until - since)


class _Waits(NamedTuple):
    at: Indices  # in one of a plan's arrays
    stretches: _Stretches
    share: _Floats  # of each ns that a kernel beside it ran, what it waited


class Crowd:
    """The kernels of one GPU's streams. As some get faster, they leave room to the others sooner."""

    def __init__(self, graph: Graph, kernels: Indices) -> None:
        items, events, self._kernels = graph.items, graph.items.events, kernels
        start, end = items.start[kernels], items.end[kernels]
        self._order = np.argsort(times := np.append(start, end), kind="stable")
        times = times[self._order]
        self._steps = np.diff(times)
        busy, everything = union(start, end), self._load(np.ones(len(kernels)))
        in_crowd = np.zeros(len(items), bool)
        in_crowd[kernels] = True

        def before(waiting: Indices, lags: Times) -> _Waits:
            at = np.flatnonzero(in_crowd[waiting] & (lags > 2 * graph.usual_gap))
            until = items.start[waiting[at]]
            stretches = _Stretches(times, since := until - lags[at], until)
            waited = np.minimum(busy.within(since, until), lags[at] - graph.usual_gap)
            return _Waits(at, stretches, waited / np.maximum(stretches.integral(*everything), 1))

        self._before = (
            before(np.arange(len(items)), graph.gap),
            before(graph.launches.target // 2, graph.latency),
            before(graph.joins.target // 2, graph.join_lag),
        )
        # An elementwise kernel's grid tells its work, so a faster launch shows that this one was held up.
        grids = events.detail_of("grid", items.event[kernels]).clip(0)
        told = grids.all(axis=1) & named(
            events, items.event[kernels], lambda it: kind_of(it) == "elementwise"
        )
        alike, examples = classify(events.name[items.event[kernels[told]]], *grids[told].T)
        self._lengths, stretches = (end - start)[told], _Stretches(times, start[told], end[told])
        fastest, beside = self._lengths[examples], stretches.integral(*everything) - self._lengths
        np.minimum.at(fastest, alike, self._lengths)
        held = np.minimum(self._lengths - fastest[alike], beside)
        self._during = _Waits(kernels[told], stretches, held / np.maximum(beside, 1))

    def ease(self, unchanged: Times, own: Times, gap: Times, latency: Times, join_lag: Times) -> None:
        """Shortens all but the first in place, by the share of time that the kernels beside them lost."""
        lost = np.maximum(unchanged - own, 0) / np.maximum(unchanged, 1)
        if not lost[self._kernels].any():
            return
        gone = self._load(lost[self._kernels])
        for times, (at, stretches, share) in zip((gap, latency, join_lag), self._before, strict=True):
            times[at] -= np.rint(share * stretches.integral(*gone)).astype(np.int64).clip(0, times[at])
        at, stretches, share = self._during
        saved = np.rint(share * (stretches.integral(*gone) - lost[at] * self._lengths)).astype(np.int64)
        eased = unchanged[at] - saved.clip(0, unchanged[at])
        own[at] = np.where(own[at] > unchanged[at], own[at], np.minimum(own[at], eased))

    def _load(self, weights: _Floats) -> tuple[_Floats, _Floats]:
        """From each start or end on, the weights of the kernels that run; and their integral up to it."""
        running = np.cumsum(np.append(weights, -weights)[self._order])
        return running, np.append(0, np.cumsum(running[:-1] * self._steps))


def crowds_of(graph: Graph) -> list[Crowd]:
    """One for each GPU that computed in several streams. Collectives keep to a few multiprocessors."""
    items, events = graph.items, graph.items.events
    if not items.has_several_streams:
        return []
    work = items.event[items.calls :]
    kernels = work[(events.kind[work] == Kind.KERNEL) & ~named(events, work, is_communication)]
    groups = (items.of_event[own] for _, _, own in split_by_device(events, kernels))
    return [Crowd(graph, own) for own in groups if items.queue[own[0]] != items.queue[own[-1]]]
