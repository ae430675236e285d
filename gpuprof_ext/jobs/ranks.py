"""From a job's files to its ranks: which file is which rank, and which ranks are missing."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count

from ..analysis.ranks import Ranks, Reduced, compare_ranks
from ..formats import storage
from ..model.errors import TraceFileError
from ..model.rank_lists import naming
from .folders import File, files_in, is_folder, is_pattern
from .reducing import Outcome

_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d{1,6})(?!\d)|^(\d{1,4})\.json", re.IGNORECASE)
_LARGEST_WORLD = 2**20
_MOST_WARNINGS = 12


def read_ranks(
    source: storage.Location, reduce: Callable[[Sequence[File]], list[Outcome]]
) -> tuple[Ranks, dict[int, list[Reduced]]]:
    """A file that cannot be read is named in the warnings, unless none can."""
    outcomes = reduce(_trace_files(source))
    damaged = [outcome for outcome in outcomes if isinstance(outcome, str)]
    parts = [part for outcome in outcomes if not isinstance(outcome, str) for part in outcome]
    if not parts:
        raise TraceFileError(damaged[0] if damaged else f"{os.fspath(source)} holds no events.")
    by_rank, doubts = _sort_into_ranks(parts)
    world = max(max(by_rank) + 1, *(part.process.world_size or 0 for part in parts))
    missing = sorted(set(range(min(world, _LARGEST_WORLD))) - by_rank.keys())
    warnings = [f"There is no usable trace of {naming(missing)}, and the rest is shown."] if missing else []
    warnings += [*_capped(damaged), *_capped(doubts), *_capped(_own_warnings(by_rank))]
    return compare_ranks(by_rank, missing, warnings), by_rank


def _trace_files(source: storage.Location) -> list[File]:
    path = storage.locate(source)
    if is_pattern(path):
        return files_in(path)
    if not is_folder(path):
        return [File(path if storage.is_url(path) else os.path.abspath(path), 0)]
    if files := [file for file in files_in(path) if file.name.lower().endswith((".json", ".json.gz"))]:
        return files
    raise TraceFileError(
        f"{path} holds no trace: no name in it ends in .json or .json.gz. "
        "For flight-recorder dumps, use `gpuprof hang`."
    )


def _stated_rank(part: Reduced) -> int | None:
    if part.process.rank is not None and part.process.rank >= 0:
        return part.process.rank
    named = _RANK_IN_NAME.search(File(part.file, 0).name)
    return int(named[1] or named[2]) if named else None


def _sort_into_ranks(parts: Sequence[Reduced]) -> tuple[dict[int, list[Reduced]], list[str]]:
    by_rank: dict[int, list[Reduced]] = defaultdict(list)
    doubts, unranked = [], []
    for part in parts:
        if (rank := _stated_rank(part)) is None:
            unranked.append(part)
        elif same := next((other for other in by_rank[rank] if _overlap(part, other)), None):
            doubts.append(f"{part.file} is left out: {same.file} holds rank {rank} at the same time.")
        else:
            by_rank[rank].append(part)
    if several := [rank for rank, windows in by_rank.items() if len(windows) > 1]:
        doubts.append(f"There are several windows of {naming(several)}, which are added up.")
    free = (rank for rank in count() if rank not in by_rank)
    numbered = {next(free): [part] for part in unranked}
    if numbered:
        doubts.append(f"Processes that state no rank are shown as {naming(numbered)}, in their files' order.")
    return {**by_rank, **numbered}, doubts


def _overlap(one: Reduced, other: Reduced) -> bool:
    return one.first_ns <= other.first_ns + other.span_ns and other.first_ns <= one.first_ns + one.span_ns


def _own_warnings(by_rank: dict[int, list[Reduced]]) -> list[str]:
    ranks_of: dict[str, set[int]] = defaultdict(set)
    for rank, windows in by_rank.items():
        for window in windows:
            for warning in window.warnings:
                ranks_of[warning].add(rank)
    return [
        text if text.startswith("In ") else f"In {naming(ranks)}: {text}" for text, ranks in ranks_of.items()
    ]


def _capped(warnings: list[str]) -> list[str]:
    rest = len(warnings) - _MOST_WARNINGS
    return warnings if rest < 2 else [*warnings[:_MOST_WARNINGS], f"And {rest:,} more like these."]
