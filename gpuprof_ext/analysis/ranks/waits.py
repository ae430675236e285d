"""Finds the same collective on several ranks, and who waited in it for whom."""

from collections.abc import Sequence

import numpy as np

from ...model.events import Indices
from ...model.intervals import Times
from ..tables.groups import sum_by
from .clocks import Clock, Collectives

# How far apart the members of one collective may see it end, beyond the time of its transfer.
SLACK_NS = 20_000


class Waits:
    """For each rank, by its position."""

    def __init__(self, count: int, labels: int) -> None:
        self.waited, self.delay, self.last, self.shared = np.zeros((4, count), np.int64)
        self.caused = np.zeros((labels, count), np.int64)
        self.collectives = 0
        # In rows: who was late, who waited, and how long. A full table would grow with the ranks' square.
        self._pairs = [np.zeros((3, 0), np.int64)]

    def add(self, label: int, owner: Indices, start: Times, end: Times, slack: int) -> None:
        """Takes all the kernels of one label, on one clock."""
        count = len(self.waited)
        order, first = meetings(owner, start, end, slack)
        owner, start, end = owner[order], start[order], end[order]
        members = np.diff(first, append=len(owner))
        collective = np.repeat(np.arange(len(first)), members)
        arrival = np.maximum.reduceat(start, first)[collective]
        latest = owner[np.maximum.reduceat(np.where(start == arrival, np.arange(len(owner)), 0), first)]
        wait = np.minimum(arrival, end) - start
        caused = np.add.reduceat(wait, first)
        self.waited += sum_by(owner, wait, count)
        self.caused[label] = sum_by(latest, caused, count)
        self.delay += sum_by(latest, caused // np.maximum(members - 1, 1), count)
        self.last += np.bincount(latest[caused > 0], minlength=count)
        self.shared += np.bincount(owner[members[collective] > 1], minlength=count)
        self.collectives += int((members > 1).sum())
        held_up = (caused > 0)[collective] & (owner != latest[collective])
        pairs, pair = np.unique((latest[collective] * count + owner)[held_up], return_inverse=True)
        self._pairs.append(np.stack([*np.divmod(pairs, count), sum_by(pair, wait[held_up], len(pairs))]))

    def spread(self, late: int) -> tuple[int, int, int]:
        """How many ranks waited for this one, and the least and the most that one of them did."""
        _, waiting, wait = np.concatenate([rows[:, rows[0] == late] for rows in self._pairs], axis=1)
        totals = sum_by(waiting, wait)[np.unique(waiting)]
        return len(totals), int(totals.min()), int(totals.max())


def meetings(owner: Indices, start: Times, end: Times, slack: int) -> tuple[Indices, Indices]:
    """An order of one label's kernels in which each collective is a run, and where each run begins."""
    order = np.argsort(end, kind="stable")
    start, end = start[order], end[order]
    first = _first_of_each_collective(owner[order], start, end, slack)
    return order, _part_chance_meetings(first, start, end, slack)


def _first_of_each_collective(owner: Indices, start: Times, end: Times, slack: int) -> Indices:
    """Cut kernels, sorted by their ends, into collectives.

    Counting would not do: windows cut the ranks' sequences at different places, and groups are often unnamed.
    But the members of a collective leave it together, within the transfer time, which is its shortest kernel.
    """
    by_owner = np.argsort(owner, kind="stable")
    previous = np.full(len(owner), -1)
    previous[by_owner[1:]] = np.where(owner[by_owner[1:]] == owner[by_owner[:-1]], by_owner[:-1], -1)
    duration = end - start
    reach = np.searchsorted(end, end + duration + slack, side="right")
    most = int(owner.max()) + 1
    firsts, first = [], 0
    while first < len(owner):
        firsts.append(first)
        rest = slice(first, min(reach[first], first + most))
        apart = end[rest] - end[first] > np.minimum.accumulate(duration[rest]) + slack
        apart |= (previous[rest] >= first) | (start[rest] > end[first] + slack)
        first += int(apart.argmax()) or len(apart)
    return np.array(firsts, np.intp)


def _part_chance_meetings(first: Indices, start: Times, end: Times, slack: int) -> Indices:
    """Cut again where ends lie unusually far apart: those are two groups that finished at about one time."""
    members = np.diff(first, append=len(end))
    if members.max() == 1:
        return first
    gap = np.diff(end, prepend=end[0])
    gap[first] = 0
    transfer = np.maximum(np.minimum.reduceat(end - start, first), 1)
    usual = np.median((np.maximum.reduceat(gap, first) / transfer)[members > 1])
    return np.union1d(first, np.flatnonzero(gap > slack + 4 * usual * np.repeat(transfer, members)))


def find_waits(kernels: Sequence[Collectives], clocks: Sequence[Clock], labels: int) -> Waits:
    waits = Waits(len(kernels), labels)
    slack = SLACK_NS + 3 * int(np.median([clock.uncertainty_ns or 0 for clock in clocks]))
    pieces: list[list[tuple[int, Indices]]] = [[] for _ in range(labels)]
    for position, own in enumerate(kernels):
        for number in np.unique(own.label).tolist():
            pieces[number].append((position, np.flatnonzero(own.label == number)))
    for number, owners in enumerate(pieces):
        if owners:
            owner = np.repeat([at for at, _ in owners], [len(which) for _, which in owners])
            offset = np.array([clock.offset_ns or 0 for clock in clocks], np.int64)[owner]
            end = np.concatenate([kernels[at].end[which] for at, which in owners]) - offset
            start = np.concatenate([kernels[at].start[which] for at, which in owners]) - offset
            waits.add(number, owner, start, end, slack)
    return waits
