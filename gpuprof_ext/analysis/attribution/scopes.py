"""Charges to the ranges or operators that were open at a launch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.causes.passes import forward_of
from ...model.causes.projection import calling_lanes, positions_by, positions_by_thread, work_by_launch
from ...model.events import UNKNOWN, Events, Indices, Mask
from ...model.intervals import innermost
from ...model.source.stacks import are_backward
from ..tables.groups import classify, reached_before
from .charges import Activity, Charges, Shares, Sum, classes_of


class Scopes(NamedTuple):
    """Ranges or operators, and the row of each."""

    events: Indices
    rows: Indices
    across_threads: bool  # whether those around backward() hold what autograd's threads launch

    def outermost(self, events: Events) -> Indices:
        """The positions of those that lie within no other of their row on their thread."""
        family, end = self.rows * len(events.lanes) + events.lane[self.events], events.end[self.events]
        order = np.lexsort((-end, events.start[self.events], family))
        return np.compress(end[order] > reached_before(family[order], end[order]), order)

    def holding(self, events: Events, calls: Indices) -> Mask:
        """Whether any of the calls, which are in order of time, was made within each."""
        holds = np.zeros(len(self.events), bool)
        for part, inside in self._threads(events, *self._lanes(events, calls)):
            first, stop = self._bounds(events, part, calls[inside])
            holds[part] = first < stop
        return holds

    def around(
        self, events: Events, calls: Indices, *columns: NDArray[Any]
    ) -> tuple[Indices, Shares, Shares]:
        """For calls in order of time: their classes, the innermost row of each class, and all its rows."""
        lanes, callers = self._lanes(events, calls)
        # A sum of random marks stands for a set of rows, so that no set is listed for each call.
        marks = np.random.default_rng(0).integers(2**64, size=self.rows.max(initial=0) + 1, dtype=np.uint64)
        opened, owner = np.zeros(len(calls), np.uint64), np.full(len(calls), UNKNOWN, np.intp)
        for part, inside in self._threads(events, lanes, callers):
            steps, mark = np.zeros(len(inside) + 1, np.uint64), marks[self.rows[part]]
            first, stop = self._bounds(events, part, calls[inside])
            np.add.at(steps, first, mark)
            np.subtract.at(steps, stop, mark)
            opened[inside] += steps.cumsum()[:-1]
            scopes = self.events[part]
            found = innermost(events.start[scopes], events.end[scopes], events.start[calls[inside]])
            # A scope on the launching thread itself is closer than one around backward().
            closer = (found != UNKNOWN) & ((lanes[inside] == events.lane[scopes[0]]) | (owner[inside] < 0))
            owner[inside[closer]] = self.rows[part[found[closer]]]
        classes, examples = classify(np.unique(opened, return_inverse=True)[1], owner + 1, *columns)
        # Numbered by threads and then by time, the classes within a scope are a run.
        threads = lanes[examples] * np.int64(len(events.lanes)) + callers[examples]
        order = np.lexsort((examples, threads))
        examples, runs = examples[order], [np.empty((3, 0), np.intp)]
        scopes_on = positions_by(events.lane[self.events])
        for pair, alike in positions_by(threads[order]).items():
            part = np.concatenate([scopes_on[lane] for lane in set(divmod(pair, len(events.lanes)))])
            first, stop = self._bounds(events, part, calls[examples[alike]])
            runs.append(np.stack([first + alike[0], stop + alike[0], self.rows[part]])[:, first < stop])
        found = np.concatenate(runs, axis=1)
        first, stop, rows = found[:, np.lexsort(found[[0, 2]])]
        # Scopes of one row may overlap, or lie on both threads. The row still gets each class once.
        first = np.clip(reached_before(rows, stop), first, stop)
        owned = np.flatnonzero(owner[examples] != UNKNOWN)
        own = Shares.whole(owned, owner[examples[owned]])
        return np.argsort(order)[classes], own, Shares.runs(first, stop, rows)

    def _lanes(self, events: Events, calls: Indices) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        return events.lane[calls], calling_lanes(events, calls) if self.across_threads else events.lane[calls]

    def _threads(
        self, events: Events, lanes: NDArray[np.int32], callers: NDArray[np.int32]
    ) -> list[tuple[Indices, Indices]]:
        """For each thread, the positions of its scopes and of the calls made on it or for it."""
        calls_on = positions_by_thread(lanes, callers)
        return [(part, calls_on[lane]) for lane, part in positions_by(events.lane[self.events]).items()]

    def _bounds(self, events: Events, part: Indices, calls: Indices) -> tuple[Indices, Indices]:
        times, scopes = events.start[calls], self.events[part]
        return np.searchsorted(times, events.start[scopes]), np.searchsorted(times, events.end[scopes])


def by_scope(events: Events, scopes: Scopes, keys: Sequence[Any], sums: Mapping[str, Sum]) -> Charges:
    """Work goes to the innermost scope that was open at its launch and, inclusively, to all that were.

    Scopes that reach across threads also get the backward work of their forward operations.
    """
    work = work_by_launch(events) if len(scopes.events) else scopes.events
    launches = events.launch[work]
    forward = forward_of(events, launches) if scopes.across_threads else np.full(len(work), UNKNOWN)
    backward = are_backward(events.stacks)[events.stack[work]] | (forward != UNKNOWN)
    alike, _, of_alike = classes_of(events, work, backward)
    classes, own, inclusive = scopes.around(events, launches, alike)
    if (forward != UNKNOWN).any():
        classes, own, inclusive = _with_forward(events, scopes, forward, classes, own, inclusive)
    activities = np.zeros(classes.max(initial=UNKNOWN) + 1, np.uint8)
    activities[classes] = of_alike[alike] | np.where(backward, Activity.BACKWARD, Activity.FORWARD)
    return Charges(keys, work, classes, activities, {"own": own, "inclusive": inclusive}, sums)


def _with_forward(
    events: Events, scopes: Scopes, forward: Indices, classes: Indices, own: Shares, inclusive: Shares
) -> tuple[Indices, Shares, Shares]:
    """Splits the classes by the scopes around their forward operations, and adds those to their rows."""
    linked = np.flatnonzero(forward != UNKNOWN)
    linked = linked[np.argsort(events.start[forward[linked]], kind="stable")]
    earlier = np.full(len(forward), UNKNOWN, np.intp)
    earlier[linked], earlier_own, earlier_all = scopes.around(events, forward[linked])
    finer, examples = classify(classes, earlier + 1)
    size, launch_class, forward_class = len(examples), classes[examples], earlier[examples]

    def owners(shares: Shares, of_class: Indices) -> Indices:
        rows = np.full(of_class.max() + 2, UNKNOWN, np.intp)
        rows[shares.first] = shares.rows
        return np.take(rows, of_class)

    owner = owners(earlier_own, forward_class)
    owner = np.where(owner == UNKNOWN, owners(own, launch_class), owner)
    kept = inclusive.where(inclusive.first < inclusive.stop)
    first, stop = np.searchsorted(launch_class, (kept.first, kept.stop))
    order = np.argsort(forward_class, kind="stable")
    low, high = np.searchsorted(forward_class[order], (earlier_all.first, earlier_all.stop))
    counts = high - low
    added = order[np.arange(counts.sum()) + np.repeat(high - counts.cumsum(), counts)]
    rows = np.repeat(earlier_all.rows, counts)
    # A scope around both passes has the work already: more of its runs have begun there than ended.
    begun, ended = (
        np.searchsorted(kept.rows * size + at, rows * size + added, "right") for at in (first, stop)
    )
    new = Shares.whole(added, rows).where(begun == ended)
    both = Shares(*map(np.concatenate, zip(Shares.runs(first, stop, kept.rows), new, strict=True)))
    return finer, Shares.whole(np.arange(size), owner).where(owner != UNKNOWN), both
