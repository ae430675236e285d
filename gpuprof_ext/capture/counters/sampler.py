"""Samples the counters of the GPUs in use for as long as a window is open.

Its own threads make every call to CUPTI, so that the code never waits for one without a deadline.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from ...model import chip
from ...model.events import Counter, Events, Kind
from ...model.intervals import union
from ...model.units import format_share
from .. import clocks
from ..cupti import library
from ..cupti.libcupti import Cupti
from ..driver import Driver
from ..settings import Settings
from .abi import NOT_INITIALIZED, Api, Failure, api_of
from .gauge import Gauge
from .obstacles import NOT_NATIVE, obstacle

_WARMING, _OPEN, _DRAINED = 1, 3, 5  # as in native/collector.h
# Each look takes the GIL from the traced code. Until a GPU is in use, there is little to disturb.
_PAUSE, _EAGER_PAUSE, _PATIENCE = 0.25, 0.02, 10.0
_ENOUGH = 0.9
_NOT_SAMPLED = "Hardware counters were not sampled{}: {}."
_STUCK = "CUPTI did not answer in time; if that goes on, restart the kernel"
_IN_PART = (
    "Hardware counters were sampled during only {} of the kernels' time{}: they take half a second to set up "
    "once a GPU is first used, and a host that is too busy loses samples. Trace again."
)


class Sampler:
    """It does nothing unless the settings ask for counters."""

    # A thread that is stuck in CUPTI outlasts its recording.
    _thread: ClassVar[threading.Thread] = threading.Thread()

    def __init__(self, settings: Settings, driver: Driver, cupti: Cupti) -> None:
        self._settings, self._driver, self._cupti = settings, driver, cupti
        self._gauges: dict[int, Gauge] = {}
        # By GPU, or None for all: why its sampling ended early or never began.
        self.obstacles: dict[int | None, str] = {}
        self._prepared, self._starting, self._ready, self._stopping = (threading.Event() for _ in range(4))
        # Ends a pause: after an overflow, nothing is sampled until the next look.
        self._look_now = threading.Event()
        self._running = False

    def prepare(self, native: bool) -> None:
        """Before the window can open, since it takes a while."""
        if not self._settings.counters:
            return
        if not native or Sampler._thread.is_alive():
            self.obstacles[None] = _STUCK if native else NOT_NATIVE
            return
        # A CUPTI that was detached refuses the counters until a subscription, however brief, attaches it.
        if not library.is_subscribed():
            self._cupti.is_subscribed_to()
        Sampler._thread = threading.Thread(target=self._run, name="gpuprof-counters", daemon=True)
        self._running = True
        Sampler._thread.start()
        self._prepared.wait(_PATIENCE)

    def start(self) -> None:
        """Once the collector has. A GPU that comes into use later is sampled from a moment after that."""
        self._starting.set()
        if self._running and self._prepared.is_set():
            self._ready.wait(_PATIENCE)

    def close(self) -> bool:
        """Whether the counters are released, without which CUPTI must not be detached."""
        for event in self._stopping, self._starting, self._look_now:
            event.set()
        if self._running and Sampler._thread.is_alive():
            Sampler._thread.join(_PATIENCE)
            if Sampler._thread.is_alive():
                self.obstacles, self._gauges = {None: _STUCK}, {}
        self._running = False
        return not Sampler._thread.is_alive()

    def added_to(self, events: Events) -> Events:
        self.close()
        if not self._settings.counters:
            return events
        if None in self.obstacles and not self._gauges:
            return events.warn(_NOT_SAMPLED.format("", self.obstacles[None]))
        origin, span = (
            events.origin_ns - clocks.offset_of(time.CLOCK_REALTIME),
            int(events.end.max(initial=0)),
        )
        used = sorted({lane.device for lane in events.lanes if lane.device is not None})
        for index in used:
            gauge, where = self._gauges.get(index), f" on GPU {index}" * (len(used) > 1)
            counters = list(gauge.tracks.counters(index, origin, span)) if gauge else []
            events = replace(events, counters=(*events.counters, *counters))
            if clause := self.obstacles.get(index):
                events = events.warn(_NOT_SAMPLED.format(" to the end" * bool(counters) + where, clause))
            elif (share := _sampled_share(events, index, counters)) < _ENOUGH:
                events = events.warn(_IN_PART.format(format_share(share, 1), where))
        return events

    def _run(self) -> None:
        try:
            with ExitStack() as cleanup:
                self._sample(api_of(self._cupti.path, self._cupti.version), cleanup)
        except Failure as failure:
            self.obstacles.setdefault(None, obstacle(failure))
        finally:
            self._prepared.set()
            self._ready.set()

    def _sample(self, api: Api, cleanup: ExitStack) -> None:
        waits, phase_after = self._settings.warms_up, library.load().gp_wait
        try:
            self._take_up(api, cleanup)
        except Failure as failure:
            # The collector is about to attach it.
            if failure.result != NOT_INITIALIZED:
                raise
        if waits:
            # The warm-up's time counts from the collector's start.
            self._for_each(Gauge.try_out)
        self._prepared.set()
        self._starting.wait()
        while True:
            self._look_now.clear()
            self._take_up(api, cleanup)
            is_over = self._stopping.is_set() or phase_after(_OPEN, 0) >= _DRAINED
            if not waits:
                if not self._ready.is_set():
                    self._for_each(Gauge.try_out)
                self._for_each(partial(Gauge.advance, is_last=is_over))
            self._ready.set()
            if is_over:
                return
            if waits:
                waits = _WARMING <= phase_after(_OPEN, int(_EAGER_PAUSE * 1e9)) < _OPEN
            else:
                self._look_now.wait(_PAUSE if self._gauges or self.obstacles else _EAGER_PAUSE)

    def _for_each(self, action: Callable[[Gauge], None]) -> None:
        for index in self._gauges.keys() - self.obstacles.keys():
            try:
                action(self._gauges[index])
            except Failure as failure:
                self.obstacles[index] = obstacle(failure)

    def _take_up(self, api: Api, cleanup: ExitStack) -> None:
        """Only GPUs in use: the counters of the others may be someone else's."""
        in_use = [] if self._stopping.is_set() else self._driver.devices_in_use()
        for index in [index for index in in_use if index not in (*self._gauges, *self.obstacles)]:
            if not self._gauges and not self.obstacles:
                api("ProfilerInitialize")
                cleanup.callback(api, "ProfilerDeInitialize")
            try:
                gauge = self._gauges[index] = Gauge(
                    api, self._driver.gpus()[index], self._settings, len(in_use), self._look_now
                )
                cleanup.callback(gauge.close)
                gauge.open()
            except Failure as failure:
                self.obstacles[index] = obstacle(failure)


def _sampled_share(events: Events, device: int, counters: list[Counter]) -> float:
    on_device = np.array([lane.device == device for lane in events.lanes], bool)[events.lane]
    kernels = on_device & (events.kind == Kind.KERNEL)
    running = union(events.start[kernels], events.end[kernels])
    sampled = sum(
        running.within(each.time, np.append(each.time[1:], events.end.max()))[each.value > 0].sum()
        for each in counters
        if each.name == chip.INTERVAL.name
    )
    return float(sampled / running.total) if running.total else 1
