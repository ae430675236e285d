"""Trace: the facade that users hold."""

import os
from typing import TYPE_CHECKING, Any

from ..analysis.folding.steps import all_step_rows
from ..analysis.tables.breakdown import KindRow, kind_rows
from ..analysis.tables.idle import IdleRow, idle_rows
from ..analysis.tables.kernels import CopyRow, KernelRow, copy_rows, kernel_rows
from ..analysis.tables.lines import LineRow, line_rows
from ..analysis.tables.modules import ModuleRow, module_rows
from ..analysis.tables.scopes import OperatorRow, RangeRow, operator_rows, range_rows
from ..analysis.tables.steps import StepRow, with_cut_steps_marked
from ..analysis.tables.summary import Summary, summarize
from ..analysis.watch.tables import WatchedStepRow, WindowRow, analysed_part, watched_step_rows, window_rows
from ..model import combine
from ..model.errors import GpuprofError, MemoryFileError, OptionError
from ..model.events import Events
from ..model.units import parse_duration
from ..view.document.rows import Row, Rows

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..analysis.findings import Finding
    from ..analysis.replay.path import PathRow
    from .replay import Replay

_ENGINES = ("local", "ray")


class Trace:
    """What the GPU did. Get one from ``%%gputrace -o NAME``, `record`, `load` or `last`.

    Times are integer nanoseconds, counted as on the timeline's axis.
    """

    def __init__(self, events: Events) -> None:
        self._events = events

    def summary(self) -> Summary:
        """Counts, busy time and warnings."""
        return summarize(self._events)

    def kernels(self) -> Rows[KernelRow]:
        """Kernels by total time."""
        return self._rows(kernel_rows(self._events))

    def copies(self) -> Rows[CopyRow]:
        """Copies by direction, with their bandwidth."""
        return self._rows(copy_rows(self._events))

    def breakdown(self) -> Rows[KindRow]:
        """GPU time by kind of work: matrix products, attention, elementwise and so on."""
        return self._rows(kind_rows(self._events))

    def lines(self) -> Rows[LineRow]:
        """The GPU work that each line of the user's code launched, and the GPU's idle time there."""
        return self._rows(line_rows(self._events))

    def modules(self) -> Rows[ModuleRow]:
        """The GPU work of each torch module, with its children's."""
        return self._rows(module_rows(self._events))

    def ranges(self) -> Rows[RangeRow]:
        """The GPU work launched within each named range."""
        return self._rows(range_rows(self._events))

    def operators(self) -> Rows[OperatorRow]:
        """The GPU work that each torch operator launched. Needs ``--ops``."""
        return self._rows(operator_rows(self._events))

    def steps(self) -> "Rows[StepRow] | Rows[WatchedStepRow]":
        """The time and the GPU work of each step, marked or inferred."""
        if self._events.runs:
            return self._rows(watched_step_rows(self._events), "")
        return self._rows(all_step_rows(self._events))

    def windows(self) -> Rows[WindowRow]:
        """The parts of a watched run that were traced and kept. Other traces have none."""
        return self._rows(window_rows(self._events))

    def idle(self) -> Rows[IdleRow]:
        """The GPU's idle time, by cause."""
        return self._rows(idle_rows(self._events))

    def findings(self) -> "Rows[Finding]":
        """What to fix, costliest first."""
        from ..analysis.watch.causes import findings_of

        return self._rows(findings_of(self._events), self._part_replayed * bool(self._events.folded))

    def critical_path(self) -> "Rows[PathRow]":
        """The chain of host work and GPU work that sets the wall time, summed by line."""
        from ..analysis.findings import Diagnosis

        path = Diagnosis(analysed_part(self._events)).path
        return self._rows(path.rows() if path else [], self._part_replayed)

    def what_if(self, *causes: object, speedup: float | None = None) -> "Replay":
        """Replay the trace with some findings fixed, or with some rows of its tables `speedup` times as fast.

        With nothing given, it is the trace as it would have run untraced.
        """
        from .replay import replay_of_trace

        if any(getattr(cause, "rule", None) == "slow-stretch" for cause in causes):
            raise OptionError("A slow-stretch is measured, not replayed: its cost_ns is what it lost.")
        return replay_of_trace(
            analysed_part(self._events).warn(*filter(None, [self._part_replayed])), causes, speedup
        )

    def between(self, start: int | str, end: int | str) -> "Trace":
        """The slice between two times, given in nanoseconds or as text such as ``"20ms"``."""
        first, stop = _nanoseconds(start), _nanoseconds(end)
        if stop < first:
            raise OptionError(f"The slice ends ({end}) before it starts ({start}): swap the two.")
        return Trace(combine.between(with_cut_steps_marked(self._events, first, stop), first, stop))

    def to_pandas(self) -> "DataFrame":
        """One row for each event. Needs pandas."""
        from ..formats.dataframe import to_dataframe

        return to_dataframe(self._events)

    def figure(self) -> Any:
        """The timeline as a plain Plotly figure."""
        from ..view.timeline.figure import timeline_figure

        return timeline_figure(self._events)

    def show(self) -> Any:
        """Display the report. Returns the live viewer in a notebook, and None in a terminal."""
        from ..view.reports.trace.showing import show

        return show(self._events)

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write .json.gz or .json for Perfetto and `load`, or .html for a browser. Returns the path."""
        if os.fspath(path).lower().endswith(".html"):
            from ..view.widget.page import save_page

            return save_page(self._events, path)
        from ..formats import save

        return save(self._events, path)

    @property
    def _part_replayed(self) -> str:
        if self._events.runs:
            return "This covers only a typical window of the run."
        return "This covers only the timeline, and not what was folded into totals." * bool(
            self._events.folded
        )

    def _rows(self, rows: list[Row], note: str | None = None) -> Rows[Row]:
        if self._events.provenance.simulated:
            return Rows(rows, "Simulated, not recorded.")
        if note is not None or not self._events.runs:
            return Rows(rows, note or "")
        from ..view.reports.watch.words import coverage

        return Rows(rows, coverage(self._events.runs))

    def __repr__(self) -> str:
        from ..view.reports.trace.page import verdict

        return f"<Trace: {verdict(self._events)}>"

    def _ipython_display_(self) -> None:
        self.show()

    def _display_(self) -> Any:
        from ..view.widget.in_marimo import output_for

        return output_for(self._events)[0]


def _nanoseconds(time: int | str) -> int:
    """Held within an int64, so that a slice can be left open with a huge number or infinity."""
    return parse_duration(time) if isinstance(time, str) else int(min(max(time, 1 - 2**63), 2**63 - 1))


_last: Trace | None = None


def remember(trace: Trace) -> Trace:
    global _last
    _last = trace
    return trace


def last() -> Trace:
    """The trace most recently recorded, or opened by ``%gputrace --open``."""
    if _last is None:
        raise GpuprofError("Nothing has been traced yet: run a cell under %%gputrace, or use gp.record().")
    return _last


def open_trace(source: Any) -> Trace:
    """As `load`, where a job will not do."""
    from ..formats import read

    return Trace(read(source))


def load(source: Any, *, engine: str = "local") -> Any:
    """Open a trace, from a path, a URL or a finished ``torch.profiler.profile``, as a `Trace`.

    A folder, or a name with ``*`` in it, gives a `Job`. With ``engine="ray"`` its files are read on Ray.
    The log folder of JAX or TensorFlow gives a `Trace` if it has one host. A saved measurement of memory, or
    one of torch's memory snapshots, gives a `Measurement`.
    """
    from ..formats.files.folders import is_folder, is_pattern
    from ..formats.files.storage import locate
    from ..formats.finding import log_files

    if engine not in _ENGINES:
        raise OptionError(f"engine: {engine!r} is not one of {', '.join(_ENGINES)}.")
    if isinstance(source, str | os.PathLike):
        path = locate(source)
        if ("*" in path and is_pattern(path)) or (is_folder(path) and len(log_files(path)[0]) != 1):
            from .job import Job

            return Job(path, engine)
    try:
        return open_trace(source)
    except MemoryFileError:
        from .measurement import open_measurement
    return open_measurement(source)
