"""Many ranks at once. Each is first reduced, on its own, to a few sums and the times of its collectives."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.combine import intern
from ...model.events import CALL_KINDS, GPU_KINDS, Events, Indices, Kind
from ...model.intervals import Times
from ...model.kernel_names import is_communication, short_name
from ...model.provenance import Process
from ...model.units import format_share
from ..tables.groups import covered, named, of_kind, sum_by
from ..tables.summary import summarize
from .clocks import Clock, Collectives, estimate_clocks

# A straggler delays those who wait for it by this share of the traced time, and matters beside the worst.
_NOTABLE_DELAY = 0.02
_NOTABLE_BESIDE_WORST = 0.1
# How far apart the members of one collective may see it end, beyond the time of its transfer.
_SLACK_NS = 20_000
_OPERATION = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|send_?recv|broadcast|reduce", re.I)
# torch's names for what NCCL calls these, without their underscores. A send's partner is a receive.
_COLLECTIVES = {
    "allreduce": "AllReduce",
    "allgather": "AllGather",
    "alltoall": "AllToAll",
    "reducescatter": "ReduceScatter",
    "broadcast": "Broadcast",
    "reduce": "Reduce",
    "send": "SendRecv",
    "recv": "SendRecv",
    "coalesced": "SendRecv",
}
# How the reader of another profiler's file names the threads of several processes.
_OWNER = re.compile(r", process (.+)$")


class Reduced(NamedTuple):
    """One process in one file."""

    process: Process
    file: str
    first_ns: int  # of its GPU work, since the epoch
    span_ns: int
    busy_ns: int
    compute_ns: int
    comm_ns: int
    overlap_ns: int
    kernels: int
    warnings: tuple[str, ...]
    labels: tuple[str, ...]  # group, if known, and operation
    label: NDArray[np.int32]  # of each communication kernel
    start: Times  # since the epoch
    end: Times
    has_work: bool  # on a GPU
    is_merged: bool  # from the files of several processes, by another tool


@dataclass(frozen=True)
class RankRow:
    rank: int
    host: str
    kernels: int
    span_ns: int
    busy_ns: int
    compute_ns: int  # the union of the kernels that do not communicate
    comm_ns: int
    overlap_ns: int  # both at once
    idle_ns: int
    waited_ns: int  # in collectives, for ranks that came later
    caused_wait_ns: int  # summed over the ranks that waited for this one
    clock_offset_ns: int | None  # how far its clock is ahead; None if no collective tells
    files: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True)
class StragglerRow:
    rank: int
    host: str
    caused_wait_ns: int
    delay_ns: int  # the mean wait of the other members, summed over its collectives
    arrived_last: int
    collectives: int  # those that it shared with other ranks
    operation: str  # in which it caused the most waiting
    waiting_ranks: int
    least_wait_ns: int  # these two of one waiting rank, over the whole trace
    most_wait_ns: int


@dataclass(frozen=True)
class ClockRow:
    """A host or, where the files name none, a single rank."""

    host: str
    ranks: tuple[int, ...]
    offset_ns: int | None
    uncertainty_ns: int | None
    collectives: int  # on which the estimate rests


@dataclass(frozen=True)
class Ranks:
    ranks: list[RankRow]
    stragglers: list[StragglerRow]  # the worst first
    clocks: list[ClockRow]
    collectives: int  # seen on several ranks
    missing: list[int]
    warnings: list[str]


def reduce_rank(events: Events, file: str) -> Reduced:
    """`events` hold one process."""
    summary = summarize(events)
    kernels = of_kind(events, Kind.KERNEL)
    communicates = named(events, kernels, is_communication)
    collectives, work = kernels[communicates], of_kind(events, *GPU_KINDS)
    labels, label = _labels(events, collectives)
    return Reduced(
        replace(events.processes[0], gpus=()),
        file,
        events.origin_ns + (int(events.start[work].min()) if len(work) else 0),
        summary.span_ns,
        summary.busy_ns,
        covered(events, kernels[~communicates]).total,
        summary.comm_ns,
        summary.overlap_ns,
        summary.kernels,
        events.warnings,
        labels,
        label,
        events.start[collectives] + events.origin_ns,
        events.end[collectives] + events.origin_ns,
        bool(len(work)),
        _is_merged(events),
    )


def _is_merged(events: Events) -> bool:
    callers = np.flatnonzero(np.bincount(events.lane[of_kind(events, *CALL_KINDS)]))
    return len({owner[1] for lane in callers if (owner := _OWNER.search(events.lanes[lane].name))}) > 1


def _operation(kernel: str, collective: object) -> str:
    """RCCL runs all in one generic kernel, and all-to-all runs as SendRecv: then only torch's name tells."""
    own = found[0] if (found := _OPERATION.search(kernel)) else ""
    if own not in ("", "SendRecv") or not collective:
        return own or kernel
    letters = str(collective).lower().replace("_", "")
    return next((name for key, name in _COLLECTIVES.items() if key in letters), str(collective))


