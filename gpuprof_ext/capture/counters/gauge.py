"""PM sampling on one GPU: how finely, within how much memory, and what to do when the host cannot keep up."""

import ctypes
import os
import threading
from contextlib import ExitStack
from functools import cache
from typing import ClassVar

from ...model.provenance import Gpu
from ..settings import Settings
from .abi import BY_CYCLES, BY_TIME, NOT_SUPPORTED, OUT_OF_MEMORY, Api, Failure
from .metrics import Chip, as_array
from .pump import WORKERS, Pumping
from .tracks import FINE_SAMPLES, Tracks

# On an H100 a sample takes 60 µs of a core, 11 kB of the GPU's buffer and 21 kB of an image.
_FINEST_NS, _CORES = 50_000, 4
# Of --max-buffer: the share for sampling, and the most that is of any use. Then what each part gets of it.
_SHARE, _MOST_BYTES = 0.6, 80 * 10**6
_BUFFER, _IMAGES, _RING, _TRACKS = 0.27, 0.52, 0.04, 0.06
_RING_BYTES, _TRACK_BYTES = 80, 200  # of a sample
# An image holds this long a time, since the system may leave a thread waiting.
_IMAGE_NS, _LONGEST_PERIOD_NS = 45 * 10**6, 100 * 10**6
# The host has fallen behind if it has lost so long a time, and so much of all.
_LOST_NS, _LOST_SHARE, _SLOWER, _MOST_RESTARTS = 100 * 10**6, 0.2, 4, 5
# An interval leaves the host some time to spare. Past a limit, its rounds would be too small to time again.
_SPARE, _SLOWEST_PACE, _TRIAL_SECONDS = 1.3, 8, 0.15
# For chips that count the interval in cycles. The samples' own times tell how long it really was.
_CYCLES_PER_NS = 1.4


@cache
def _chip(api: Api, device: int) -> tuple[Chip, dict[str, str]]:
    name = api("DeviceGetChipName", deviceIndex=device).pChipName
    size = api("PmSamplingGetCounterAvailability", deviceIndex=device).counterAvailabilityImageSize
    available = ctypes.create_string_buffer(size)
    api(
        "PmSamplingGetCounterAvailability",
        deviceIndex=device,
        counterAvailabilityImageSize=size,
        pCounterAvailabilityImage=available,
    )
    chip = Chip(api, name, available)
    return chip, chip.choose()


class Gauge:
    """Once open, it holds the GPU's counters until it is closed. Its methods raise Failure."""

    # By GPU: the shortest interval that this host kept up with, as last measured.
    paces_ns: ClassVar[dict[int, int]] = {}

    def __init__(self, api: Api, gpu: Gpu, settings: Settings, gpus: int, failed: threading.Event) -> None:
        self._api, self._gpu, self._failed, self._restarts = api, gpu, failed, 0
        self._warms_up = settings.warms_up
        self._chip, metrics = _chip(api, gpu.index)
        if not {"active", "issued", "dram_read", "dram_write"} <= metrics.keys():
            raise Failure("ProfilerHostConfigAddMetrics", NOT_SUPPORTED, "no metrics that fit one pass")
        self._metrics, self._bytes = (
            list(metrics.values()),
            min(_SHARE * settings.max_buffer / gpus, _MOST_BYTES),
        )
        self.tracks = Tracks(list(metrics), int(_TRACKS * self._bytes / _TRACK_BYTES))
        crowding = max(_CORES * gpus / len(os.sched_getaffinity(0)), 1)
        self._interval_ns = max(int(_FINEST_NS * crowding), (settings.duration_ns or 0) // FINE_SAMPLES)
        self._cleanup = ExitStack()
        self._pumping: Pumping | None = None

    def open(self) -> None:
        api, cleanup, names = self._api, self._cleanup, as_array(self._metrics)
        hosts = [cleanup.enter_context(self._chip.host(self._metrics)) for _ in range(WORKERS)]
        # CUPTI keeps a pointer to it.
        self._configuration = self._chip.configuration(hosts[0])
        own = {"pPmSamplingObject": api("PmSamplingEnable", deviceIndex=self._gpu.index).pPmSamplingObject}
        cleanup.callback(api, "PmSamplingDisable", **own)

        def image_bytes(samples: int) -> int:
            asked = {"pMetricNames": names, "numMetrics": len(names), "maxSamples": samples}
            return int(api("PmSamplingGetCounterDataSize", **asked, **own).counterDataSize)

        slots = max(int(_IMAGES * self._bytes / WORKERS / (image_bytes(100) / 100)), 4)
        self._interval_ns = max(self._interval_ns, _IMAGE_NS // slots, self.paces_ns.get(self._gpu.index, 0))
        counts_cycles = (self._gpu.compute_capability or (9, 0)) <= (8, 0)
        api(
            "PmSamplingSetConfig",
            configSize=len(self._configuration),
            pConfig=self._configuration,
            hardwareBufferSize=int(_BUFFER * self._bytes) >> 12 << 12,
            samplingInterval=int(self._interval_ns * (_CYCLES_PER_NS if counts_cycles else 1)),
            triggerMode=BY_CYCLES if counts_cycles else BY_TIME,
            **own,
        )
        size, period_ns = image_bytes(slots), min(slots * self._interval_ns // 3, _LONGEST_PERIOD_NS)
        workers = [(ctypes.create_string_buffer(size), host) for host in hosts]
        room = int(_RING * self._bytes / _RING_BYTES)
        pumping = self._pumping = Pumping(api, own, names, workers, room, period_ns, self._failed)
        cleanup.callback(pumping.stop)

    def try_out(self) -> None:
        """Times the host once in a process, before the code runs: a restart in the window leaves a gap."""
        assert self._pumping
        if self._gpu.index in self.paces_ns or self._interval_ns >= _SLOWEST_PACE * _FINEST_NS:
            return
        self._pumping.start()
        self._pumping.wait_for_pace(_TRIAL_SECONDS)
        if self._warms_up:
            self._reopen(1)
            # The collector has yet to give CUPTI its clock, so these samples are on the wall clock.
            self.tracks.clear()
        elif _SPARE * self._pumping.sample_ns > self._interval_ns:
            self._reopen(1)

    def advance(self, is_last: bool) -> None:
        """Takes in the samples so far. It starts the sampling if need be, and the last call stops it."""
        assert self._pumping
        (self._pumping.stop if is_last else self._pumping.start)()
        self.tracks.add(self._pumping.take())
        is_behind = self.tracks.lost_ns >= max(_LOST_NS, _LOST_SHARE * self.tracks.elapsed_ns)
        try:
            self._pumping.check()
        except Failure as failure:
            # After its buffer has overflowed, a sampler gives nothing more.
            if not (is_behind := failure.result == OUT_OF_MEMORY) or self._restarts >= _MOST_RESTARTS:
                raise
        if is_last or not is_behind:
            return
        self._restarts += 1
        self._reopen(_SLOWER)
        self._pumping.start()

    def _reopen(self, slower: int) -> None:
        """Only a new sampler takes a new interval."""
        self.close()
        self.tracks.restart()
        self._interval_ns *= slower
        self.open()

    def close(self) -> None:
        pumping, self._pumping = self._pumping, None
        self._cleanup.close()
        if pumping:
            self.tracks.add(pumping.take())
        if pumping and pumping.sample_ns:
            self.paces_ns[self._gpu.index] = min(int(_SPARE * pumping.sample_ns), _SLOWEST_PACE * _FINEST_NS)
