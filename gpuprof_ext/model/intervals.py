"""Arithmetic on half-open intervals, given as arrays of starts and ends."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]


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
        whole = np.concatenate(([0], np.cumsum(self.end - self.start)))
        begun = np.searchsorted(self.start, times, side="right")
        unspent = np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)
        return np.asarray(whole[begun] - unspent, np.int64)

    def within(self, start: Times, end: Times) -> Times:
        """How much of each given interval these spans cover."""
        return self.before(end) - self.before(start)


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
    while len(left):
        left = left[~_first_row(start[left], end[left])]
        rows[left] += 1
    return rows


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
