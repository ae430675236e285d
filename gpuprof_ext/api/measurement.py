"""A measurement of GPU memory: taking it, saving it, opening it and comparing it."""

import ctypes
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

from ..memory.changes import Changes, changes
from ..memory.measuring import Measuring
from ..memory.peak import batch as batches
from ..memory.peak.leaks import sentence
from ..memory.shortage import failed_request
from ..memory.summary import Leak, LineRow, ModuleRow, Moment, Remedy, Summary, TensorRow
from ..model.errors import GpuprofError, OptionError, TraceFileError
from ..model.events import Frame
from ..model.source.secrets import public_path
from ..model.units import parse_size
from ..view.document.output import Report, SavedReport
from ..view.document.page import Page, Text
from ..view.document.rows import Rows
from ..view.reports.memory import compared, measured, plot
from .memory_state import OutOfMemory
from .options import MEMORY, resolve


@dataclass(frozen=True)
class GpuRow:
    """One GPU over a measurement. None means unknown, or that the backend has no such figure."""

    device: int | None
    name: str
    start_bytes: int | None
    peak_bytes: int | None
    end_bytes: int | None
    change_bytes: int | None
    peak_active_bytes: int | None
    peak_reserved_bytes: int | None
    peak_device_bytes: int | None
    retries: int | None
    peak_line: Frame | None = field(repr=False)
    peak_line_is_exact: bool = field(repr=False)
    uuid: str = field(repr=False)
    peak_parts: dict[str, int] | None = field(repr=False)


class Measurement(Report):
    """GPU memory over a stretch of code. Its bytes are sums over the GPUs, and None where unknown."""

    def __init__(
        self,
        backend: str = "auto",
        interval_ns: int | None = None,
        summary: Summary | None = None,
        file: str = "",
    ) -> None:
        self._asked_for = backend, interval_ns
        self._measuring: Measuring | None = None
        self._result, self._file = summary, file
        self.out_of_memory: OutOfMemory | None = None

    def __enter__(self) -> "Measurement":
        if self._measuring or self._result:
            raise GpuprofError("A measurement runs once: call measure_memory() for another.")
        self._measuring = Measuring(*self._asked_for, _interpreter)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._measuring
        warnings = []

        def cause() -> str | None:
            if error and (request := failed_request(error)):
                try:
                    self.out_of_memory = OutOfMemory(request, error)
                    return self.out_of_memory.cause
                except Exception as failure:  # it must not take the place of the user's error
                    warnings.append(f"The out-of-memory error could not be explained ({failure!r}).")
            return None

        self._result = self._measuring.finish(error, cause)
        self._result.warnings += warnings
        if self.out_of_memory:
            self.out_of_memory._failed = next((gpu for gpu in self._summary.gpus if gpu.failure), None)

    @property
    def backend(self) -> str:
        return self._figures.backend

    @property
    def warnings(self) -> list[str]:
        """Leaks are among them."""
        return [*map(sentence, self.leaks), *self._figures.warnings]

    @property
    def gpus(self) -> Rows[GpuRow]:
        rows: Rows[GpuRow] = Rows()
        for gpu in self._summary.gpus:
            main, peaks = gpu.main, {name: course.peak for name, course in gpu.courses.items()}
            rows.append(
                GpuRow(
                    *(gpu.device, gpu.name, main.start, main.peak, main.end, main.change),
                    *(peaks.get("active"), peaks.get("reserved"), peaks.get("whole device"), gpu.retries),
                    *(
                        gpu.peak_line,
                        gpu.peak_line_is_exact,
                        gpu.uuid,
                        dict(gpu.peak.parts) if gpu.peak else None,
                    ),
                )
            )
        return rows

    @property
    def start_bytes(self) -> int | None:
        return self._figures.total("start")

    @property
    def peak_bytes(self) -> int | None:
        return self._figures.total("peak")

    @property
    def end_bytes(self) -> int | None:
        return self._figures.total("end")

    @property
    def change_bytes(self) -> int | None:
        return self._figures.total("change")

    @property
    def peak_parts(self) -> dict[str, int] | None:
        """Bytes of parameters, gradients, optimizer, activations and other, which add up to the peak."""
        parts: Counter[str] = Counter()
        for moment in self._summary.peaks or ():
            parts.update(moment.parts)
        return dict(parts) or None

    def lines(self) -> Rows[LineRow]:
        """What each line had allocated that was still alive at the peak, most first."""
        return self._rows("lines")

    def modules(self) -> Rows[ModuleRow]:
        """The same for each torch module, with its children."""
        return self._rows("modules")

    def tensors(self) -> Rows[TensorRow]:
        """The largest tensors at the peak."""
        return Rows(row for moment in self._peaks() for row in moment.tensors)

    @property
    def remedies(self) -> Rows[Remedy]:
        """The changes that would lower the peak by 5% or more."""
        return Rows(
            (remedy for gpu in self._summary.gpus for remedy in gpu.remedies), "The savings are estimates."
        )

    @property
    def leaks(self) -> Rows[Leak]:
        return Rows(leak for gpu in self._figures.gpus for leak in gpu.leaks)

    def largest_batch(self, batch: int, limit: int | str | None = None) -> int:
        """An estimate of the largest batch that fits, given the batch size that was measured.

        `limit` is the memory that torch may use on a GPU, such as ``"24GiB"``. By default it is all that
        torch could have had at the end of the measurement.
        """
        if isinstance(batch, bool) or not hasattr(batch, "__index__") or batch < 1:
            raise OptionError(f"{batch!r} is not a batch size: give the number of samples that was measured.")
        given = parse_size(limit) if isinstance(limit, str) else limit
        self._peaks()
        largest = []
        for gpu in self._summary.gpus:
            if gpu.failure:
                raise GpuprofError(
                    "This batch ran out of memory before its peak. Measure a smaller one that runs."
                )
            if gpu.peak and not gpu.steps:
                raise GpuprofError(
                    "A snapshot has no shapes, which tell what grows with the batch. Use %%gpumem."
                )
            if gpu.main.peak:
                if not (room := gpu.limit_bytes if given is None else given) or room < 0:
                    raise OptionError(
                        'The memory that torch may use is unknown: give it, as in limit="24GiB".'
                    )
                if (
                    found := batches.largest_batch(gpu.steps, int(batch), room, gpu.is_expandable)
                ) is not None:
                    largest.append(found)
        if not largest:
            raise GpuprofError(f"No tensor that was measured fits a batch of {batch}: check that number.")
        return min(largest)

    def figure(self) -> Any:
        """The curve as a plain Plotly figure."""
        from plotly.graph_objects import Figure

        return Figure(plot.plotly_figure(plot.lines_of(self._summary)))

    def save(self, path: str | os.PathLike[str]) -> str:
        """Write .json.gz or .json for `load`, or the report as .html or .txt. Returns the path."""
        from ..formats import memory_files

        name = memory_files.check_writable(path)
        if name.lower().endswith((".html", ".txt")):
            return _Saved(measured.page(self._summary, self._file, for_file=True)).save(name)
        memory_files.write(self._summary, name)
        return name

    def _peaks(self) -> list[Moment]:
        if (peaks := self._summary.peaks) is None:
            reason = self._summary.unexplained or "it needs the torch backend"
            raise GpuprofError(f"What the peak is made of is unknown: {reason}.")
        return peaks

    def _rows(self, table: str) -> Rows[Any]:
        rows = (row for moment in self._peaks() for row in getattr(moment, table))
        return Rows(sorted(rows, key=lambda row: -row.held_bytes))

    @property
    def _summary(self) -> Summary:
        summary = self._figures
        if self._measuring:
            self._measuring.explain(summary)
            self._measuring = None
        return summary

    @property
    def _figures(self) -> Summary:
        if not self._result:
            raise GpuprofError("The measurement has no figures yet: read them after its `with` block.")
        return self._result

    def _page(self) -> Page:
        if not self._result:
            return Page(
                Text("note", "A measurement of GPU memory. It has its figures after its `with` block.")
            )
        return measured.page(self._summary, self._file)

    def _show_before_its_error(self) -> None:
        _Saved(
            measured.page(self._summary, is_brief=bool(self.out_of_memory and self.out_of_memory.parts))
        ).show()


