"""Lists of ranks, in words."""

from collections.abc import Iterable
from itertools import groupby

_MOST_RUNS = 12


def numbers(ranks: Iterable[int]) -> str:
    """``0–7, 9, 12``"""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda p: p[1] - p[0])]
    words = [f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    rest = sum(map(len, runs[_MOST_RUNS:]))
    return ", ".join(words) + (f" and {rest:,} more" if rest else "")


def naming(ranks: Iterable[int]) -> str:
    """``rank 3``, ``ranks 9 and 14``, ``ranks 0–7, 9``"""
    ranks = sorted(ranks)
    if len(ranks) == 2:
        return f"ranks {ranks[0]} and {ranks[1]}"
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {numbers(ranks)}"
