"""Grouping and summing of event columns."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.events import UNKNOWN, Events, Indices, Kind, Mask
from ...model.intervals import Spans, Times, union

Counts = NDArray[np.int64]
NEVER = np.iinfo(np.int64).min


def sum_by(keys: NDArray[Any], values: NDArray[Any], size: int = 0) -> Counts:
    """The sum of the values under each small key. Exact below 2**53, which is 104 days in nanoseconds."""
    return np.bincount(keys, values, size).astype(np.int64)


def classify(*columns: NDArray[Any]) -> tuple[Indices, Indices]:
    """A number for each distinct row of some columns of small integers, in order, and an example of each."""
    keys = np.zeros(len(columns[0]), np.intp)
    for column in columns:
        keys *= int(column.max(initial=0)) + 1
        keys += column
        if keys.max(initial=0) > len(keys) + 2**16:
            keys = np.unique(keys, return_inverse=True)[1]
    examples = np.full(keys.max(initial=0) + 1, UNKNOWN, np.intp)
    examples[keys] = np.arange(len(keys))
    return (np.cumsum(examples != UNKNOWN) - 1)[keys], examples[examples != UNKNOWN]


def split_by(keys: NDArray[Any], which: Indices) -> Iterator[tuple[int, Indices]]:
    """Each key with its share of the events, whose order is kept."""
    if not len(which):
        return
    if keys.min() == keys.max():
        yield int(keys[0]), which
        return
    # numpy sorts narrow integers by radix, several times faster.
    narrow = keys.astype(np.int16) if np.abs(keys).max() < 2**15 else keys
    order = np.argsort(narrow, kind="stable")
    for part in np.split(order, np.flatnonzero(np.diff(narrow[order])) + 1):
        yield int(keys[part[0]]), which[part]


def split_by_device(events: Events, which: Indices) -> Iterator[tuple[int, int, Indices]]:
    """Each process and device with its share of the GPU events."""
    of_lane = [(lane.process, UNKNOWN if lane.device is None else lane.device) for lane in events.lanes]
    number = {device: index for index, device in enumerate(sorted(set(of_lane)))}
    devices = list(number)
    keys = np.array([number[device] for device in of_lane], np.int32)[events.lane[which]]
    for key, part in split_by(keys, which):
        yield *devices[key], part


def by_name(events: Events, which: Indices, tell: Callable[[str], object], dtype: type) -> NDArray[Any]:
    """For each of the chosen events, what its name tells. Each distinct name is asked once."""
    names = events.name[which]
    told: NDArray[Any] = np.zeros(len(events.names), dtype)
    used = np.flatnonzero(np.bincount(names))
    told[used] = [dtype(tell(events.names[name])) for name in used]
    return told[names]


def named(events: Events, which: Indices, test: Callable[[str], object]) -> Mask:
    """For each of the chosen events, whether its name passes."""
    return by_name(events, which, test, bool)


def of_kind(events: Events, *kinds: Kind) -> Indices:
    return np.flatnonzero(events.is_kind(*kinds))


def in_order(events: Events, which: Indices) -> Indices:
    start = events.start[which]
    return which[np.argsort(start, kind="stable")] if (start[1:] < start[:-1]).any() else which


def durations(events: Events, which: Indices) -> Counts:
    return events.end[which] - events.start[which]


def covered(events: Events, which: Indices) -> Spans:
    """The time during which any of the chosen events ran."""
    return union(events.start[which], events.end[which])


def covered_by_tracer(events: Events, name: str) -> Spans:
    """When the tracer itself was at the work that has this name."""
    others = of_kind(events, Kind.OTHER)
    return covered(events, others[named(events, others, name.__eq__)])


def shared_ns(first: Spans, second: Spans) -> int:
    few, many = sorted((first, second), key=lambda spans: len(spans.start))
    return int(many.within(few.start, few.end).sum())


def amounts(events: Events, work: Indices) -> Counts:
    """What each GPU event is charged as, in three rows: kernels, GPU time and bytes copied."""
    kinds = events.kind[work]
    copied = np.where(kinds == Kind.MEMCPY, np.maximum(events.detail_of("bytes", work), 0), 0)
    return np.stack([kinds == Kind.KERNEL, durations(events, work), copied])


def launches_of(events: Events, work: Indices) -> Indices:
    """The host calls of some GPU events, as far as they are in the trace."""
    launches = events.launch[work]
    return np.compress(launches != UNKNOWN, launches)


def reached_before(keys: NDArray[Any], end: Times) -> Times:
    """For events sorted by key, the latest end among the earlier ones of the same key; else NEVER."""
    if not len(keys):
        return end
    first = np.append(True, keys[1:] != keys[:-1])
    # Ranks, raised for each further key, let one running maximum serve all keys without overflow.
    distinct, rank = np.unique(end, return_inverse=True)
    reached = distinct[np.maximum.accumulate(rank + np.cumsum(first) * len(distinct)) % len(distinct)]
    return np.where(first, NEVER, np.roll(reached, 1))


def busy_by(events: Events, keys: Indices, work: Indices, size: int) -> Counts:
    """The union of the work under each small key."""
    order = np.lexsort((events.start[work], keys))
    keys, start, end = keys[order], events.start[work[order]], events.end[work[order]]
    return sum_by(keys, np.maximum(end - np.maximum(start, reached_before(keys, end)), 0), size)
