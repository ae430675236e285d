"""Exact figures from torch's caching allocator."""

import sys
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

from . import torch_peaks
from .errors import Unavailable
from .line_watch import LineWatch, place_of, this_threads_watch, users_frames
from .log import GpuLog, Log

# A device that torch has not touched is looked at less often. Its peak is exact all the same.
_IDLE_DEVICE_PERIOD = 10
# Rounding moves the peak of a loop by this much, which is no reason to look for its line anew.
_NEGLIGIBLE_RISE = 0.01


class TorchBackend:
    name = "torch"
    sees = (
        "this process's tensors, with the peak exact however brief. "
        "It does not see the CUDA context, other libraries or other processes"
    )
    interval_ns = 50 * 10**6
    series: tuple[str, ...] = ("allocated", "active", "reserved")

    def __init__(self, lines: bool) -> None:
        self._window = torch_peaks.Window()
        self._watch: LineWatch | None = this_threads_watch() if lines else None
        self._devices: dict[int, _Device] = {}
        self._samples = 0
        # The sampler and the user's thread both look.
        self._lock = threading.RLock()
        self._seen_by_watch = False
        self._skips_seen = 0

    def open(self, log: Log, closing: ExitStack) -> None:
        try:
            import torch
        except ImportError:
            raise Unavailable("torch is not installed: install it, or use --backend nvml.") from None
        self._cuda = torch.cuda
        if not torch.backends.cuda.is_built():
            raise Unavailable(
                "This torch was built without CUDA: install a CUDA build, or use --backend nvml."
            )
        closing.callback(self._window.close)
        try:
            self._window.open(self._started_devices())
        except RuntimeError as error:
            raise Unavailable(
                f"torch's allocator keeps no statistics ({error}): use --backend nvml."
            ) from None
        if self._watch:
            look = partial(self._look_between_lines, log)
            closing.callback(self._watch.leave, look)
            self._watch.join(look)

    def sample(self, log: Log, last: bool) -> None:
        everywhere = last or self._samples % _IDLE_DEVICE_PERIOD == 0
        if everywhere or not self._seen_by_watch:
            self._look(log, everywhere)
        self._seen_by_watch = False
        self._samples += 1
        if last and not self._devices:
            log.warn("torch has not used CUDA. For other libraries and for children, use --backend nvml.")

    def _look_between_lines(self, log: Log) -> None:
        self._seen_by_watch = True
        self._look(log, everywhere=False)

    def _look(self, log: Log, everywhere: bool) -> None:
        with self._lock:
            skips, self._skips_seen = self._skips_seen, self._watch.skips if self._watch else 0
            none_in_use = not any(device.in_use for device in self._devices.values())
            for index in self._started_devices():
                if index not in self._devices:
                    properties = self._cuda.get_device_properties(index)
                    self._devices[index] = _Device(index, properties, started_late=self._samples > 0)
                device = self._devices[index]
                watched = device.in_use or none_in_use
                if (everywhere or watched) and device.add(self._window.read(index)) and self._watch:
                    _note_line(device, self._watch, exact=watched and skips == self._watch.skips)
            devices = list(self._devices.values())
            log.gpus = [
                device.log for device in [device for device in devices if device.in_use] or devices[:1]
            ]

    def _started_devices(self) -> range:
        return range(self._cuda.device_count() if self._cuda.is_initialized() else 0)


class _Device:
    def __init__(self, index: int, properties: Any, started_late: bool) -> None:
        uuid = str(getattr(properties, "uuid", ""))
        self.log = GpuLog(properties.name, uuid, index, properties.total_memory, retries=0)
        self.peaks: list[int] = []
        self.noted_peak = 0
        self._retries_seen: int | None = None
        if started_late:
            self.peaks, self._retries_seen = [0] * len(TorchBackend.series), 0
            for name in TorchBackend.series:
                self.log.series[name].add(0)

    @property
    def in_use(self) -> bool:
        return any(self.peaks)

    def add(self, stats: torch_peaks.Stats) -> bool:
        """Log a sample, and before it any peak that came and went. Returns whether the main peak rose."""
        totals = [stats[name]["all"] for name in torch_peaks.WATCHED]
        before = self.peaks or [total["current"] for total in totals]
        for name, total, old_peak in zip(TorchBackend.series, totals, before, strict=True):
            if not self.peaks:
                self.log.series[name].add(total["current"])
            if total["peak"] > old_peak:
                self.log.series[name].add(total["peak"])
            self.log.series[name].add(total["current"])
        self.peaks = [total["peak"] for total in totals]
        self._count_retries(stats["num_alloc_retries"])
        return self.peaks[0] > before[0]

    def _count_retries(self, retries: int) -> None:
        if self._retries_seen is not None:
            # The count falls only when the user resets it.
            new = retries - self._retries_seen if retries >= self._retries_seen else retries
            self.log.retries = (self.log.retries or 0) + new
        self._retries_seen = retries


def _note_line(device: _Device, watch: LineWatch, exact: bool) -> None:
    exact = exact and watch.active
    if device.peaks[0] > device.noted_peak * (1 + _NEGLIGIBLE_RISE):
        device.noted_peak = device.peaks[0]
        watch.peak_rose()
    elif not exact:
        return
    if watch.active:
        place = watch.place
    elif threading.get_ident() == watch.thread:  # the code has already ended
        place = None
    else:
        place = place_of(next(users_frames(sys._current_frames().get(watch.thread)), None))
    device.log.peak_line = place.for_report() if place else None
    device.log.peak_line_is_exact = exact
