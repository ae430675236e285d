"""Which rows of a table each event is charged to. Tables, findings and the viewer only sum these charges.

Events that are charged alike form a class, and a class gives a share of its amounts to each of some rows.
Work is charged to its launch, however late it ran.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..model.events import GPU_KINDS, UNKNOWN, Events, Frame, Indices, Kind, Mask, user_frames
from ..model.intervals import innermost, reduce_slices
from ..model.passes import forward_of
from ..model.projection import calling_lanes, positions_by, positions_by_thread, work_by_launch
from ..model.source.stacks import Stack, is_backward, origins
from .tables.groups import classify, durations, of_kind, reached_before

NO_LINE = Frame("(no line)", 0, "")


class Activity(IntFlag):
    """What the events of a class are."""

    KERNEL = 1
    SIZED_COPY = 2
    UNSIZED_COPY = 4
    MEMSET = 8
    WAIT = 16  # a host call that blocks
    FORWARD = 32  # these two only of work in scopes, whose shares are runs of both
    BACKWARD = 64
    COPY = SIZED_COPY | UNSIZED_COPY
    WORK = KERNEL | COPY | MEMSET


class Shares(NamedTuple):
    """A sparse matrix: how much of each class from `first` up to `stop` goes to a row.

    With such runs, a scope takes one entry however many others lie within it. An amount is cut into equal
    `parts` of whole numbers, of which the first get the remainder, so that rows add up exactly.
    """

    first: Indices
    stop: Indices
    rows: Indices
    part: Indices  # which of them
    parts: Indices

    @classmethod
    def whole(cls, classes: Indices, rows: Indices) -> "Shares":
        return cls.runs(classes, classes + 1, rows)

    @classmethod
    def runs(cls, first: Indices, stop: Indices, rows: Indices) -> "Shares":
        return cls(first, stop, rows, np.zeros_like(rows), np.ones_like(rows))

    def where(self, chosen: Mask) -> "Shares":
        return Shares(*(column[chosen] for column in self))

    def total(self, of_class: NDArray[Any], size: int) -> NDArray[Any]:
        """What each row gets of the classes' amounts."""
        so_far = np.append(0, np.cumsum(of_class))
        each, remainder = np.divmod(so_far[self.stop] - so_far[self.first], self.parts)
        return np.bincount(self.rows, each + (self.part < remainder), size)


@dataclass(frozen=True)
class Sum:
    """How a column follows from the charges. js/src/data/totals.ts works it out for a selection."""

    # A selection clips `time`, `longest` and `share` (of all rows' time), and leaves `whole_time` whole.
    measure: Literal["count", "time", "whole_time", "bytes", "longest", "share"]
    of: Activity = Activity.WORK
    shares: str = "own"  # a key of Charges.shares
    per: "Sum | None" = None  # a divisor; the value is None where that is zero
    scale: float = 1
    rounded: bool = True
    blank: bool = False  # None, not zero, where nothing is charged


@dataclass(frozen=True)
class Charges:
    keys: Sequence[Any]  # what each row stands for
    charged: Indices  # the events
    classes: Indices  # of each of those
    activities: NDArray[np.uint8]  # of each class
    shares: Mapping[str, Shares]  # "own", "inclusive" where rows nest, and such as "own backward"
    sums: Mapping[str, Sum]  # by the field of a row

    @cached_property
    def row_of(self) -> dict[Any, int]:
        return {key: row for row, key in enumerate(self.keys)}

    def totals(self, events: Events) -> list[dict[str, Any]]:
        """For each row, the value of each sum."""
        size, times = len(self.activities), durations(events, self.charged)
        longest = np.zeros(size, np.int64)
        np.maximum.at(longest, self.classes, times)
        of_class = {
            "count": np.bincount(self.classes, None, size),
            "bytes": np.bincount(self.classes, events.detail_of("bytes", self.charged), size),
            "longest": longest,
        } | dict.fromkeys(("time", "whole_time", "share"), np.bincount(self.classes, times, size))
        columns = [self._values(column, of_class) for column in self.sums.values()]
        return [dict(zip(self.sums, row, strict=True)) for row in zip(*columns, strict=True)]

    def _values(self, column: Sum, of_class: Mapping[str, NDArray[Any]]) -> list[Any]:
        shares, size = self.shares[column.shares], len(self.keys)
        counted = self.activities & int(column.of) > 0
        amounts = of_class[column.measure] * counted
        values = np.zeros(size) if column.measure == "longest" else shares.total(amounts, size)
        if column.measure == "longest" and len(shares.rows):
            longest = reduce_slices(np.maximum, amounts, shares.first, shares.stop)
            np.maximum.at(values, shares.rows, longest)
        values = values * column.scale / ((column.measure == "share" and values.sum()) or 1)
        known = shares.total(counted, size) > 0 if column.blank else np.ones(size, bool)
        if column.per:
            divisors = np.array(self._values(column.per, of_class), float)
            known &= divisors > 0
            values /= np.where(known, divisors, 1)
        figures = np.rint(values).astype(np.int64) if column.rounded else values
        return [value if is_known else None for value, is_known in zip(figures.tolist(), known, strict=True)]


