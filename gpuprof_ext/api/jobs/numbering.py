"""Which of a folder's traces is which rank, and which is none."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ...analysis.ranks.reduction import Reduced
from ...formats.files.folders import File
from ...model.units import naming

_RANK_IN_NAME = re.compile(
    r"(?:rank|worker)[-_]?(\d{1,6})(?!\d)|^(\d{1,4})\.(?:json|sqlite|nsys)", re.IGNORECASE
)
# SGLang writes ID-TP-1-DP-0-PP-2.trace.json.gz, and vLLM dp0_pp2_tp1_dcp0_ep1_rank5.TIME.pt.trace.json.gz.
_AXIS = r"(?i)(?<![a-z]){}-?(\d{{1,4}})[-_.]"
_MERGED_BY_SGLANG = re.compile(r"merged-.*\.trace\.json")
_VLLM_FRONT_END = ".async_llm."

_Stated = list[tuple[int | None, Reduced]]


def sort_into_ranks(parts: Sequence[Reduced]) -> tuple[dict[int, list[Reduced]], list[str]]:
    """Each rank's windows, and sentences on what was left out or assumed."""
    doubts: list[str] = []
    in_file = Counter(part.file for part in parts)
    # Of two traces of a rank at one time the first is kept, which should be its own file with its GPU work.
    parts = sorted(parts, key=lambda part: (not part.has_work, in_file[part.file] > 1))
    stated = _without_bystanders(_stated_ranks(_without_merged(parts, doubts)), doubts)
    by_rank: dict[int, list[Reduced]] = defaultdict(list)
    unranked = []
    for rank, part in _with_replicas_apart(stated):
        if rank is None:
            unranked.append(part)
        elif same := next((other for other in by_rank[rank] if _overlap(part, other)), None):
            doubts.append(f"{part.file} is left out: {same.file} holds rank {rank} at the same time.")
        else:
            by_rank[rank].append(part)
    if numbered := _add_unranked(by_rank, unranked, doubts):
        doubts.append(f"Processes that state no rank are shown as {naming(numbered)}, in their files' order.")
    if several := [rank for rank, windows in by_rank.items() if len(windows) > 1]:
        doubts.append(f"There are several windows of {naming(several)}, which are added up.")
    return dict(by_rank), doubts


def _name(part: Reduced) -> str:
    """Without torch's default prefix, since a host may be called worker-2."""
    return File(part.file, 0).name.removeprefix(f"{part.process.host}_{part.process.pid}.")


def _axis(part: Reduced, axis: str) -> int | None:
    found = re.search(_AXIS.format(axis), _name(part))
    return int(found[1]) if found else None


def _without_merged(parts: Sequence[Reduced], doubts: list[str]) -> Sequence[Reduced]:
    """Such a file has the header of one of its ranks, and the work of all."""
    merged = {part.file for part in parts if part.is_merged or _MERGED_BY_SGLANG.match(_name(part))}
    own = [part for part in parts if part.file not in merged]
    if any(part.has_work for part in own):
        doubts += (f"{file} is left out: it merges the traces of other files." for file in sorted(merged))
        return own
    doubts += (
        f"{part.file} merges several processes, and counts as one rank. Give the ranks' own files instead."
        for part in parts
        if part.is_merged
    )
    return parts


def _stated_ranks(parts: Sequence[Reduced]) -> _Stated:
    stage_size = 1 + max(_axis(part, "tp") or 0 for part in parts)

    def rank_of(part: Reduced) -> int | None:
        if part.process.rank is not None and part.process.rank >= 0:
            return part.process.rank
        if named := _RANK_IN_NAME.search(_name(part)):
            return int(named[1] or named[2])
        within_stage = _axis(part, "tp")
        return None if within_stage is None else (_axis(part, "pp") or 0) * stage_size + within_stage

    return [(rank_of(part), part) for part in parts]


def _without_bystanders(stated: _Stated, doubts: list[str]) -> _Stated:
    """Launchers, front ends and data loaders write traces too, and may have inherited a rank."""
    workers = {(part.process.host, part.process.pid) for _, part in stated if part.has_work}
    taken = {None, *(rank for rank, part in stated if part.has_work)}
    kept = []
    for rank, part in stated:
        is_idle = workers and (part.process.host, part.process.pid) not in workers
        if is_idle and (rank in taken or _VLLM_FRONT_END in File(part.file, 0).name):
            doubts.append(f"{part.file} is left out: it has no GPU work, and no rank of its own.")
        else:
            kept.append((rank, part))
    return kept


def _with_replicas_apart(stated: _Stated) -> _Stated:
    """A server's data-parallel replicas may each count their ranks from 0. They then share no collective."""
    replicas = [_axis(part, "dp") for _, part in stated]
    pairs = {pair for pair in zip((rank for rank, _ in stated), replicas, strict=True) if None not in pair}
    if len(pairs) == len({rank for rank, _ in pairs}):
        return stated
    size = max(max((rank or 0) + 1, part.process.world_size or 0) for rank, part in stated)
    return [
        (rank, part)
        if rank is None or replica is None
        else (replica * size + rank, part._replace(labels=tuple(f"{x}, DP {replica}" for x in part.labels)))
        for (rank, part), replica in zip(stated, replicas, strict=True)
    ]


def _add_unranked(by_rank: dict[int, list[Reduced]], parts: list[Reduced], doubts: list[str]) -> list[int]:
    """Returns the new numbers. They follow the job's own, so that they hide no missing rank."""
    ranks_of: dict[tuple[str, int], list[int]] = defaultdict(list)
    free = 0
    for rank, windows in by_rank.items():
        ranks_of[_identity(windows[0])].append(rank)
        free = max(free, rank + 1, windows[0].process.world_size or 0)
    numbered: list[int] = []
    for part in parts:
        alike = ranks_of[_identity(part)] if part.process.pid else []
        if copy := next((w for rank in alike for w in by_rank[rank] if _times(w) == _times(part)), None):
            doubts.append(f"{part.file} is left out: {copy.file} holds the same process at the same time.")
            continue
        # Processes in containers may have equal names and pids, but one process's windows never overlap.
        own = next((rank for rank in alike if not any(_overlap(part, w) for w in by_rank[rank])), None)
        if own is None:
            numbered.append(own := free + len(numbered))
            alike.append(own)
        by_rank[own].append(part)
    return numbered


def _identity(part: Reduced) -> tuple[str, int]:
    """An older torch names the host only in the file's name."""
    host, found, _ = File(part.file, 0).name.partition(f"_{part.process.pid}.")
    return part.process.host or (host if found else ""), part.process.pid


def _times(part: Reduced) -> tuple[int, int]:
    return part.first_ns, part.span_ns


def _overlap(one: Reduced, other: Reduced) -> bool:
    return one.first_ns <= other.first_ns + other.span_ns and other.first_ns <= one.first_ns + one.span_ns
