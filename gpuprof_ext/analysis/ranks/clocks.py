"""Clock offsets from collectives, whose members all leave them at nearly the same moment.

Of all the differences between one clock's ends and another's, those of the same collective agree closely.
Those between different steps of a loop agree only roughly, since no two steps take quite the same time.
"""

from collections.abc import Iterable, Sequence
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
        # The members of a group are evenly spaced, nearly always by a power of two.
        earlier = (index - 2**power for power in range(index.bit_length()) if index - 2**power > left[0])
        if best := _best(_vote(clocks[index], clocks[at], found[at]) for at in (left[0], *earlier)):
            found[index] = Clock(*best[1:])
    return found


def _best(votes: Iterable[_Vote | None]) -> _Vote | None:
    """The first with a majority, or else the largest."""
    best = None
    for vote in filter(None, votes):
        if vote.share > 0.5:
            return vote
        best = vote if not best or vote.share > best.share else best
    return best


def _vote(ranks: Sequence[Collectives], others: Sequence[Collectives], base: Clock) -> _Vote | None:
    """A host's nth rank shares its groups with the nth of another host, so ranks are compared in pairs."""
    sides = ([rank for rank in side if len(rank.end)][:_RANKS_A_CLOCK] for side in (ranks, others))
    if base.offset_ns is None or not (vote := _best(map(_vote_between, *sides))):
        return None
    uncertainty = max(vote.uncertainty_ns, base.uncertainty_ns or 0)
    return vote._replace(offset_ns=base.offset_ns + vote.offset_ns, uncertainty_ns=uncertainty)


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