class _Saved(SavedReport):
    def __init__(self, page: Page) -> None:
        self._made = page

    def _page(self) -> Page:
        return self._made


class MemoryComparison(Changes, SavedReport):
    """The changes between two measurements of memory."""

    def _page(self) -> Page:
        return compared.page(self)

    def __repr__(self) -> str:
        return Report.__repr__(self)


@cache
def _interpreter() -> ctypes.Structure | None:
    from ..capture.python import frames

    settings: Any = SimpleNamespace(stacks=True)  # all that it reads of a recording's settings
    return frames.interpreter(settings)


def measure_memory(*, backend: str | None = None, interval: str | None = None) -> Measurement:
    """Measure GPU memory over a ``with`` block. The keywords are the options of ``%%gpumem``."""
    options = resolve(MEMORY, {"backend": backend, "interval": interval})
    return Measurement(options["backend"], options["interval"])


def open_measurement(source: Any) -> Measurement:
    """From a saved measurement, or one of torch's snapshots. A `Measurement` is returned as it is."""
    import msgspec

    from ..formats import memory_files
    from ..formats.files.storage import locate
    from ..memory.snapshots import from_snapshot

    if isinstance(source, Measurement):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OptionError(
            f"A measurement of memory compares only with another, not with a {type(source).__name__}."
        )
    values = memory_files.read(path := locate(source))
    try:
        if not isinstance(values, dict) or memory_files.KEY not in values:
            summary = from_snapshot(values)
        elif msgspec.convert(values[memory_files.KEY], int, strict=False) == memory_files.VERSION:
            summary = msgspec.convert(values.get("measurement"), Summary, strict=False)
        else:
            raise ValueError("a later release wrote it. Update gpuprof_ext")
        return Measurement(summary=summary, file=public_path(path))
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        raise TraceFileError(f"Cannot read {path}: {error}.") from None


def compare_memory(before: Any, after: Any) -> MemoryComparison:
    first, second = open_measurement(before), open_measurement(after)
    found = changes(first._summary, second._summary, (first._file, second._file))
    rows: dict[str, Any] = {name: Rows(getattr(found, name)) for name in ("parts", "lines", "modules")}
    return MemoryComparison(**vars(found) | rows)
