"""Job: what `load` gives for a folder with a trace for each rank."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..analysis.ranks.balance import ClockRow, RankRow, StragglerRow
from ..formats import read
from ..formats.files.originals import protecting
from ..model.combine import by_process, merge
from ..model.errors import OptionError
from ..model.events import Events
from ..model.units import in_ranks, naming
from ..view.document.output import SavedReport
from ..view.document.page import Page
from ..view.document.rows import Rows
from ..view.reports.ranks import ranks_page, ranks_verdict
from ..view.reports.ranks_heatmap import heatmap_figure
from .jobs.reading import read_ranks
from .jobs.reducing import connected_ray, reduce_locally, reduce_on_ray
from .trace import Trace

if TYPE_CHECKING:
    from .replay import Replay

# A replay holds all events of its ranks in memory.
_MOST_REPLAYED = 16


class Job(SavedReport):
    """The ranks of a job. It holds a few numbers for each, and reads a rank's events only for `timeline`."""

    def __init__(self, source: str | os.PathLike[str], engine: str = "local") -> None:
        reduce = partial(reduce_on_ray, connected_ray()) if engine == "ray" else reduce_locally
        self._source = os.fspath(source)
        self._ranks, windows = read_ranks(source, reduce)
        self._places = {rank: [(w.file, w.process) for w in own] for rank, own in windows.items()}

    @property
    def missing(self) -> list[int]:
        """The ranks of which there is no usable trace."""
        return list(self._ranks.missing)

    @property
    def warnings(self) -> list[str]:
        return list(self._ranks.warnings)

    def ranks(self) -> Rows[RankRow]:
        """Compute, communication, overlap, idle time and waiting, for each rank."""
        return Rows(self._ranks.ranks)

    def stragglers(self) -> Rows[StragglerRow]:
        """The ranks that arrive last at collectives, by the wait that they cause."""
        return Rows(self._ranks.stragglers)

    def clocks(self) -> Rows[ClockRow]:
        """How far each host's clock is ahead of the first's."""
        return Rows(self._ranks.clocks)

    def timeline(self, *chosen: int | Iterable[int]) -> Trace:
        """These ranks side by side, their clocks corrected. Default: the worst straggler and its victim."""
        ranks = [rank for each in chosen for rank in (each if isinstance(each, Iterable) else [each])]
        self._check(ranks)
        events = merge([part for rank in dict.fromkeys(ranks or self._pair()) for part in self._read(rank)])
        events = protecting(events, {file for own in self._places.values() for file, _ in own})
        return Trace(replace(events, provenance=replace(events.provenance, file=self._source)))

    def what_if(self, *stragglers: StragglerRow | int, hide_communication: bool = False) -> "Replay":
        """Replay the ranks across their collectives, as if nobody had to wait for these stragglers.

        Of more than 16 ranks, it takes these and the others that cause the longest waits.
        """
        from .replay import replay_of_job

        slow = list(
            dict.fromkeys(each.rank if isinstance(each, StragglerRow) else each for each in stragglers)
        )
        self._check(slow)
        rows = sorted(self._ranks.ranks, key=lambda row: -row.caused_wait_ns)
        others = [row.rank for row in rows if row.rank not in slow]
        chosen = sorted(slow + others[: max(_MOST_REPLAYED - len(slow), 2)])
        events = self.timeline(*chosen)._events
        if len(chosen) < len(rows):
            events = events.warn(f"The replay holds only {naming(chosen)}, which cause the longest waits.")
        return replay_of_job(events, slow, hide_communication)

    def figure(self) -> Any:
        """The heatmap as a plain Plotly figure."""
        return heatmap_figure(self._ranks)

    def _page(self) -> Page:
        return ranks_page(self._ranks, self._pair())

    def _check(self, ranks: Iterable[object]) -> None:
        if unknown := [rank for rank in ranks if rank not in list(self._places)]:
            raise OptionError(f"There is no trace of rank {unknown[0]!r}, only of {naming(self._places)}.")

    def _pair(self) -> list[int]:
        rows = self._ranks.ranks
        late = max(rows, key=lambda row: row.caused_wait_ns)
        waiting = max((row for row in rows if row is not late), key=lambda row: row.waited_ns, default=late)
        return sorted({late.rank, waiting.rank})

    def _read(self, rank: int) -> list[Events]:
        offset = next(row.clock_offset_ns for row in self._ranks.ranks if row.rank == rank) or 0
        return [
            replace(
                part,
                origin_ns=part.origin_ns - offset,
                processes=(replace(part.processes[0], rank=rank),),
                warnings=tuple(in_ranks(warning, [rank]) for warning in part.warnings),
            )
            for file, process in self._places[rank]
            for part in by_process(read(file))
            if replace(part.processes[0], gpus=()) == process
        ]

    def __repr__(self) -> str:
        return f"<Job: {ranks_verdict(self._ranks)}>"
