"""Who holds up a stuck job, from its ranks' flight recorders.

A rank waits for the members that have not enqueued what it has. The culprits are where those waits end.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...model.flight import Call, Dump
from ...model.units import format_duration
from .mismatch import Mismatch, first_mismatch

_STUCK_NS = 30 * 10**9
_PEERS = re.compile(r"(\d+) ?(?:->|<-) ?(\d+)$")


@dataclass(frozen=True)
class Blocked:
    """The first operation of a group that some ranks wait in."""

    group: str
    description: str
    seq: int
    op: str
    waiting: list[int]
    missing: list[int]  # their dumps show that they never enqueued it
    without_dump: list[int]
    place: str


@dataclass(frozen=True)
class Reason:
    rank: int
    reason: str
    place: str  # where its main thread was, if known


@dataclass(frozen=True)
class Hang:
    culprits: list[int]
    reasons: list[Reason]
    blocked: list[Blocked]
    mismatches: list[Mismatch]
    ranks: list[int]  # those with a dump
    without_dump: list[int]
    warnings: list[str]


class _Job:
    """The dumps, sorted by group."""

    def __init__(self, dumps: Sequence[Dump], absent: Mapping[int, str]) -> None:
        self.dumps = {dump.rank: dump for dump in dumps}
        self.description: dict[str, str] = {}
        self.members: dict[str, tuple[int, ...]] = {}
        # A group with two back ends counts the collectives of each apart.
        self.collectives: dict[tuple[str, str], dict[int, dict[int, Call]]] = defaultdict(dict)
        seen_in: dict[str, list[int]] = defaultdict(list)
        for dump in dumps:
            for name, group in dump.groups.items():
                self.description.setdefault(name, group.description)
                seen_in[name].append(dump.rank)
                if group.members:
                    self.members.setdefault(name, group.members)
            for call in dump.calls:
                if not call.point_to_point:
                    self.collectives[call.group, call.backend].setdefault(dump.rank, {})[call.seq] = call
        everyone = tuple(sorted({*range(max(self.dumps) + 1), *absent}))
        for name, ranks in seen_in.items():
            whole = self.description[name] == "default_pg"
            self.members.setdefault(name, everyone if whole else tuple(sorted(ranks)))
        known = {*everyone, *(rank for members in self.members.values() for rank in members)}
        self.without_dump = sorted(known - self.dumps.keys())
        self.busy = {dump.rank for dump in dumps if not all(call.finished for call in dump.calls)}

    def blocked(self, call: Call, waiting: list[int], missing: list[int], others: Sequence[int]) -> Blocked:
        unknown = [rank for rank in others if rank not in self.dumps]
        description = self.description[call.group]
        return Blocked(call.group, description, call.seq, call.op, waiting, missing, unknown, call.place)


class _Wait(NamedTuple):
    blocked: Blocked
    # Whether some rank can do nothing else before this: if not, it merely queues behind the real trouble.
    foremost: bool


def diagnose(dumps: Sequence[Dump], absent: Mapping[int, str], warnings: Sequence[str] = ()) -> Hang:
    """`absent` says, of some ranks, why they have no dump."""
    job = _Job(dumps, absent)
    mismatches = [
        mismatch
        for (group, _), calls in job.collectives.items()
        if (mismatch := first_mismatch(calls, job.description[group]))
    ]
    notes = list(warnings)
    if not any(dump.calls for dump in dumps):
        notes.append(
            "The dumps hold no collective. If the job ran some, set TORCH_FR_BUFFER_SIZE=2000 for it."
        )
    if all(dump.still_moving for dump in dumps):
        notes.append("The job is not stuck: every rank that answered is still starting collectives.")
        waits = []
    else:
        waits = [*_collective_waits(job), *_transfer_waits(job)]
    reasons = _blame(job, waits, mismatches, absent)
    quiet_ns = min((dump.quiet_ns for dump in dumps if dump.quiet_ns is not None), default=_STUCK_NS)
    if waits and quiet_ns < _STUCK_NS:
        notes.append(
            f"A collective started only {format_duration(quiet_ns)} ago, so the job may just be slow. "
            "Ask again to see whether it has moved."
        )
    # An operation that all have enqueued is news only if nothing else explains the hang.
    telling = [wait.blocked for wait in waits if wait.blocked.missing or wait.blocked.without_dump]
    blocked = telling or [wait.blocked for wait in waits if wait.foremost]
    blocked.sort(key=lambda b: (not reasons.keys() & b.missing, _is_transfer(b), len(b.group), b.group))
    rows = [
        Reason(rank, reason, job.dumps[rank].place if rank in job.dumps else "")
        for rank, reason in sorted(reasons.items())
    ]
    return Hang(sorted(reasons), rows, blocked, mismatches, sorted(job.dumps), job.without_dump, notes)


def _is_transfer(row: Blocked) -> bool:
    return bool(_PEERS.search(row.op))


def _collective_waits(job: _Job) -> Iterator[_Wait]:
    for (group, backend), calls in job.collectives.items():
        members = job.members[group]
        reached = {rank: _reached(job.dumps[rank], group, calls) for rank in members if rank in job.dumps}
        pending = {seq for own in calls.values() for seq, call in own.items() if not call.finished}
        # gloo retires a collective that timed out, so it shows only as one more than a member has.
        newest = max(max(own) for own in calls.values())
        if not pending and backend == "gloo" and min(reached.values(), default=newest) == newest - 1:
            pending = {newest}
        if not pending:
            continue
        slowest = min(reached.values(), default=newest)
        seq = min((seq for seq in pending if seq > slowest), default=min(pending))
        enqueued = {rank: own[seq] for rank, own in sorted(calls.items()) if seq in own}
        waiting = [rank for rank, call in enqueued.items() if not call.finished] or list(enqueued)
        missing = [rank for rank, last in reached.items() if last < seq]
        yield _Wait(
            job.blocked(enqueued[waiting[0]], waiting, missing, members),
            any(_oldest_pending(job.dumps[rank]) in (enqueued[rank], None) for rank in waiting),
        )


def _reached(dump: Dump, group: str, calls: Mapping[int, Mapping[int, Call]]) -> int:
    """The last collective that the rank enqueued. A dump may hold only the unfinished ones."""
    if dump.rank in calls:
        return max(calls[dump.rank])
    last = dump.groups[group].last_enqueued if group in dump.groups else None
    # torch also files sends and receives under that count, and then it lies outside what the others hold.
    return last if last is not None and any(last in own or last + 1 in own for own in calls.values()) else -1


def _oldest_pending(dump: Dump) -> Call | None:
    return next((call for call in dump.calls if not call.finished), None)


def _transfer_waits(job: _Job) -> Iterator[_Wait]:
    """Each rank's first unfinished send or receive with each peer."""
    pending: dict[tuple[str, int, int, bool], Call] = {}
    enqueued: Counter[tuple[str, int, int, bool]] = Counter()
    from_the_first = set()
    for rank, dump in job.dumps.items():
        for call in dump.calls:
            if call.point_to_point and (peers := _PEERS.search(call.op)):
                members = job.members[call.group]
                if call.seq == 1:
                    from_the_first.add((call.group, rank))
                if (peer := int(peers[2])) < len(members):
                    enqueued[way := (call.group, rank, members[peer], "->" in call.op)] += 1
                    if not call.finished:
                        pending.setdefault(way, call)
    for (group, rank, peer, sends), call in pending.items():
        back = group, peer, rank, not sends
        # A batch ends as a whole, so this peer may have done its part while another has not.
        answered = (group, rank) in from_the_first and enqueued[back] >= enqueued[group, rank, peer, sends]
        unmatched = peer in job.dumps and back not in pending and not answered
        blocked = job.blocked(call, [rank], [peer] if unmatched else [], [peer])
        yield _Wait(blocked, _oldest_pending(job.dumps[rank]) == call)


