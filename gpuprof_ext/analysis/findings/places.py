"""Where in the user's program most of a cost lies."""

from collections import Counter

import numpy as np

from ...model.events import UNKNOWN, Events, Frame, Indices, Kind, user_frames
from ...model.intervals import Times
from ...model.projection import calling_lanes, positions_by, positions_by_thread
from ..tables.groups import covered, durations, of_kind, reached_before, sum_by


def calls_of(events: Events, culprits: Indices) -> Indices:
    """The launch of each GPU event, and any other event itself."""
    launches = events.launch[culprits]
    return np.where(launches == UNKNOWN, culprits, launches)


def line_of(events: Events, culprits: Indices, weights: Times) -> Frame | None:
    """The innermost line under which half of the weight lies; failing that, the heaviest."""
    totals = sum_by(events.stack[culprits], weights + 1)
    inclusive: Counter[tuple[Frame, ...]] = Counter()
    for stack in np.flatnonzero(totals):
        frames = tuple(frame for frame in user_frames(events.stacks[stack]) if frame.file)
        inclusive.update({frames[: depth + 1]: int(totals[stack]) for depth in range(len(frames))})
    half = totals.sum() / 2
    paths = [path for path, weight in inclusive.items() if weight >= half]
    best = max(paths, key=len) if paths else max(inclusive, key=inclusive.__getitem__, default=None)
    return best[-1] if best else None


def range_of(events: Events, culprits: Indices, weights: Times) -> str:
    """The same for the names of ranges; none if most of the weight lies outside all of them."""
    ranges = of_kind(events, Kind.RANGE)
    if not len(ranges):
        return ""
    calls = calls_of(events, culprits)
    order = np.argsort(events.start[calls], kind="stable")
    calls, weights = calls[order], weights[order] + 1
    calls_on = positions_by_thread(events.lane[calls], calling_lanes(events, calls))
    held, in_any = np.zeros(len(ranges), np.int64), np.zeros(len(calls), bool)
    for lane, part in positions_by(events.lane[ranges]).items():
        part = part[np.lexsort((events.start[ranges[part]], events.name[ranges[part]]))]
        own, mine = ranges[part], calls_on[lane]
        times, so_far = events.start[calls[mine]], np.append(0, np.cumsum(weights[mine]))
        # A range within another of its name adds nothing.
        start = np.maximum(events.start[own], reached_before(events.name[own], events.end[own]))
        end = np.maximum(start, events.end[own])
        held[part] = so_far[np.searchsorted(times, end)] - so_far[np.searchsorted(times, start)]
        in_any[mine] |= covered(events, own).within(times, times + 1) > 0
    if 2 * weights[in_any].sum() < weights.sum():
        return ""
    totals = sum_by(events.name[ranges], held)
    lengths = sum_by(events.name[ranges], durations(events, ranges) * (held > 0))
    names = np.flatnonzero(totals >= min(weights.sum() / 2, totals.max()))
    return events.names[int(names[np.lexsort((lengths[names], totals[names]))[0]])]
