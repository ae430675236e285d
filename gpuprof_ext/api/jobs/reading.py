"""From a job's files to its ranks: which file is which rank, and which ranks are missing."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...analysis.ranks.balance import Ranks, compare_ranks
from ...analysis.ranks.reduction import Reduced
from ...formats.files import storage
from ...formats.files.folders import File, files_in, is_folder, is_pattern
from ...formats.finding import ENDINGS, trace_files
from ...model.errors import TraceFileError
from ...model.units import in_ranks, naming
from .numbering import sort_into_ranks
from .reducing import Outcome

_LARGEST_WORLD = 2**20
_MOST_WARNINGS = 12


def read_ranks(
    source: storage.Location, reduce: Callable[[Sequence[File]], list[Outcome]]
) -> tuple[Ranks, dict[int, list[Reduced]]]:
    """A file that cannot be read is named in the warnings, unless none can."""
    files, choices = _trace_files(source)
    outcomes = reduce(files)
    damaged = [outcome for outcome in outcomes if isinstance(outcome, str)]
    parts = [part for outcome in outcomes if not isinstance(outcome, str) for part in outcome]
    if not parts:
        raise TraceFileError(damaged[0] if damaged else f"{os.fspath(source)} holds no events.")
    by_rank, doubts = sort_into_ranks(parts)
    world = max(max(by_rank) + 1, *(part.process.world_size or 0 for part in parts))
    missing = sorted(set(range(min(world, _LARGEST_WORLD))) - by_rank.keys())
    warnings = [f"There is no usable trace of {naming(missing)}, and the rest is shown."] if missing else []
    warnings += [*choices, *_capped(damaged), *_capped(doubts), *_capped(_own_warnings(by_rank))]
    return compare_ranks(by_rank, missing, warnings), by_rank


def _trace_files(source: storage.Location) -> tuple[list[File], list[str]]:
    path = storage.locate(source)
    if is_pattern(path):
        return files_in(path), []
    if not is_folder(path):
        return [File(path if storage.is_url(path) else os.path.abspath(path), 0)], []
    if (found := trace_files(path))[0]:
        return found
    raise TraceFileError(
        f"{path} holds no trace: no name in it ends in {', '.join(ENDINGS[::2])}, with or without .gz. "
        "For flight-recorder dumps, use `gpuprof hang`."
    )


def _own_warnings(by_rank: dict[int, list[Reduced]]) -> list[str]:
    ranks_of: dict[str, set[int]] = defaultdict(set)
    for rank, windows in by_rank.items():
        for window in windows:
            for warning in window.warnings:
                ranks_of[warning].add(rank)
    return [in_ranks(text, ranks) for text, ranks in ranks_of.items()]


def _capped(warnings: list[str]) -> list[str]:
    rest = len(warnings) - _MOST_WARNINGS
    return warnings if rest < 2 else [*warnings[:_MOST_WARNINGS], f"And {rest:,} more like these."]