def _classes(
    events: Events, charged: Indices, *columns: NDArray[Any]
) -> tuple[Indices, Indices, NDArray[np.uint8]]:
    """The class of each event, and the position of an example and the activity of each class."""
    of_kinds = np.full(len(Kind), Activity.WAIT, np.uint8)
    of_kinds[list(GPU_KINDS)] = Activity.KERNEL, Activity.SIZED_COPY, Activity.MEMSET
    activities = of_kinds[events.kind[charged]]
    copies = np.flatnonzero(activities == int(Activity.SIZED_COPY))
    activities[copies[events.detail_of("bytes", charged[copies]) == UNKNOWN]] = Activity.UNSIZED_COPY
    classes, examples = classify(*columns, activities)
    return classes, examples, activities[examples]


def by_column(
    events: Events, charged: Indices, rows: NDArray[Any], keys: Sequence[Any], sums: Mapping[str, Sum]
) -> Charges:
    """Each event goes to one row, such as that of its name."""
    classes, examples, activities = _classes(events, charged, rows)
    own = Shares.whole(np.arange(len(examples)), rows[examples])
    return Charges(keys, charged, classes, activities, {"own": own}, sums)


def by_stack(
    events: Events, charged: Indices, rows_of: Callable[[Stack], Sequence[Hashable]], sums: Mapping[str, Sum]
) -> Charges:
    """Events go to the last row that their stack gives and, inclusively, to all that it gives.

    A fused kernel is shared equally among the distinct last rows of its origins.
    """
    classes, examples, activities = _classes(events, charged, events.stack[charged])
    stacks = [events.stacks[stack] for stack in events.stack[charged[examples]].tolist()]
    keys: dict[Hashable, int] = {}
    entries = []
    for number, stack in enumerate(stacks):
        # A recursive call passes one row many times, and is charged to it once.
        parts: dict[int, set[int]] = {}
        for origin in reversed(origins(stack)):
            rows = [keys.setdefault(key, len(keys)) for key in rows_of(origin)]
            parts.setdefault(rows[-1] if rows else UNKNOWN, set()).update(rows)
        for part, (last, around) in enumerate(parts.items()):
            entries += [(number, number + 1, row, part, len(parts), row == last) for row in around]
    *columns, is_own = np.array(entries, np.intp).reshape(-1, 6).T
    inclusive, backward = Shares(*columns), np.array(list(map(is_backward, stacks)), bool)
    shares = {"own": inclusive.where(is_own > 0), "inclusive": inclusive}
    for name, both in list(shares.items()):
        shares[f"{name} forward"] = both.where(~backward[both.first])
        shares[f"{name} backward"] = both.where(backward[both.first])
    used = {column.shares: shares[column.shares] for column in sums.values()}
    return Charges(list(keys), charged, classes, activities, used, sums)


class Lines(dict[tuple[str, int], Frame]):
    """The user's distinct lines. A comprehension has a frame of its own, on its function's line."""

    def of(self, stack: Stack) -> list[Frame]:
        """Outermost first, for a stack without origins."""
        return [self.setdefault((frame.file, frame.line), frame) for frame in user_frames(stack) or [NO_LINE]]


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
    backward = np.array(list(map(is_backward, events.stacks)), bool)[events.stack[work]] | (
        forward != UNKNOWN
    )
    alike, _, of_alike = _classes(events, work, backward)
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


def by_step(events: Events) -> tuple[Indices, Indices, Indices]:
    """The steps of each process in order of time, the work launched in any, and the step of each of that.

    Work belongs to the step during which any thread of its process launched it.
    """
    marks = of_kind(events, Kind.STEP)
    marks = marks[np.lexsort((events.start[marks], events.process_of(marks)))]
    start, end = events.start[marks], events.end[marks]
    work = work_by_launch(events) if len(marks) else marks
    step, work_of = np.full(len(work), UNKNOWN, np.intp), positions_by(events.process_of(work))
    for process, own in positions_by(events.process_of(marks)).items():
        launched = events.start[events.launch[work[work_of[process]]]]
        latest = own[np.searchsorted(start[own], launched, side="right") - 1]
        within = (start[latest] <= launched) & (launched < end[latest])
        step[work_of[process]] = np.where(within, latest, UNKNOWN)
    return marks, work[step != UNKNOWN], step[step != UNKNOWN]
