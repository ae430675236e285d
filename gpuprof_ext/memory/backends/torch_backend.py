"""Exact figures from torch's caching allocator."""

import sys
import threading
import time
from contextlib import ExitStack
from itertools import starmap

from ..errors import Unavailable
from ..places import Place, for_report
from ..sampling.line_watch import LineWatch, place_of, this_threads_watch, users_frames
from ..sampling.log import GpuLog, Log
from .pools import torch_devices, torch_gpu
from .torch_peaks import Reading, Window

# A device that torch has not touched is looked at less often. Its peak is exact all the same.
_IDLE_DEVICE_PERIOD = 5
# Rounding moves the peak of a loop by this much, which is no reason to look for its line anew.
_NEGLIGIBLE_RISE = 0.01
_MOST_READINGS = 1000
_NOTHING: Reading = ((0, 0, 0), (0, 0, 0), 0)


class TorchBackend:
    name = "torch"
    sees = (
        "this process's tensors, with the peak exact however brief. "
        "It does not see the CUDA context, other libraries or other processes"
    )
    interval_ns = 100 * 10**6
    series: tuple[str, ...] = ("allocated", "active", "reserved")

    def __init__(self, lines: bool) -> None:
        self._window = Window()
        self._watch: LineWatch | None = this_threads_watch() if lines else None
        self._devices: list[_Device] = []
        self._in_use: list[_Device] = []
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
        if not torch.backends.cuda.is_built():
            raise Unavailable(
                "This torch was built without CUDA: install a CUDA build, or use --backend nvml."
            )
        closing.callback(self._window.close)
        try:
            firsts = self._window.open(torch_devices())
        except RuntimeError as error:
            raise Unavailable(
                f"torch's allocator keeps no statistics ({error}): use --backend nvml."
            ) from None
        self._devices = list(starmap(_Device, enumerate(firsts)))
        if self._watch:
            closing.callback(self._watch.leave, self._look_between_lines)

    def sample(self, log: Log, last: bool) -> None:
        with self._lock:
            if not self._samples:
                self._find_those_in_use()
                # The watch begins late and ends early: Python instruments each function that runs under it.
                if self._watch:
                    self._watch.join(self._look_between_lines)
            elif last or not self._in_use or self._samples % _IDLE_DEVICE_PERIOD == 0:
                self._look_everywhere(last)
                if last and self._watch:
                    self._watch.leave(self._look_between_lines)
                for device in self._devices:
                    device.log_readings(last)
            elif not self._seen_by_watch:
                self._look(self._in_use)
            self._seen_by_watch = False
            self._samples += 1
            log.gpus = [device.log for device in self._in_use or self._devices[:1]]
        if last and not log.gpus:
            log.warn("torch has not used CUDA. For other libraries and for children, use --backend nvml.")

    def _look_between_lines(self) -> None:
        with self._lock:
            self._seen_by_watch = True
            if self._in_use:
                self._look(self._in_use)
            else:
                self._look_everywhere()

    def _look_everywhere(self, last: bool = False) -> None:
        # CUDA may have started only since the first sample.
        self._devices += [_Device(index, _NOTHING) for index in torch_devices()[len(self._devices) :]]
        self._look(self._devices, last)
        self._find_those_in_use()

    def _find_those_in_use(self) -> None:
        self._in_use = [device for device in self._devices if any(device.peaks)]

    def _look(self, devices: list["_Device"], last: bool = False) -> None:
        watch = self._watch
        for device in devices:
            if device.add(self._window.read(device.index, last)) and watch:
                watched = device in self._in_use or not self._in_use
                device.note_line(watch, exact=watched and watch.active and watch.skips == self._skips_seen)
        if watch:
            self._skips_seen = watch.skips


class _Device:
    """Readings are only kept between the user's lines, where the caches are cold, and are logged later."""

    def __init__(self, index: int, first: Reading) -> None:
        self.index = index
        name, uuid, total = torch_gpu(index)
        self.log = GpuLog(name, uuid, index, total, retries=0)
        currents, _, retries = first
        for series, current in zip(TorchBackend.series, currents, strict=True):
            self.log.series[series].add(current)
        self._readings: list[tuple[int, Reading]] = []
        self._latest = self._logged = (currents, currents, retries)
        self._noted_peak = 0
        self._peak_place: Place | None = None

    @property
    def peaks(self) -> tuple[int, ...]:
        return self._latest[1]

    def add(self, reading: Reading) -> bool:
        """Returns whether the main peak rose."""
        latest = self._latest
        if reading == latest:
            return False
        self._latest = reading
        self._readings.append((time.time_ns(), reading))
        if new_retries := reading[2] - latest[2]:
            # The count falls only when the user resets it.
            self.log.retries = (self.log.retries or 0) + (new_retries if new_retries > 0 else reading[2])
        if len(self._readings) > _MOST_READINGS:
            self.log_readings(last=False)
        return reading[1][0] > latest[1][0]

    def note_line(self, watch: LineWatch, exact: bool) -> None:
        if self.peaks[0] > self._noted_peak * (1 + _NEGLIGIBLE_RISE):
            self._noted_peak = self.peaks[0]
            watch.peak_rose()
        elif not exact:
            return
        if watch.active:
            self._peak_place = watch.place
        elif threading.get_ident() == watch.thread:  # the code has already ended
            self._peak_place = None
        else:
            self._peak_place = place_of(next(users_frames(sys._current_frames().get(watch.thread)), None))
        self.log.peak_line_is_exact = exact

    def log_readings(self, last: bool) -> None:
        """Each change, and before it any peak that came and went."""
        for column, name in enumerate(TorchBackend.series):
            current, peak = self._logged[0][column], self._logged[1][column]
            points = []
            for at, (currents, peaks, _) in self._readings:
                if peaks[column] > peak:
                    current = peak = peaks[column]
                    points.append((at, peak))
                if currents[column] != current:
                    current = currents[column]
                    points.append((at, current))
            if last:
                points.append((time.time_ns(), current))
            self.log.series[name].extend(points)
        self._logged, self._readings = self._latest, []
        if last and self._peak_place:
            self.log.peak_line = for_report(self._peak_place)
