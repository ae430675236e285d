"""Drives native/chip/pump.c, which moves samples out of CUPTI without the GIL."""

import ctypes
import threading
import time
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cupti import library
from .abi import Api

WORKERS = 2


class PumpCall(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("function", "parameters", "index", "answer"))


class PumpWorker(ctypes.Structure):
    _fields_ = tuple((name, PumpCall) for name in ("clear", "decode", "count", "time", "evaluate"))


class Pump(ctypes.Structure):
    _fields_ = (
        *((name, PumpCall) for name in ("start", "stop")),
        ("workers", PumpWorker * WORKERS),
        *((name, c_void_p) for name in ("times", "values", "failed")),
        *(
            (name, c_uint64)
            for name in ("period_ns", "room", "metrics", "due", "reserved", "written", "taken")
        ),
        *(
            (name, c_uint64)
            for name in ("started", "stopping", "stopped", "result", "decoding_ns", "decoded")
        ),
    )


class Piece(NamedTuple):
    times: NDArray[np.int64]  # the start and the end of each sample, on the monotonic clock
    values: NDArray[np.float64]  # a column for each metric


class Pumping:
    """One run of a configured sampler. Each worker has an image, and an object that evaluates it."""

    def __init__(
        self,
        api: Api,
        own: dict[str, int],
        names: "ctypes.Array[ctypes.c_char_p]",
        workers: Sequence[tuple["ctypes.Array[ctypes.c_char]", int]],
        room: int,
        period_ns: int,
        failed: threading.Event,
    ) -> None:
        self._api, self._functions, self._kept = api, dict[int, str](), [names, workers]
        self._ring = Piece(np.zeros((room, 2), np.int64), np.zeros((room, len(names))))
        self._pump = Pump(
            self._call("PmSamplingStart", **own),
            self._call("PmSamplingStop", **own),
            tuple(self._worker(own, names, *each) for each in workers),
            *(column.ctypes.data for column in self._ring),
            period_ns=period_ns,
            room=room,
            metrics=len(names),
        )
        self._thread = threading.Thread(target=self._run, args=(failed,), name="gpuprof-pump", daemon=True)

    def _worker(self, own: dict[str, int], names: Any, data: Any, host: int) -> PumpWorker:
        image, row = (
            {"pCounterDataImage": data, "counterDataImageSize": len(data)},
            (ctypes.c_double * len(names))(),
        )
        metrics = {
            "pHostObject": host,
            "ppMetricNames": names,
            "numMetrics": len(names),
            "pMetricValues": row,
        }
        self._kept.append(row)
        evaluate = self._call("ProfilerHostEvaluateToGpuValues", "rangeIndex", **metrics, **image)
        evaluate.answer = ctypes.addressof(row)
        return PumpWorker(
            self._call(
                "PmSamplingCounterDataImageInitialize", counterDataSize=len(data), pCounterData=data, **own
            ),
            self._call("PmSamplingDecodeData", **image, **own),
            self._call("PmSamplingGetCounterDataInfo", "", "numCompletedSamples", **image),
            self._call("PmSamplingCounterDataGetSampleInfo", "sampleIndex", "startTimestamp", **image, **own),
            evaluate,
        )

    def _call(self, function: str, index: str = "", answer: str = "", /, **values: Any) -> PumpCall:
        parameters = self._api.parameters(function, **values)
        address = ctypes.cast(getattr(self._api.library, f"cupti{function}"), c_void_p).value or 0
        self._functions[address] = function
        self._kept.append(parameters)
        first = ctypes.addressof(parameters)
        places = (
            first + getattr(type(parameters), name).offset if name else None for name in (index, answer)
        )
        return PumpCall(address, first, *places)

    def _run(self, failed: threading.Event) -> None:
        library.load().gp_pump(ctypes.addressof(self._pump))
        if self._pump.result:
            failed.set()

    def start(self) -> None:
        """Returns once the GPU samples, or has refused to."""
        if not self._thread.ident:
            self._thread.start()
        while not self._pump.started and self._thread.is_alive():
            self._thread.join(0.001)

    @property
    def sample_ns(self) -> int:
        """What the host has needed for a sample, in the part that only one worker can do at a time; or 0."""
        decoded: int = self._pump.decoded
        return decoded and self._pump.decoding_ns // decoded

    def wait_for_pace(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.sample_ns and self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.002)

    def stop(self) -> None:
        self._pump.stopping = True
        if self._thread.ident:
            self._thread.join()

    def take(self) -> Piece:
        """The samples that have come since the last call."""
        written = self._pump.written
        places = np.arange(self._pump.taken, written) % self._pump.room
        piece = Piece(self._ring.times[places], self._ring.values[places])
        self._pump.taken = written
        return piece

    def check(self) -> None:
        """Raises the Failure that has ended it, if any."""
        if self._pump.result:
            self.stop()
            self._api.check(self._functions[self._pump.failed], self._pump.result)
