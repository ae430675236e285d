"""What users hold after asking about GPU memory: a measurement, the state of the GPUs, or a release."""

import sys
from dataclasses import dataclass, field
from typing import Any

from ..memory.holders import roots
from ..memory.holders.claims import Holder, find_holders
from ..memory.holders.release import release
from ..memory.sampling.sampler import Sampler
from ..memory.shortage import Request, Shortage, diagnose, failed_request
from ..memory.usage import Usage, current_usage
from ..model.errors import GpuprofError
from ..model.events import Frame
from ..model.source.notebooks import running_shell
from ..view.document.output import Report
from ..view.document.page import Page, Text
from ..view.document.rows import Rows
from ..view.reports import memory_plot, memory_reports
from .options import MEMORY, resolve


class MemoryState(Report):
    """Each GPU's memory at one moment, and who held it. From ``%gpumem -o NAME``."""

    def __init__(self, shell: Any, error: BaseException | None = None) -> None:
        warnings: list[str] = []
        self.gpus: Rows[Usage] = Rows(current_usage(warnings))
        starts = [*roots.variables(shell), *roots.hidden_holders(shell)]
        if error:
            starts += roots.failed_frames(error)
        self.holders: Rows[Holder] = Rows(find_holders(starts, shell, warnings))
        self.warnings = list(dict.fromkeys(warnings))
        # An `OutOfMemory` tells of its own error.
        self._request = None if error else failed_request(getattr(sys, "last_value", None))

    def _shortage(self, request: Request, later: bool) -> tuple[Shortage, Usage | None]:
        named = [gpu for gpu in self.gpus if request.device in (gpu.device, None)]
        # Only torch names the device. Otherwise it is taken to be where this process holds most.
        gpu = max(named, key=lambda gpu: gpu.rest_bytes or 0, default=None)
        return diagnose(request, gpu, later), gpu

    def _page(self) -> Page:
        last_error = self._shortage(self._request, later=True) if self._request else None
        return memory_reports.state(self.gpus, self.holders, self.warnings, last_error)


class Release(Report):
    """What ``%gpumem --release`` gave back, and the state afterwards."""

    def __init__(self, shell: Any) -> None:
        warnings: list[str] = []
        self._released = release(shell, [gpu.device for gpu in current_usage([])], warnings)
        self.cleared = list(self._released.cleared)
        self.regained_bytes = self._released.regained_bytes
        self.state = MemoryState(shell)
        self.warnings = list(dict.fromkeys(warnings + self.state.warnings))

    def _page(self) -> Page:
        return memory_reports.released(self._released, self.state.gpus, self.state.holders, self.warnings)


class OutOfMemory(Report):
    """Why a request for GPU memory failed."""

    def __init__(self, request: Request, error: BaseException) -> None:
        self.state = MemoryState(running_shell(), error)
        self._shortage, self._gpu = self.state._shortage(request, later=False)
        self.cause = self._shortage.cause
        self.asked_bytes = self._shortage.asked_bytes
        self.free_bytes = self._shortage.free_bytes

    def _page(self) -> Page:
        return memory_reports.shortage(self._shortage, self._gpu, self.state.holders, self.state.warnings)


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


class Measurement(Report):
    """GPU memory over a stretch of code. Its bytes are sums over the GPUs, and None where unknown."""

    def __init__(self, backend: str, interval_ns: int | None) -> None:
        self._asked_for = backend, interval_ns
        self._sampler: Sampler | None = None
        self.out_of_memory: OutOfMemory | None = None

    def __enter__(self) -> "Measurement":
        if self._sampler:
            raise GpuprofError("A measurement runs once: call measure_memory() for another.")
        self._sampler = Sampler(*self._asked_for)
        self._sampler.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._sampler
        self._sampler.stop()
        if error and (request := failed_request(error)):
            try:
                self.out_of_memory = OutOfMemory(request, error)
            except Exception as failure:  # it must not take the place of the user's error
                self._sampler.log.warn(f"The out-of-memory error could not be explained ({failure!r}).")

    @property
    def backend(self) -> str:
        return self._finished().backend.name

    @property
    def warnings(self) -> list[str]:
        return list(self._finished().log.warnings)

    @property
    def gpus(self) -> Rows[GpuRow]:
        sampler = self._finished()
        rows: Rows[GpuRow] = Rows()
        for gpu in sampler.log.gpus:
            main = gpu.series[sampler.backend.series[0]]
            peaks = {name: series.peak for name, series in gpu.series.items()}
            rows.append(
                GpuRow(
                    *(gpu.index, gpu.name, main.start, main.peak, main.end, main.change),
                    *(peaks.get("active"), peaks.get("reserved"), peaks.get("whole device"), gpu.retries),
                    *(gpu.peak_line, gpu.peak_line_is_exact, gpu.uuid),
                )
            )
        return rows

    @property
    def start_bytes(self) -> int | None:
        return self._total("start_bytes")

    @property
    def peak_bytes(self) -> int | None:
        return self._total("peak_bytes")

    @property
    def end_bytes(self) -> int | None:
        return self._total("end_bytes")

    @property
    def change_bytes(self) -> int | None:
        return self._total("change_bytes")

    def figure(self) -> Any:
        """The curve as a plain Plotly figure."""
        from plotly.graph_objects import Figure

        return Figure(memory_plot.plotly_figure(memory_plot.lines_of(self._finished())))

    def _total(self, name: str) -> int | None:
        values = [getattr(gpu, name) for gpu in self.gpus]
        return None if not values or None in values else sum(values)

    def _finished(self) -> Sampler:
        if not self._sampler or not self._sampler.end_ns:
            raise GpuprofError("The measurement has no figures yet: read them after its `with` block.")
        return self._sampler

    def _page(self) -> Page:
        if not self._sampler or not self._sampler.end_ns:
            return Page(
                Text("note", "A measurement of GPU memory. It has its figures after its `with` block.")
            )
        return memory_reports.measured(self._sampler)


def measure_memory(*, backend: str | None = None, interval: str | None = None) -> Measurement:
    """Measure GPU memory over a ``with`` block. The keywords are the options of ``%%gpumem``."""
    options = resolve(MEMORY, {"backend": backend, "interval": interval})
    return Measurement(options["backend"], options["interval"])