def _blame(
    job: _Job, waits: Sequence[_Wait], mismatches: Sequence[Mismatch], absent: Mapping[int, str]
) -> dict[int, str]:
    reasons: dict[int, str] = {}
    for mismatch in mismatches:
        for variant in mismatch.variants:
            for rank in set(variant.ranks) & set(mismatch.suspects):
                reasons.setdefault(
                    rank, f"called {variant.call} as collective {mismatch.seq:,} of group {mismatch.group}"
                )
    stuck = job.busy | {rank for wait in waits for rank in wait.blocked.waiting}
    for blocked, _ in sorted(waits, key=lambda wait: (_is_transfer(wait.blocked), not wait.foremost)):
        for rank in set(blocked.missing) - stuck:
            reasons.setdefault(rank, f"never joined {_naming(blocked)}, and waits in no collective itself")
    unexplained = [wait for wait in waits if wait.blocked.without_dump and not wait.blocked.missing]
    explained = reasons or any(wait.foremost for wait in unexplained)
    for blocked, foremost in unexplained:
        if foremost or not explained:
            for rank in blocked.without_dump:
                why = f" ({absent[rank]})" if rank in absent else ""
                reasons.setdefault(rank, f"gave no dump{why}, while the others wait in {_naming(blocked)}")
    return reasons or _blame_deadlock([wait.blocked for wait in waits])


def _naming(blocked: Blocked) -> str:
    return f"{blocked.op} {blocked.seq:,} of group {blocked.group}"


def _blame_deadlock(waits: Sequence[Blocked]) -> dict[int, str]:
    """Of ranks that wait for one another, those for which the most wait: they left the common order."""
    waits = [blocked for blocked in waits if blocked.missing]
    # Peel off whoever is not on a circle of waits.
    circle = {rank for blocked in waits for rank in blocked.waiting}
    while True:
        live = [b for b in waits if circle.intersection(b.waiting) and circle.intersection(b.missing)]
        kept = circle & {r for b in live for r in b.waiting} & {r for b in live for r in b.missing}
        if kept == circle:
            break
        circle = kept
    awaited: Counter[int] = Counter()
    for blocked in live:
        awaited.update(dict.fromkeys(circle.intersection(blocked.missing), len(blocked.waiting)))
    most = max(awaited.values(), default=0)
    return {
        rank: f"is in a deadlock: it waits in {_naming(own)}, and others wait for it in {_naming(other)}"
        for rank in circle
        if awaited[rank] == most
        for own in [next(blocked for blocked in live if rank in blocked.waiting)]
        for other in [next(blocked for blocked in live if rank in blocked.missing)]
    }
