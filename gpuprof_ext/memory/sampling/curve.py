"""The memory curve under a trace's timeline."""

import sys
from contextlib import suppress

import numpy as np

from ...model.events import Counter
from ..backends.torch_history import Entry, History
from .log import UNKNOWN, Column, GpuLog, thinned
from .sampler import Sampler

_MOST_ENTRIES = 300_000
_MOST_SPANS = 20_000
# How each of the allocator's actions moves a series.
_SIGNS = {
    "allocated": {"alloc": 1, "free_requested": -1},
    "reserved": {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1},
}
_BLOCK_ROUNDING = 512


class Curve:
    """Samples, and with torch every single allocation where its history is free to use. It never raises."""

    def __init__(self, backend: str, interval_ns: int | None) -> None:
        self._asked_for = backend, interval_ns
        self._sampler: Sampler | None = None
        self._history: History | None = None

    def start(self) -> None:
        self._sampler = Sampler(*self._asked_for, lines=False)
        self._sampler.start()
        if self._sampler.backend.name == "torch" and self._sampler.log.gpus and "torch" in sys.modules:
            self._history = History(_MOST_ENTRIES)
            with suppress(Exception):
                self._history.borrow()

    def stop(self, origin_ns: int) -> tuple[tuple[Counter, ...], tuple[str, ...]]:
        """Counters with times from the origin, and warnings."""
        sampler, self._sampler = self._sampler, None
        if not sampler:
            return (), ()
        traces = None
        try:
            sampler.stop()
        finally:
            with suppress(Exception):
                traces = self._history.give_back(read=True) if self._history else None
        counters, log = [], sampler.log
        for gpu in log.gpus:
            if gpu.index is None:
                log.warn(f"The memory of {gpu.name} has no curve: it is not one of CUDA's devices here.")
                continue
            for name in [name for name in sampler.backend.series if name != "active"]:
                times, values = _replayed(gpu, name, traces[gpu.index]) if traces else _sampled(gpu, name)
                if len(times):
                    counters.append(Counter(name, 0, gpu.index, times - origin_ns, values.astype(float)))
        if self._history and not traces:
            log.warn(
                "The memory curve is sampled, since torch's history of allocations was in use or too long. "
                "For every allocation, shorten the window with --duration."
            )
        return tuple(counters), tuple(log.warnings)


def _sampled(gpu: GpuLog, name: str) -> tuple[Column, Column]:
    """A counter cannot show a gap, so it ends at the first. One with gaps only is left out."""
    times, values = gpu.series[name].points()
    gaps = np.flatnonzero(values == UNKNOWN)
    known = len(values) if not len(gaps) else gaps[0] if values[: gaps[0]].any() else 0
    return times[:known], values[:known]


def _replayed(gpu: GpuLog, name: str, entries: list[Entry]) -> tuple[Column, Column]:
    sampled_times, sampled_values = _sampled(gpu, name)
    signs = _SIGNS[name]
    moves = [
        (entry["time_us"], signs[entry["action"]], entry["size"])
        for entry in entries
        if entry["action"] in signs
    ]
    if not moves or not len(sampled_times):
        return sampled_times, sampled_values
    microseconds, directions, sizes = np.array(moves, np.int64).T
    changes = directions * -(-sizes // _BLOCK_ROUNDING) * _BLOCK_ROUNDING
    times = np.concatenate([sampled_times[:1], microseconds * 1000, sampled_times[-1:]])
    values = sampled_values[0] + np.cumsum(np.concatenate([[0], changes, [0]]))
    return thinned(np.maximum.accumulate(times), values.clip(0), _MOST_SPANS)