def _labels(events: Events, collectives: Indices) -> tuple[tuple[str, ...], NDArray[np.int32]]:
    count = len(events.arg_sets)
    keys, which = np.unique(
        events.name[collectives].astype(np.int64) * count + events.args[collectives], return_inverse=True
    )
    texts = []
    for name, args in (divmod(key, count) for key in keys.tolist()):
        label = _operation(short_name(events.names[name]), events.arg_sets[args].get("Collective name"))
        if (group := events.arg_sets[args].get("Process Group Name")) is not None:
            label += f" of group {group}"
        texts.append(label)
    labels: dict[str, int] = {}
    numbers = intern(labels, texts)
    return tuple(labels), numbers[which]


class _Waits:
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
        order = np.argsort(end, kind="stable")
        owner, start, end = owner[order], start[order], end[order]
        first = _part_chance_meetings(_first_of_each_collective(owner, start, end, slack), start, end, slack)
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


def compare_ranks(
    by_rank: dict[int, list[Reduced]], missing: Sequence[int], warnings: Sequence[str]
) -> Ranks:
    """A rank may have several windows, which are added up."""
    ranks = sorted(by_rank)
    labels: dict[str, int] = {}
    kernels = [_collectives(by_rank[rank], labels) for rank in ranks]
    hosts = [by_rank[rank][0].process.host for rank in ranks]
    sharing: dict[str | int, list[int]] = defaultdict(list)
    for position, host in enumerate(hosts):
        sharing[host or position].append(position)
    estimates = estimate_clocks([[kernels[at] for at in users] for users in sharing.values()])
    clock_of = {at: clock for users, clock in zip(sharing.values(), estimates, strict=True) for at in users}
    clocks = [clock_of[position] for position in range(len(ranks))]
    waits = _waits(kernels, clocks, len(labels))
    rows = [
        _row(rank, by_rank[rank], int(waits.waited[at]), int(waits.caused[:, at].sum()), clocks[at])
        for at, rank in enumerate(ranks)
    ]
    clock_rows = [
        ClockRow(hosts[users[0]], tuple(ranks[at] for at in users), *clock)
        for users, clock in zip(sharing.values(), estimates, strict=True)
    ]
    notes = [*warnings, *_doubts(len(ranks), sum(len(own.end) for own in kernels), int(waits.shared.sum()))]
    return Ranks(
        rows, _stragglers(rows, waits, list(labels)), clock_rows, waits.collectives, [*missing], notes
    )


def _collectives(windows: Sequence[Reduced], labels: dict[str, int]) -> Collectives:
    parts = [Collectives(intern(labels, each.labels)[each.label], each.start, each.end) for each in windows]
    # One window is not copied, since a large job's times fill much of the memory.
    return parts[0] if len(parts) == 1 else Collectives(*map(np.concatenate, zip(*parts, strict=True)))


def _waits(kernels: Sequence[Collectives], clocks: Sequence[Clock], labels: int) -> _Waits:
    waits = _Waits(len(kernels), labels)
    slack = _SLACK_NS + 3 * int(np.median([clock.uncertainty_ns or 0 for clock in clocks]))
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


def _row(rank: int, windows: Sequence[Reduced], waited_ns: int, caused_ns: int, clock: Clock) -> RankRow:
    summed = ("kernels", "span_ns", "busy_ns", "compute_ns", "comm_ns", "overlap_ns")
    sums = {name: sum(getattr(window, name) for window in windows) for name in summed}
    return RankRow(
        rank=rank,
        host=windows[0].process.host,
        **sums,
        idle_ns=sums["span_ns"] - sums["busy_ns"],
        waited_ns=waited_ns,
        caused_wait_ns=caused_ns,
        clock_offset_ns=clock.offset_ns,
        files=tuple(window.file for window in windows),
    )


def _stragglers(rows: Sequence[RankRow], waits: _Waits, labels: Sequence[str]) -> list[StragglerRow]:
    least_delay = _NOTABLE_DELAY * np.median([row.span_ns for row in rows])
    least_wait = max(_NOTABLE_BESIDE_WORST * max(row.caused_wait_ns for row in rows), 1)
    found = [
        StragglerRow(
            row.rank,
            row.host,
            row.caused_wait_ns,
            int(waits.delay[at]),
            int(waits.last[at]),
            int(waits.shared[at]),
            labels[int(waits.caused[:, at].argmax())],
            *waits.spread(at),
        )
        for at, row in enumerate(rows)
        if row.caused_wait_ns >= least_wait and waits.delay[at] >= least_delay
    ]
    return sorted(found, key=lambda row: -row.caused_wait_ns)


def _doubts(ranks: int, kernels: int, shared: int) -> list[str]:
    if ranks > 1 and not kernels:
        return ["No rank ran a communication kernel, so nothing tells who waits for whom."]
    if ranks > 1 and shared < 0.75 * kernels:
        return [
            f"Only {format_share(shared, kernels)} of the communication kernels were matched with another "
            "rank's, so some waiting is not counted. Trace all the ranks over the same time."
        ]
    return []
