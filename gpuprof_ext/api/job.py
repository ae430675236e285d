"""Job: what `load` gives for a folder with a trace for each rank."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..model.errors import OptionError
from ..model.units import naming
from ..view.document.output import Report
from ..view.document.page import Page
from ..view.document.rows import Rows
from . import trace

if TYPE_CHECKING:
    from ..analysis.ranks.balance import ClockRow, RankRow, StragglerRow
    from ..model.events import Events

_ENGINES = ("local", "ray")


class Job(Report):
    """The ranks of a job. It holds a few numbers for each, and reads a rank's events only for `timeline`."""

    def __init__(self, source: str | os.PathLike[str], engine: str = "local") -> None:
        from .jobs.reading import read_ranks
        from .jobs.reducing import connected_ray, reduce_locally, reduce_on_ray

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

    def ranks(self) -> "Rows[RankRow]":
        """Compute, communication, overlap, idle time and waiting, for each rank."""
        return Rows(self._ranks.ranks)

    def stragglers(self) -> "Rows[StragglerRow]":
        """The ranks that arrive last at collectives, by the wait that they cause."""
        return Rows(self._ranks.stragglers)

    def clocks(self) -> "Rows[ClockRow]":
        """How far each host's clock is ahead of the first's."""
        return Rows(self._ranks.clocks)

    def timeline(self, *ranks: int) -> trace.Trace:
        """These ranks side by side, their clocks corrected. Default: the worst straggler and its victim."""
        from ..formats.files.originals import protecting
        from ..model.combine import merge

        if unknown := [rank for rank in ranks if rank not in self._places]:
            raise OptionError(f"There is no trace of rank {unknown[0]!r}, only of {naming(self._places)}.")
        events = merge([part for rank in dict.fromkeys(ranks or self._pair()) for part in self._read(rank)])
        events = protecting(events, {file for own in self._places.values() for file, _ in own})
        return trace.Trace(replace(events, provenance=replace(events.provenance, file=self._source)))

    def figure(self) -> Any:
        """The heatmap as a plain Plotly figure."""
        from ..view.reports.ranks_heatmap import heatmap_figure

        return heatmap_figure(self._ranks)

    def _page(self) -> Page:
        from ..view.reports.ranks import ranks_page

        return ranks_page(self._ranks, self._pair())

    def _pair(self) -> list[int]:
        rows = self._ranks.ranks
        late = max(rows, key=lambda row: row.caused_wait_ns)
        waiting = max((row for row in rows if row is not late), key=lambda row: row.waited_ns, default=late)
        return sorted({late.rank, waiting.rank})

    def _read(self, rank: int) -> list["Events"]:
        from ..formats import read
        from ..model.combine import by_process

        offset = next(row.clock_offset_ns for row in self._ranks.ranks if row.rank == rank) or 0
        return [
            replace(
                part, origin_ns=part.origin_ns - offset, processes=(replace(part.processes[0], rank=rank),)
            )
            for file, process in self._places[rank]
            for part in by_process(read(file))
            if replace(part.processes[0], gpus=()) == process
        ]

    def __repr__(self) -> str:
        from ..view.reports.ranks import ranks_verdict

        return f"<Job: {ranks_verdict(self._ranks)}>"


def load(source: Any, *, engine: str = "local") -> Any:
    """Open a trace, from a path, a URL or a finished ``torch.profiler.profile``, as a `Trace`.

    A folder, or a name with ``*`` in it, gives a `Job`. With ``engine="ray"`` its files are read on Ray.
    """
    from ..formats.files.folders import is_folder, is_pattern
    from ..formats.files.storage import locate

    if engine not in _ENGINES:
        raise OptionError(f"engine: {engine!r} is not one of {', '.join(_ENGINES)}.")
    if isinstance(source, str | os.PathLike):
        path = locate(source)
        if ("*" in path and is_pattern(path)) or is_folder(path):
            return Job(path, engine)
    return trace.load(source)
