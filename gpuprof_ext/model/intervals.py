"""Arithmetic on half-open intervals, given as arrays of starts and ends."""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]
# Each costs a pass over all that is left, so only a fixed number of rows may be filled that way.
_ROWS_BY_PASSES = 64


class Spans(NamedTuple):
    """Sorted intervals that neither overlap nor touch."""

    start: Times
    end: Times

    @property
    def total(self) -> int:
        return int((self.end - self.start).sum())

    def before(self, times: Times) -> Times:
        """How much of these spans lies before each time."""
        if not len(self.start):
            return np.zeros(np.shape(times), np.int64)
        return self._before(times, self._totals())

    def within(self, start: Times, end: Times) -> Times:
        """How much of each given interval these spans cover."""
        if not len(self.start):
            return np.zeros(np.shape(start), np.int64)
        whole = self._totals()
        return self._before(end, whole) - self._before(start, whole)

    def _totals(self) -> Times:
        """Of the spans before each one, and then of all."""
        whole = np.zeros(len(self.start) + 1, np.int64)
        np.subtract(self.end, self.start, out=whole[1:])
        return np.cumsum(whole, out=whole)

    def _before(self, times: Times, whole: Times) -> Times:
        begun = np.searchsorted(self.start, times, side="right")
        unspent = np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)
        return np.asarray(whole[begun] - unspent, np.int64)


def union(start: Times, end: Times) -> Spans:
    if not len(start):
        return Spans(start, end)
    if (start[1:] < start[:-1]).any():
        # Sorting the two ends apart gives the same union, without an argsort.
        start, end = np.sort(start), np.sort(end)
    else:
        end = np.maximum.accumulate(end)
    breaks = start[1:] > end[:-1]
    return Spans(start[np.append(True, breaks)], end[np.append(breaks, True)])


def pack_rows(start: Times, end: Times) -> NDArray[np.int32]:
    """Give each interval the lowest row in which it overlaps no other.

    Earlier intervals, then longer ones, choose first, so properly nested ones get their depth.
    """
    rows = np.zeros(len(start), np.int32)
    left = np.lexsort((-end, start))
    for _ in range(_ROWS_BY_PASSES):
        if not len(left):
            return rows
        left = left[~_first_row(start[left], end[left])]
        rows[left] += 1
    rows[left] += _rows_by_sweep(start[left], end[left])
    return rows


def _rows_by_sweep(start: Times, end: Times) -> NDArray[np.int32]:
    """The rows of sorted intervals, in a time that does not depend on how many rows it takes."""
    rows: list[int] = []
    free: list[int] = []
    running: list[tuple[int, int]] = []
    for begins, ends in zip(start.tolist(), end.tolist(), strict=True):
        while running and running[0][0] <= begins:
            heappush(free, heappop(running)[1])
        rows.append(heappop(free) if free else len(running))
        heappush(running, (ends, rows[-1]))
    return np.array(rows, np.int32)


def _first_row(start: Times, end: Times) -> NDArray[np.bool_]:
    """Mark the sorted intervals that a greedy pass puts in one row."""
    count = len(start)
    taken = np.ones(count + 1, bool)
    taken[1:count] = start[1:] >= np.maximum.accumulate(end)[:-1]
    if taken.all():
        return taken[:count]
    # Follow each interval's successor by pointer doubling; `count` ends a chain.
    jump = np.append(np.maximum(np.searchsorted(start, end), np.arange(1, count + 1)), count)
    jump[taken[jump]] = count
    while (reached := jump[taken]).min() < count:
        taken[reached] = True
        jump = jump[jump]
    return taken[:count]


def reduce_slices(pick: np.ufunc, values: Times, first: NDArray[np.intp], stop: NDArray[np.intp]) -> Times:
    """The minimum or maximum of each `values[first:stop]`, none empty, however much they overlap."""
    found, left, width = np.empty(len(first), np.int64), np.arange(len(first)), 1
    while len(left):
        # Each of `values` now stands for `width` of them, and two such windows cover a short slice.
        short = stop[left] - first[left] <= 2 * width
        now, left = left[short], left[~short]
        found[now] = pick(values[first[now]], values[stop[now] - width])
        values, width = pick(values[:-width], values[width:]), 2 * width
    return found


def innermost(start: Times, end: Times, times: Times) -> NDArray[np.intp]:
    """For each time, the interval around it that began last, or -1. Of equal ones, the last given."""
    order = np.lexsort((-end, start))
    # A tree of latest ends. Climb leftwards to a branch that outlasts the time, then descend on its right.
    tree, branches, level = [], [], end[order]
    left, stop = np.arange(len(times)), np.searchsorted(start[order], times, side="right")
    node = np.full(len(times), -1, np.intp)
    while (more := stop > 0).any():
        left, stop = left[more], stop[more]
        level = np.pad(level, (0, len(level) % 2), constant_values=np.iinfo(np.int64).min)
        outlasts = level[stop - 1] > times[left]
        node[left[outlasts]] = stop[outlasts] - 1
        tree.append(level)
        branches.append(left[outlasts])
        left, stop = left[~outlasts], stop[~outlasts] // 2
        level = np.maximum(level[::2], level[1::2])
    descending = np.empty(0, np.intp)
    for level, joining in zip(reversed(tree), reversed(branches), strict=True):
        right = 2 * node[descending] + 1
        node[descending] = right - (level[right] <= times[descending])
        descending = np.concatenate((descending, joining))
    node[descending] = order[node[descending]]
    return node
