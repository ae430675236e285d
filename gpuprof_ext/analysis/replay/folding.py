"""The host's times as they would be had no thread folded records beside it, and taken turns with the GIL."""

import numpy as np
from numpy.typing import NDArray

from ...model.events import Events, Indices
from ...model.intervals import Spans, Times
from ...model.provenance import FOLDING
from ..tables.groups import classify, covered_by_tracer
from .items import Items

# Folding keeps the GIL for up to this long at once. What a pause has beyond it is the code's own.
_LONGEST_TURN_NS = 100 * 10**6
# Of a place's calls, this share must lie outside folding to show their usual mean.
_ENOUGH_CALM = 0.1
# Failing that, this share of them loses what stands out. Folding stalls about one call in 500.
_RARE = 0.01


def stalled_without_folding(events: Events, stalls: Spans, stalled: Times, span_ns: int) -> int:
    """The time of some stalls, were the short ones as frequent during folding as otherwise."""
    folding = covered_by_tracer(events, FOLDING)
    if (calm_share := 1 - folding.total / span_ns) < _ENOUGH_CALM:
        return int(stalled.sum())
    short, calm = stalled < _LONGEST_TURN_NS, folding.within(*stalls) == 0
    return int(min(stalled[~short].sum() + stalled[short & calm].sum() / calm_share, stalled.sum()))


def without_folding(items: Items, folding: Spans, times: Times, ends: Times) -> Times:
    """`times` has a stretch for each call. During folding, they get the mean that their place has otherwise.

    The longest are cut first, so that stalls go which only folding made, and a loader's stay.
    """
    events, calls = items.events, items.event[: items.calls]
    stacks = events.stack[calls]
    places, examples = classify(items.queue[: items.calls], np.roll(stacks, 1), stacks, events.name[calls])
    short, inside = np.minimum(times, _LONGEST_TURN_NS), folding.within(ends - times, ends)
    calm, disturbed = np.flatnonzero(inside == 0), np.flatnonzero(inside)
    counts, sums = (np.bincount(places[calm], weights, len(examples)) for weights in (None, short[calm]))
    means = np.where(counts >= _ENOUGH_CALM * np.bincount(places), sums / np.maximum(counts, 1), np.nan)
    caps = _caps(places[disturbed], short[disturbed], means)
    return times - np.clip(short - caps[places], 0, inside)


def _caps(places: Indices, times: Times, means: NDArray[np.float64]) -> Times:
    """For each place, the limit that brings its times down to its mean, if it has one."""
    order = np.lexsort((times, places))
    places, times = places[order], times[order]
    counts = np.bincount(places, minlength=len(means))
    first, count, earlier = (np.cumsum(counts) - counts)[places], counts[places], np.cumsum(times) - times
    rank = np.arange(len(times)) - first
    level = (means[places] * count - earlier + earlier[first]) / (count - rank)
    common = np.where(rank <= (1 - _RARE) * (count - 1), times, 0)
    caps = np.zeros(len(means), np.int64)
    np.maximum.at(caps, places, np.where(np.isnan(level), common, level).astype(np.int64))
    return caps
