"""Pretend PM sampling, beside the pretend GPU of standin.c. It samples by the real clock.

What would crash the real CUPTI, or leak in it, is noted in `misuses`.
"""

import ctypes
import time
from collections import Counter
from types import SimpleNamespace

from gpuprof_ext.capture.counters import abi, gauge, sampler

VERSION, INTERVAL_NS = 130001, 1_000_000
IMAGE_BYTES, BUFFER_BYTES = 21_000, 11_000  # of a sample
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


def _names(parameters):
    return [
        name.decode()
        for name in (ctypes.c_char_p * parameters.numMetrics).from_address(parameters.ppMetricNames)
    ]


class Counters:
    """`readings` has each metric's value, by a part of its name. `results` has functions' failures."""

    def __init__(self, gpu, monkeypatch):
        self.readings = {
            "tensor": 90,
            "dram__read": 15,
            "dram__write": 5,
            "sm__cycles_active": 100,
            "gpc": 1.98e9,
        }
        self.results, self.gates, self.unknown = {}, {}, ["_v2"]
        self.calls, self.misuses, self.intervals = Counter(), [], []
        self.initialised, self.gpus, self.memory = False, {}, 0
        self.too_fine = []  # intervals at which the buffer overflows
        self.decoding_ns = 0  # for a sample
        self.stopping_seconds = 0
        self._hosts, self._images, self._stamp = {}, {}, gpu.stamp
        api = abi.Api(None, VERSION)
        functions = {f"cupti{name}": _FUNCTION(self._entry(name)) for name in abi.FIELDS}
        api.library = SimpleNamespace(**functions, cuptiGetResultString=lambda *_: 0)
        monkeypatch.setattr(sampler, "api_of", lambda *_: api)
        # Python is too slow a CUPTI for finer samples.
        monkeypatch.setattr(gauge, "_FINEST_NS", INTERVAL_NS)
        monkeypatch.setattr(gauge, "_CORES", 0)
        # Its pace is Python's, so only a test of the pace lets it count.
        monkeypatch.setattr(gauge, "_SLOWEST_PACE", 0)
        monkeypatch.setattr(gauge.Gauge, "paces_ns", {})
        gauge._chip.cache_clear()

    @property
    def is_released(self):
        return not (self.initialised or self.gpus or self._hosts or self.misuses)

    def _entry(self, name):
        def call(address):
            self.calls[name] += 1
            if name in self.gates:
                self.gates[name].wait()
            parameters = abi.layout(name, VERSION)[0].from_address(address)
            try:
                return self.results.get(name) or getattr(self, name, lambda _: 0)(parameters) or 0
            except (AssertionError, KeyError) as error:
                self.misuses.append(f"{name}: {error!r}")
                return 999

        return call

    def ProfilerInitialize(self, _):
        self.initialised = True

    def ProfilerDeInitialize(self, _):
        assert self.initialised
        assert not self.gpus
        self.initialised = False

    def ProfilerHostInitialize(self, parameters):
        parameters.pHostObject = self.calls["ProfilerHostInitialize"]
        self._hosts[parameters.pHostObject] = []

    def ProfilerHostDeinitialize(self, parameters):
        del self._hosts[parameters.pHostObject]

    def ProfilerHostConfigAddMetrics(self, parameters):
        return 17 * any(part in name for part in self.unknown for name in _names(parameters))

    def ProfilerHostGetNumOfPasses(self, parameters):
        parameters.numOfPasses = 1

    def PmSamplingEnable(self, parameters):
        assert self.initialised
        parameters.pPmSamplingObject = 1 + parameters.deviceIndex
        self.gpus[parameters.pPmSamplingObject] = SimpleNamespace(running=False, next=0, end=0)

    def PmSamplingDisable(self, parameters):
        assert not self.gpus.pop(parameters.pPmSamplingObject).running

    def PmSamplingSetConfig(self, parameters):
        gpu = self.gpus[parameters.pPmSamplingObject]
        assert not hasattr(gpu, "interval")
        gpu.interval, gpu.room = parameters.samplingInterval, parameters.hardwareBufferSize // BUFFER_BYTES
        gpu.buffer_bytes = parameters.hardwareBufferSize
        self.intervals.append(gpu.interval)

    def PmSamplingStart(self, parameters):
        gpu = self.gpus[parameters.pPmSamplingObject]
        assert not gpu.next
        gpu.running, gpu.next, gpu.end = True, time.monotonic_ns(), 2**63

    def PmSamplingStop(self, parameters):
        gpu = self.gpus[parameters.pPmSamplingObject]
        assert gpu.running
        gpu.running, gpu.end = False, min(gpu.end, time.monotonic_ns())
        time.sleep(self.stopping_seconds)

    def PmSamplingGetCounterDataSize(self, parameters):
        parameters.counterDataSize = IMAGE_BYTES * parameters.maxSamples

    def PmSamplingDecodeData(self, parameters):
        gpu = self.gpus[parameters.pPmSamplingObject]
        self.memory = max(self.memory, gpu.buffer_bytes + 2 * parameters.counterDataImageSize)
        waiting = (min(gpu.end, time.monotonic_ns()) - gpu.next) // gpu.interval
        if waiting > gpu.room or (waiting > 20 and gpu.interval in self.too_fine):
            return abi.OUT_OF_MEMORY
        # What does not fit the image is lost.
        count = min(waiting, parameters.counterDataImageSize // IMAGE_BYTES)
        self._images[parameters.pCounterDataImage] = self._stamp(gpu.next), gpu.interval, count
        gpu.next += waiting * gpu.interval
        time.sleep(waiting * self.decoding_ns / 1e9)
        return 0

    def PmSamplingGetCounterDataInfo(self, parameters):
        parameters.numCompletedSamples = self._images[parameters.pCounterDataImage][2]

    def PmSamplingCounterDataGetSampleInfo(self, parameters):
        first, interval, _ = self._images[parameters.pCounterDataImage]
        parameters.startTimestamp = first + parameters.sampleIndex * interval
        parameters.endTimestamp = parameters.startTimestamp + interval

    def ProfilerHostEvaluateToGpuValues(self, parameters):
        if not parameters.rangeIndex:
            (ctypes.c_double * parameters.numMetrics).from_address(parameters.pMetricValues)[:] = [
                sum(value for part, value in self.readings.items() if part in name)
                for name in _names(parameters)
            ]
