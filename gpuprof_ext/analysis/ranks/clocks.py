"""Clock offsets from collectives, whose members all leave them at nearly the same moment.

Of all the differences between one clock's ends and another's, those of the same collective agree closely.
Those between different steps of a loop agree only roughly, since no two steps take quite the same time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.intervals import Times

_PROBES = 32
# Tried in turn: members leave together within microseconds on one host, and less exactly across a network.
_AGREEMENT_NS = (8_000, 40_000, 200_000)
_FEWEST_VOTES = 3
# Enough of a host's ranks to share a group with any other host that it has to do with.
_RANKS_A_CLOCK = 8


class Collectives(NamedTuple):
    """One rank's communication kernels, on its own clock."""

    label: NDArray[np.int32]  # numbered alike for the whole job
    start: Times
    end: Times


class Clock(NamedTuple):
    offset_ns: int | None  # how far it is ahead of the first
    uncertainty_ns: int | None
    collectives: int


class _Vote(NamedTuple):
    share: float
    offset_ns: int
    uncertainty_ns: int
    votes: int


def estimate_clocks(clocks: Sequence[Sequence[Collectives]]) -> list[Clock]:
    """Takes the ranks that use each clock. The first clock with collectives is the reference."""
    if len(clocks) == 1:
        return [Clock(0, 0, 0)]
    found = [Clock(None, None, 0)] * len(clocks)
    left = [index for index, ranks in enumerate(clocks) if any(len(rank.end) for rank in ranks)]
    if not left:
        return found
    found[left[0]] = Clock(0, 0, 0)
    for index in left[1:]:
        best = None
        for other in _references(index, left[0]):
            if (base := found[other].offset_ns) is None:
                continue
            vote = _vote(clocks[index], clocks[other])
            if vote and (not best or vote.share > best.share):
                best = vote
                uncertainty = max(vote.uncertainty_ns, found[other].uncertainty_ns or 0)
                found[index] = Clock(base + vote.offset_ns, uncertainty, vote.votes)
            if best and best.share > 0.5:
                break
    return found


def _references(index: int, first: int) -> Iterator[int]:
    """The members of a group are evenly spaced, nearly always by a power of two."""
    yield first
    yield from (index - 2**power for power in range(index.bit_length()) if index - 2**power > first)


def _vote(ranks: Sequence[Collectives], others: Sequence[Collectives]) -> _Vote | None:
    """A host's nth rank shares its groups with the nth of another host, so ranks are compared in pairs."""
    pairs = zip(
        *([rank for rank in side if len(rank.end)][:_RANKS_A_CLOCK] for side in (ranks, others)), strict=False
    )
    best = None
    for rank, other in pairs:
        vote = _vote_between(rank, other)
        if vote and (not best or vote.share > best.share):
            best = vote
        if best and best.share > 0.5:
            break
    return best


def _vote_between(rank: Collectives, other: Collectives) -> _Vote | None:
    shared = np.flatnonzero(np.isin(rank.label, other.label))
    if not len(shared):
        return None
    # The first and the last are among them, so that a shift by whole steps loses votes even in a steady loop.
    shared = shared[np.argsort(rank.end[shared])]
    probes = shared[np.linspace(0, len(shared) - 1, min(len(shared), _PROBES)).round().astype(np.intp)]
    probe, partner = np.nonzero(rank.label[probes, None] == other.label)
    differences = rank.end[probes[probe]] - other.end[partner]
    order = np.argsort(differences)
    differences, probe = differences[order], probe[order]
    best = None
    for width in _AGREEMENT_NS:
        first, count = _densest(differences, width)
        votes = len(np.unique(probe[first : first + count]))
        # In a wider window, or among many differences, some agree by chance.
        needed = _FEWEST_VOTES if width == _AGREEMENT_NS[0] and len(differences) < 1000 else len(probes) // 4
        if votes >= min(max(needed, _FEWEST_VOTES), len(probes)) and (not best or votes > 2 * best.votes):
            agreeing = differences[first : first + count]
            offset = int(agreeing[0] + np.median(agreeing - agreeing[0]))
            best = _Vote(votes / len(probes), offset, int(np.median(np.abs(agreeing - offset))), votes)
        if best and best.share > 0.5:
            break
    return best


def _densest(differences: Times, width: int) -> tuple[int, int]:
    """Where the fullest window of sorted values starts, and its count. In a tie, the smallest offset wins."""
    counts = np.searchsorted(differences, differences + width, side="right") - np.arange(len(differences))
    fullest = np.flatnonzero(counts == counts.max())
    first = int(fullest[np.abs(differences[fullest]).argmin()])
    return first, int(counts[first])
